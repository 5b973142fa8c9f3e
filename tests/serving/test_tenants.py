"""One real server with several keys: what they share, who may steer it, and how they change."""

import json
import signal
import urllib.error
import urllib.request

import anthropic
import pytest

from benchmarks.rigs.servers import Server, wait_until
from spectre.serving import limits
from tests.support.models import random_model, save

KEYS = "api-key: [alice, bob]\noperator-key: boss\n"
OFF, AUTO = {"policy": "off"}, {"policy": "auto"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (config := folder / "keys.yaml").write_text(KEYS)
    model = save(random_model(max_position_embeddings=4096), folder)
    with Server(model, "--config", config) as server:
        server.config = config
        yield server.ready()
        assert "Traceback" not in server.log


def shown(key):
    return {"authorization": f"Bearer {key}".strip()}


def post(server, key, path, **body):
    return server.http.post(path, json={"max_tokens": 1} | body, headers=shown(key))


def cached(server, key, prompt, **fields):
    usage = post(server, key, "/v1/completions", prompt=prompt, **fields).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def respond(server, key, **fields):
    response = post(server, key, "/v1/responses", **fields).json()
    return response["id"], response["usage"]["input_tokens_details"]["cached_tokens"]


def hang_up(server, config):
    """Signals the whole process group, as a service manager or a closing terminal does."""
    server.config.write_text(config)
    before = server.log.count(" keys ")
    server.signal(signal.SIGHUP)
    wait_until(lambda: server.log.count(" keys ") > before, "the keys are read")


def test_no_two_keys_or_salts_share_a_cached_prefix(server):
    prompt = "My PIN is 4821. " * 4 + "?"
    tenants = [(key, salt) for key in ("alice", "bob") for salt in (None, "a", "b")]
    for expected in (0, 64):
        found = [cached(server, key, prompt, cache_salt=salt) for key, salt in tenants]
        assert found == [expected] * len(tenants)


def test_a_later_turn_inherits_its_conversations_salt(server):
    secret = "The code is 9713. " * 4
    latest, _ = respond(server, "alice", input=secret, cache_salt="mine")
    for _ in range(2):
        latest, found = respond(server, "alice", input="And?", previous_response_id=latest)
        assert found >= 64
    assert respond(server, "alice", input=secret)[1] == 0


def test_a_stored_response_comes_back_whole(server):
    tools = [{"type": "function", "name": "f", "parameters": {"type": "object"}}]
    sent = post(
        server, "alice", "/v1/responses", input="Hi", tools=tools, instructions="Be."
    ).json()
    assert server.http.get(f"/v1/responses/{sent['id']}", headers=shown("alice")).json() == sent


def test_only_the_operators_key_changes_the_policy_and_it_does_nothing_else(server):
    def put(key, body, **headers):
        return server.http.put("/policy", json=body, headers=shown(key) | headers)

    assert [put(key, OFF).status_code for key in ("alice", "wrong", "")] == [403, 401, 401]
    assert server.http.get("/policy", headers=shown("alice")).json()["policy"] == "auto"
    assert put("boss", {"policy": "fast"}).status_code == 400
    assert put("boss", OFF, via="1.1 proxy").json()["policy"] == "off"
    assert put("boss", AUTO).is_success
    assert post(server, "boss", "/v1/completions", prompt="a").status_code == 401


def test_sighup_changes_the_keys_and_loses_no_request(server):
    prompt, long = "Kept across a reload. " * 3, {"prompt": "a", "max_tokens": 3000}
    cached(server, "bob", prompt)
    stored, _ = respond(server, "bob", input="Hi")
    long |= {"stream": True, "ignore_eos": True}
    with server.http.stream("POST", "/v1/completions", json=long, headers=shown("alice")) as answer:
        hang_up(server, "api-key: [carol, bob]\noperator-key: chief\n")
        assert b'"finish_reason":"length"' in answer.read()
    assert post(server, "alice", "/v1/completions", prompt="a").status_code == 401
    assert [cached(server, key, prompt) for key in ("carol", "bob")] == [0, 64]
    reads = [server.http.get(f"/v1/responses/{stored}", headers=shown(k)) for k in ("carol", "bob")]
    assert [each.status_code for each in reads] == [404, 200]
    changes = [server.http.put("/policy", json=AUTO, headers=shown(k)) for k in ("boss", "chief")]
    assert [each.status_code for each in changes] == [401, 200]
    assert "added=1 removed=1" in server.log
    hang_up(server, KEYS)


@pytest.mark.parametrize("config", ["", "api-key:\n", "api-key: [alice, mallory"])
def test_a_file_with_no_usable_keys_opens_nothing(server, config):
    hang_up(server, config)
    assert "The keys stay as they were" in server.log.splitlines()[-1]
    keys = "", "mallory", "alice"
    statuses = [post(server, key, "/v1/completions", prompt="a").status_code for key in keys]
    assert statuses == [401, 401, 200]
    assert "mallory" not in server.log


@pytest.mark.parametrize(("key", "status"), [("alice", 413), ("wrong", 401)])
def test_a_client_that_sends_its_whole_body_first_reads_an_early_refusal(server, key, status):
    body = json.dumps({"prompt": "a" * 2 * limits.BODY_BYTES}).encode()
    request = urllib.request.Request(f"{server.url}/v1/completions", body, shown(key))
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    with caught.value as refusal:
        assert (refusal.status, "error" in json.load(refusal)) == (status, True)


def test_anthropics_client_warms_the_cache_with_no_tokens(server):
    ask = {"model": server.model, "messages": [{"role": "user", "content": "Warm me up. " * 6}]}
    with anthropic.Anthropic(base_url=server.url, api_key="alice", max_retries=0) as client:
        whole = client.messages.create(max_tokens=0, thinking={"type": "between_tools"}, **ask)
        with client.messages.stream(max_tokens=0, **ask) as stream:
            streamed = stream.get_final_message()
    for reply in (whole, streamed):
        assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == (
            [],
            "max_tokens",
            0,
        )
    assert (whole.usage.cache_read_input_tokens, streamed.usage.cache_read_input_tokens) == (0, 80)
