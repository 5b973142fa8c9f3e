"""Renders a conversation with the model's chat template, and learns its formats from that."""

import inspect
import json
from typing import Any

from pydantic_core import from_json

from spectre.serving import limits
from spectre.serving.dialects.schemas import Conversation, Message, Tool, ToolCall
from spectre.serving.errors import ApiError
from spectre.serving.generation import reasoning
from spectre.serving.generation.calls import LLAMA, QWEN

Turn = dict[str, Any]
_TOOLS_NOTE = """You can use these tools:
{tools}

To use one, write its name and arguments as JSON, in this form:
<tool_call>
{{"name": "...", "arguments": {{...}}}}
</tool_call>"""


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        source = tokenizer.chat_template or ""
        # Some models keep a template of their own for tools.
        source = "".join(source.values()) if isinstance(source, dict) else source
        self.thinks = reasoning.CLOSE in source or reasoning.OPEN in source
        self.calls = LLAMA if "ipython" in source and '"parameters"' in source else QWEN
        self._knows_tools = "tools" in source and (self.calls is LLAMA or QWEN.opener in source)
        own = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {"self", "messages", "conversations", *own}

    def render(self, messages: list[Message], tools: list[Tool], options: Conversation) -> str:
        if not self._tokenizer.chat_template:
            raise ApiError.about("messages", "the model has no chat template; use /v1/completions")
        if taken := self._reserved.intersection(options.chat_template_kwargs):
            raise ApiError.about("chat_template_kwargs", f"{min(taken)} cannot be set here")
        turns = [_turn(index, message) for index, message in enumerate(messages)]
        described = [_described(tool) for tool in tools]
        if len(json.dumps(described)) > limits.TOOL_BYTES:
            raise ApiError.about("tools", f"together they are over {limits.TOOL_BYTES} bytes")
        if not self._knows_tools:
            turns, described = _spelled_out(turns, described), []
        elif self.calls is LLAMA:
            turns = [each for turn in turns for each in _one_call_each(turn)]
        try:
            text: str = self._tokenizer.apply_chat_template(
                turns,
                tools=described or None,
                add_generation_prompt=options.add_generation_prompt,
                tokenize=False,
                **options.chat_template_kwargs,
            )
        except Exception as error:  # a template is a program, and fails in any way on odd input
            raise ApiError.about("messages", f"the chat template says: {error}") from None
        return text


def _turn(index: int, message: Message) -> Turn:
    thought = message.reasoning or message.reasoning_content
    if message.role != "assistant" and (message.tool_calls or thought):
        param = "tool_calls" if message.tool_calls else "reasoning"
        raise ApiError.about(f"messages.{index}.{param}", "only the assistant has this")
    if message.content is None and not (message.tool_calls or thought):
        raise ApiError.about(f"messages.{index}.content", "Field required")
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_call(call) for call in message.tool_calls],
        "reasoning_content": thought,
    }
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": "\n".join(part.text for part in message.content or ()),
        **{key: value for key, value in optional.items() if value},
    }


def _call(call: ToolCall) -> dict[str, Any]:
    """Templates take arguments as an object. What a model once wrote badly stays text."""
    try:
        arguments = from_json(call.function.arguments or "{}")
    except ValueError:
        arguments = call.function.arguments
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": call.type, "function": function}


def _described(tool: Tool) -> dict[str, Any]:
    function = {key: value for key, value in tool.function if value is not None and key != "strict"}
    return {"type": tool.type, "function": function}


def _one_call_each(turn: Turn) -> list[Turn]:
    """Llama's template refuses a turn with several calls."""
    return [{**turn, "tool_calls": [call]} for call in turn.get("tool_calls", ())] or [turn]


def _spelled_out(turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
    """For a template that would drop tools: they, their calls and results become plain text."""

    def written(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    plain: list[Turn] = []
    for previous, turn in zip([{}, *turns], turns, strict=False):
        if turn["role"] == "tool":
            results = [plain.pop()["content"]] if previous.get("role") == "tool" else []
            results.append(f"<tool_response>\n{turn['content']}\n</tool_response>")
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        calls = [written(call["function"]) for call in turn.pop("tool_calls", ())]
        parts = [turn["content"], *(f"{QWEN.opener}\n{call}\n{QWEN.closer}" for call in calls)]
        plain.append({**turn, "content": "\n".join(filter(None, parts))})
    if tools:
        notes = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        notes.append(_TOOLS_NOTE.format(tools="\n".join(written(t["function"]) for t in tools)))
        plain.insert(0, {"role": "system", "content": "\n\n".join(notes)})
    return plain
