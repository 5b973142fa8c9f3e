"""Reads arguments that are JSON or nearly so, and writes them as valid JSON of the schema's types.

That covers Gemma 4's own syntax, which has bare keys, and strings with no escapes:

    {city:<|"|>Oslo<|"|>,days:[1,2]}

It also covers the slips that models make: Python's quotes and words, `=` for `:`, a missing quote
or bracket, a quote or line break that is not escaped, and a number in quotes.
"""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from spectre.serving import limits
from spectre.serving.generation.calls.formats import GEMMA_QUOTE
from spectre.serving.generation.calls.scanner import (
    END,
    SPACE,
    CutShortError,
    Reading,
    Scanner,
    Write,
    any_of,
)
from spectre.serving.generation.calls.values import Path, type_of, types_of

# Deeper brackets are read as text, so that a client can send the arguments back within a body.
_DEEPEST = limits.DEPTH - 10
# Chat templates write earlier calls with Python's words, so models do too.
_WORDS = {"True": "true", "False": "false", "None": "null"}
_GEMMA_QUOTE = any_of(GEMMA_QUOTE)
_QUOTE = rf"""(?:["']|{_GEMMA_QUOTE})"""
_QUOTES_WITHIN = {GEMMA_QUOTE: '"', r"\'": "'"}
_HEX = "[0-9a-fA-F]"
_ESCAPE = (
    rf"""\\(?:["'\\/bfnrt]|u[0-9a-cefA-CEF]{_HEX}{{3}}|u[dD][0-7]{_HEX}{{2}}"""
    rf"|u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"  # a character past U+FFFF
)
_QUOTED_KEY = rf'"(?:[^"\\]|\\.){{0,256}}+(?:"{SPACE}[:=\s]|[^"])'
_OTHER_KEY = rf'(?:{_GEMMA_QUOTE}|[^:=,(){{}}\[\]"<\n]{{1,256}}+[:=])'


class JsonReader:
    def __init__(
        self, text: Scanner, schema: dict[str, Any], write: Write, tags: Sequence[str] = ()
    ) -> None:
        """Where one of `tags` comes between values, the model has left out the closing brackets."""
        self._text, self._schema, self._write = text, schema, write
        self._end = end = any_of(END, *tags)
        # A value ends only where one of these follows it, so a stray quote within it does no harm.
        self._after_item = rf"{SPACE}(?:[,\]}}\s]|{end})"
        self._after_member = (
            rf"{SPACE}(?:(?:,{SPACE})?+(?:[}}\s]|{end}|{_QUOTED_KEY})|,{SPACE}{_OTHER_KEY})"
        )
        # Here the model has closed its call and ended its answer, but not closed the last string.
        self._unclosed = rf"\}}{{0,2}}{SPACE}{any_of(*tags)}{SPACE}{END}" if tags else "(?!)"

    def value(self, path: Path = (), after: str = END) -> Reading[None]:
        """`after` is the pattern for what follows a value in this place."""
        text, types = self._text, types_of(self._schema, self._schema, path)
        yield from text.until(r"\S")
        opening = yield from text.take(rf"[{{\[]|{_QUOTE}" if len(path) < _DEEPEST else _QUOTE)
        pieces: list[str] = []
        if opening in ("{", "["):
            yield from self._container(opening, path, as_text=bool(path) and types == {"string"})
        elif opening and "string" in types:
            self._write('"')
            yield from self._string(opening, after, lambda piece: self._write(escaped(piece)))
            self._write('"')
        elif opening:
            yield from self._string(opening, after, pieces.append)
            self._write(converted("".join(pieces), self._schema, path))
        else:
            # Gemma may leave out a string's first quote and still write its last.
            yield from text.until(f"{_GEMMA_QUOTE}?{after}", pieces.append)
            if text.rest == END:
                raise CutShortError
            yield from text.take(_GEMMA_QUOTE)
            word = "".join(pieces).strip()
            self._write("null" if word in ("null", "None") else converted(word, self._schema, path))

    def _container(self, opening: str, path: Path, *, as_text: bool) -> Reading[None]:
        """A model that is asked for a file's JSON text may write the JSON itself."""
        write = self._write
        if as_text:
            write('"')
            self._write = lambda piece: write(escaped(piece))
        self._write(opening)
        yield from self.members(path) if opening == "{" else self._items(path)
        self._write("}" if opening == "{" else "]")
        self._write = write
        if as_text:
            write('"')

    def members(self, path: Path = ()) -> Reading[None]:
        """The rest of an object."""
        text, comma = self._text, ""
        while (yield from self._has_more()):
            key: list[str] = []
            if quote := (yield from text.take(_QUOTE)):
                yield from self._string(quote, "", key.append)
            else:
                yield from text.until(rf"[:=,}}\]]|{self._end}", key.append)
            if (yield from text.take(rf"{SPACE}[:=]")):
                name = "".join(key) if quote else "".join(key).strip().rstrip("\"'")
                self._write(f"{comma}{quoted(name)}: ")
                yield from self.value([*path, name], self._after_member)
                comma = ", "

    def _items(self, path: Path) -> Reading[None]:
        count = 0
        while (yield from self._has_more()):
            self._write(", " if count else "")
            yield from self.value([*path, count], self._after_item)
            count += 1

    def _has_more(self) -> Reading[bool]:
        """Reads up to the next item or member, or else past the closing bracket."""
        text = self._text
        yield from text.until(r"[^\s,]")
        return not ((yield from text.take(r"[}\]]")) or (yield from text.peek(self._end)))

    def _string(self, quote: str, after: str, write: Write) -> Reading[None]:
        text, closing = self._text, any_of(quote)
        closing += f"{_GEMMA_QUOTE}?" if quote == "'" and after else ""
        end = f"{closing}{after}|{self._unclosed}"
        # Within one of its own strings, Gemma may write its quote for a plain one.
        escape = _GEMMA_QUOTE if quote == GEMMA_QUOTE else _ESCAPE
        while (yield from text.until(f"{end}|{escape}", write)):
            if (yield from text.peek(end)):
                yield from text.take(closing)
                return
            written = yield from text.take(escape)
            write(_QUOTES_WITHIN.get(written) or from_json(f'"{written}"'))
        raise CutShortError


def converted(text: str, schema: dict[str, Any], path: Path) -> str:
    """The JSON for a value whose type only the schema can tell.

    Text that does not fit the schema is still passed on, so that the client can say why.
    """
    types, word = types_of(schema, schema, path), text.strip()
    word = _WORDS.get(word, word)
    if "string" not in types and word.lower() in ("true", "false", "null"):
        word = word.lower()
    try:
        kind = type_of(from_json(word, allow_inf_nan=False))
    except ValueError:
        kind = ""
    if "string" in types and kind not in types - {"string"}:
        return quoted(text)
    if word.startswith(("{", "[")):
        return read_whole(word, schema, path) or quoted(text)
    return word if kind else quoted(text)


def read_whole(text: str, schema: dict[str, Any], path: Path = ()) -> str:
    """The JSON for a text that is all one value. Empty for any other."""
    scanner, pieces = Scanner(), list[str]()
    reading = JsonReader(scanner, schema, pieces.append).value(path)
    with contextlib.suppress(CutShortError):
        for count, char in enumerate(text + END, 1):
            scanner.rest += char
            if next(reading, True):
                return "".join(pieces) if count >= len(text) and scanner.rest in END else ""
    return ""


def quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaped(text: str) -> str:
    return quoted(text)[1:-1]
