"""One real speculating server with a tiny model, set up as an operator would set it up."""

import json
import os
import re
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import openai
import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from schemathesis.checks import not_a_server_error

import spectre
from benchmarks.rigs.servers import Server, wait_until
from spectre.serving import limits
from tests.support.models import save
from tests.support.taught import SLOW_SCHEMA, TOOLS, taught_model, tokenizer_for

NAME, QUEUE = 'tiny "one"', 4
CONFIG = f"""
served-model-name: ['{NAME}', alias]
max-num-seqs: 2
max-num-queued-reqs: {QUEUE}
max-num-queued-tokens: 1000
metrics-prefix: vllm
log-format: json
policy: ordinary
num-speculative-tokens: 16
"""
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = save(taught_model(), folder, tokenizer_for("qwen"))
    (config := folder / "spectre.yaml").write_text(CONFIG)
    env = {"SPECTRE_API_KEY": "new-key,old-key"}
    with Server(model, "--config", config, "--draft-model", model, env=env) as server:
        server.model, server.prefix = NAME, "vllm"
        yield server.connected()
        assert "Traceback" not in server.log


def complete(server, headers=None, **fields):
    fields = {"prompt": "a", "max_tokens": 2} | fields
    return server.http.post("/v1/completions", json=fields, headers=headers)


def unread(server, fields):
    """A request whose answer no one reads."""
    body, connection = json.dumps(fields), socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", server.http.base_url.port))
    head = f"Host: x\r\nAuthorization: Bearer new-key\r\nContent-Length: {len(body)}"
    connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    return connection


def load(server):
    return server.metric("num_requests_running") + server.metric("num_requests_waiting")


def test_the_openai_client_puts_streamed_reasoning_and_calls_together(server):
    def summary(choice):
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
        return message.reasoning, message.content, calls, choice.finish_reason

    options = {"messages": [{"role": "user", "content": "both"}], "tools": TOOLS, "temperature": 0}
    whole = server.client.chat.completions.create(model="alias", **options)
    calls = [("add", '{"x": 1}'), ("say", '{"it": "}é\\""}')]
    assert summary(whole.choices[0]) == ("Hm.", "On it.", calls, "tool_calls")
    assert whole.usage.completion_tokens_details.reasoning_tokens == 7
    with server.client.chat.completions.stream(model="alias", **options) as stream:
        assert summary(stream.get_final_completion().choices[0]) == summary(whole.choices[0])


def test_the_key_guards_every_route_but_health_and_metrics(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for method, path in [*routes, ("get", "/openapi.json"), ("get", "/health/x")]:
            expected = 200 if path in ("/health", "/metrics") else 401
            for shown in ("", "Bearer", "Bearer new-ke", "Basic new-key", b"Bearer \xff"):
                response = stranger.request(method, path, headers={"authorization": shown})
                assert response.status_code == expected
    assert complete(server, {"authorization": "bearer old-key"}).is_success
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()


def test_no_site_may_call_the_server_by_default(server):
    site = {"origin": "https://chat.example"}
    preflight = httpx.options(
        f"{server.url}/v1/completions",
        headers=site | {"access-control-request-method": "POST"},
        trust_env=False,
    )
    assert (preflight.status_code, preflight.text) == (400, "Disallowed CORS origin")
    assert "access-control-allow-origin" not in complete(server, site).headers


def test_the_model_goes_by_its_served_names(server):
    assert [model.id for model in server.client.models.list()] == [NAME, "alias"]
    assert server.client.models.retrieve("alias").id == "alias"
    assert [complete(server, model=m).json()["model"] for m in (None, "alias")] == [NAME, "alias"]
    assert complete(server, model="tiny").status_code == 404
    assert server.http.get("/version").json() == {"version": spectre.__version__}


def test_the_log_has_request_ids_and_no_users_text(server):
    answer = complete(server, {"x-request-id": "call-7"}, prompt="secret", ignore_eos=True)
    assert (answer.headers["x-request-id"], answer.json()["id"]) == ("call-7", "cmpl-call-7")
    complete(server, secret=1)
    last = server.http.get("/secret?secret", headers={"x-request-id": 'a "secret"'})
    wait_until(lambda: last.headers["x-request-id"] in server.log, "it is logged")
    lines = {line.get("request_id"): line for line in map(json.loads, server.log.splitlines())}
    expected = {"status": 200, "route": "/v1/completions", "prompt_tokens": 6, "finish": "length"}
    assert lines["call-7"].items() >= expected.items()
    assert not re.search("secret|new-key", server.log)


def test_metrics_have_vllms_names_and_all_that_the_dashboard_asks_for(server):
    times = ["e2e_request_latency", "time_to_first_token", "request_time_per_output_token"]
    times += [f"request_{phase}_time" for phase in ("queue", "prefill", "decode", "inference")]
    growth = {f"{name}_seconds_count": 2 for name in times}
    growth |= {"request_generation_tokens_sum": 60, "request_prompt_tokens_sum": 6}
    growth |= {"request_params_n_sum": 2, "request_success_total": 2}
    before = {name: server.metric(name) for name in growth}
    complete(server, prompt="abc", n=2, max_tokens=30, ignore_eos=True)
    assert {name: server.metric(name) - before[name] for name in growth} == growth
    total = {name: server.metric(f"{name}_seconds_sum") for name in times}
    assert (
        total["e2e_request_latency"]
        > total["request_inference_time"]
        > total["request_decode_time"]
        > 0
    )
    assert server.metric("inter_token_latency_seconds_count") > 0

    families = list(text_string_to_metric_families(server.http.get("/metrics").text))
    samples = [sample for family in families for sample in family.samples]
    assert {(s.name[:5], s.labels["model_name"]) for s in samples} == {("vllm:", NAME)}
    dashboard = (Path(__file__).parents[2] / "dashboards" / "speculation.json").read_text()
    asked = {f"vllm:{name}" for name in re.findall(r"\$\{prefix\}:(\w+)", dashboard)}
    assert json.loads(dashboard)["panels"]
    # With this policy and no peers, some have no sample.
    declared = {each.name + "_total" * (each.type == "counter") for each in families}
    assert set() < asked <= declared | {sample.name for sample in samples}
    labels = {sample.name: {"instance", *sample.labels} for sample in samples}
    for grouped, name in re.findall(r"by \((.*?)\) \((?:rate\()?\$\{prefix\}:(\w+)", dashboard):
        if known := labels.get(f"vllm:{name}"):
            assert set(grouped.split(", ")) <= known


def test_an_aborted_request_is_no_finished_answer(server):
    names = ["e2e_request_latency_seconds", "request_generation_tokens", "request_params_n"]
    names = [f"{name}_count" for name in (*names, "request_max_num_generation_tokens")]

    def counts():
        return [server.metric(name) for name in names], ended("stop") + ended("length")

    def ended(reason):
        return server.metric("request_success_total", finished_reason=reason)

    before, aborted = counts(), ended("abort")
    with unread(server, ENDLESS):
        wait_until(lambda: load(server) == 1, "it runs")
    wait_until(lambda: ended("abort") == aborted + 1 and not load(server), "it has left")
    assert counts() == before


def test_choices_share_the_scores_of_their_prompt(server):
    fields = {"prompt": "echo " * 10, "echo": True, "logprobs": 2, "max_tokens": 0}
    [alone] = complete(server, **fields).json()["choices"]
    before = server.metric("prefix_cache_hits_total")
    choices = complete(server, n=3, **fields).json()["choices"]
    assert choices == [alone | {"index": index} for index in range(3)]
    assert server.metric("prefix_cache_hits_total") - before == 2 * 48  # whole pages of 16


def test_a_slow_schema_holds_up_no_one_even_after_its_client_has_left(server):
    def formatted(schema):
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}

    known, new = formatted({"const": 1}), formatted({"const": 2})
    assert complete(server, **known).is_success
    [worker] = [each for each in server.processes() if "schema_worker" in each.cmdline()[-1]]
    worker.suspend()  # the next new schema goes to it, and so stays under trial
    with unread(server, {"prompt": "a", **formatted(SLOW_SCHEMA)}):
        stdin = os.open(f"/proc/{worker.pid}/fd/0", os.O_RDONLY)
        assert select.select([stdin], [], [], 60)[0]
        os.close(stdin)
        assert complete(server, **known).is_success
    assert complete(server, **new).json()["choices"][0]["text"] == "2"
    worker.resume()
    wait_until(lambda: not worker.is_running(), "its time is up")
    assert "too large to compile" in complete(server, **formatted(SLOW_SCHEMA)).text


def filled(server, requests):
    """Each is a call of its own, since a call with several choices would give up a place."""
    stack = ExitStack()
    for _ in range(requests):
        stack.enter_context(unread(server, ENDLESS))
    return stack


def test_a_full_queue_refuses_and_finishes_what_it_took(server):
    with ThreadPoolExecutor() as pool, filled(server, QUEUE - 1):
        wait_until(lambda: load(server) == QUEUE - 1, "they are in")
        assert complete(server, n=2).status_code == 429
        assert complete(server, n=QUEUE + 1).status_code == 400  # trying again would not help
        waiting = pool.submit(complete, server)
        wait_until(lambda: load(server) == QUEUE, "the last place is taken")
        refused = complete(server)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert server.http.get("/health").is_success
    assert waiting.result().is_success


def test_too_many_waiting_prompt_tokens_are_refused(server):
    with filled(server, 2):
        wait_until(lambda: load(server) == 2, "they run")
        with unread(server, {"prompt": "a" * 1000}):
            wait_until(lambda: load(server) == 3, "it waits")
            assert "1000 prompt tokens are waiting" in complete(server).text
        wait_until(lambda: load(server) == 2, "it has left")
    assert complete(server).is_success


def test_a_reader_that_stalls_holds_up_no_one(server):
    # Megabytes, which is more than the sockets between can hold.
    scored = {"prompt": "a" * 3000, "echo": True, "logprobs": 20, "n": QUEUE, "stream": True}
    before = server.metric("generation_tokens_total")
    with unread(server, scored | {"max_tokens": 5, "ignore_eos": True}):
        wait_until(lambda: server.metric("generation_tokens_total") == before + 20, "it is done")
        assert complete(server, n=QUEUE).is_success


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def test_limits_hold_at_their_stated_values(server):
    def chat(**fields):
        body = {"messages": [{"role": "user", "content": '\\"[{' * 200}], "max_tokens": 1} | fields
        response = server.http.post("/v1/chat/completions", json=body)
        return response.is_success or response.json()["error"]["message"]

    assert chat(chat_template_kwargs={"a": nested(limits.DEPTH - 2)}) is True
    assert "nests over 100" in chat(chat_template_kwargs={"a": nested(limits.DEPTH - 1)})
    assert "arrays and objects" in chat(chat_template_kwargs={"a": [[]] * limits.CONTAINERS})
    assert chat(stop=["x" * limits.STOP_LENGTH] * limits.STOPS) is True
    assert "over 4096 entries" in chat(logit_bias=dict.fromkeys(range(limits.BIASES + 1), 0))
    long = {"type": "function", "function": {"name": "f", "description": "x" * limits.TOOL_BYTES}}
    assert "tools: together" in chat(tools=[long])
    assert "1024 prompts" in complete(server, prompt=["a"] * (limits.CHOICES + 1)).text
    assert "times n is over 1024" in complete(server, prompt=["a"] * 9, n=limits.N).text
    assert (
        "(1 + logprobs)" in complete(server, prompt="a" * 4000, n=99, echo=True, logprobs=20).text
    )
    chunks = (b" " * (1 << 20) for _ in range(9))  # with no length declared
    assert server.http.post("/v1/completions", content=chunks).status_code == 413


def test_schemathesis_finds_no_server_error(server):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json", headers=server.headers)
    posts = [each.ok() for each in schema.get_all_operations() if each.ok().method == "post"]
    answered = set()

    def check(case, rng):
        if isinstance(case.body, dict) and rng.random() < 0.7:
            # With every field at random, hardly a request would reach the engine.
            kept = {
                "prompt",
                "messages",
                "tokens",
                *rng.sample(sorted(case.body), len(case.body) // 4),
            }
            case.body = {key: value for key, value in case.body.items() if key in kept}
            for message in case.body.get("messages") or ():
                message.update(content=message.get("content") or "", role="assistant")
            if "responses" in case.path:
                case.body["input"] = case.body.get("input") or "Hi"
            elif "messages" in case.body:
                case.body["messages"] = case.body["messages"] or [{"role": "user", "content": "Hi"}]
        if isinstance(case.body, dict) and case.path.startswith("/v1/"):
            case.body |= {"max_tokens": 4, "max_completion_tokens": None, "max_output_tokens": None}
        response = case.call_and_validate(headers=server.headers, checks=[not_a_server_error])
        if response.status_code == 200:
            answered.add(case.path)

    # Each route gets its own examples, because a random choice among them can starve one.
    for operation in posts:
        settings(max_examples=30)(given(operation.as_strategy(), st.randoms())(check))()
    assert answered == {operation.path for operation in posts} >= {"/v1/chat/completions"}
