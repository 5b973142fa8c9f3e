"""What each dialect's body becomes, and what it refuses."""

import json

import pytest

from spectre.serving import limits
from spectre.serving.dialects import thoughts
from spectre.serving.dialects.schemas import (
    ChatRequest,
    CompletionRequest,
    MessagesRequest,
    ResponsesRequest,
)
from spectre.serving.errors import ApiError
from spectre.serving.generation.neutral import Call, Function, Message
from spectre.serving.http.bodies import parse

HI = {"role": "user", "content": "Hi"}
SIMPLEST = {
    ChatRequest: {"messages": [HI]},
    CompletionRequest: {"prompt": "Hi"},
    ResponsesRequest: {"input": "Hi"},
    MessagesRequest: {"messages": [HI]},
}
OBJECT = {"type": "object"}
IMAGE = {"type": "image", "source": {}}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": "é"}}


def neutral(dialect, **fields):
    return parse(json.dumps(SIMPLEST[dialect] | fields).encode(), dialect).to_neutral()


def text(words, kind="text"):
    return {"type": kind, "text": words}


def test_one_conversation_is_the_same_request_in_every_dialect():
    function = {"name": "f", "description": "Does f", "parameters": OBJECT}
    call = {"name": "f", "arguments": '{"a": "é"}'}
    chat = neutral(
        ChatRequest,
        messages=[
            {"role": "system", "content": "Be."},
            HI,
            {
                "role": "assistant",
                "reasoning": "Hm.",
                "content": "So.",
                "tool_calls": [{"id": "1", "function": call}],
            },
            {"role": "tool", "tool_call_id": "1", "content": "4"},
            HI,
        ],
        tools=[{"type": "function", "function": function}],
        tool_choice="required",
        max_completion_tokens=9,
        reasoning_effort="low",
        stop="!",
        response_format={"type": "json_schema", "json_schema": {"schema": OBJECT}},
    )
    responses = neutral(
        ResponsesRequest,
        instructions="Be.",
        input=[
            HI,
            {"type": "reasoning", "summary": [], "content": [text("Hm.", "reasoning_text")]},
            {"type": "message", "role": "assistant", "content": [text("So.", "output_text")]},
            {"type": "function_call", "call_id": "1", **call},
            {"type": "function_call_output", "call_id": "1", "output": "4"},
            HI,
        ],
        tools=[{"type": "function", **function}],
        tool_choice="required",
        max_output_tokens=9,
        reasoning={"effort": "low"},
        stop=["!"],
        text={"format": {"type": "json_schema", "schema": OBJECT}},
    )
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "4"}
    messages = neutral(
        MessagesRequest,
        system="Be.",
        messages=[
            HI,
            {"role": "assistant", "content": [thought, text("So."), USE]},
            {"role": "user", "content": [result, text("Hi")]},
        ],
        tools=[{"name": "f", "description": "Does f", "input_schema": OBJECT}],
        tool_choice={"type": "any"},
        max_tokens=9,
        thinking={"type": "enabled", "budget_tokens": 1024},
        stop_sequences=["!"],
        output_config={"effort": "low", "format": {"type": "json_schema", "schema": OBJECT}},
    )

    def summary(request):
        prompt = request.prompt
        limits = request.max_tokens, request.stop, request.format.rule
        return prompt.messages, prompt.tools, prompt.thinks, prompt.effort, limits

    assert summary(chat) == summary(responses) == summary(messages)
    assert chat.prompt.messages[2] == Message("assistant", ["So."], ["Hm."], [Call("1", **call)])


BOOKKEEPING = {
    "metadata": {"team": "a"},
    "store": True,
    "prompt_cache_key": "a",
    "prompt_cache_options": {"mode": "explicit", "ttl": "30m", "prewarm": False},
    "prompt_cache_retention": "24h",
    "safety_identifier": "a",
    "service_tier": "flex",
    "user": "a",
    "request_id": "a",
    "length_penalty": 1.0,
    "return_token_ids": False,
}


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        (CompletionRequest, {"suffix": "", "stream_options": {"include_obfuscation": True}}),
        (ChatRequest, {"verbosity": "medium", "continue_final_message": False}),
        (ChatRequest, {"messages": [HI | {"type": "message", "parsed": {"a": 1}, "id": "1"}]}),
        (ChatRequest, {"messages": [HI | {"content": [text("Hi") | {"cache_control": {}}]}]}),
        (ResponsesRequest, {"client_metadata": {}, "include": ["reasoning.encrypted_content"]}),
        (ResponsesRequest, {"reasoning": {"summary": "auto"}, "text": {"verbosity": "medium"}}),
        (ResponsesRequest, {"input": [HI | {"id": "1", "status": "completed", "phase": None}]}),
        (MessagesRequest, {"cache_control": {"type": "ephemeral"}, "speed": "fast"}),
        (
            MessagesRequest,
            {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}},
        ),
    ],
)
def test_what_cannot_change_an_answer_changes_nothing(dialect, fields):
    assert neutral(dialect, **BOOKKEEPING, **fields) == neutral(dialect)


@pytest.mark.parametrize(
    ("dialect", "fields", "message"),
    [
        (CompletionRequest, {"suffix": "end"}, "suffix: this field is not supported"),
        (CompletionRequest, {"best_of": True}, "best_of: this field"),
        (ChatRequest, {"truncation_side": "right"}, "truncation_side: this field"),
        (ChatRequest, {"guided_regex": "a"}, "guided_regex: .* Use structured_outputs.regex"),
        (ChatRequest, {"reasoning_effort": "great"}, "reasoning_effort: "),
        (ChatRequest, {"structured_outputs": {}}, "structured_outputs: give one of"),
        (ChatRequest, {"structured_outputs": {"choice": []}}, "structured_outputs.choice: "),
        (ChatRequest, {"structured_outputs": {"json": "{"}}, "structured_outputs.json: "),
        (ChatRequest, {"structured_outputs": {"structural_tag": "a"}}, ".*structural_tag: this"),
        (
            ChatRequest,
            {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}},
            "structured_outputs: give either this or response_format",
        ),
        (ResponsesRequest, {"tools": [{"type": "web_search"}]}, "tools.0: web_search is not sup"),
        (ResponsesRequest, {"tool_choice": {"type": "mcp"}}, "tool_choice: mcp is not supported"),
        (ResponsesRequest, {"tool_choice": {"type": "custom", "name": "f"}}, "tool_choice: tools"),
        (ResponsesRequest, {"input": [{"type": "shell_call"}]}, "input.0: shell_call is not"),
        (ResponsesRequest, {"input": [{"type": ["message"]}]}, "input.0: give an object with a"),
        (ResponsesRequest, {"input": [{"type": "function_call"}]}, "input.0.call_id: Field req"),
        (
            ResponsesRequest,
            {"input": [HI | {"content": [{"type": "input_image"}]}]},
            "input.0.content.0: input_image is not supported",
        ),
        (ResponsesRequest, {"input": [HI] * (limits.MESSAGES + 1)}, "input: .*16384"),
        (
            ResponsesRequest,
            {"tools": [{"type": "namespace", "name": "a", "tools": [{}] * 257}] * 2},
            "tools: the namespaces have over 512 tools",
        ),
        (ResponsesRequest, {"background": True}, "background: this field"),
        (ResponsesRequest, {"truncation": "auto"}, "truncation: this field"),
        (ResponsesRequest, {"conversation": "conv_1"}, "conversation: this field"),
        (ResponsesRequest, {"include": ["message.output_text.logprobs"]}, "include.0: logprobs"),
        (ResponsesRequest, {"n": 2}, "n: this field"),
        (
            MessagesRequest,
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "tools.0: web_search_20250305 is not supported",
        ),
        (
            MessagesRequest,
            {"messages": [HI | {"content": [IMAGE]}]},
            "messages.0.content.0: image is not supported",
        ),
        (
            MessagesRequest,
            {"messages": [HI | {"content": [USE]}]},
            "messages.0.content.0: the user has no tool_use blocks",
        ),
        (
            MessagesRequest,
            {"messages": [HI, {"role": "assistant", "content": [USE]}]},
            "messages: a tool_use needs a tool_result",
        ),
        (MessagesRequest, {"tool_choice": {"type": "tool"}}, "tool_choice.name: Field required"),
        (
            MessagesRequest,
            {"context_management": {"edits": [{"type": "compact_20260112"}]}},
            "context_management.edits.0: compact_20260112 is not supported",
        ),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_what_could_change_an_answer_and_is_not_supported_is_refused_by_name(
    dialect, fields, message
):
    with pytest.raises(ApiError, match=f"^{message}"):
        neutral(dialect, **fields)


def test_the_model_sees_namespaces_and_custom_tools_as_functions():
    digits = {"type": "grammar", "syntax": "regex", "definition": r"\d+"}
    lark = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}
    members = [{"type": "function", "name": "f"}, {"type": "custom", "name": "g", "format": digits}]
    request = neutral(
        ResponsesRequest,
        tools=[{"type": "namespace", "name": "ns", "description": "Ours", "tools": members}],
        input=[
            {
                "type": "additional_tools",
                "tools": [{"type": "custom", "name": "h", "format": lark}],
            },
            {
                "type": "custom_tool_call",
                "call_id": "1",
                "name": "g",
                "namespace": "ns",
                "input": "7",
            },
        ],
        tool_choice={
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "custom", "name": "h"}],
        },
    )
    f, g, h = request.tools.shown
    assert f == Function("ns.f", "Ours")
    assert (g.strict, g.parameters["properties"]["input"]["pattern"]) == (True, r"^(?:\d+)$")
    assert h.parameters["properties"]["input"]["description"].endswith('start: "a"')
    assert request.tools.allowed == [h]
    assert request.prompt.messages[0].calls == [Call("1", "ns.g", '{"input": "7"}')]


@pytest.mark.parametrize(
    ("packed", "thought"),
    [(thoughts.pack("Hm é."), "Hm é."), ("gAAAAB-another-server", ""), ("spectre:%", "")],
)
def test_a_thought_comes_back_from_the_field_that_carried_it(packed, thought):
    said = {"role": "assistant", "content": "So."}
    item = {"type": "reasoning", "summary": [], "encrypted_content": packed}
    block = {"type": "thinking", "thinking": "", "signature": packed}
    for request in (
        neutral(ResponsesRequest, input=[HI, item, said, HI]),
        neutral(MessagesRequest, messages=[HI, said | {"content": [block]}, said, HI]),
    ):
        message = request.prompt.messages[1]
        assert ("".join(message.reasoning), message.content) == (thought, ["So."])


def test_claude_codes_changing_first_line_is_left_out():
    line = "x-anthropic-billing-header: cc_version=2.1; cch=8f3a1;"
    expected = neutral(MessagesRequest, system="Be.")
    assert neutral(MessagesRequest, system=[text(line), text("Be.")]) == expected
    assert neutral(MessagesRequest, system=f"{line}\nBe.") == expected


def test_a_deferred_tool_is_shown_once_it_is_found_or_added_and_until_it_is_removed():
    tools = [{"name": name, "input_schema": OBJECT, "defer_loading": name != "a"} for name in "abc"]

    def shown(*turns):
        request = neutral(MessagesRequest, tools=tools, messages=[HI, *turns])
        return "".join(function.name for function in request.tools.shown)

    def change(kind, name):
        block = {"type": kind, "tool": {"type": "tool_reference", "name": name}}
        return {"role": "system", "content": [block]}

    reference = {"type": "tool_reference", "tool_name": "b"}
    found = HI | {"content": [{"type": "tool_result", "tool_use_id": "1", "content": [reference]}]}
    assert (shown(), shown(found)) == ("a", "ab")
    assert shown(found, change("tool_addition", "c"), change("tool_removal", "a")) == "bc"


def test_a_failed_tool_and_a_passing_system_message_reach_the_model():
    failed = {"type": "tool_result", "tool_use_id": "1", "content": "No file", "is_error": True}
    note = {"role": "system", "content": "Now.", "clear_at": "next_user_message"}
    request = neutral(MessagesRequest, messages=[HI, note, HI | {"content": [failed]}, note])
    contents = [message.content for message in request.prompt.messages]
    assert contents == [["Hi"], ["The tool failed.", "No file"], ["Now."]]


def test_the_model_is_told_that_an_image_was_left_out_of_a_result():
    def part(kind):
        return [text("A chart:"), {"type": kind, "source": {}}]

    result = {"type": "tool_result", "tool_use_id": "1", "content": part("image")}
    output = {"type": "function_call_output", "output": part("input_image")}
    for request in (
        neutral(ChatRequest, messages=[{"role": "tool", "content": part("image_url")}]),
        neutral(ResponsesRequest, input=[output]),
        neutral(MessagesRequest, messages=[HI | {"content": [result]}]),
    ):
        [message] = request.prompt.messages
        assert message.content == ["A chart:", "[An image was left out: you can read only text.]"]


def test_a_search_result_reaches_the_model():
    found = {"type": "search_result", "title": "Oslo", "source": "atlas", "content": [text("Wet")]}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [found]}
    [message] = neutral(MessagesRequest, messages=[HI | {"content": [result]}]).prompt.messages
    assert message.content == ["Oslo (atlas)\nWet"]


def test_an_empty_answer_can_be_sent_back():
    request = neutral(ChatRequest, messages=[HI, {"role": "assistant", "content": None}, HI])
    assert request.prompt.messages[1] == Message("assistant")


def test_the_reasoning_context_decides_which_earlier_thoughts_the_template_gets():
    def chat(context):
        thought = {"type": "reasoning", "content": [text("Hm.", "reasoning_text")]}
        fields = {"input": [HI, thought, HI, thought], "reasoning": {"context": context}}
        prompt = neutral(ResponsesRequest, **fields).prompt
        return [message.reasoning for message in prompt.messages[1::2]], prompt.variables

    assert chat("current_turn") == ([[], ["Hm."]], {})
    assert chat("all_turns") == ([["Hm."], ["Hm."]], {"preserve_thinking": True})
