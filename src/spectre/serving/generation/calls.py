"""Finds tool calls in a model's answer, a character at a time, so that chunking cannot matter."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic_core import from_json

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*')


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
        self._held: list[str] = []  # may yet turn out to be part of a call
        self._opened = 0  # characters of the opener seen
        self._closing = ""  # characters of the closer to come
        self._looking = True
        self._depth, self._quoted, self._escaped, self._object_at = 0, False, False, 0
        self._named = self._streaming = False
        self._parts: list[CallPart] = []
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
        held = self._release()
        return "" if self._named or (self.count and held.isspace()) else held

    def _release(self) -> str:
        held, self._held, self._opened = "".join(self._held), [], 0
        self._looking = bool(self._form.opener)
        return held

    def _outside(self, char: str) -> str:
        opener, content = self._form.opener, ""
        if self.done:
            return ""
        if not self._looking:
            return char
        if self._closing.startswith(char):
            self._closing, self._held = self._closing[1:], []
            return ""
        if self._opened == len(opener) and char == "{":
            self._depth, self._object_at = 1, len(self._held)
        elif opener.startswith(char, self._opened):
            self._opened += 1
        elif opener.startswith(char):
            content, self._opened = self._release(), 1
        elif not char.isspace() or 0 < self._opened < len(opener):
            self._closing = ""
            return self._release() + char
        self._held.append(char)
        return content

    def _inside(self, char: str) -> str:
        if self._quoted:
            self._quoted = self._escaped or char != '"'
            self._escaped = char == "\\" and not self._escaped
        elif char == '"':
            self._quoted = True
        elif char in "{[":
            if self._depth == 1 and char == "{" and not self._named:
                self._try_head()
            self._depth += 1
        elif char in "}]":
            self._depth -= 1
        if self._streaming:
            self._write(char)
            self._streaming = self._depth > 1
        elif not self._named:
            self._held.append(char)
        return "" if self._depth else self._end_object()

    def _try_head(self) -> None:
        """When the name comes first, as it nearly always does, the arguments can stream."""
        if len(self._held) - self._object_at < 1024:
            head = _HEAD.fullmatch("".join(self._held[self._object_at :]))
            if head and head[1] in self._names:
                self._begin(head[1])
                self._streaming = True

    def _end_object(self) -> str:
        if not self._named:
            name, arguments = _whole_call("".join(self._held[self._object_at :]))
            if name not in self._names:
                self._closing = ""
                return self._release()
            self._begin(name)
            self._write(arguments)
        self._held, self._opened, self._named = [], 0, False
        self._closing, self.done = self._form.closer, not self._parallel
        return ""

    def _begin(self, name: str) -> None:
        self._parts.append(CallPart(self.count, name))
        self.count, self._named = self.count + 1, True

    def _write(self, text: str) -> None:
        if not self._parts:
            self._parts.append(CallPart(self.count - 1, None))
        self._parts[-1].arguments.append(text)


def _whole_call(text: str) -> tuple[str, str]:
    try:
        call = from_json(text)
    except ValueError:
        return "", ""
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
    written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return name if isinstance(name, str) else "", written
