"""The bridge's limits and faults, against a double of vLLM's API that a test can break."""

import asyncio
import json
import signal
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import pytest
from typer.testing import CliRunner

from benchmarks.rigs.peer import Update, ask_of, opening, peer_of, results_of
from benchmarks.rigs.servers import free_port, wait_until
from spectre.cli import app
from spectre.errors import SetupError
from spectre.integrations.bridge.relay import Relay
from spectre.integrations.bridge.servers import Http, LlamaCpp, detect
from spectre.integrations.bridge.vocabulary import Spellings
from spectre.models.checkpoint import hello_of
from spectre.protocol import messages as wire
from spectre.speculation.drafter.branches import Branch
from spectre.speculation.drafter.lender import Lender, Terms
from tests.support.engines.servers import bridge
from tests.support.families import family, with_added
from tests.support.models import byte_tokenizer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"data": [{"id": "m", "owned_by": self.server.owner, "max_model_len": 108}]})

    def do_POST(self):
        double, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/detokenize":
            self.reply({"prompt": double.tokenizer.decode(body["tokens"])})
            return
        double.calls.append(body)
        time.sleep(double.delay)
        count = body["max_tokens"]
        choices = [
            {
                "index": index,
                "token_ids": [prompt[-1] + 1 + at for at in range(count)],
                "logprobs": {"token_logprobs": [0.0] * count},
            }
            | double.damage
            for index, prompt in enumerate(body["prompt"])
        ]
        refused = "priority" in body and not double.priorities
        self.reply({"choices": choices[::-1]}, 400 if refused else 200)

    def reply(self, body, status=200):
        allowed = self.headers["Authorization"] == self.server.authorization
        self.send_response(self.server.status or (status if allowed else 401))
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def double():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(
            url=f"http://127.0.0.1:{server.server_port}", owner="vllm", tokenizer=byte_tokenizer(),
            priorities=True, authorization=None, status=None, delay=0, damage={}, calls=[],
        )  # fmt: skip
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def connect(double, priority=True):
    async def run():
        async with aiohttp.ClientSession() as client:
            server = await detect(Http(client, double.url), priority=priority)
            await Spellings("ours", byte_tokenizer()).check(server)
            return server

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("wanted", "supported", "used"), [(True, True, -1), (True, False, None), (False, True, None)]
)
def test_a_priority_is_used_if_it_is_wanted_and_the_server_takes_it(
    double, wanted, supported, used
):
    double.priorities = supported
    assert connect(double, wanted).priority == used


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"owner": "someone"}, "is not a vLLM, SGLang or llama.cpp server"),
        ({"owner": "llamacpp"}, "is not a vLLM, SGLang or llama.cpp server"),
        ({"status": 404}, "/v1/models answers with status 404"),
        ({"authorization": "Bearer secret"}, "--server-api-key"),
        ({"tokenizer": byte_tokenizer(swap=(40, 70))}, "its id 40 is not 'I'"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_server_that_cannot_be_lent_is_refused_with_the_cause(double, change, cause):
    vars(double).update(change)
    with pytest.raises(SetupError, match=cause):
        connect(double)


@pytest.mark.parametrize(
    ("url", "flags", "cause"),
    [
        ("localhost:8000", [], "write http://HOST:PORT"),
        ("http://localhost:port", [], "write http://HOST:PORT"),
        ("http://me:secret@localhost", [], "--server-api-key"),
        ("http://localhost", ["--lend", "tcp://0.0.0.0:7100"], "--link-key"),
        ("http://localhost", ["--lend-max-sessions", "0"], "--lend-max-sessions must be from 1"),
        ("http://localhost", ["--server-api-key", "a\nb"], "printable ASCII"),
        ("http://localhost", [], "Cannot read the tokenizer of"),
    ],
)
def test_a_mistake_in_the_command_names_its_cause(url, flags, cause, tmp_path):
    usual = ["--tokenizer", tmp_path, "--lend", f"ipc://{tmp_path}/a/link", "--port", free_port()]
    with pytest.raises(SetupError, match=cause):
        CliRunner().invoke(app, ["bridge", url, *map(str, usual), *flags], catch_exceptions=False)


def check_other_tokenizers(double, link):
    """The double counts upward, so after a letter it goes on with the alphabet."""
    with peer_of(link, hello_of("near", with_added("<end>", "<think>"))) as peer:
        peer.greet()
        peer.open(opening(1, [257, 5]))
        assert peer.ask(Update(1, 2), length=1) == [[Branch(0, [6], [1])]]
        assert double.calls[-1]["prompt"] == [[0, 5]]
        peer.close(1)

    def ids(letters):
        pieces = ["<0x62>" if letter == "b" else letter for letter in letters]
        return family("inst").convert_tokens_to_ids(pieces)

    text, too_long = "the café is a", family("inst").encode("steps " * 30)
    prompt = [*family("inst").encode(text), 1 << 30]
    with peer_of(link, hello_of("other", family("inst"))) as peer:
        peer.greet()
        assert (len(too_long) < 90, peer.open(opening(1, too_long))) == (True, [wire.TOO_LONG])
        peer.open(opening(2, prompt))
        [[branch]] = peer.ask(Update(2, len(prompt)), length=2)
        assert (branch.passed, branch.tokens) == (0, ids("bc"))
        assert double.calls[-1]["prompt"] == [double.tokenizer.encode(text)]
        [[ahead]] = peer.ask(Update(2, len(prompt), pending=ids("bc")), length=2, outcomes=4)
        assert (ahead.passed, ahead.tokens) == (2, ids("de"))


def check_salts(double, peer):
    double.calls.clear()
    for session, salt in enumerate([b"", b"one", b"two", b"one"], 10):
        peer.open(opening(session, [5], salt))
        peer.close(session)
    none, one, two, one_again = (call["cache_salt"] for call in double.calls)
    assert len({none, one, two}) == 3
    assert one == one_again


def test_the_bridge_keeps_its_limits_and_follows_the_servers_health(double, tmp_path):
    double.tokenizer.save_pretrained(tmp_path)
    double.status, double.authorization = 503, "Bearer secret"
    family("inst").save_pretrained(tmp_path / "other")
    flags = "--server-api-key", "secret", "--lend-max-sessions", 2
    flags += "--lend-tokenizer", tmp_path / "other"
    hello = hello_of("target", double.tokenizer)
    with bridge(double.url, tmp_path, *flags) as lent, peer_of(lent.link, hello) as peer:
        assert not peer.greet().lending
        assert lent.http.get("/health").status_code == 503
        double.status = None
        lent.ready()
        assert (peer.greet().window, lent.metric("bridge_up")) == (100, 1)

        assert peer.open(opening(9, [1] * 100)) == [wire.TOO_LONG]
        assert peer.open(opening(1, [5]), opening(2, [20]), opening(3, [9])) == [[], [], wire.FULL]
        double.calls.clear()
        assert peer.ask(Update(1, 1, [6]), Update(2, 1, [], [21]), length=2, outcomes=3) == [
            [Branch(0, [7, 8], [1, 1])],
            [Branch(1, [22, 23], [1, 1])],
        ]
        [call] = double.calls
        assert (call["prompt"], call["priority"]) == ([[5, 6], [20, 21]], -1)

        double.damage = {"token_ids": [-4]}
        assert peer.ask(Update(1, 2), length=1) == [[]]
        double.damage = {"token_ids": "nonsense"}
        assert peer.ask(Update(1, 2), length=1) == [wire.FULL]
        assert lent.metric("bridge_failed_calls_total") == 1

        double.status, double.damage = 500, {}
        wait_until(lambda: lent.http.get("/health").status_code == 503, "it notices the outage")
        double.tokenizer, double.status = byte_tokenizer(swap=(40, 70)), None
        wait_until(lambda: "id 40" in lent.http.get("/health").text, "it notices another model")
        assert not peer.greet().lending
        double.tokenizer = byte_tokenizer()
        lent.ready()
        assert peer.greet().lending
        peer.open(opening(4, [30]))
        assert peer.ask(Update(4, 1), length=1) == [[Branch(0, [31], [1])]]
        peer.close(4)
        check_salts(double, peer)
        check_other_tokenizers(double, lent.link)

        lent.signal(signal.SIGTERM)
        assert lent.process.wait(30) == 0
        assert "Traceback" not in lent.log


def test_past_its_time_share_the_bridge_answers_without_a_call(double, tmp_path):
    double.tokenizer.save_pretrained(tmp_path)
    with (
        bridge(double.url, tmp_path, "--lend-time-share", 0.01) as lent,
        peer_of(lent.link, hello_of("target", double.tokenizer)) as peer,
    ):
        lent.ready()
        peer.greet()
        double.delay, double.calls = 0.5, []
        assert peer.ask(Update(1, 1), length=1, opens=[opening(1, [5])]) == [[Branch(0, [6], [1])]]
        assert (peer.ask(Update(1, 1, [6]), length=1), len(double.calls)) == ([[]], 1)


def test_a_salted_session_never_reaches_a_server_that_has_no_salts(caplog):
    prompts, spellings = [], Spellings("ours", byte_tokenizer())
    welcome = wire.Welcome(wire.PROTOCOL_VERSION, "", spellings.hello.fingerprint, 100)
    lender = Lender(welcome, Terms(), 4, 1000)
    opens = [opening(1, [5], b"tenant"), opening(2, [6]), opening(3, [7], b"tenant")]

    async def http(path, body):
        prompts.extend(body["prompt"])
        return {"tokens": [1]}

    async def run():
        called, server = asyncio.Event(), LlamaCpp(http, {"id": "m"})
        relay = Relay(lender, server, spellings, 4, Counter(), lambda failure: called.set())
        for message in (spellings.hello, ask_of(1, opens=opens)):
            lender.receive(b"peer", "", wire.encode(message), 0)
        relay.start_jobs()
        await called.wait()

    asyncio.run(run())
    replies = [results_of(m) for _, m in lender.take_messages(0) if isinstance(m, wire.Reply)]
    assert (prompts, replies) == ([[6]], [{2: []}, {1: wire.FULL, 3: wire.FULL}])
    assert caplog.text.count("llama.cpp has no salts") == 1
