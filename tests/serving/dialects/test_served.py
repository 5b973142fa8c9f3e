"""The openai and anthropic packages against one real server that speculates."""

import json
import re
import socket

import anthropic
import httpx
import openai
import pytest
from anthropic.types import ErrorResponse

from benchmarks.rigs.servers import wait_until
from spectre.serving import limits
from tests.support import reciter
from tests.support.conversations import (
    ANTHROPIC_TOOL,
    CONVERSATIONS,
    EXPECTED,
    Place,
    anthropic_client,
    openai_client,
    user,
)
from tests.support.reciter import GREETING, KEYS, NAME, QUESTION, WINDOW

ASK = {"model": NAME, "messages": [user(QUESTION)]}
BODIES = {"/v1/responses": {"input": QUESTION}, "/v1/messages": ASK}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = reciter.save_reciter(tmp_path_factory.mktemp("reciter"))
    with reciter.reciting_server(model, drafts=True) as server:
        yield server
        assert not re.search(f"Oslo|{KEYS[0]}", server.log)


@pytest.mark.parametrize("way", CONVERSATIONS)
def test_three_turns_with_a_call(server, way):
    before = server.metric("spec_decode_num_accepted_tokens_total")
    assert CONVERSATIONS[way](server) == EXPECTED
    assert server.metric("spec_decode_num_accepted_tokens_total") > before


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # openai warns of its own `parsed`
def test_a_parsed_answer_can_be_sent_back_in_each_dialect(server):
    gpt, claude = openai_client(server), anthropic_client(server)
    message = gpt.chat.completions.parse(**ASK, response_format=Place).choices[0].message
    response = gpt.responses.parse(model=NAME, input=QUESTION, text_format=Place)
    assert message.parsed == response.output_parsed == Place(city="Oslo")
    again = gpt.chat.completions.create(model=NAME, messages=[message, user("Hi")])
    assert again.choices[0].message.content == GREETING
    items = [*(item.model_dump(warnings=False) for item in response.output), user("Hi")]
    assert gpt.responses.create(model=NAME, input=items).output_text == GREETING
    config = {"format": {"type": "json_schema", "schema": reciter.CITY}}
    [block] = claude.messages.create(**ASK, max_tokens=50, output_config=config).content
    assert json.loads(block.text) == {"city": "Oslo"}


def test_a_choice_and_a_regex_hold_while_speculating(server):
    def answer(**wanted):
        fields = ASK | {"structured_outputs": wanted, "reasoning_effort": "none", "seed": 1}
        choice = server.http.post("/v1/chat/completions", json=fields).json()["choices"][0]
        return choice["message"]["content"]

    assert answer(choice=["yes", "no"]) in ("yes", "no")
    assert re.fullmatch(r"Hello \d{3}", answer(regex=r"Hello \d{3}"))


def test_the_model_thinks_when_each_dialect_asks_it_to(server):
    respond, create = (
        openai_client(server).responses.create,
        anthropic_client(server).messages.create,
    )

    def kinds(blocks):
        return [block.type for block in blocks]

    assert kinds(respond(input="Hi").output) == ["reasoning", "message"]
    assert kinds(respond(input="Hi", reasoning={"effort": "none"}).output) == ["message"]
    assert kinds(create(**ASK, max_tokens=9).content) == ["text"]
    thinking = {"type": "enabled", "budget_tokens": 1024}
    assert kinds(create(**ASK, max_tokens=9, thinking=thinking).content) == ["thinking", "text"]


def test_a_stored_response_is_only_for_its_own_key_and_until_it_is_deleted(server):
    own, other = (openai_client(server, key).responses for key in KEYS)
    response, unstored = own.create(input="Hi"), own.create(input="Hi", store=False)
    assert own.retrieve(response.id) == response
    reference = [{"type": "item_reference", "id": response.output[-1].id}, user("Hi")]
    assert own.create(input=reference).output_text == GREETING
    for refused in (
        lambda: other.retrieve(response.id),
        lambda: other.delete(response.id),
        lambda: other.create(input="Hi", previous_response_id=response.id),
        lambda: other.create(input=reference),
        lambda: own.create(input="Hi", previous_response_id=unstored.id),
    ):
        with pytest.raises(openai.NotFoundError, match="no such response"):
            refused()
    assert server.http.delete(f"/v1/responses/{response.id}").json()["deleted"]
    with pytest.raises(openai.NotFoundError):
        own.retrieve(response.id)


def test_counts_are_those_of_the_prompts_that_run(server):
    messages, responses = anthropic_client(server).messages, openai_client(server).responses
    fields = ASK | {"system": "Be.", "tools": [ANTHROPIC_TOOL]}
    usage = messages.create(**fields, max_tokens=1).usage
    counted = messages.count_tokens(**fields).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens
    later = {"input": "Hi", "previous_response_id": responses.create(input=QUESTION).id}
    counted = responses.input_tokens.count(**later).input_tokens
    assert counted == responses.create(**later).usage.input_tokens


def test_an_agents_next_request_finds_its_prefix_in_the_cache(server):
    def cached(line, **fields):
        texts = f"x-anthropic-billing-header: cch={line};", "Be brief. " * 50
        system = [{"type": "text", "text": text} for text in texts]
        usage = server.http.post("/v1/messages", json=ASK | {"system": system} | fields).json()[
            "usage"
        ]
        return usage["cache_read_input_tokens"]

    assert cached("1a") == 0
    assert cached("2b") >= 144
    assert cached("3c", cache_salt="another") == 0


def test_a_prompt_past_the_window_is_counted_but_refused_in_each_dialects_words(server):
    text, messages = "1" * WINDOW, anthropic_client(server).messages
    tokens = messages.count_tokens(model=NAME, messages=[user(text)]).input_tokens
    words = f"prompt is too long: {tokens} tokens > {WINDOW - 1} maximum"
    with pytest.raises(anthropic.BadRequestError, match=words):
        messages.create(model=NAME, messages=[user(text)], max_tokens=9, stream=True)
    error = server.http.post("/v1/responses", json={"input": text}).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")


@pytest.mark.parametrize(
    ("path", "request_fields", "status", "kind"),
    [
        ("/v1/messages", {"headers": {"x-api-key": "wrong"}}, 401, "authentication_error"),
        ("/v1/messages", {"content": b"{"}, 400, "invalid_request_error"),
        ("/v1/messages", {"json": ASK | {"model": "other"}}, 404, "not_found_error"),
        ("/v1/messages", {"content": b" " * (limits.BODY_BYTES + 1)}, 413, "invalid_request_error"),
        ("/v1/messages/count_tokens", {"json": {}}, 400, "invalid_request_error"),
        ("/v1/messages/batches", {}, 404, "not_found_error"),
    ],
    ids=["key", "JSON", "model", "size", "count", "route"],
)
def test_an_error_has_anthropics_shape_on_its_routes(server, path, request_fields, status, kind):
    request_fields = {"headers": {"x-api-key": KEYS[1]}} | request_fields
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        response = client.post(path, **request_fields)
    error = ErrorResponse.model_validate(response.json()).error
    assert (response.status_code, error.type) == (status, kind)
    assert response.headers["request-id"] == response.headers["x-request-id"]


def connect(server):
    return socket.create_connection(("127.0.0.1", server.http.base_url.port))


def test_even_headers_that_are_too_long_get_anthropics_shape(server):
    with connect(server) as connection:
        connection.sendall(b"POST /v1/messages HTTP/1.1\r\nx: ".ljust(limits.HEAD_BYTES, b"a"))
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert b" 431 " in head
    assert "headers are over" in ErrorResponse.model_validate_json(body).error.message


@pytest.mark.parametrize("path", BODIES)
def test_a_client_that_leaves_is_aborted_counted_and_logged(server, path):
    before = server.metric("request_success_total", finished_reason="abort")
    body = json.dumps(BODIES[path] | {"ignore_eos": True, "stream": True})
    head = f"x-api-key: {KEYS[0]}\r\nhost: x\r\ncontent-length: {len(body)}"
    with connect(server) as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        assert b" 200 " in connection.recv(100)
    wait_until(lambda: re.search(f"route={path} .* finish=abort", server.log), "it is logged")
    wait_until(lambda: not server.metric("num_requests_running"), "the engine has dropped it")
    assert server.metric("request_success_total", finished_reason="abort") == before + 1


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/v1/embeddings", "`vllm serve`"),
        ("/v1/audio/speech", "only text"),
        ("/v1/batches", "spectre run-batch"),
        ("/chat/completions", "base URL with /v1"),
        ("/v1/v1/messages", "leave it out of the base URL"),
        ("/v1/responses/compact", "for a summary"),
        ("/v1/responses/resp_1/cancel", "Close a request's connection"),
        ("/nowhere", "/v1/chat/completions"),
    ],
)
def test_a_missing_route_says_what_to_use(server, path, advice):
    response = server.http.post(path, json={})
    assert response.status_code == 404
    assert advice in response.json()["error"]["message"]


def test_ping_is_health_and_needs_no_key(server):
    for method in ("GET", "POST"):
        assert (
            server.http.request(method, "/ping", headers={"authorization": ""}).status_code == 200
        )


def test_a_prewarmed_prompt_is_cached_and_not_answered(server):
    respond, prompt = openai_client(server).responses.create, "Warm this up. " * 20
    warmed = respond(input=prompt, prompt_cache_options={"prewarm": True})
    assert (warmed.status, warmed.output, warmed.usage.output_tokens) == ("completed", [], 0)
    assert respond(input=prompt).usage.input_tokens_details.cached_tokens >= 64


def test_a_budget_leaves_the_answer_alone_once_the_model_has_closed_its_thought(server):
    # Here the tags are plain text, and the closer is the end of a longer token.
    fields = {"max_tokens": 50, "thinking": {"type": "enabled", "budget_tokens": 0}}
    thought, answer = anthropic_client(server).messages.create(**ASK, **fields).content
    assert (thought.thinking, answer.text) == (reciter.thought_before("greeting"), GREETING)
