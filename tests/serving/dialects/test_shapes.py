"""From tokens to the responses of the two dialects of blocks, checked by their packages' types."""

import itertools
import json
import re

import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from spectre.engine.commands import Output, Ready, Start
from spectre.serving.dialects import thoughts
from spectre.serving.dialects.prompts import Prompter
from spectre.serving.dialects.schemas import MessagesRequest, ResponsesRequest
from spectre.serving.dialects.shapes.custom_input import CustomInput
from spectre.serving.dialects.shapes.messages import MessagesWriter
from spectre.serving.dialects.shapes.responses import ResponsesWriter
from spectre.serving.dialects.store import ResponseStore
from spectre.serving.errors import ApiError
from spectre.serving.generation.calls.formats import QWEN
from spectre.serving.generation.calls.parser import CallParser
from spectre.serving.generation.neutral import Function
from spectre.serving.generation.transcript import transcripts_of
from spectre.settings import Settings
from tests.support.models import EOS, VOCAB, checkpoint_of
from tests.support.taught import ADD, tokenizer_for

TOKENIZER, WINDOW = tokenizer_for("qwen"), 512
PATCH = '<tool_call>{"name": "ns.patch", "arguments": {"input": "a\\n\\ud83c\\udf0d"}}</tool_call>'
ALL_KINDS = f"<think>\nHm é.\n</think>\n\nOn it.\n{ADD}\nAnd\n{PATCH}"
NAMESPACE = {"type": "namespace", "name": "ns", "tools": [{"type": "custom", "name": "patch"}]}
BODIES = {
    ResponsesRequest: {"input": "Hi", "tools": [{"type": "function", "name": "add"}, NAMESPACE]},
    MessagesRequest: {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"name": name, "input_schema": {}} for name in ("add", "ns.patch")],
        "thinking": {"type": "adaptive"},
    },
}
RESPONSE_EVENT, MESSAGE_EVENT = TypeAdapter(ResponseStreamEvent), TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(scope="module")
def write(model):
    checkpoint = checkpoint_of(model, tokenizer=TOKENIZER)
    prompter = Prompter(Settings("tiny"), checkpoint, Ready(WINDOW, VOCAB))

    def write(dialect, text, finish="stop", step=None, **fields):
        """The whole response, or with a `step` the events for so many tokens at a time."""
        body = dialect.model_validate(BODIES[dialect] | fields | {"stream": step is not None})
        prepared = prompter.prepare(body, itertools.count().__next__)
        if dialect is MessagesRequest:
            writer = MessagesWriter(body, prepared, "tiny", "1")
        else:
            writer = ResponsesWriter(body, prepared, "tiny", ResponseStore(1 << 20), [])
        (transcripts, usage), sent = transcripts_of(prepared), b""
        tokens, transcript = TOKENIZER.encode(text) + [EOS] * (finish == "stop"), transcripts[0]
        size, failure = step or len(tokens), isinstance(finish, ApiError) and finish
        for at in range(0, len(tokens), size):
            ending = finish if at + size >= len(tokens) and not failure else None
            start = None if at else Start(0, cached=2)
            transcript.add(Output(0, tokens[at : at + size], 0, ending, start=start))
            sent += writer.write(transcript, transcript.take())
            if transcript.finish:
                break
        sent += writer.fail(failure) if failure else writer.end(usage)
        if step is None:
            return json.loads(sent)
        named = re.findall(r"event: (.*)\ndata: (.*)\n\n", sent.decode())
        assert all(json.loads(data)["type"] == name for name, data in named)
        return [json.loads(data) for _, data in named]

    return write


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]


def item_text(item):
    if "content" in item:
        return item["content"][0]["text"]
    return item["arguments"] if item["type"] == "function_call" else item["input"]


def test_a_response_has_its_items_in_the_order_in_which_they_were_written(write):
    whole = write(ResponsesRequest, ALL_KINDS, include=["reasoning.encrypted_content"])
    response = Response.model_validate(whole)
    assert [(item["type"], item_text(item)) for item in whole["output"]] == [
        ("reasoning", "Hm é."),
        ("message", "On it."),
        ("function_call", '{"x": 1}'),
        ("message", "\nAnd"),
        ("custom_tool_call", "a\n🌍"),
    ]
    assert thoughts.unpack(response.output[0].encrypted_content) == "Hm é."
    assert (response.output[-1].namespace, response.output[-1].name) == ("ns", "patch")
    usage = response.usage
    assert (response.status, usage.output_tokens) == (
        "completed",
        len(TOKENIZER.encode(ALL_KINDS)) + 1,
    )
    assert (
        usage.input_tokens_details.cached_tokens,
        usage.output_tokens_details.reasoning_tokens,
    ) == (2, 10)


@pytest.mark.parametrize("step", [1, 7, 1000])
def test_a_streamed_response_adds_up_to_the_whole_one(write, step):
    events, whole = (
        write(ResponsesRequest, ALL_KINDS, step=step),
        write(ResponsesRequest, ALL_KINDS),
    )
    numbers = [RESPONSE_EVENT.validate_python(event).sequence_number for event in events]
    assert numbers == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert without_ids(output) == without_ids(whole["output"])
    for index, item in enumerate(output):
        own = [event for event in events if event.get("output_index") == index]
        assert "".join(event.get("delta", "") for event in own) == item_text(item)
        assert (own[0]["item"]["status"], own[-1]["item"]) == ("in_progress", item)
        assert {event["item_id"] for event in own[1:-1]} == {item["id"]}
    kinds = [kind for kind, _ in itertools.groupby(event["type"][9:] for event in events)]
    text = (
        "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done"
    )
    call = "output_item.added {0}.delta {0}.done output_item.done"
    expected = ["created in_progress", text.format("reasoning_text"), text.format("output_text")]
    expected += [call.format("function_call_arguments"), text.format("output_text")]
    expected += [call.format("custom_tool_call_input"), "completed"]
    assert kinds == " ".join(expected).split()


def test_a_response_that_is_cut_short_says_which_item_was(write):
    last = write(ResponsesRequest, f"On it.{ADD[:-16]}", "length", step=1)[-1]
    response = RESPONSE_EVENT.validate_python(last).response
    assert last["type"] == "response.incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    assert [item.status for item in response.output] == ["completed", "incomplete"]


def test_an_empty_answer_is_still_a_message(write):
    output = write(ResponsesRequest, "<think>Hm.</think>")["output"]
    assert [(item["type"], item_text(item)) for item in output[1:]] == [("message", "")]


def test_a_stream_that_fails_ends_with_its_dialects_error(write):
    failure = ApiError("The engine has stopped", status=503)
    error, failed = map(
        RESPONSE_EVENT.validate_python, write(ResponsesRequest, "So", failure, 1)[-2:]
    )
    assert error.message == failed.response.error.message == str(failure)
    assert (failed.type, failed.response.error.code) == ("response.failed", "server_error")
    problem = ErrorResponse.model_validate(write(MessagesRequest, "So", failure, 1)[-1]).error
    assert (problem.type, problem.message) == ("api_error", str(failure))


@pytest.mark.parametrize("step", [1, 7, 1000])
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_streamed_message_adds_up_to_the_whole_one(write, step, display):
    thinking = {"type": "adaptive", "display": display}
    whole = write(MessagesRequest, ALL_KINDS, thinking=thinking)
    thought, *others = Message.model_validate(whole).content
    shown_and_hidden = thought.thinking, thoughts.unpack(thought.signature)
    assert shown_and_hidden == (("", "Hm é.") if display == "omitted" else ("Hm é.", ""))
    contents = [block.text if block.type == "text" else block.input for block in others]
    assert contents == ["On it.", {"x": 1}, "\nAnd", {"input": "a\n🌍"}]

    events = write(MessagesRequest, ALL_KINDS, step=step, thinking=thinking)
    kinds = [MESSAGE_EVENT.validate_python(event).type for event in events]
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    expected = ["message_start", *block * 5, "message_delta", "message_stop"]
    assert [kind for kind, _ in itertools.groupby(kinds)] == expected
    blocks = [event["content_block"] for event in events if "content_block" in event]
    for event in (event for event in events if event["type"] == "content_block_delta"):
        [(field, text)] = (each for each in event["delta"].items() if each[0] != "type")
        blocks[event["index"]][field] = blocks[event["index"]].get(field, "") + text
    for call in (each for each in blocks if each["type"] == "tool_use"):
        call["input"] = json.loads(call.pop("partial_json"))
    assert without_ids(blocks) == without_ids(whole["content"])
    assert events[-2]["usage"] == whole["usage"]
    assert (whole["usage"]["input_tokens"], whole["usage"]["cache_read_input_tokens"]) == (3, 2)


@pytest.mark.parametrize(
    ("text", "finish", "fields", "expected"),
    [
        ("Yes", "stop", {}, ("end_turn", None)),
        (ADD, "stop", {}, ("tool_use", None)),
        ("Yes", "length", {"max_tokens": 3}, ("max_tokens", None)),
        ("Yes", "length", {"max_tokens": WINDOW}, ("model_context_window_exceeded", None)),
        ("Yes, no", "length", {"stop_sequences": ["no", ", "]}, ("stop_sequence", ", ")),
        ("Yes</s>", "length", {"stop_sequences": ["s</s>"]}, ("stop_sequence", "s</s>")),
    ],
)
def test_a_message_says_why_it_ended(write, text, finish, fields, expected):
    message = Message.model_validate(write(MessagesRequest, text, finish, **fields))
    assert (message.stop_reason, message.stop_sequence) == expected
    delta = write(MessagesRequest, text, finish, step=1, **fields)[-2]["delta"]
    assert (delta["stop_reason"], delta["stop_sequence"]) == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [('{"x": 1, "y": "cut', {"x": 1}), ("{x: 1}}", {"x": 1}), ("{x}}", {})],
)
def test_a_tools_input_is_an_object_whatever_the_model_wrote(write, arguments, expected):
    text = f'<tool_call>{{"name": "add", "arguments": {arguments}'
    [block] = Message.model_validate(write(MessagesRequest, text, "length")).content
    assert block.input == expected


def custom_text(chunks):
    """The chunks are what the model writes as the arguments, up to its limit of tokens."""
    schema = {"type": "object", "properties": {"input": {"type": "string"}}}
    parser = CallParser(QWEN, [Function("patch", parameters=schema)], parallel=True, exact=False)
    decoder, text = CustomInput(), ""
    for chunk in [QWEN.opener + QWEN.head("patch"), *chunks]:
        parser.add(chunk)
        text += "".join(decoder.add("".join(part.arguments)) for part in parser.take())
    return text + decoder.flush()


@given(st.text(), st.booleans())
def test_any_custom_input_survives_however_it_is_cut_up(text, escaped):
    arguments = json.dumps({"input": text}, ensure_ascii=escaped)
    assert custom_text([arguments]) == custom_text(arguments) == text


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (r'{"input": "\d \ud83c \u12"}', r"\d \ud83c \u12"),
        ('{"input": "cut\\', "cut"),
        ('{"input": "a", "more": "b"}', "a"),
        ('{"why": "b", "input": "a"}', "a"),
        (json.dumps({"patch": "a" * 300}), "a" * 300),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
    ],
    ids=range(6),
)
def test_a_custom_input_that_is_written_oddly_is_not_lost(arguments, expected):
    assert custom_text([arguments]) == custom_text(arguments) == expected
