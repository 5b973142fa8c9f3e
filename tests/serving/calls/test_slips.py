"""A call is read as the model meant it, and its finished arguments are always a JSON object."""

import json
import random

import pytest

from spectre.serving.generation.calls.formats import (
    GEMMA,
    LLAMA,
    MISTRAL,
    MISTRAL_LIST,
    QWEN,
    QWEN_XML,
)
from spectre.serving.generation.calls.parser import CallParser
from spectre.serving.generation.neutral import Function
from tests.support import written_calls
from tests.support.written_calls import parsed

WRITERS = {
    QWEN: written_calls.qwen_call,
    LLAMA: written_calls.llama_call,
    QWEN_XML: written_calls.xml_call,
    GEMMA: written_calls.gemma_call,
    MISTRAL: written_calls.mistral_call,
    MISTRAL_LIST: written_calls.mistral_list_call,
}
TEXT, COUNT = {"type": "string"}, {"type": "integer"}
PROPERTIES = {
    "path": TEXT,
    "text": TEXT,
    "count": COUNT,
    "flag": {"type": "boolean"},
    "names": {"type": "array", "items": TEXT},
    "inner": {"type": "object", "properties": {"count": COUNT}},
}
FUNCTIONS = [Function("f", parameters={"properties": PROPERTIES})]
BOTH = {"path": "a.txt", "text": "hello"}


def read(form, text, functions=FUNCTIONS, **options):
    content, calls = parsed(form, functions, [text], **options)
    return content, [json.loads(arguments) for _, arguments in calls]


def xml(parameters):
    return QWEN_XML, f"<tool_call>\n<function=f>\n{parameters}\n</function>\n</tool_call>"


def gemma(arguments):
    return GEMMA, f"<|tool_call>call:f{arguments}<tool_call|>".replace("`", '<|"|>')


def qwen(arguments):
    return QWEN, f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (xml("<parameter=path>\na.txt\n<parameter=text>\nhello\n</parameter>"), BOTH),
        (xml("<parameter=path>\na.txt\n</parameter>\n<parameter=text>\nhello"), BOTH),
        (xml('<parameter="path">a.txt</parameter><parameter=text\nhello\n</parameter>'), BOTH),
        (xml("<parameter=text>\na\n<parameter=x>\n</parameter>"), {"text": "a\n<parameter=x>"}),
        (xml("<parameter=names>\n['a', 1]\n</parameter>"), {"names": ["a", "1"]}),
        (xml("<parameter=count>\n</parameter>\n<parameter=flag>\nTRUE"), {"flag": True}),
        ((QWEN_XML, "<function=f>\n<parameter=count>\n1\n</parameter>"), {"count": 1}),
        ((QWEN_XML, qwen(json.dumps(BOTH))[1]), BOTH),
        (gemma('{path:`a.txt`,text="hello"}'), BOTH),
        (gemma("{path='a.txt'`, text:hello}"), BOTH),
        (gemma("{path:`a.txt`,text:`hello}"), BOTH),
        (gemma("{text:Paris, France`,count:5}"), {"text": "Paris, France", "count": 5}),
        (gemma("{text:`say `hi` now`}"), {"text": 'say "hi" now'}),
        (gemma("{names:['a',\"b\",3],count:`2`}"), {"names": ["a", "b", "3"], "count": 2}),
        (qwen(r'{"text": "a' + "\n" + r'\d \ud83c",}'), {"text": "a\n\\d \\ud83c"}),
        (
            qwen('{"text": "say "hi", then go" "flag": True}'),
            {"text": 'say "hi", then go', "flag": True},
        ),
        (
            qwen('{"count": "2", "inner": "{\\"count\\": \\"3\\"}"}'),
            {"count": 2, "inner": {"count": 3}},
        ),
        (qwen('{"text": {"a": "b"}, "path": 7}'), {"text": '{"a": "b"}', "path": "7"}),
        (qwen('{"count": 1}}'), {"count": 1}),
        ((QWEN, '{"name": "f", "arguments": {"count": 1}}'), {"count": 1}),
        ((QWEN, '<tool_call>{"arguments": {"count": "1"}, "name": "f"}'), {"count": 1}),
        ((LLAMA, '{"name": "f", "parameters": {"names": ["a"'), {"names": ["a"]}),
        ((MISTRAL, '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"count": 1}'), {"count": 1}),
        ((MISTRAL, '[TOOL_CALLS]f{"count": 1}'), {"count": 1}),
        ((MISTRAL_LIST, '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "a1b2c3d4e"}]'), {}),
    ],
)
def test_a_slip_is_read_as_it_was_meant(written, meant):
    assert json.dumps(read(*written)) == json.dumps(("", [meant]))


def test_an_xml_call_with_no_opener_counts_at_the_start_of_a_line():
    call = "<function=f>\n<parameter=count>\n1\n</parameter>\n</function>"
    assert read(QWEN_XML, f"Let me look.\n\n{call}\n</tool_call>") == (
        "Let me look.",
        [{"count": 1}],
    )
    assert read(QWEN_XML, f"Write {call}") == (f"Write {call}", [])


def test_under_a_grammar_a_value_ends_only_at_its_closing_tag():
    form, text = xml("<parameter=path>\na\n<parameter=text>\nb\n</parameter>")
    assert read(form, text, exact=True) == ("", [{"path": "a\n<parameter=text>\nb"}])


def test_a_call_that_was_cut_short_is_not_completed():
    text = '<tool_call>{"name": "f", "arguments": {"count": 1, "names": ['
    assert parsed(QWEN, FUNCTIONS, [text], model_ended=False)[1] == [
        ("f", '{"count": 1, "names": [')
    ]


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"properties": {"b": COUNT}}, {"properties": {"a": TEXT}}]},
        {"oneOf": [{"properties": {"b": COUNT}}, {"properties": {"a": TEXT}}]},
        {"$ref": "#/$defs/a~1b/0", "$defs": {"a/b": [{"properties": {"a": TEXT}}]}},
        {"properties": {"a": {"allOf": [{"minLength": 1}, {"type": ["string", "integer"]}, TEXT]}}},
        {"properties": {"a": {"type": ["string", "integer"], "enum": ["12"]}}},
        {"additionalProperties": TEXT},
        {"patternProperties": {"^a": TEXT}},
        {"if": {"required": ["a"]}, "then": {"properties": {"a": TEXT}}},
        {"allOf": [{"properties": {"a": TEXT}}, {"$ref": "#"}]},
    ],
)
@pytest.mark.parametrize("form", [QWEN_XML, GEMMA, QWEN])
def test_a_value_gets_its_type_however_the_schema_is_composed(form, schema):
    text = WRITERS[form]("f", {"a": 12})
    assert read(form, text, [Function("f", parameters=schema)]) == ("", [{"a": "12"}])


PIECES = [*"{}[]:=,;\"'\\<>\n é🌍a1", "null", "\\u12", "</function>", "<tool_call|>", "[ARGS]"]
MARKS = ["<parameter=text>", "<parameter=names>", "</parameter>", '<|"|>', "</tool_call>"]


def random_arguments(rng):
    def text():
        return "".join(rng.choices(PIECES, k=rng.randrange(6)))

    values = {
        "path": text(),
        "text": text(),
        "count": rng.randrange(-9, 999),
        "flag": rng.random() < 0.5,
        "names": [text() for _ in range(rng.randrange(3))],
        "inner": {"count": 1, "other": rng.choice([None, 1.5e-9, [[], {}], text()])},
    }
    return {name: values[name] for name in rng.sample(list(values), rng.randrange(7))}


@pytest.mark.parametrize("form", WRITERS)
def test_well_formed_calls_are_read_exactly(form):
    rng = random.Random(0)
    for _ in range(200):
        calls = [random_arguments(rng) for _ in range(rng.randrange(1, 3))]
        text = "\n".join(WRITERS[form]("f", arguments) for arguments in calls)
        assert json.dumps(read(form, text)) == json.dumps(("", calls)), text


@pytest.mark.parametrize("form", WRITERS)
def test_however_a_call_is_garbled_its_finished_arguments_are_an_object(form):
    rng, finished = random.Random(0), 0
    for _ in range(400):
        text = WRITERS[form]("f", random_arguments(rng))
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", *PIECES, *MARKS]) + text[at + rng.randrange(4) :]
        parser = CallParser(form, FUNCTIONS, parallel=False, exact=False)
        content = parser.add(text) + parser.flush(model_ended=True)
        arguments = "".join(piece for part in parser.take() for piece in part.arguments)
        assert parser.count or content == text
        if parser.count and not parser.in_arguments:
            assert isinstance(json.loads(arguments.encode()), dict), text
            finished += 1
    assert finished > 80


def test_brackets_of_any_depth_give_arguments_that_a_body_can_hold():
    _, [arguments] = read(*qwen('{"a": ' + "[" * 5000))
    assert str(arguments).split("'")[2].count("[") < 95
