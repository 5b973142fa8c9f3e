"""Takes a custom tool's text out of the JSON in which the model writes it, as that streams."""

import contextlib
import re

from pydantic_core import from_json

from spectre.serving.generation.calls.formats import TEXT_ARGUMENT

_HEAD = re.compile(rf'\{{\s{{0,64}}"{TEXT_ARGUMENT}"\s{{0,64}}:\s{{0,64}}"')
_LONGEST_HEAD = 256  # more than the pattern above can match
# Plain characters, or one escape. A character past U+FFFF takes two escapes, which go together.
_PIECE = re.compile(r'[^"\\]+|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u[0-9a-fA-F]{4}|\\.?', re.DOTALL)
_LONGEST_ESCAPE = len(r"\ud83c\udf0d")


class CustomInput:
    def __init__(self) -> None:
        self._held = ""
        self._overflow: list[str] = []  # what follows `_held`, once no head can be found in that
        self._in_string = self._is_over = False

    def add(self, arguments: str) -> str:
        """The text that is now certain."""
        if self._is_over:
            return ""
        if self._in_string:
            self._held += arguments
        elif len(self._held) > _LONGEST_HEAD:
            self._overflow.append(arguments)
        else:
            self._held += arguments
            if head := _HEAD.match(self._held):
                self._in_string, self._held = True, self._held[head.end() :]
        return self._decode(more_may_come=True) if self._in_string else ""

    def flush(self) -> str:
        if self._in_string:
            return "" if self._is_over else self._decode(more_may_come=False)
        # The model gave its argument another name. If there is only one, that is what it meant.
        arguments = self._held + "".join(self._overflow)
        with contextlib.suppress(ValueError):
            fields = from_json(arguments)
            values = [fields[TEXT_ARGUMENT]] if TEXT_ARGUMENT in fields else fields.values()
            [text] = values
            if isinstance(text, str):
                return text
        return arguments

    def _decode(self, more_may_come: bool) -> str:
        held, at, pieces = self._held, 0, []
        while piece := _PIECE.match(held, at):
            may_grow = held.startswith("\\u", at) and len(held) - at < _LONGEST_ESCAPE
            if more_may_come and (may_grow or piece[0] == "\\"):
                break
            pieces.append(_unescaped(piece[0]))
            at = piece.end()
        self._held, self._is_over = held[at:], held.startswith('"', at)
        return "".join(pieces)


def _unescaped(piece: str) -> str:
    """An escape that JSON lacks, as in `\\d`, stays as it was written."""
    if piece.startswith("\\"):
        with contextlib.suppress(ValueError):
            text: str = from_json(f'"{piece}"')
            return text
    return piece
