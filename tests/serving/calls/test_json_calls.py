"""Reasoning and tool calls, from text alone."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre.serving.generation.calls.formats import LLAMA, QWEN
from spectre.serving.generation.calls.parser import CallParser
from spectre.serving.generation.neutral import Function
from spectre.serving.generation.reasoning import THINK, ReasoningSplitter, Thinking, thinking_after
from tests.support.written_calls import parsed

F = '{"name": "f", "arguments": {"a": [1, {"b": "}\\"</tool_call>"}]}}'
F_CALL = ("f", '{"a": [1, {"b": "}\\"</tool_call>"}]}')
FUNCTIONS = [Function("f"), Function("g")]


def parse(form, chunks, parallel=True):
    return parsed(form, FUNCTIONS, chunks, parallel)


def split(state, chunks, opener=""):
    splitter = ReasoningSplitter(state, THINK, opener)
    parts = [*map(splitter.add, chunks), splitter.flush()]
    return tuple("".join(column) for column in zip(*parts, strict=True))


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (QWEN, f"Hi <<tool_call>\n{F}\n</tool_call>\n<tool_call>{F}\n", "Hi <", [F_CALL] * 2),
        (QWEN, f"<tool_call>{F}</tool_call>\nDone <b>", "\nDone <b>", [F_CALL]),
        (QWEN, '<tool_call>{"arguments": {"é":1}, "name": "g"}', "", [("g", '{"é": 1}')]),
        (QWEN, '<tool_call>{"name": "g"}</tool_call>', "", [("g", "{}")]),
        (QWEN, '<tool_call>{"name": "g", "arguments": "{}"}', "", [("g", "{}")]),
        (QWEN, '<tool_call>{"name": "g", "arguments": {"a": "cut', "", [("g", '{"a": "cut')]),
        (QWEN, '<tool_call>{"name": "other", "arguments": {}}</tool_call>', None, []),
        (QWEN, '<tool_call>{"name": ["f"]}<tool_call>{]<tool_call> no <tool_', None, []),
        (QWEN, f"<tool_call>{F}\n<tool_call>{F}</tool_", "", [F_CALL] * 2),
        (QWEN, f"<tool_call>{F[:-1]}\n</tool_call><tool_call>{F}", "", [F_CALL] * 2),
        (
            QWEN,
            f"<tool_call>{{no</tool_call><tool_call>{F}",
            "<tool_call>{no</tool_call>",
            [F_CALL],
        ),
        (QWEN, '<tool_call>{"name": "f", "city": "Oslo"}</tool_call>', None, []),
        (QWEN, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>', None, []),
        (LLAMA, '{"name": "f", "age": 3}', None, []),
        (LLAMA, '{"name": "f", "description": "Does f", "parameters": {}}', None, []),
        (QWEN, f"a < b, and {F} \n", None, []),
        (LLAMA, f' {F}; {{"name": "g", "parameters": {{}}}}\n', "", [F_CALL, ("g", "{}")]),
        (LLAMA, '{"type": "function", "name": "g", "parameters": {}}', "", [("g", "{}")]),
        (LLAMA, '{"name": "Ann", "age": 3} is JSON', None, []),
        (LLAMA, f"Say {F}", None, []),
    ],
)
def test_calls_are_found_and_all_else_is_content(form, text, content, calls):
    expected = (text if content is None else content, calls)
    assert parse(form, [text]) == parse(form, text) == expected


def test_arguments_stream_before_the_call_ends():
    parser = CallParser(QWEN, FUNCTIONS, parallel=True, exact=False)
    parser.add('<tool_call>{"name": "f", "arguments": {"a": "b')
    assert [(part.name, "".join(part.arguments)) for part in parser.take()] == [("f", '{"a": "b')]


def test_only_the_first_call_counts_unless_parallel():
    assert parse(QWEN, f"<tool_call>{F}</tool_call><tool_call>{F}", False) == ("", [F_CALL])


values = st.recursive(
    st.text() | st.none(), lambda inner: st.lists(inner, max_size=2), max_leaves=4
)


@given(st.dictionaries(st.text(), values, max_size=3))
def test_any_arguments_survive(arguments):
    call = json.dumps({"name": "f", "arguments": arguments}, ensure_ascii=False)
    content, calls = parse(QWEN, f"<tool_call>{call}</tool_call>" * 2)
    assert (content, [json.loads(text) for _, text in calls]) == ("", [arguments] * 2)


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("", "\n<think>\na < b\n\nc\n</think>\n\n d</think>", ("a < b\n\nc", " d</think>")),
        ("", "<think>\n\n</think>\n\nYes", ("", "Yes")),
        ("", " <thin air <think>", ("", " <thin air <think>")),
        ("", "<thi", ("", "<thi")),
        ("<think>\n", "Hm</think>Yes", ("Hm", "Yes")),
        ("<think>\n", "<think>\nHm</think>Yes", ("Hm", "Yes")),
        ("", "</think>\n\nYes", ("", "Yes")),
        ("<think>\n", "Cut </thi", ("Cut </thi", "")),
        ("<think>\n\n</think>\n\n", "<think>", ("", "<think>")),
    ],
)
def test_reasoning_is_split_from_content(prompt, text, expected):
    state = thinking_after(prompt, THINK)
    assert split(state, [text]) == split(state, text) == expected


fragments = ["<think>", "</think>", "<tool_call>", "</tool_call>", F, *'<\n a{}";']


@given(st.lists(st.sampled_from(fragments)), st.sampled_from([QWEN, LLAMA]))
def test_chunking_never_matters(chunks, form):
    text = "".join(chunks)
    content, calls = parse(form, chunks)
    assert (content, calls) == parse(form, text)
    assert calls or content == text
    for state in (Thinking.POSSIBLE, Thinking.UNDER_WAY):
        assert split(state, chunks) == split(state, text) == split(state, [text])
        assert split(state, chunks, QWEN.opener) == split(state, text, QWEN.opener)
        assert split(state, text, QWEN.opener) == split(state, text)
