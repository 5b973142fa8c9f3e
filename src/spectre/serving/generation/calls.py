"""Finds tool calls in a model's answer, a character at a time, so that chunking cannot matter."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic_core import from_json

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*')
# A head has a name of 256 characters at most. The bound saves matching a long object again.
LONGEST_HEAD = 1024
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}


class CallFormat(NamedTuple):
    """A call is a JSON object after `opener`. With no opener, calls come before any text."""

    opener: str
    closer: str
    arguments: str


QWEN = CallFormat("<tool_call>", "</tool_call>", "arguments")
LLAMA = CallFormat("", ";", "parameters")


@dataclass(slots=True)
class CallPart:
    index: int
    name: str | None  # only in a call's first part
    arguments: list[str] = field(default_factory=list)


class CallParser:
    """What is not a call to one of `names` is content, exactly as it was written."""

    def __init__(self, form: CallFormat, names: Collection[str], *, parallel: bool) -> None:
        self._form, self._names, self._parallel = form, names, parallel
        self._looking = True  # for calls; with no opener, only until the first text
        self._lead = ""  # text outside any object, which may yet be a closer or lead to a call
        self._closer_due = False
        self._object: list[str] = []  # of the object under way, until it is known to be a call
        self._depth, self._quoted, self._escaped = 0, False, False
        self._is_call = False  # the object under way has been announced as a call
        self._parts: list[CallPart] = []
        self.in_arguments = False  # of a call that is being streamed
        self.count = 0
        self.done = False  # it has the one call that it may take

    def add(self, text: str) -> str:
        """The content that is now certain."""
        if not self._looking:
            return text
        return "".join(self._inside(c) if self._depth else self._outside(c) for c in text)

    def take(self) -> list[CallPart]:
        parts, self._parts = self._parts, []
        return parts

    def flush(self) -> str:
        only_a_closer = not self._depth and self._may_be_closer(self._lead.lstrip())
        trailing_space = self.count and not self._depth and self._lead.isspace()
        return "" if self._is_call or only_a_closer or trailing_space else self._release()

    def _release(self) -> str:
        """What was held turns out to be content."""
        held = self._lead + "".join(self._object)
        self._lead, self._object, self._closer_due = "", [], False
        self._looking = bool(self._form.opener)
        return held

    def _may_be_closer(self, text: str) -> bool:
        return self._closer_due and self._form.closer.startswith(text)

    def _outside(self, char: str) -> str:
        if self.done:
            return ""
        if not self._looking:
            return char
        opener, lead = self._form.opener, (self._lead + char).lstrip()
        if char == "{" and self._lead.strip() == opener:
            self._depth, self._object = 1, [char]
        elif self._closer_due and lead == self._form.closer:
            self._lead, self._closer_due = "", False
        elif self._may_be_closer(lead) or opener.startswith(lead) or lead.rstrip() == opener:
            self._lead += char
        elif opener.startswith(char):
            content, self._lead = self._release(), char
            return content
        else:
            return self._release() + char
        return ""

    def _inside(self, char: str) -> str:
        if self._quoted:
            self._quoted = self._escaped or char != '"'
            self._escaped = char == "\\" and not self._escaped
        elif char == '"':
            self._quoted = True
        elif char in "{[":
            if self._depth == 1 and char == "{" and not self._is_call:
                self._announce_early()
            self._depth += 1
        elif char in "}]":
            self._depth -= 1
        elif char == self._form.opener[:1]:
            # JSON has no place for a tag. The model left out a brace, and later calls still count.
            self._depth, self.in_arguments = 0, False
            return self._end_object() + self._outside(char)
        if self.in_arguments:
            self._write(char)
            self.in_arguments = self._depth > 1
        elif not self._is_call:
            self._object.append(char)
        return "" if self._depth else self._end_object()

    def _announce_early(self) -> None:
        """When the name comes first, as it nearly always does, the arguments can stream."""
        if len(self._object) < LONGEST_HEAD:
            head = _HEAD.fullmatch("".join(self._object))
            if head and head[1] in self._names:
                self._announce(head[1])
                self.in_arguments = True

    def _end_object(self) -> str:
        if not self._is_call:
            name, arguments = _whole_call("".join(self._object))
            if name not in self._names:
                return self._release()
            self._announce(name)
            self._write(arguments)
        self._lead, self._object, self._is_call = "", [], False
        self._closer_due, self.done = True, not self._parallel
        return ""

    def _announce(self, name: str) -> None:
        self._parts.append(CallPart(self.count, name))
        self.count, self._is_call = self.count + 1, True

    def _write(self, text: str) -> None:
        if not self._parts:
            self._parts.append(CallPart(self.count - 1, None))
        self._parts[-1].arguments.append(text)


def _whole_call(text: str) -> tuple[str, str]:
    """A call's name and arguments. The name is empty if the object is not a call."""
    try:
        call = from_json(text)
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = from_json(arguments)
    except ValueError:
        return "", ""
    # Any other key shows that this is data, or a tool's definition, that happens to have a name.
    if call.keys() <= _CALL_KEYS and isinstance(name, str) and isinstance(arguments, dict):
        return name, json.dumps(arguments, ensure_ascii=False)
    return "", ""
