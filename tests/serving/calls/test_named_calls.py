"""Qwen3.5's and Gemma 4's tool calls, from text alone."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre.serving.generation.calls.formats import GEMMA, GEMMA_QUOTE, QWEN_XML
from spectre.serving.generation.calls.parser import CallParser
from spectre.serving.generation.neutral import Function
from spectre.serving.generation.reasoning import CHANNEL, ReasoningSplitter, thinking_after
from tests.support.written_calls import gemma_call, parsed, xml_call

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"type": ["string", "integer"]},
    "code": {"$ref": "#/$defs/Code"},
    "loop": {"$ref": "#/properties/loop"},
}
SCHEMA = {"properties": PROPERTIES, "$defs": {"Code": {"enum": ["1", "2"]}}}
FUNCTIONS = [Function("f", parameters=SCHEMA), Function("f.g")]


def parse(form, chunks, parallel=True):
    return parsed(form, FUNCTIONS, chunks, parallel)


def arguments_of(form, text):
    content, [(_, arguments)] = parse(form, text)
    assert content == ""
    return json.loads(arguments)


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("text", "12", "12"),
        ("text", '\n  "é" \\n <b>\n', '\n  "é" \\n <b>\n'),
        ("text", "", ""),
        ("text", "a\n</parameter> b </function>", "a\n</parameter> b </function>"),
        ("count", " 12", 12),
        ("count", "twelve", "twelve"),
        ("count", "NaN", "NaN"),
        ("flag", "True", True),
        ("flag", "false", False),
        ("items", '[1, {"a": "<"}]', [1, {"a": "<"}]),
        ("maybe", "null", None),
        ("maybe", "12", "12"),
        ("maybe", '"a"', '"a"'),
        ("either", "12", 12),
        ("either", "true", "true"),
        ("code", "1", "1"),
        ("loop", "[1]", [1]),
        ("undeclared", "1.5", 1.5),
        ("undeclared", "1.5.1", "1.5.1"),
    ],
)
def test_the_schema_gives_an_xml_value_its_type(name, written, value):
    arguments = arguments_of(QWEN_XML, xml_call("f", {name: written, "last": "a"}))
    assert json.dumps(arguments) == json.dumps({name: value, "last": "a"})


X, G = xml_call("f", {"count": 1}), gemma_call("f", {"count": 1})
CALL = ("f", '{"count": 1}')


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (QWEN_XML, f"Hi\n\n{X}\n{X}\n", "Hi", [CALL] * 2),
        (QWEN_XML, f"a <{X}", "a <", [CALL]),
        (QWEN_XML, f"{xml_call('f.g', {})} Done", " Done", [("f.g", "{}")]),
        (QWEN_XML, X.replace("\n", ""), "", [CALL]),
        (QWEN_XML, X.replace("</function>", "") + X, "", [CALL] * 2),
        (QWEN_XML, X.replace("</tool_call>", "") + X, "", [CALL] * 2),
        (QWEN_XML, f"<tool_call>{X}", "<tool_call>", [CALL]),
        (QWEN_XML, '<tool_call><function=f>\n{"count": 1}\n</function>', "", [CALL]),
        (QWEN_XML, "<tool_call><function=f><parameter=text>a", "", [("f", '{"text": "a')]),
        (QWEN_XML, xml_call("other", {"a": 1}), None, []),
        (QWEN_XML, "See <function=f></function> <tool_call>\n<function=f", None, []),
        (GEMMA, f"Hi <|{G}{G}", "Hi <|", [CALL] * 2),
        (GEMMA, gemma_call("f.g", {}), "", [("f.g", "{}")]),
        (GEMMA, '<|tool_call>call:f{"a}":"\\"}"}', "", [("f", '{"a}": "\\"}"}')]),
        (GEMMA, "<|tool_call>call:f{ a : b:c, d:None}", "", [("f", '{"a": "b:c", "d": null}')]),
        (GEMMA, f"<|tool_call>call:f{{a:[1<tool_call|>{G}", "", [("f", '{"a": [1]}'), CALL]),
        (GEMMA, '<|tool_call>call:f{a:<|"|>cut', "", [("f", '{"a": "cut')]),
        (GEMMA, gemma_call("other", {"a": "b"}), None, []),
        (GEMMA, "call:f{}", None, []),
    ],
)  # fmt: skip
def test_calls_are_found_and_all_else_is_content(form, text, content, calls):
    assert parse(form, [text]) == (text if content is None else content, calls)


@pytest.mark.parametrize(("form", "write"), [(QWEN_XML, xml_call), (GEMMA, gemma_call)])
def test_a_string_streams_before_it_ends(form, write):
    parser = CallParser(form, FUNCTIONS, parallel=True, exact=False)
    text = write("f", {"text": "one two"})
    parser.add(text[: text.index(" two")])
    assert ["".join(part.arguments) for part in parser.take()] == ['{"text": "one']
    assert parser.in_arguments


@pytest.mark.parametrize(("form", "call"), [(QWEN_XML, X), (GEMMA, G)])
def test_only_the_first_call_counts_unless_parallel(form, call):
    assert parse(form, call * 2, parallel=False) == ("", [CALL])


awkward = ["</parameter", "</function>", "<tool_call|>", '<|"', *'<>\n {}[]:,"\\é']
texts = st.text() | st.lists(st.sampled_from(awkward)).map("".join)
texts = texts.filter(lambda text: "</parameter>" not in text and GEMMA_QUOTE not in text)
values = st.recursive(
    texts | st.none() | st.booleans() | st.integers(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@given(texts, st.lists(values, max_size=2), st.booleans())
def test_any_arguments_survive(text, items, flag):
    arguments = {"text": text, "items": items, "flag": flag}
    assert arguments_of(QWEN_XML, xml_call("f", arguments)) == arguments
    assert arguments_of(GEMMA, gemma_call("f", arguments)) == arguments


fragments = [*awkward, X, G, "<tool_call>", "<function=f>", "<parameter=text>", "</parameter>"]
fragments += ["<|tool_call>", "call:f{", GEMMA_QUOTE]


@given(st.lists(st.sampled_from(fragments)), st.sampled_from([QWEN_XML, GEMMA]))
def test_chunking_never_matters_and_no_text_is_lost(chunks, form):
    text = "".join(chunks)
    content, calls = parse(form, chunks)
    assert (content, calls) == parse(form, text)
    assert calls or content == text


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("", "<|channel>thought\na < b\n<channel|>Yes", ("a < b", "Yes")),
        ("", "<think>a</think>", ("", "<think>a</think>")),
        ("<|channel>thought\n", "Hm<channel|>Yes", ("Hm", "Yes")),
        ("<|channel>thought\n<channel|>", "Yes", ("", "Yes")),
    ],
)
def test_gemmas_thought_is_split_from_content(prompt, text, expected):
    splitter = ReasoningSplitter(thinking_after(prompt, CHANNEL), CHANNEL)
    parts = [*map(splitter.add, text), splitter.flush()]
    assert tuple("".join(column) for column in zip(*parts, strict=True)) == expected
