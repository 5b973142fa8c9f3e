"""Finds tool calls in a model's answer, a character at a time, so that chunking cannot matter."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from pydantic_core import from_json

from spectre.serving.generation.calls import formats
from spectre.serving.generation.calls.formats import CallFormat
from spectre.serving.generation.calls.json_arguments import JsonReader, escaped, quoted, read_whole
from spectre.serving.generation.calls.scanner import (
    END,
    SPACE,
    CutShortError,
    Reading,
    Scanner,
    any_of,
)
from spectre.serving.generation.calls.xml_arguments import XmlReader
from spectre.serving.generation.neutral import Function

_NAME = r"([\w.:/-]{1,513}+)"  # with its namespace
_JSON_HEAD = (
    rf'\{{{SPACE}"name"{SPACE}:{SPACE}"{_NAME}"{SPACE},'
    rf'{SPACE}"(?:arguments|parameters)"{SPACE}:{SPACE}(?=\{{)'
)
_HEADS = {
    formats.QWEN_XML: rf"""<function=["']?{_NAME}["']?[>\n]""",
    formats.GEMMA: rf"call:{_NAME}{SPACE}(?=\{{)",
    formats.MISTRAL: rf"{_NAME}(?:\[CALL_ID\]\w{{0,64}}+)?(?:\[ARGS\])?{SPACE}(?=\{{)",
}
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}


class _Syntax(NamedTuple):
    """A format's patterns."""

    lead: str  # the opener, and the white space around it, before what may be a call
    head: str  # from there to the arguments. Its group is the function's name
    leftover: str  # one of the marks that may follow a call
    tags: list[str]


@cache
def _syntax_of(form: CallFormat, exact: bool) -> _Syntax:
    head, opener = _HEADS.get(form, _JSON_HEAD), SPACE + any_of(form.opener)
    if form is formats.MISTRAL_LIST:
        opener += rf"{SPACE}\[?"
    elif form is formats.QWEN_XML:  # after some text, these models often leave the opener out
        opener = rf"(?:{opener}|\s{{0,63}}\n(?=<function=))"
        head = head if exact else f"(?|{head}|{_JSON_HEAD})"  # or fall back to Qwen3's format
    tags = [tag for tag in (form.opener, form.closer) if len(tag) > 1]
    start = r"\{" if form.is_json else head
    leftover = SPACE + any_of(*"}];,", *filter(None, [form.tail, form.closer]))
    return _Syntax(f"{opener}{SPACE}(?={start})", head, leftover, tags)


@dataclass(slots=True)
class CallPart:
    index: int
    name: str | None  # only in a call's first part
    arguments: list[str] = field(default_factory=list)  # pieces of JSON


class CallParser:
    """What is not a call is content, exactly as it was written."""

    def __init__(
        self, form: CallFormat, functions: Sequence[Function], *, parallel: bool, exact: bool
    ) -> None:
        """`exact` says that a grammar holds the calls to their format, so they have no slips."""
        self._form, self._syntax = form, _syntax_of(form, exact)
        self._functions = {function.name: function for function in functions}
        self._parallel, self._exact = parallel, exact
        self._text, self._reading = Scanner(), self._read_answer()
        self._content: list[str] = []
        self._parts: list[CallPart] = []
        self._in_call = False  # from a call's name to the last of the marks that follow it
        self.in_arguments = False  # of a call that is being streamed
        self.count = 0
        self.done = False  # it has the one call that it may take

    def add(self, text: str) -> str:
        """The content that is now certain."""
        with contextlib.suppress(CutShortError):
            for char in text:
                self._text.rest += char
                next(self._reading, None)
        content, self._content = "".join(self._content), []
        return content

    def take(self) -> list[CallPart]:
        parts, self._parts = self._parts, []
        return parts

    def flush(self, *, model_ended: bool) -> str:
        """A call that the model itself has ended gets the brackets that it lacks."""
        is_past_arguments = self._in_call and not self.in_arguments
        content = self.add(END) if model_ended and not is_past_arguments else ""
        held = "" if self._in_call else "".join(self._text.taken) + self._text.rest
        return content + held.removesuffix(END)

    def _read_answer(self) -> Reading[None]:
        text, form = self._text, self._form
        # A grammar knows a call by its opener, so one without it would not have been checked.
        may_lack_opener = form is formats.QWEN_XML or (form.is_json and not self._exact)
        while not self.done:
            if may_lack_opener and (yield from text.peek(SPACE + self._syntax.head)):
                yield from text.until(r"\S")
            elif form.opener or (yield from text.peek(self._syntax.lead)):
                if not (yield from text.until(self._syntax.lead, self._release)):
                    return
                yield from text.take(self._syntax.lead)
            else:
                break
            may_lack_opener = yield from self._read_call()
            if not may_lack_opener:
                self._release()
                if not form.opener:
                    break
        if not self.done:
            yield from text.until(END, self._release)

    def _release(self, _: str = "") -> None:
        """All that has been read since the last call turns out to be content."""
        self._content += self._text.taken
        self._text.taken.clear()

    def _read_call(self) -> Reading[bool]:
        """False if it is no call after all."""
        text = self._text
        head = yield from text.peek(self._syntax.head)
        if head and (function := self._functions.get(head[1])):
            # The name has come first, as it nearly always does, so the arguments can stream.
            is_json = text.skip(head.end()).startswith("{")
            self._announce(function.name)
            self.in_arguments = True
            yield from self._read_arguments(function)
            self.in_arguments, self.done = False, not self._parallel
            if is_json:  # the rest of its object, such as Mistral's id
                yield from JsonReader(text, {}, len, self._syntax.tags).members()
        elif not (self._form.is_json and (yield from self._read_object())):
            return False
        while (yield from text.take(self._syntax.leftover)):
            pass
        text.taken.clear()
        self._in_call = self.done
        return True

    def _read_arguments(self, function: Function) -> Reading[None]:
        text, form, schema = self._text, self._form, function.parameters or {}
        if function.grammar is not None:
            yield from text.take(SPACE + any_of(form.before_text))
            self._write(f'{{"{formats.TEXT_ARGUMENT}": "')
            ending = f"{any_of(form.text_ending)}?{END}"
            yield from text.until(ending, lambda piece: self._write(escaped(piece)))
            text.skip(len(text.rest) - len(END))
            self._write('"}')
        elif form is formats.QWEN_XML:
            yield from XmlReader(text, schema, self._write, exact=self._exact).arguments()
        else:
            yield from JsonReader(text, schema, self._write, self._syntax.tags).value()

    def _read_object(self) -> Reading[bool]:
        """A call whose keys come in another order is known to be one only at its end."""
        pieces: list[str] = []
        yield from JsonReader(self._text, {}, pieces.append, self._syntax.tags).value()
        call = from_json("".join(pieces))
        name, given = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        # Any other key shows that this is data, or a tool's definition, with a name of its own.
        if not (call.keys() <= _CALL_KEYS and isinstance(name, str) and name in self._functions):
            return False
        written = given if isinstance(given, str) else quoted(given)
        arguments = read_whole(written.strip(), self._functions[name].parameters or {})
        if not arguments.startswith("{") or self._functions[name].grammar is not None:
            return False
        self._announce(name)
        self._write(arguments)
        self.done = not self._parallel
        return True

    def _announce(self, name: str) -> None:
        self._parts.append(CallPart(self.count, name))
        self.count, self._in_call = self.count + 1, True

    def _write(self, text: str) -> None:
        if not self._parts:
            self._parts.append(CallPart(self.count - 1, None))
        self._parts[-1].arguments.append(text)
