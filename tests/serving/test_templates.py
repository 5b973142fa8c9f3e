"""Whatever a conversation holds reaches the prompt, in the form that its template reads."""

import json

import pytest

from spectre.serving.dialects.schemas import ChatRequest, MessagesRequest
from spectre.serving.errors import ApiError
from spectre.serving.generation.templates import ChatTemplate
from tests.support.models import TEMPLATE, byte_tokenizer
from tests.support.taught import TEMPLATES, TOOLS

PARTS = "{% for part in m.content %}[{{ part.text }}]{% endfor %}"
SYSTEM, USER = {"role": "system", "content": "Be."}, {"role": "user", "content": "Hi"}


def each_turn(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def tokenizer_with(template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def rendered(template, messages, tools=(), dialect=ChatRequest, **fields):
    body = dialect.model_validate({"messages": messages, "tools": list(tools), **fields})
    return ChatTemplate(tokenizer_with(template)).render(body.to_neutral().prompt)


def test_a_template_that_loops_over_parts_renders_as_in_transformers():
    template = each_turn("{{ m.role }}" + PARTS)
    parts = [{"type": "text", "text": text} for text in ("one", "two")]
    messages = [{"role": role, "content": parts} for role in ("system", "user", "assistant")]
    expected = tokenizer_with(template).apply_chat_template(messages, tokenize=False)
    assert rendered(template, messages) == expected
    assert expected.count("[one][two]") == 3
    assert rendered(template, [USER]) == "user[Hi]"


def test_each_role_gets_the_form_that_the_template_reads_for_it():
    template = each_turn(
        "{% if m.role == 'user' %}" + PARTS + "{% else %}{{ m.content }}{% endif %}"
    )
    assert rendered(template, [SYSTEM, USER]) == "Be.[Hi]"


@pytest.mark.parametrize("on_system", ["{{ raise_exception('No system role') }}", ""])
def test_with_no_system_role_its_text_and_the_tools_open_the_first_user_turn(on_system):
    turn = "{% else %}{{ m.role }}: {{ m.content }}{% endif %}"
    template = each_turn("{% if m.role == 'system' %}" + on_system + turn)
    assert rendered(template, [SYSTEM, USER]) == "user: Be.\n\nHi"
    assert rendered(template, [SYSTEM]) == "user: Be."
    text = rendered(template, [USER], TOOLS)
    assert text.startswith("user: You can use these tools")
    assert text.endswith("</tool_call>\n\nHi")
    assert all(json.dumps(tool["function"]) in text for tool in TOOLS)


def test_a_template_that_reads_one_system_turn_is_given_them_all_in_it():
    first = "{% if messages[0].role == 'system' %}<{{ messages[0].content }}>{% endif %}"
    template = first + each_turn("{% if m.role != 'system' %}{{ m.content }}{% endif %}")
    later = {"role": "developer", "content": "Now."}
    assert rendered(template, [SYSTEM, USER, later, USER]) == "<Be.\n\nNow.>HiHi"
    assert rendered(TEMPLATE, [USER, later]) == "user: Hi\nsystem: Now.\nassistant:"


def test_an_agents_later_system_message_leaves_the_start_of_the_prompt_as_it_was():
    first = "{% if messages[0].role == 'system' %}<{{ messages[0].content }}>{% endif %}"
    template = first + each_turn("{% if m.role != 'system' %}{{ m.content }}{% endif %}")
    messages = [SYSTEM, USER, {"role": "system", "content": "Now."}]
    assert rendered(template, messages, dialect=MessagesRequest) == "<Be.>HiNow."


def test_a_template_that_refuses_later_system_turns_or_two_users_gets_neither():
    checks = (
        "{% if m.role == 'system' and not loop.first %}{{ raise_exception('Not first') }}"
        "{% elif loop.index0 and m.role == loop.previtem.role %}{{ raise_exception('Twice') }}"
        "{% endif %}"
    )
    template = each_turn(checks + "[{{ m.role }}: {{ m.content }}]")
    expected = "[system: Be.\n\nBe.][user: Hi\n\nHi\n\nBe.]"
    assert rendered(template, [SYSTEM, SYSTEM, USER, USER, SYSTEM]) == expected


def test_the_reasoning_effort_reaches_the_template_unless_its_variables_are_given():
    template = each_turn("{{ m.content }}") + " {{ enable_thinking }} {{ reasoning_effort }}"
    assert rendered(template, [USER]) == "Hi  "
    assert rendered(template, [USER], reasoning_effort="low") == "Hi True low"
    assert rendered(template, [USER], reasoning_effort="none") == "Hi False none"
    own = {"chat_template_kwargs": {"enable_thinking": True}}
    assert rendered(template, [USER], reasoning_effort="none", **own) == "Hi True none"


def test_an_effort_that_the_template_refuses_becomes_the_next_above_or_its_highest():
    check = "{{ 1 / (reasoning_effort | default('low') in ('low', 'xhigh')) and '' }}"
    template = check + each_turn("{{ m.content }}") + "{{ reasoning_effort }}"
    for asked, given in {"minimal": "low", "low": "low", "high": "xhigh", "max": "xhigh"}.items():
        assert rendered(template, [USER], reasoning_effort=asked) == "Hi" + given


def test_no_effort_closes_a_thought_that_the_template_always_opens():
    assert rendered(TEMPLATES["r1"], [USER]) == "Hi:<think>\n"
    text = rendered(TEMPLATES["r1"], [USER], reasoning_effort="none")
    assert text == "Hi:<think>\n\n</think>\n\n"


def test_the_final_message_is_left_open_to_be_continued():
    begun, expected = (
        [USER, {"role": "assistant", "content": "Well,"}],
        "user: Hi\nassistant: Well,",
    )
    assert rendered(TEMPLATE, begun, continue_final_message=True) == expected
    assert rendered(TEMPLATE, begun, dialect=MessagesRequest) == expected
    with pytest.raises(ApiError, match="add_generation_prompt must be false"):
        rendered(TEMPLATE, begun, continue_final_message=True, add_generation_prompt=True)


def test_a_template_that_shows_no_text_is_an_error():
    with pytest.raises(ApiError, match="leaves out a user's text"):
        rendered(each_turn("{{ m.value }}"), [USER])


def test_the_text_beside_several_calls_is_written_once():
    calls = [{"function": {"name": "add"}}] * 2
    turn = {"role": "assistant", "content": "So.", "tool_calls": calls}
    assert rendered(TEMPLATES["llama"], [turn]) == "So.add{}add{};"


def test_thousands_of_tool_results_make_one_turn():
    results = [{"role": "tool", "content": str(number)} for number in range(16_000)]
    expected = "".join(f"<tool_response>\n{n}\n</tool_response>\n" for n in range(16_000))
    assert rendered(TEMPLATE, results) == f"user: {expected}assistant:"


def test_verbosity_and_a_formats_description_join_the_system_message():
    wanted = {"type": "json_schema", "json_schema": {"schema": {}, "description": "A city."}}
    text = rendered(TEMPLATE, [SYSTEM, USER], verbosity="low", response_format=wanted)
    notes = "Be.\n\nKeep your answers brief.\n\nAnswer in JSON. A city."
    assert text == f"system: {notes}\nuser: Hi\nassistant:"
