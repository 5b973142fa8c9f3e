"""From a request to its grammar and its answer, for each family's format of calls."""

import itertools
import json
import random

import jsonschema
import pytest

from spectre.engine.commands import Output, Ready
from spectre.engine.logits.grammars import GrammarCompiler, error_of
from spectre.serving.dialects.prompts import Prompter
from spectre.serving.dialects.schemas import ChatRequest, ResponsesRequest
from spectre.serving.dialects.shapes.choices import ChoiceShaper
from spectre.serving.errors import ApiError
from spectre.serving.generation.transcript import transcripts_of
from spectre.settings import Settings
from tests.support.models import EOS, VOCAB, byte_tokenizer, checkpoint_of
from tests.support.written_calls import (
    gemma_call,
    mistral_call,
    mistral_list_call,
    qwen_call,
    xml_call,
)

# Each template has the marks by which its family's real one is recognised.
_BODY = "{{ tools | length if tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
TEMPLATES = {
    "qwen3.5": "{# <tool_call><function= #}" + _BODY + "<think>\n",
    "gemma4": "{# <|tool_call> <channel|> #}" + _BODY,
    "qwen3": "{# <tool_call> #}" + _BODY + "<think>\n",
    "mistral": "{# [TOOL_CALLS] [ARGS] [THINK] #}" + _BODY,
    "mistral list": "{# [TOOL_CALLS] [THINK] #}" + _BODY,
}
THOUGHTS = dict.fromkeys(["qwen3.5", "qwen3"], "Hm.\n</think>\n\n")
THOUGHTS |= dict.fromkeys(["mistral", "mistral list"], "[THINK]Hm.[/THINK]")
THOUGHTS["gemma4"] = "<|channel>thought\nHm.\n<channel|>"
WRITERS = {
    "qwen3.5": xml_call,
    "gemma4": gemma_call,
    "qwen3": qwen_call,
    "mistral": mistral_call,
    "mistral list": mistral_list_call,
}
TEXT = {"type": "string", "description": "Any"}
PLACE = {"type": "object", "properties": {"city": TEXT}, "required": ["city"]}


def closed(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"properties": properties, "required": required, "additionalProperties": False}


PLAIN = closed(
    text=TEXT,
    days={"type": "integer", "minimum": 1, "maximum": 9},
    unit={"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]},
    note={"type": ["string", "null"]},
    place={"$ref": "#/$defs/Place"},
    optional=["place"],
) | {"$defs": {"Unit": {"enum": ["1", "°C"], "type": "string"}, "Place": PLACE}}
SCHEMAS = {
    "plain": PLAIN,
    "empty": closed(),
    "bounded": closed(text={"type": "string", "maxLength": 3}),
    "mixed": closed(value={"anyOf": [{"enum": ["1"]}, {"type": "boolean"}]}),
    "recursive": closed(inner={"type": "array", "items": {"$ref": "#"}, "maxItems": 1}),
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}
    for name, schema in SCHEMAS.items()
]


class Family:
    def __init__(self, name, model):
        self.name, self.tokenizer = name, byte_tokenizer()
        self.tokenizer.chat_template = TEMPLATES[name]
        if name == "gemma4":
            tags = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"]
            self.tokenizer.add_tokens(tags, special_tokens=True)
        elif name.startswith("mistral"):
            tags = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
            self.tokenizer.add_tokens(tags, special_tokens=True)
        else:
            self.tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
        checkpoint = checkpoint_of(model, tokenizer=self.tokenizer)
        self.prompter = Prompter(Settings("tiny"), checkpoint, Ready(4096, VOCAB))
        self.compiler = GrammarCompiler(checkpoint)

    def prepare(self, **fields):
        body = ChatRequest.model_validate(
            {"messages": [{"role": "user", "content": "Hi"}], **fields}
        )
        return self.prompter.prepare(body, itertools.count().__next__)

    def with_custom_tool(self, grammar):
        wanted = {"type": "grammar", "syntax": "lark", "definition": grammar}
        tools = [{"type": "custom", "name": "edit", "format": wanted}]
        tools.append({"type": "function", "name": "empty"})
        body = ResponsesRequest.model_validate({"input": "Hi", "tools": tools})
        return self.prompter.prepare(body, itertools.count().__next__)

    def matcher(self, prepared):
        return self.compiler.compile(prepared.submits[0].grammar).result().deep_copy()

    def allows(self, text, **fields):
        return self.matches(self.prepare(**fields), text)

    def matches(self, prepared, text):
        matcher, tokens = self.matcher(prepared), self.tokenizer.encode(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def choice(self, prepared, tokens):
        [transcript] = transcripts_of(prepared)[0].values()
        transcript.add(Output(0, [*tokens, EOS], 0, "stop"))
        return ChoiceShaper(prepared).choice(transcript, transcript.take())


@pytest.fixture(scope="module", params=TEMPLATES)
def family(request, model):
    family = Family(request.param, model)
    yield family
    family.prompter.grammars.close()


def calls_of(choice):
    functions = [call["function"] for call in choice["message"]["tool_calls"]]
    return [(each["name"], json.loads(each["arguments"])) for each in functions]


def test_thought_text_and_calls_come_apart(family):
    calls = [("plain", {"text": "3", "days": 3, "place": {"city": "Å"}}), ("empty", {})]
    written = THOUGHTS[family.name] + "On it." + "".join(WRITERS[family.name](*c) for c in calls)
    choice = family.choice(family.prepare(tools=TOOLS), family.tokenizer.encode(written))
    message = choice["message"]
    assert (message["reasoning"], message["content"]) == ("Hm.", "On it.")
    assert (calls_of(choice), choice["finish_reason"]) == (calls, "tool_calls")


def test_a_thought_may_come_before_a_format(family):
    fields = {"response_format": {"type": "json_object"}}
    assert family.allows(THOUGHTS[family.name] + "{}", **fields)
    assert not family.allows(THOUGHTS[family.name] + "No", **fields)


@pytest.mark.parametrize("family", ["qwen3.5"], indirect=True)
def test_a_grammar_keeps_to_xml_parameters_where_they_can_be_enforced(family):
    def allows(**changes):
        arguments = {"text": 'a\n"b"', "days": 3, "unit": "°C", "note": "null"} | changes
        given = {name: value for name, value in arguments.items() if value is not None}
        return family.allows(THOUGHTS["qwen3.5"] + xml_call("plain", given), tools=TOOLS)

    assert allows()
    assert allows(unit="null", place={"city": "Oslo"})
    for wrong in ({"days": 10}, {"unit": "K"}, {"text": None}, {"place": {}}, {"other": 1}):
        assert not allows(**wrong)


@pytest.mark.parametrize("name", SCHEMAS)
def test_whatever_a_grammar_allows_is_read_as_a_call_that_fits_its_schema(family, name):
    forced = {"type": "function", "function": {"name": name}}
    prepared = family.prepare(tools=TOOLS, tool_choice=forced, reasoning_effort="none")
    # Left to chance, a string or a number would seldom end.
    endings = [family.tokenizer.encode(text) for text in ("\n</parameter>", "null", '"', "}", "]")]
    rng = random.Random(0)
    for _ in range(20):
        matcher, tokens = family.matcher(prepared), []
        while not matcher.is_accepting():
            step = rng.choice(endings)
            if matcher.validate_tokens(step) < len(step):
                mask = matcher.compute_logit_bias()
                step = [rng.choice([token for token, allowed in enumerate(mask) if allowed])]
            assert matcher.consume_tokens(step), error_of(matcher)
            tokens += step
        [(called, arguments)] = calls_of(family.choice(prepared, tokens))
        assert called == name
        jsonschema.validate(arguments, SCHEMAS[name])


def constrained_call(family, name, arguments):
    """Under a grammar, Gemma writes its arguments as JSON."""
    if family.name == "gemma4":
        return f"<|tool_call>call:{name}{json.dumps(arguments, ensure_ascii=False)}<tool_call|>"
    return WRITERS[family.name](name, arguments)


def test_a_grammar_takes_arguments_in_any_order_but_each_once(family):
    arguments = {"place": {"city": "Oslo"}, "note": "a", "unit": "1", "days": 3, "text": "b"}
    prepared = family.prepare(tools=TOOLS)
    text = THOUGHTS[family.name] + constrained_call(family, "plain", arguments)
    assert family.matches(prepared, text)
    assert calls_of(family.choice(prepared, family.tokenizer.encode(text))) == [
        ("plain", arguments)
    ]
    assert not family.matches(prepared, text.replace("text", "note"))


def test_a_grammar_allows_several_calls_only_if_they_may_be_parallel(family):
    call = constrained_call(family, "empty", {})
    between = "\n" if family.name.startswith("qwen") else ""
    text = THOUGHTS[family.name] + f"{call}{between}{call}".replace("][TOOL_CALLS][", ", ")
    assert family.allows(text, tools=TOOLS)
    assert not family.allows(text, tools=TOOLS, parallel_tool_calls=False)
    choice = family.choice(family.prepare(tools=TOOLS), family.tokenizer.encode(text))
    assert calls_of(choice) == [("empty", {})] * 2


@pytest.mark.parametrize("family", ["qwen3.5"], indirect=True)
def test_a_strict_call_with_no_opener_keeps_to_its_schema_too(family):
    def allows(arguments):
        call = xml_call("empty", arguments).removeprefix("<tool_call>")
        return family.allows(f"{THOUGHTS['qwen3.5']}Let me look.{call}", tools=TOOLS)

    assert allows({})
    assert not allows({"other": 1})


EDITS = """start: "BEGIN" LF line+ "END" LF?
line: ("+" | "-") /(.*)/ LF -> change
%import common.LF
"""


@pytest.mark.parametrize(
    ("grammar", "right", "wrong"),
    [
        (EDITS, 'BEGIN\n+print("é\\n")\n-"""\nEND', "BEGIN\nprint()\nEND"),
        (EDITS, "BEGIN\n+a\nEND\n", "BEGIN\n+a\n"),
        ("start: /[a-z\\n]+/", "any\nlines", "1"),
    ],
)
def test_a_custom_tools_text_keeps_to_its_lark_grammar(family, grammar, right, wrong):
    prepared = family.with_custom_tool(grammar)
    form = prepared.calls
    opening = form.opener + form.gap + "[" * (family.name == "mistral list")
    start = THOUGHTS[family.name] + opening + form.head("edit") + form.before_text
    # A grammar that can take the ending's line break for its own leaves only EOS to end the call.
    text = start + right + form.text_ending * (grammar is EDITS)
    assert family.matches(prepared, text)
    choice = family.choice(prepared, family.tokenizer.encode(text))
    assert (calls_of(choice), choice["finish_reason"]) == (
        [("edit", {"input": right})],
        "tool_calls",
    )
    assert not family.matches(prepared, start + wrong + form.text_ending)
    assert family.matches(prepared, THOUGHTS[family.name] + constrained_call(family, "empty", {}))
    assert family.matches(prepared, THOUGHTS[family.name] + "No call.")


@pytest.mark.parametrize("family", ["qwen3"], indirect=True)
def test_an_invalid_lark_grammar_is_refused(family):
    with pytest.raises(ApiError, match=r"^tools: .*unknown name"):
        family.with_custom_tool("start: missing")


@pytest.mark.parametrize("family", ["gemma4"], indirect=True)
@pytest.mark.parametrize(
    "text",
    [
        "<|channel>thought\n<channel|>Yes.",
        "<channel|>Yes.",
        "Ye<channel|>s.",
        "Yes.<|channel>thought\n<channel|>",
    ],
)
def test_with_thinking_off_gemmas_tags_stay_out_of_the_content(family, text):
    # A prompt that ends so has closed the thought, as Gemma's template does with thinking off.
    messages = [{"role": "user", "content": "<|channel>thought\n<channel|>"}]
    choice = family.choice(family.prepare(messages=messages), family.tokenizer.encode(text))
    assert choice["message"] == {"role": "assistant", "content": "Yes."}
