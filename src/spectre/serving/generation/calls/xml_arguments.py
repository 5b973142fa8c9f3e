"""The arguments of Qwen3.5 and Qwen3-Coder: each value is bare text, and the schema gives its type.

    <parameter=city>
    Oslo
    </parameter>
    </function>

A JSON object may stand in place of the parameters. A grammar asks for that where it must.
"""

from typing import Any

from spectre.serving.generation.calls.formats import PARAMETER_CLOSER, PARAMETER_OPENER, QWEN_XML
from spectre.serving.generation.calls.json_arguments import JsonReader, converted, escaped, quoted
from spectre.serving.generation.calls.scanner import (
    END,
    SPACE,
    CutShortError,
    Reading,
    Scanner,
    Write,
    any_of,
)
from spectre.serving.generation.calls.values import ALL_TYPES, types_of

LONGEST_NAME = 256
# A model may leave out </function>, and close the whole call or begin the next.
_ENDINGS = (QWEN_XML.tail, QWEN_XML.closer, QWEN_XML.opener, QWEN_XML.before_name)
_TAG = any_of(PARAMETER_OPENER, *_ENDINGS, END)
# A name whose > is missing ends with its line.
_NAMED = rf"{PARAMETER_OPENER}([^>\n{END}]{{0,{LONGEST_NAME}}}+)[>\n]"
# A value may hold </parameter>, so it ends only where another tag follows that.
_CLOSED = rf"\n?{PARAMETER_CLOSER}{SPACE}{_TAG}"
# With no </parameter>, it ends where the call does, or where a line begins the next parameter.
_UNCLOSED = (
    rf"\n?{QWEN_XML.tail}{SPACE}{any_of(QWEN_XML.closer, END)}|\n?{QWEN_XML.closer}{SPACE}{END}"
    rf"|\n{_NAMED}"
)


class XmlReader:
    def __init__(self, text: Scanner, schema: dict[str, Any], write: Write, *, exact: bool) -> None:
        """With `exact`, a grammar has made the model close each value, so none ends sooner."""
        self._text, self._schema, self._write = text, schema, write
        self._value_end = _CLOSED if exact else f"{_CLOSED}|{_UNCLOSED}"
        self._names: set[str] = set()  # of the parameters that have been written

    def arguments(self) -> Reading[None]:
        """Begins after the function's name."""
        text = self._text
        if (yield from text.peek(rf"{SPACE}\{{")):
            yield from JsonReader(text, self._schema, self._write, _ENDINGS).value()
            return
        self._write("{")
        yield from text.until(_TAG)
        while (yield from text.peek(PARAMETER_OPENER)):
            named = yield from text.peek(_NAMED)
            text.skip(named.end() if named else len(PARAMETER_OPENER))
            if named:
                yield from self._parameter(self._name(named[1]))
            yield from text.until(_TAG)
        self._write("}")

    def _name(self, written: str) -> str:
        return written if self._is_declared(written) else written.strip(" \"'=")

    def _is_declared(self, name: str) -> bool:
        declared = self._schema.get("properties")
        has_type = types_of(self._schema, self._schema, [name]) is not ALL_TYPES
        return has_type or (isinstance(declared, dict) and name in declared)

    def _parameter(self, name: str) -> Reading[None]:
        types = types_of(self._schema, self._schema, [name])
        key = f"{', ' if self._names else ''}{quoted(name)}: "
        if types == {"string"}:
            self._names.add(name)
            self._write(f'{key}"')
            yield from self._value(lambda piece: self._write(escaped(piece)))
            self._write('"')
            return
        pieces: list[str] = []
        yield from self._value(pieces.append)
        # A model that is told to leave a parameter out may write it with no value.
        if (value := "".join(pieces)).strip() or "string" in types:
            self._names.add(name)
            self._write(key + converted(value, self._schema, [name]))

    def _value(self, write: Write) -> Reading[None]:
        text = self._text
        if not (yield from self._is_at_end()):
            yield from text.take(r"\n")
        while (yield from text.until(self._value_end, write)):
            if (yield from self._is_at_end()):
                return
            write(text.skip(1))
        raise CutShortError

    def _is_at_end(self) -> Reading[bool]:
        """A parameter that the function lacks, or has been given, is part of the value's text."""
        found = yield from self._text.peek(self._value_end)
        if found is None or found.lastindex is None:
            return found is not None
        name = self._name(found[1])
        return name not in self._names and self._is_declared(name)
