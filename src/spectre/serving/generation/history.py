"""Rewrites a conversation into a shape that a chat template can show.

Templates refuse some conversations that agents send, and silently drop parts of others. Each
function here takes turns and returns new ones. `templates.py` finds out which a template needs.
A history can be long, so the helpers that run for each turn or call check the allowance of time.
"""

import hashlib
import json
from collections.abc import Callable
from itertools import groupby, takewhile
from typing import Any

from pydantic_core import from_json

from spectre.serving.generation import neutral
from spectre.serving.generation.allowance import check_allowance
from spectre.serving.generation.calls.formats import QWEN
from spectre.serving.generation.reasoning import BRACKETS

# Until it is rendered, a turn's content is the list of its parts' texts.
Turn = dict[str, Any]
Rewrite = Callable[[list[Turn]], list[Turn]]
_TOOLS_NOTE = """You can use these tools:
{tools}

To use one, write its name and arguments as JSON, in this form:
<tool_call>
{{"name": "...", "arguments": {{...}}}}
</tool_call>"""
_MISTRAL_ID_LENGTH = 9
_EMPTY = {"content": ["(empty)"]}


def turn_of(message: neutral.Message) -> Turn:
    check_allowance()
    thought = "\n".join(message.reasoning)
    optional = {
        "name": message.name,
        "tool_call_id": message.call_id,
        "tool_calls": [_call(call) for call in message.calls],
        "reasoning": thought,  # a template reads one name or the other
        "reasoning_content": thought,
    }
    given = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": message.content, **given}


def _call(call: neutral.Call) -> dict[str, Any]:
    """Templates take arguments only as an object, even those that were cut short or are no JSON."""
    check_allowance()
    try:
        arguments = from_json(call.arguments or "{}")
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        arguments = {"invalid_json": call.arguments}
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def said(role: neutral.Role, text: str) -> Turn:
    return {"role": role, "content": [text]}


def text_of(*turns: Turn) -> str:
    check_allowance()
    return "\n\n".join("\n".join(turn["content"]) for turn in turns)


def _json(value: object) -> str:
    check_allowance()
    return json.dumps(value, ensure_ascii=False)


# Tools, calls and results


def tools_note(tools: list[dict[str, Any]]) -> str:
    return _TOOLS_NOTE.format(tools="\n".join(_json(tool["function"]) for tool in tools))


def calls_as_text(turns: list[Turn]) -> list[Turn]:
    def plain(turn: Turn) -> Turn:
        calls = (_json(call["function"]) for call in turn["tool_calls"])
        texts = [text_of(turn), *(f"{QWEN.opener}\n{call}\n{QWEN.closer}" for call in calls)]
        return _without(turn, "tool_calls") | {"content": ["\n".join(filter(None, texts))]}

    return [plain(turn) if "tool_calls" in turn else turn for turn in turns]


def stray_results_as_text(turns: list[Turn]) -> list[Turn]:
    """For results that do not follow a call, as when an agent has dropped its oldest turns."""
    kept: list[Turn] = []
    for are_results, run in groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results and not (kept and "tool_calls" in kept[-1]):
            results = (f"<tool_response>\n{text_of(turn)}\n</tool_response>" for turn in run)
            kept.append(said("user", "\n".join(results)))
        else:
            kept += run
    return kept


def calls_and_results_as_text(turns: list[Turn]) -> list[Turn]:
    return stray_results_as_text(calls_as_text(turns))


def answer_every_call(turns: list[Turn]) -> list[Turn]:
    """A call has no result if it was cut short, or if the user stopped it."""
    answered: list[Turn] = []
    for turn, following in zip(turns, [*turns[1:], None], strict=True):
        answered.append(turn)
        if following is None or following["role"] != "tool":
            missing = said("tool", "The call has no result.")
            answered += [missing | {"tool_call_id": c["id"]} for c in turn.get("tool_calls", ())]
    return answered


def short_call_ids(turns: list[Turn]) -> list[Turn]:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(given: str | None) -> str:
        check_allowance()
        if given and len(given) == _MISTRAL_ID_LENGTH and given.isalnum():
            return given
        return hashlib.sha256(str(given).encode()).hexdigest()[:_MISTRAL_ID_LENGTH]

    def renamed(turn: Turn) -> Turn:
        if calls := turn.get("tool_calls"):
            return turn | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}
        return turn | {"tool_call_id": short(turn.get("tool_call_id"))}

    return [renamed(t) if "tool_calls" in t or t["role"] == "tool" else t for t in turns]


def one_call_each(turns: list[Turn]) -> list[Turn]:
    """Llama's template refuses a turn with several calls."""
    split: list[Turn] = []
    for turn in turns:
        first, *later = turn.get("tool_calls") or [None]
        split.append(turn | {"tool_calls": [first]} if first else turn)
        split += [{"role": "assistant", "content": [], "tool_calls": [call]} for call in later]
    return split


def text_before_calls(turns: list[Turn]) -> list[Turn]:
    """What the assistant thought and said beside its calls becomes a turn of its own."""
    split: list[Turn] = []
    for turn in turns:
        if "tool_calls" in turn and text_of(turn).strip():
            calls = {"role": "assistant", "content": [], "tool_calls": turn["tool_calls"]}
            split += [_without(turn, "tool_calls"), calls]
        else:
            split.append(turn)
    return split


def text_in_results(turns: list[Turn]) -> list[Turn]:
    """Mistral's older templates have no other place for what was said beside a call."""
    moved = answer_every_call(turns)
    for at, turn in enumerate(moved):
        if "tool_calls" in turn and (text := text_of(turn)):
            content = [f"(With this call, you wrote: {text})", *moved[at + 1]["content"]]
            moved[at : at + 2] = [turn | {"content": []}, moved[at + 1] | {"content": content}]
    return moved


def thoughts_as_text(turns: list[Turn]) -> list[Turn]:
    """Mistral's reasoning models expect their earlier thoughts, in the assistant's content."""

    def with_thought(turn: Turn) -> Turn:
        text = f"{BRACKETS.opener}{turn['reasoning']}{BRACKETS.closer}{text_of(turn)}"
        return _without(turn, "reasoning", "reasoning_content") | {"content": [text]}

    return [with_thought(turn) if "reasoning" in turn else turn for turn in turns]


def _without(turn: Turn, *keys: str) -> Turn:
    return {key: value for key, value in turn.items() if key not in keys}


# System messages


def with_note(turns: list[Turn], note: str) -> list[Turn]:
    own = 1 if turns[0]["role"] == "system" else 0
    return [said("system", text_of(*turns[:own], said("system", note))), *turns[own:]]


def one_system_turn(turns: list[Turn]) -> list[Turn]:
    notes = [turn for turn in turns if turn["role"] == "system"]
    others = [turn for turn in turns if turn["role"] != "system"]
    return [said("system", text_of(*notes)), *others] if notes else turns


def later_system_as_user(turns: list[Turn]) -> list[Turn]:
    leading = _leading_system_turns(turns)
    later = turns[len(leading) :]
    return leading + [
        turn | {"role": "user"} if turn["role"] == "system" else turn for turn in later
    ]


def system_in_first_user_turn(turns: list[Turn]) -> list[Turn]:
    first, *others = one_system_turn(turns)
    if first["role"] != "system":
        return turns
    if not others or others[0]["role"] != "user":
        return [first | {"role": "user"}, *others]
    return [others[0] | {"content": [text_of(first, others[0])]}, *others[1:]]


def _leading_system_turns(turns: list[Turn]) -> list[Turn]:
    return list(takewhile(lambda turn: turn["role"] == "system", turns))


# The order of the roles


def fill_empty_turns(turns: list[Turn]) -> list[Turn]:
    """An answer is empty if it was cut short in its thought. A last one is yet to be written."""
    end = len(turns) - (turns[-1]["role"] == "assistant")
    filled = (t if text_of(t) or "tool_calls" in t else t | _EMPTY for t in turns[:end])
    return [*filled, *turns[end:]]


def join_user_turns(turns: list[Turn]) -> list[Turn]:
    return _joined(turns, "user")


def join_assistant_turns(turns: list[Turn]) -> list[Turn]:
    return _joined(turns, "assistant")


def _joined(turns: list[Turn], role: neutral.Role) -> list[Turn]:
    joined: list[Turn] = []
    for has_role, group in groupby(turns, lambda turn: turn["role"] == role):
        if len(run := list(group)) == 1 or not has_role:
            joined += run
            continue
        joined.append(run[0] | {"content": [text_of(*filter(text_of, run))]})
        if calls := [call for turn in run for call in turn.get("tool_calls", ())]:
            joined[-1]["tool_calls"] = calls
    return joined


def begin_with_user(turns: list[Turn]) -> list[Turn]:
    at = len(_leading_system_turns(turns))
    if turns[at:] and turns[at]["role"] == "user":
        return turns
    return [*turns[:at], said("user", "Begin."), *turns[at:]]


def user_before_calls(turns: list[Turn]) -> list[Turn]:
    """For a template that lets the assistant greet, but needs a question, and before any call."""
    first = next((turn for turn in turns if turn["role"] == "user" or "tool_calls" in turn), None)
    return turns if first and first["role"] == "user" else begin_with_user(turns)


def answer_after_results(turns: list[Turn]) -> list[Turn]:
    """Mistral's templates let only the assistant speak after a result."""
    spaced = turns[:1]
    for turn in turns[1:]:
        if turn["role"] in ("user", "system") and spaced[-1]["role"] == "tool":
            spaced.append(said("assistant", "I have the result."))
        spaced.append(turn)
    return spaced


def end_with_user(turns: list[Turn]) -> list[Turn]:
    last = next((turn["role"] for turn in reversed(turns) if turn["role"] != "system"), None)
    return turns if last in ("user", "tool") else [*turns, said("user", "Go on.")]
