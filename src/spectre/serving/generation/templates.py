"""Renders a conversation with the model's chat template, and learns its formats from that."""

import inspect
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

from spectre.serving import limits
from spectre.serving.errors import ApiError
from spectre.serving.generation import history, neutral, reasoning
from spectre.serving.generation.allowance import check_allowance
from spectre.serving.generation.calls.formats import GEMMA, LLAMA, QWEN, format_in
from spectre.serving.generation.history import Rewrite, Turn, said
from spectre.serving.generation.plain_schemas import plain_function

# A template may drop what it does not expect, with no error. These short conversations show what
# it keeps. A mark is digits, which no filter of case or whitespace changes.
_MARK, _CALL_MARK = "7304918265", "5628194037"
_MARKS = re.compile(f"{_MARK}|{_CALL_MARK}")
_USER, _SYSTEM, _ASSISTANT = (said(role, _MARK) for role in ("user", "system", "assistant"))
_QUESTION, _ANSWER = said("user", "?"), said("assistant", "!")


def _exchange(call_id: str) -> list[Turn]:
    call = neutral.Call(call_id, "f", json.dumps({"a": _CALL_MARK}))
    result = neutral.Message("tool", [_MARK], call_id=call_id)
    return [history.turn_of(neutral.Message("assistant", calls=[call])), history.turn_of(result)]


_FUNCTION = neutral.Function("f", "?", {"type": "object", "properties": {"a": {"type": "string"}}})
_CALL, _RESULT = _exchange("call00001")
_PROBES: dict[str, list[Turn]] = {
    "user": [_USER],
    "system": [_SYSTEM, _QUESTION],
    "assistant": [_QUESTION, _ASSISTANT, _QUESTION],
    "tool": [_QUESTION, _CALL, _RESULT],
}
_LATER_SYSTEM_TURN = [_SYSTEM, _QUESTION, said("assistant", _CALL_MARK), _SYSTEM, _QUESTION]
# Each row has a conversation, and the rewrites to try for a template that cannot show it whole.
# Those that are needed are applied in this order, so each may leave work for a later one.
_REMEDIES: list[tuple[list[Turn], list[Rewrite]]] = [
    ([_USER, _RESULT, _ASSISTANT, _RESULT, _USER], [history.stray_results_as_text]),
    ([_USER, _CALL, _USER], [history.answer_every_call]),
    ([_USER, _ASSISTANT, _ASSISTANT, _CALL, _RESULT], [history.join_assistant_turns]),
    (
        [_USER, _CALL | {"content": [_MARK]}, _RESULT, _ASSISTANT, _USER],
        [history.text_before_calls, history.text_in_results],
    ),
    ([_USER, *_exchange("an id of another length")], [history.short_call_ids]),
    ([_USER, said("assistant", ""), _USER], [history.fill_empty_turns]),
    ([_CALL, _RESULT], [history.user_before_calls]),
    ([_ASSISTANT, _USER], [history.begin_with_user]),
    ([_USER, _CALL, _RESULT, _USER], [history.answer_after_results]),
    ([_USER, _USER], [history.join_user_turns]),
]
_REFERRING = {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"description": _MARK}}}
_EFFORTS: tuple[neutral.Effort, ...] = get_args(neutral.Effort)[1:]  # from the least, without none


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        source = tokenizer.chat_template or ""
        # Some models keep a template of their own for tools.
        source = "".join(source.values()) if isinstance(source, dict) else source
        tags, form = reasoning.tags_in(source), format_in(source)
        self.thinks, self.thought_tags = tags is not None, tags or reasoning.THINK
        self._knows_tools, self.calls = form is not None, form or QWEN
        own = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {"self", "messages", "conversations", *own}

        self._roles_with_parts: set[str] = set()
        for role, probe in _PROBES.items():
            if not self._marks(probe) and self._marks(probe, also_parts=role):
                self._roles_with_parts.add(role)
        user_marks = self._marks(_PROBES["user"])
        self._drops_users = user_marks == 0
        # Mistral Nemo's template shows the system message only if the user has spoken last.
        loses_system = self._marks([_SYSTEM, *_PROBES["tool"]]) == self._marks(_PROBES["tool"]) == 1
        self._lacks_system = bool(user_marks) and (
            not self._marks(_PROBES["system"]) or (self._knows_tools and loses_system)
        )
        later_marks = self._marks(_LATER_SYSTEM_TURN)
        self._shows_later_system = self._holds(_LATER_SYSTEM_TURN, [])
        self._refuses_later_system = later_marks is None and not self._lacks_system
        self._keeps_one_system = (bool(later_marks) and not self._shows_later_system) or (
            later_marks is None and self._marks([_SYSTEM, _SYSTEM, _QUESTION]) != 2
        )
        self._efforts = self._nearest_efforts() if "reasoning_effort" in source else {}
        self._rewrites = self._needed_rewrites()
        plain = plain_function({"parameters": _REFERRING})["parameters"]
        self._needs_plain_schemas = self._shows(plain) and not self._shows(_REFERRING)
        # Mistral's templates have no generation prompt: the model speaks only after another has.
        ending = (self._attempt([_QUESTION, _ANSWER]) or "").rstrip()
        self._speaks_in_turn = bool(tokenizer.eos_token) and ending.endswith(tokenizer.eos_token)

    def _needed_rewrites(self) -> list[Rewrite]:
        first = self._rewrites_of_format()
        later: list[Rewrite] = [history.one_call_each] if self.calls is LLAMA else []
        # From the last to the first, so that each is tried with those that will follow it.
        for probe, remedies in reversed(_REMEDIES):
            options = [later, *([remedy, *later] for remedy in remedies)]
            later = next((each for each in options if self._holds(probe, first + each)), later)
        return first + later

    def _rewrites_of_format(self) -> list[Rewrite]:
        if not self._knows_tools:
            return [history.calls_and_results_as_text]
        if self.calls is GEMMA:  # its template leaves the turn open after a call with no result
            return [history.answer_every_call]
        if self.thought_tags is reasoning.BRACKETS:
            return [history.thoughts_as_text]
        # SmolLM3's template shows tools, and yet drops earlier calls. It also shows a result as the
        # user's own words, after which the model makes the same call again.
        as_result, as_user = (self._attempt([_QUESTION, _CALL, last]) for last in (_RESULT, _USER))
        options: list[list[Rewrite]] = [[], [history.calls_and_results_as_text]]
        if as_result != as_user:
            options.insert(1, [history.calls_as_text])
        return next((each for each in options if self._holds(_PROBES["tool"], each)), [])

    def _holds(self, probe: list[Turn], rewrites: list[Rewrite]) -> bool:
        """Whether the prompt has every mark of the rewritten probe, in its order."""
        for rewrite in rewrites:
            probe = rewrite(probe)
        text = self._attempt(probe, tools=[_FUNCTION] * self._knows_tools)
        return _MARKS.findall(text or "") == _MARKS.findall(json.dumps(probe))

    def _shows(self, schema: dict[str, Any]) -> bool:
        return _MARK in (self._attempt([_QUESTION], [_FUNCTION._replace(parameters=schema)]) or "")

    def _nearest_efforts(self) -> dict[str | None, neutral.Effort]:
        """Qwen3.8's template refuses "high", which agents send unasked. It gets the next above."""
        taken = [each for each in _EFFORTS if self._marks(_PROBES["user"], effort=each)]
        return {
            effort: next((each for each in _EFFORTS[at:] if each in taken), taken[-1])
            for at, effort in enumerate(_EFFORTS)
            if taken
        }

    def _marks(
        self, probe: list[Turn], also_parts: str = "", effort: neutral.Effort | None = None
    ) -> int | None:
        """How many of a probe's marks reach the prompt. None if the template refuses it."""
        text = self._attempt(probe, also_parts=also_parts, effort=effort)
        return None if text is None else text.count(_MARK)

    def _attempt(
        self,
        probe: list[Turn],
        tools: Sequence[neutral.Function] = (),
        also_parts: str = "",
        effort: neutral.Effort | None = None,
    ) -> str | None:
        try:
            turns = _with_content(probe, self._roles_with_parts | {also_parts})
            chat = neutral.Chat([], thinks=True if effort else None, effort=effort)
            return self._apply(turns, describe_tools(tools), chat)
        except ApiError:
            return None

    def render(self, chat: neutral.Chat) -> str:
        if not self._tokenizer.chat_template:
            raise ApiError.about(chat.param, "the model has no chat template; use /v1/completions")
        if self._drops_users:
            raise ApiError.about(chat.param, "the model's chat template leaves out a user's text")
        if taken := self._reserved.intersection(chat.variables):
            raise ApiError.about("chat_template_kwargs", f"{min(taken)} cannot be set here")
        if not 0 < len(chat.messages) <= limits.MESSAGES:
            raise ApiError.about(chat.param, f"give from 1 to {limits.MESSAGES} messages")
        turns = list(map(history.turn_of, chat.messages))
        for note in chat.notes:
            turns = history.with_note(turns, note)
        described = describe_tools(chat.tools.shown)
        if described and not self._knows_tools:
            turns, described = history.with_note(turns, history.tools_note(described)), []
        elif self._needs_plain_schemas:
            described = [
                tool | {"function": plain_function(tool["function"])} for tool in described
            ]
        if self._refuses_later_system or (chat.system_in_place and not self._shows_later_system):
            turns = history.later_system_as_user(turns)
        if self._lacks_system:
            turns = history.system_in_first_user_turn(turns)
        elif self._keeps_one_system:
            turns = history.one_system_turn(turns)
        if self._speaks_in_turn and chat.add_generation_prompt and not chat.continues:
            turns = history.end_with_user(turns)
        for rewrite in self._rewrites:
            check_allowance()
            turns = rewrite(turns)
        chat = replace(chat, effort=self._effort(chat))
        return self._apply(_with_content(turns, self._roles_with_parts), described, chat)

    def _effort(self, chat: neutral.Chat) -> neutral.Effort | None:
        effort = chat.effort
        # Mistral's templates do not read enable_thinking, so there the effort alone decides.
        if self.thought_tags is reasoning.BRACKETS and chat.thinks is not None:
            effort = (effort or "high") if chat.thinks else "none"
        return self._efforts.get(effort, effort)

    def _apply(self, turns: list[Turn], tools: list[dict[str, Any]], chat: neutral.Chat) -> str:
        asked = {"enable_thinking": chat.thinks, "reasoning_effort": chat.effort}
        variables = {name: value for name, value in asked.items() if value is not None}
        variables.update(chat.variables)
        try:
            text: str = self._tokenizer.apply_chat_template(
                turns,
                tools=tools or None,
                add_generation_prompt=chat.add_generation_prompt and not chat.continues,
                continue_final_message=chat.continues,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is a program, and fails in any way on odd input
            raise ApiError.about(chat.param, f"the chat template says: {error}") from None
        # DeepSeek-R1's template opens a thought whatever it is told, so that one is closed for it.
        tags = self.thought_tags
        if chat.forbids_thought and not chat.continues:
            if text.rstrip().endswith(tags.start):
                text += f"\n{tags.closer}\n\n"
            elif tags is reasoning.BRACKETS and not self._efforts:  # it has no way to say no
                text += tags.start + tags.closer
        return text


def describe_tools(functions: Sequence[neutral.Function]) -> list[dict[str, Any]]:
    """The tools as a template takes them, if they are within the limit."""
    described = []
    for function in functions:
        shown = {key: getattr(function, key) for key in ("name", "description", "parameters")}
        fields = {key: value for key, value in shown.items() if value is not None}
        described.append({"type": "function", "function": fields})
    if len(json.dumps(described)) > limits.TOOL_BYTES:
        raise ApiError.about("tools", f"together they are over {limits.TOOL_BYTES} bytes")
    return described


def _with_content(turns: list[Turn], roles_with_parts: set[str]) -> list[Turn]:
    """Gives each turn its content in the form that the template reads for its role."""

    def content(turn: Turn) -> str | list[dict[str, str]]:
        if turn["role"] in roles_with_parts:
            return [{"type": "text", "text": text} for text in turn["content"]]
        return history.text_of(turn)

    return [{**turn, "content": content(turn)} for turn in turns]
