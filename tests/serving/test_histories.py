"""Any history gives a prompt that holds all of it, and ends where the model should speak.

Each template here is as strict, and as forgetful, as the real one of its family.
"""

import json
import random

import pytest

from spectre.serving.generation.neutral import Call, Chat, Function, Message, Tools
from spectre.serving.generation.templates import ChatTemplate
from tests.support.models import byte_tokenizer

_TOOLS = "{{ tools | tojson if tools }}"
_CALLS = "{% for c in m.tool_calls %}CALL{{ c.function.arguments | items | list }}{% endfor %}"


def _refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('Refused') }}{% endif %}"


def _each(body, turns="messages"):
    return "{% for m in " + turns + " %}" + body + "{% endfor %}"


_TURNS = "messages[1:] if messages[0].role == 'system' else messages"
_MISTRAL = (
    "{% set turns = " + _TURNS + " %}"
    + _each(
        _refuse("(m.role == 'user') != loop.index is odd"),
        "turns if m.role != 'tool' and not m.tool_calls",
    )
    + _TOOLS
    + _each(
        _refuse("m.role == 'system' and not loop.first")
        + _refuse("m.role == 'assistant' and not m.content and not m.tool_calls")
        + "TURN{{ eos_token if m.role == 'assistant' else '[/INST]' }}"
    )
)  # fmt: skip
# For each family: its template, and how a prompt must end.
FAMILIES = {
    "gemma3": (
        _each(_refuse("(m.role == 'user') != loop.index is odd") + "{{ m.content }}") + "model:",
        "model:",
    ),
    # Results are shown only after their calls, and before the text. The last leaves its turn open.
    "gemma4": (
        "{% for t in tools or [] %}{% for name, p in t.function.parameters.properties.items() %}"
        "{{ name }}: {{ p.type }} {{ p.description }} {{ p.enum }} {{ p.properties }};"
        "{% endfor %}{% endfor %}{% set last = namespace(caller={}) %}"
        + _each(
            "{% if m.role != 'tool' %}{% set last.caller = m %}"
            + _CALLS.replace("CALL", "<|tool_call>")
            + "{{ m.content }}{% elif last.caller.tool_calls %}{{ m.content }}{% endif %}"
        )
        + "{{ 'model:' if not last.caller.tool_calls"
        " or (messages[-1].role == 'tool' and not last.caller.content) }}",
        "model:",
    ),
    "llama": (
        '{# ipython "parameters" #}'
        + _TOOLS
        + _each(
            _refuse("m.tool_calls | length > 1")
            + "{% if m.tool_calls %}"
            + _CALLS
            + "{% else %}{{ m.content }}{% endif %}"
        )
        + "assistant:",
        "assistant:",
    ),
    "qwen3.5": (
        _refuse("'user' not in messages | map(attribute='role')")
        + _TOOLS
        + _each(
            _refuse("m.role == 'system' and not loop.first")
            + "{{ m.content }}"
            + _CALLS.replace("CALL", "<tool_call><function=")
        )
        + "assistant:",
        "assistant:",
    ),
    "smollm3": (
        "{# <tool_call> #}" + _TOOLS + _each("{{ m.content }}") + "assistant:",
        "assistant:",
    ),
    "ministral": (
        "{# [THINK] #}"
        + _MISTRAL.replace(
            "TURN", "{{ m.content }}" + _CALLS.replace("CALL", "[TOOL_CALLS][ARGS]")
        ),
        "[/INST]",
    ),
    "nemo": (
        _MISTRAL.replace(
            "TURN",
            _refuse("m.role == 'tool' and m.tool_call_id | length != 9")
            + _CALLS.replace("CALL", "[TOOL_CALLS]" + _refuse("c.id | length != 9"))
            + "{{ m.content if not m.tool_calls"
            " and (m.role != 'system' or messages[-1].role == 'user') }}",
        ),
        "[/INST]",
    ),
}
FUNCTIONS = [Function("f", parameters={"type": "object", "properties": {}})]
QUESTION = Message("user", ["Hi"])


def template_of(family):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = FAMILIES[family][0]
    return ChatTemplate(tokenizer)


def random_history(rng):
    """The messages, and the marks that they hold."""
    messages, marks = [], []

    def mark():
        marks.append(f"mark{len(marks)}x")
        return marks[-1]

    for kind in rng.choices(
        ["system", "user", "assistant", "tool", "empty", "calls", "calls"], k=rng.randint(1, 6)
    ):
        if kind == "empty":
            messages.append(Message("assistant"))
        elif kind != "calls":
            messages.append(Message(kind, [mark()]))
        else:
            forms = rng.choices(['{"a": "%s"}', '{"a": "%s', '["%s"]'], k=rng.randint(1, 2))
            calls = [Call(f"call_{rng.random()}", "f", form % mark()) for form in forms]
            messages.append(Message("assistant", [mark()] if rng.random() < 0.5 else [], [], calls))
            if rng.random() < 0.8:
                messages += [Message("tool", [mark()], call_id=call.id) for call in calls]
    return messages, marks


@pytest.mark.parametrize("family", FAMILIES)
def test_any_history_is_shown_whole_and_ends_where_the_model_speaks(family):
    template, rng = template_of(family), random.Random(0)
    for _ in range(200):
        messages, marks = random_history(rng)
        chat = Chat(messages, Tools(FUNCTIONS, FUNCTIONS), system_in_place=rng.random() < 0.5)
        prompt = template.render(chat)
        assert [prompt.count(mark) for mark in marks] == [1] * len(marks), messages
        assert prompt.endswith(FAMILIES[family][1]), messages


def test_mistral_is_shown_its_earlier_thoughts_and_can_be_told_not_to_think():
    chat = Chat([QUESTION, Message("assistant", ["So."], ["Hm."]), QUESTION], thinks=False)
    prompt = template_of("ministral").render(chat)
    assert prompt == "Hi[/INST][THINK]Hm.[/THINK]So.</s>Hi[/INST][THINK][/THINK]"


def test_a_result_that_would_pass_for_the_users_words_is_marked():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{# <tool_call> tools #}{% for m in messages %}"
        "{{ 'user' if m.role == 'tool' else m.role }}: {{ m.content }};{% endfor %}"
    )
    turns = [QUESTION, Message("assistant", calls=[Call("1", "f", "{}")])]
    chat = Chat([*turns, Message("tool", ["Done"], call_id="1")], Tools(FUNCTIONS, FUNCTIONS))
    assert ChatTemplate(tokenizer).render(chat) == (
        'user: Hi;assistant: <tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>;'
        "user: <tool_response>\nDone\n</tool_response>;"
    )


def shown_to_gemma(schema):
    functions = [Function("f", parameters=schema)]
    return template_of("gemma4").render(Chat([QUESTION], Tools(functions, functions)))


def test_gemma_sees_the_fields_of_a_composed_schema():
    place = {
        "type": "object",
        "properties": {"city": {"type": "string"}, "in": {"$ref": "#/$defs/P"}},
    }
    properties = {
        "place": {"anyOf": [{"$ref": "#/$defs/P"}, {"type": "null"}]},
        "unit": {"allOf": [{"enum": ["C", "F"]}]},
        "days": {"type": "integer", "maximum": 9},
    }
    prompt = shown_to_gemma({"allOf": [{"properties": properties}], "$defs": {"P": place}})
    assert "place: object   {'city': {'type': 'string'}, 'in': {'type': 'object'}};" in prompt
    assert "unit: string  ['C', 'F'] ;" in prompt
    assert 'days: integer {"maximum": 9}' in prompt


@pytest.mark.parametrize("kind", ["properties", "anyOf"])
def test_references_cannot_blow_a_prompt_up(kind):
    def doubled(level):
        inner = {"$ref": f"#/$defs/{level + 1}"}
        return {kind: {"a": inner, "b": inner} if kind == "properties" else [inner, inner]}

    levels = {str(level): doubled(level) for level in range(60)}
    schema = {"properties": {"top": doubled(0)}, "$defs": levels}
    assert len(shown_to_gemma(schema)) < 20 * len(json.dumps(schema))
