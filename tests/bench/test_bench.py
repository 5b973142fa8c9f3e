"""`spectre bench`, as a process, against real servers with small random models."""

import asyncio
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from typer.testing import CliRunner

from benchmarks.rigs.servers import Server, free_port
from spectre.bench.candidates import pairs_to_compare
from spectre.bench.load import Arrivals, Sender
from spectre.bench.pair import Pair, started, without_secrets
from spectre.bench.prompts import OWN, read_prompts
from spectre.bench.server import ServerUnderTest, open_client
from spectre.cli import app
from spectre.errors import SetupError
from spectre.planner.profile import load_profile
from spectre.settings import Settings
from tests.support.heads import saved_pair
from tests.support.models import blurred, byte_tokenizer, random_model, save

HOSTILE = "<img src=x onerror=alert(1)>[bold]$x$"
ONE_TOKEN = b'data: {"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]}\n\n'


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    model = random_model(max_position_embeddings=2048)
    return [save(each, tmp_path_factory.mktemp("model")) for each in (model, blurred(model, 0.01))]


def bench(out, *arguments):
    command = [sys.executable, "-m", "spectre", "bench", "--out", out, *map(str, arguments)]
    plain = os.environ | {"PYTHONIOENCODING": "ascii"}  # a terminal that lacks the tables' dashes
    done = subprocess.run(command, capture_output=True, text=True, env=plain)
    assert "Traceback" not in done.stderr, done.stderr
    saved = out / "results.json"
    return done, json.loads(saved.read_text()) if saved.exists() else None


def test_a_pair_is_started_compared_in_turns_and_stopped(folders, tmp_path):
    flags = "--policy off --policy hybrid:2 --policy auto --repeats 2 --requests 4 --concurrency 2"
    flags += " --max-tokens 60 --ignore-eos --native-rate 2 --target-price 3 --drafter-price 0.5"
    # Beside other tests a drafter is often late, and the breaker would drop it for a whole run.
    flags += " --target-flags=--breaker-misses=1000"
    done, results = bench(
        tmp_path, "--model", folders[0], "--draft-model", folders[1], *flags.split()
    )
    assert done.returncode == 0, done.stderr
    assert not [
        each
        for each in psutil.process_iter(["cmdline"])
        if folders[1] in (each.info["cmdline"] or ())
    ]
    runs = results["runs"]
    names = ["off", "hybrid:2", "auto"] * 2 + ["off beside lookups", "lookups"] * 2
    assert (results["version"], [run["name"] for run in runs]) == (1, names)
    assert set(runs[-1]["sources"]) <= {"lookup"}
    for run in runs[:6]:
        assert (run["target"]["output_tokens"], run["target"]["failed"]) == (240, 0)
        revenue = 3 * run["target"]["throughput"] + 0.5 * run["native"]["throughput"]
        assert run["benefit"] == pytest.approx(revenue / 1000 / 2)
        assert sum(run["modes"].values()) == pytest.approx(1)
    assert (runs[3]["accepted_length"], runs[3]["modes"]["plain"]) == (1, 1)
    assert 1 < runs[4]["accepted_length"] <= 3
    assert "over off" in done.stdout
    opening = [results["verdict"], *results["commands"], results["hardware"], results["date"]]
    assert re.match(
        r"(\n(    |\w+: ))".join(map(re.escape, opening)), done.stdout.replace("?", "×")
    )
    assert results["commands"][-1].startswith(f"spectre serve {folders[0]}")
    assert "repeat 2 of 2" in done.stderr
    page = (tmp_path / "report.html").read_text()
    assert all(each in page.partition("<table")[0] for each in opening)
    assert page.count("<svg") == 2
    assert not re.search(r'(src|href)="(?!#)', page)
    assert load_profile(str(tmp_path)).rank.count(0) / len(load_profile(str(tmp_path)).rank) > 0.5


@pytest.mark.long
def test_heads_and_drafters_are_compared_in_one_run_beside_lookups(tmp_path):
    sizes = {"few_tokens": True, "max_position_embeddings": 2048}
    pair = saved_pair("eagle3-specforge", tmp_path, **sizes)
    twin = save(pair.model, tmp_path / "twin")
    flags = (
        f"--model {pair.target} --draft-model {pair.head} --draft-model {twin} --policy ordinary"
    )
    # An answer is long, because its first rounds are plain while a drafter reads the prompt.
    flags += " --requests 2 --repeats 1 --max-tokens 201 --ignore-eos"
    done, results = bench(tmp_path, *flags.split())
    assert done.returncode == 0, done.stderr
    runs = {run["name"]: run for run in results["runs"] if run["drafter"]}
    assert list(runs) == ["head ordinary", "twin ordinary", "lookups"]
    assert [list(run["sources"]) for run in runs.values()][:2] == [["head"], ["drafter"]]
    assert runs["twin ordinary"]["accepted_length"] > 3.5 > runs["head ordinary"]["accepted_length"]
    assert runs["twin ordinary"]["baseline"] == "off beside twin"


def test_a_checkpoints_own_head_is_compared_and_is_no_part_of_lookups_alone(tmp_path):
    target = saved_pair("mtp", tmp_path).target
    other = save(random_model(), tmp_path / "other", byte_tokenizer(swap=(97, 98)))
    remote, own, lookups = pairs_to_compare(Settings(target), [other], [], [], private=False)
    assert (own.name, own.target_flags) == ("own head", [])
    assert lookups.target_flags == remote.target_flags == ["--no-checkpoint-head"]
    assert remote.drafter_flags == ["--lend-tokenizer", target]


def test_a_model_alone_is_compared_with_its_lookups(folders, tmp_path):
    flags = "--workload predicted-editing --requests 1 --repeats 1 --ignore-eos"
    flags += " --api-key k --target-flags=--api-key=k"
    done, results = bench(tmp_path, "--model", folders[0], *flags.split())
    assert done.returncode == 0, done.stderr
    plain, looking = results["runs"]
    assert (plain["name"], plain["sources"], looking["name"]) == ("off", {}, "auto")
    assert looking["modes"]["lookup"] > 0
    assert 0 < looking["sources"]["lookup"] < 1
    assert "tokens that were drafts" in done.stdout


def test_any_url_takes_each_kind_of_load_and_failures_are_counted(folders, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("Timestamp,Request tokens,Response tokens\n100,30,7\n103,9000,5\n101,40,9\n")
    with Server(folders[0], "--draft-model", folders[1], env={"SPECTRE_API_KEY": "k"}) as server:
        url = server.connected().url
        done, results = bench(tmp_path, url)
        assert (done.returncode, results) == (1, None)
        assert "--api-key" in done.stderr
        flags = f"--api-key k --prompts {trace} --replay 10 --rate 50 --repeats 1"
        flags += " --requests 3 --ignore-eos"
        done, results = bench(tmp_path, f"{HOSTILE.replace('=', ':')}={url}/v1/", *flags.split())

        assert server.metric("policy_plan") == 1
        assert server.metric("policy_estimate", of="plain_step_seconds") > 0
        assert server.http.put("/policy", json={"policy": "off"}).status_code == 403
        assert server.http.get("/policy").json() == {
            "policy": "auto",
            "num_speculative_tokens": None,
        }
    assert done.returncode == 1
    assert "HTTP 400" in done.stderr
    assert HOSTILE.replace("=", ":") in done.stdout
    assert [run["load"] for run in results["runs"]] == ["50 a second", "10 × the trace"]
    assert all(
        (r["target"]["failed"], r["target"]["output_tokens"]) == (1, 16) for r in results["runs"]
    )
    for run in results["runs"]:  # a private drafter takes no GPU
        assert run["benefit"] == pytest.approx(run["target"]["throughput"] / 1000)
        assert run["modes"]  # no other request spoilt the server's counters
    assert results["runs"][1]["seconds"] >= 0.3  # the last request is not sent before its time
    assert "<img" not in (tmp_path / "report.html").read_text()


def test_another_users_drafts_are_not_counted_as_ours(folders, tmp_path):
    flags = ["--draft-model", folders[1], "--policy", "ordinary", "--num-speculative-tokens", 4]
    # With this bias the target never writes what the drafter guessed.
    other = {"prompt": "a", "max_tokens": 50, "n": 8, "logit_bias": {7: 100}}
    prompts = tmp_path / "prompts.csv"
    prompts.write_text(f"category,prompt\n{HOSTILE},Why?\n{HOSTILE},How?\nlast,When?\n")
    load = ["--requests", 2, "--repeats", 1, "--max-tokens", 200, "--ignore-eos"]
    load += ["--prompts", prompts]
    with Server(folders[0], *flags) as server, ThreadPoolExecutor(1) as pool:
        [alone] = bench(tmp_path, server.connected().url, *load)[1]["runs"]
        measuring = pool.submit(bench, tmp_path, server.url, *load)
        while not measuring.done():
            server.http.post("/v1/completions", json=other).raise_for_status()
    done, results = measuring.result()
    [shared] = results["runs"]
    assert alone["accepted_length"] > 2
    assert shared["accepted_length"] == pytest.approx(alone["accepted_length"], rel=0.02)
    for name in HOSTILE, "last":
        own, other = (run["categories"][name] for run in (alone, shared))
        assert (other["requests"], other["output_tokens"]) == (1, 200)
        assert other["accepted_length"] == pytest.approx(own["accepted_length"], rel=0.02)
    assert HOSTILE in done.stdout
    assert "<img" not in (tmp_path / "report.html").read_text()
    assert (shared["modes"], shared["rollback_ratio"], shared["timeline"]) == ({}, None, [])
    assert "served other requests too" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "Give either"),
        ("localhost:1 --model a --draft-model b", "Give either"),
        ("localhost:1 --policy auto", "need --model"),
        ("localhost:1 --native-rate 1", "needs a drafter's server"),
        ("localhost:1 --replay 1", "needs a timestamp"),
        ("ftp://localhost", "not a URL"),
        ("--model a --draft-model b --policy hybrid:0", "from 1 to 16"),
        (f"127.0.0.1:{free_port()}", "Cannot reach"),
        (f"--api-key a name=localhost:{free_port()}", "Cannot reach"),
        ("--api-key a localhost --policy auto", "need --model"),
        ("--model a --model b", "--model can be given only once"),
        ("--log a.jsonl", "--log needs --model"),
        ("--model a --log a.jsonl --concurrency 2", "--concurrency has no effect with --log"),
        ("localhost:1 --model a --log a.jsonl", "A URL has no effect with --log"),
        ("--model a --drafts 3", "--drafts has no effect without --log"),
        ("--model a --target-flags=--drafter=tcp://localhost:1", "--target-flags names a drafter"),
        ("--show a", "--out has no effect with --show"),
        ("localhost:1 --workload chat --workload=agent", "--workload can be given only once"),
        ("--model a --draft-model b --drafter-flags=--port=9", "cannot have --port"),
        ("--model a --target-flags=--num_speculative_tokens=9", "cannot have --num-speculative"),
        (
            "--model a --draft-model b --private --drafter-flags=--enforce-eager",
            "no server to take",
        ),
    ],
    ids=lambda value: re.sub(r"\d{4,}", "PORT", value),
)
def test_a_mistake_is_named(arguments, cause, tmp_path):
    result = CliRunner().invoke(app, ["bench", "--out", str(tmp_path), *arguments.split()])
    assert isinstance(result.exception, SetupError)
    assert cause in str(result.exception)


def test_a_replay_says_how_long_it_takes_and_needs_a_unit_that_makes_sense(tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("timestamp,prompt\n1767225600000,a\n1767225690000,b\n")
    command = ["bench", f"127.0.0.1:{free_port()}", "--out", str(tmp_path), "--replay", "2"]
    command += ["--prompts", str(trace)]
    assert "Give --time-unit" in str(CliRunner().invoke(app, command).exception)
    assert "takes 45.0 s" in CliRunner().invoke(app, [*command, "--time-unit", "ms"]).stderr


def test_no_other_program_can_take_a_servers_port_while_it_starts(monkeypatch):
    async def bind_in_its_place(*command, **_):
        with socket.socket() as other:
            other.bind(("127.0.0.1", int(command[command.index("--port") + 1])))

    async def start():
        async with started(None, Pair("lookups", "model", [])):
            pass

    monkeypatch.setattr(asyncio, "create_subprocess_exec", bind_in_its_place)
    with pytest.raises(OSError, match="in use"):
        asyncio.run(start())


def test_no_key_among_a_servers_flags_is_shown():
    flags = "--api-key one two --dtype float32 --hf_token=three --served-model-name 'a b'"
    shown = "--api-key *** *** --dtype float32 --hf_token=*** --served-model-name 'a b'"
    assert without_secrets(flags) == shown
    with pytest.raises(SetupError, match="No closing quotation") as caught:
        without_secrets("--api-key secret '")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("key", ["Hunter2", "hunter2==", "a=hunter2", "a/hunter2", "hunter2:77"])
@pytest.mark.parametrize("line", ["--api-key a {key}", "{url} --api-key=a {url}/v1 {key} {key}"])
def test_a_second_key_is_not_taken_for_a_url_or_printed(line, key, tmp_path, monkeypatch):
    numeric_only = partial(socket.getaddrinfo, flags=socket.AI_NUMERICHOST)
    monkeypatch.setattr(socket, "getaddrinfo", numeric_only)  # so that no name server is asked
    arguments = line.format(key=key, url=f"127.0.0.1:{free_port()}").split()
    result = CliRunner().invoke(app, ["bench", "--out", str(tmp_path), *arguments])
    assert "--api-key takes one key" in str(result.exception)
    assert "hunter2" not in f"{result.exception} {result.output}".lower()


@contextlib.contextmanager
def recording_server(stream=ONE_TOKEN):
    """Answers with one token, and keeps the key and the body of each request."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(None, b'{"data": [{"id": "model"}]}')

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.reply(body, stream)

        def reply(self, body, content):
            seen.append((self.headers["Authorization"], body))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, ThreadPoolExecutor(1) as pool:
        pool.submit(server.serve_forever, 0.01)
        try:
            yield f"127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


@pytest.mark.parametrize(("flags", "temperatures"), [("", [0.7, 0]), ("--temperature 1", [1, 1])])
def test_each_server_gets_its_own_key_and_each_record_its_own_fields(tmp_path, flags, temperatures):
    own = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"}
    records = [{"prompt": "a", "temperature": 0.7, **own}]
    records += [{"prompt": "b", "response_format": {"type": "json_object"}}]
    (prompts := tmp_path / "prompts.json").write_text(json.dumps(records))
    with recording_server() as (first, first_saw), recording_server() as (second, second_saw):
        line = f"bench a={first} b={second} --api-key hunter1 --server-api-key b=hunter2== {flags}"
        line += f" --prompts {prompts} --requests 2 --repeats 1 --out {tmp_path}"
        done = CliRunner().invoke(app, line.split())
    assert done.exit_code == 0
    assert {key for key, _ in first_saw} == {"Bearer hunter1"}
    assert {key for key, _ in second_saw} == {"Bearer hunter2=="}
    _, with_tools, with_format = (body for _, body in second_saw if body)
    assert [with_tools["temperature"], with_format["temperature"]] == temperatures
    assert own.items() <= with_tools.items()
    assert with_format["response_format"] == {"type": "json_object"}
    assert "tools" not in with_format
    saved = [(tmp_path / name).read_text() for name in ("results.json", "report.html")]
    assert "hunter" not in "".join([done.output, *saved])


def test_vllms_figures_for_each_request_need_no_metrics(tmp_path):
    drafts = {"num_spec_steps": 4, "num_accepted_draft_tokens": 6}
    last = {"usage": {"completion_tokens": 11}, "metrics": {"speculative_decoding": drafts}}
    with recording_server(ONE_TOKEN + f"data: {json.dumps(last)}\n\n".encode()) as (url, _):
        CliRunner().invoke(app, f"bench {url} --requests 2 --repeats 1 --out {tmp_path}".split())
    [run] = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert run["accepted_length"] == 2.5


@pytest.mark.parametrize("key", ["hunter2", "hunter2==", "b=hunter2", "a=hunter2\n"])
def test_a_key_for_no_known_server_is_refused_and_not_printed(key, tmp_path):
    line = ["bench", "a=localhost:1", "--out", str(tmp_path), "--server-api-key", key]
    error = str(CliRunner().invoke(app, line).exception)
    assert "takes NAME=KEY" in error
    assert "hunter2" not in error


def test_a_server_that_hangs_up_after_each_stream_fails_no_request():
    async def answer(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(re.search(rb"Content-Length: (\d+)", head)[1]))
        body = ONE_TOKEN
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        await reader.read(1)  # the client's hang-up, or the start of its next request
        writer.close()

    async def send():
        async with (
            await asyncio.start_server(answer, "127.0.0.1") as listener,
            open_client(None, 10) as client,
        ):
            url = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
            sender = Sender(ServerUnderTest(client, url, "model"), {}, lambda: None)
            await sender.run(read_prompts(OWN)[:4], Arrivals("concurrency", 1), 0)
        return [(timing.error, timing.tokens) for timing in sender.timings]

    assert asyncio.run(send()) == [("", 1)] * 4
