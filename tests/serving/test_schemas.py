"""Which schemas are enforced, loosened or refused, with the real worker and the real compiler."""

import json
import threading

import pytest

from spectre.engine.logits.grammars import THREADS, GrammarCompiler, error_of
from spectre.serving import limits
from spectre.serving.dialects.schemas import ChatRequest
from spectre.serving.errors import ApiError
from spectre.serving.generation.calls.formats import QWEN
from spectre.serving.generation.constraints.grammars import Grammars
from spectre.serving.generation.reasoning import THINK, Thinking
from tests.support.models import checkpoint_of
from tests.support.taught import SLOW_SCHEMA, TOOLS, optional_strings, tokenizer_for

TOKENIZER = tokenizer_for("qwen")
STRICT_ADD = {"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}


@pytest.fixture(scope="module")
def grammars():
    grammars = Grammars(TOKENIZER.get_added_vocab(), QWEN, THINK)
    yield grammars
    grammars.close()


@pytest.fixture(scope="module")
def compiler(model):
    return GrammarCompiler(checkpoint_of(model, tokenizer=TOKENIZER))


@pytest.fixture
def allows(grammars, compiler):
    def allows(text, **fields):
        grammar = grammars.write(body(**fields), Thinking.POSSIBLE)
        matcher = compiler.compile(grammar).result().deep_copy()
        for token in TOKENIZER.encode(text):
            allowed = matcher.compute_logit_bias()[token]
            assert error_of(matcher) == ""
            if not allowed:
                return False
            matcher.consume_token(token)
        return matcher.is_accepting()

    return allows


def body(**fields):
    messages = [{"role": "user", "content": "Hi"}]
    return ChatRequest.model_validate({"messages": messages, **fields}).to_neutral()


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def tool(parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("pattern", ["^(?!x).*$", r"\bword\b"])
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_a_pattern_that_cannot_be_enforced_is_passed_over_and_the_rest_holds(
    allows, pattern, choice
):
    properties = {"pattern": {"type": "string", "pattern": pattern}}
    tools = [tool({"properties": properties, "required": ["pattern"]}), STRICT_ADD]
    fields = {"tools": tools, "tool_choice": choice}
    assert allows(call("f", pattern="x"), **fields)
    assert not allows(call("f", pattern=1), **fields)
    assert allows(call("add", x=3), **fields)
    assert not allows(call("add", x=1), **fields)


@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "banana"},
        {"properties": {"a": {"$ref": "#/nowhere"}}, "required": 7},
        optional_strings(7500),
        {"anyOf": [{"properties": {f"p{at}": {}}} for at in range(600)]},
        SLOW_SCHEMA,
    ],
    ids=["unknown type", "broken", "wide", "wide union", "slow"],
)
def test_a_tool_that_is_not_strict_is_never_refused(allows, parameters):
    fields = {"tools": [tool(parameters), TOOLS[0]], "tool_choice": "required"}
    assert allows(call("f", a=1), **fields)
    assert not allows(call("add", x=1), **fields)


@pytest.mark.parametrize("count", [501, limits.OPTIONAL_PROPERTIES])
def test_many_optional_properties_are_served(allows, count):
    assert allows('{"p0": "a", "p500": "b"}', **formatted(optional_strings(count)))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (optional_strings(1001), "1001 optional properties in a row.*Make some required"),
        (optional_strings(7500), "7500 optional properties"),
        ({"allOf": [SLOW_SCHEMA]}, "too large to compile"),
        ({"type": "string", "pattern": r"\b"}, "^response_format: failed to compile.*lookarounds"),
    ],
    ids=["wide", "very wide", "slow", "pattern"],
)
def test_a_strict_schema_is_refused_with_its_cause_and_tried_only_once(grammars, schema, cause):
    request = body(**formatted(schema))
    assert grammars.needs_check(request)
    with pytest.raises(ApiError, match=cause):
        grammars.write(request, Thinking.OVER)
    assert not grammars.needs_check(request)


def test_a_union_too_wide_for_the_parser_says_what_to_change(grammars, compiler):
    union = {"anyOf": [{"type": "object", "properties": {f"p{at}": {}}} for at in range(600)]}
    grammar = grammars.write(body(**formatted(union)), Thinking.OVER)
    matcher = compiler.compile(grammar).result().deep_copy()
    matcher.consume_tokens(TOKENIZER.encode('{"'))
    assert "Give it fewer alternatives" in error_of(matcher)


def test_a_format_that_is_not_strict_is_enforced_as_far_as_it_can_be(allows):
    def loose(schema):
        wanted = {"type": "json_schema", "json_schema": {"schema": schema, "strict": False}}
        return {"response_format": wanted}

    words = {"type": "array", "items": {"type": "string", "pattern": r"\b"}, "uniqueItems": True}
    assert allows('["a", "a"]', **loose(words))
    assert not allows("[1]", **loose(words))
    broken = {"type": "array", "items": {"$ref": "#/nowhere"}}
    assert allows("[1]", **loose(broken))
    assert not allows("{}", **loose(broken))


@pytest.mark.parametrize(
    ("wanted", "right", "wrong"),
    [
        ({"choice": ["no", '"é🌍"\n\x7f', "none"]}, '"é🌍"\n\x7f', "non"),
        ({"regex": r"^\d+/\w$"}, "12/a", "12/é"),
        ({"grammar": 'root ::= "SELECT " col_name\ncol_name ::= [a-c]+'}, "SELECT ab", "SELECT d"),
        ({"grammar": '?start: answer+\nanswer: "a" | "b" // a comment'}, "abba", "abc"),
        ({"json": json.dumps(TOOLS[0]["function"]["parameters"])}, '{"x": 3}', '{"x": 1}'),
        ({"json": {"type": "integer"}}, "7", "{}"),
        ({"json_object": True, "disable_any_whitespace": False}, '{"a": 1}', "7"),
    ],
    ids=["choice", "regex", "GBNF", "Lark", "JSON as text", "JSON", "any object"],
)
def test_structured_outputs_hold_with_or_without_a_thought_first(allows, wanted, right, wrong):
    for thought in ("", "<think>Hm.</think>\n\n"):
        assert allows(thought + right, structured_outputs=wanted)
        assert not allows(thought + wrong, structured_outputs=wanted)


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ({"regex": "(a"}, "unclosed group"),
        ({"grammar": "start: missing"}, "unknown name"),
        ({"grammar": 'root ::= "a'}, "not valid GBNF"),
        ({"grammar": f"root ::= {'(' * 5000}"}, "not valid GBNF"),
        ({"regex": "a" * (limits.SCHEMA_BYTES + 1)}, f"regex is over {limits.SCHEMA_BYTES}"),
    ],
    ids=["regex", "Lark", "GBNF", "deep GBNF", "long"],
)
def test_a_bad_pattern_is_refused_with_its_cause(grammars, wanted, cause):
    with pytest.raises(ApiError, match=f"(?s)^structured_outputs: .*{cause}"):
        grammars.write(body(structured_outputs=wanted), Thinking.OVER)


def test_with_no_effort_a_grammar_leaves_no_room_for_a_thought(allows):
    fields = {"structured_outputs": {"choice": ["a"]}, "reasoning_effort": "none"}
    assert allows("a", **fields)
    assert not allows("<think>Hm.</think>a", **fields)


def test_a_pattern_is_tried_only_once(grammars):
    request = body(structured_outputs={"regex": "once"})
    assert grammars.needs_check(request)
    grammars.check(request)
    assert not grammars.needs_check(request)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_the_allowed_tools_can_be_called(allows, mode):
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "say"}}]}
    fields = {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    assert allows(call("say", it="a"), **fields)
    assert not allows(call("add", x=3), **fields)
    assert allows("Just text", **fields) == (mode == "auto")


def test_a_required_call_may_end_a_thought_that_was_not_closed(allows):
    fields = {"tools": TOOLS, "tool_choice": "required"}
    assert allows(f"<think>\nHm.\n{call('add', x=3)}", **fields)
    assert allows(f"<think>\nHm.\n</think>\n\n{call('add', x=3)}", **fields)
    assert not allows(f"<think>\nHm.\n{call('add', x=1)}", **fields)
    assert not allows("<think>\nHm.", **fields)


@pytest.mark.parametrize(
    "mention",
    [
        "I use the <tool_call> and </tool_call> tags.",  # as SmolLM3 thinks
        "It is <tool_call></tool_call>, so:\n<tool_call>\n{...}\n</tool_call>\n",
        "It ends with </tool_call>",
    ],
)
def test_a_thought_that_speaks_of_the_tags_goes_on_and_must_be_closed(allows, mention):
    fields = {"tools": TOOLS, "tool_choice": "required"}
    assert allows(f"<think>\n{mention}</think>\n{call('add', x=3)}", **fields)
    assert not allows(f"<think>\n{mention}</think>\n{call('add', x=1)}", **fields)
    assert not allows(f"<think>\n{mention}\n{call('add', x=1)}", **fields)


def test_a_known_grammar_does_not_wait_for_those_being_compiled(model):
    release = threading.Event()

    class Held(GrammarCompiler):
        def _build(self, grammar):
            if "held" in grammar:
                release.wait()
            return super()._build(grammar)

    compiler = Held(checkpoint_of(model))
    compiler.compile('start: "known"').result()
    held = [compiler.compile(f'start: "held {at}"') for at in range(THREADS + 1)]
    try:
        assert compiler.compile('start: "known"').done()
        assert held[-1].cancel()
    finally:
        release.set()
    assert error_of(compiler.compile(f'start: "held {THREADS}"').result()) == ""


@pytest.mark.parametrize("count", [63, 64])
def test_a_strict_tool_with_many_required_arguments_is_served(allows, count):
    schema = optional_strings(count)
    function = {"name": "f", "parameters": schema | {"required": [*schema["properties"]]}}
    tools = [{"type": "function", "function": function | {"strict": True}}]
    arguments = dict.fromkeys(schema["properties"], "a")
    assert allows(call("f", **arguments), tools=tools)
    del arguments["p7"]
    assert not allows(call("f", **arguments), tools=tools)
