"""Takes a custom tool's text out of the JSON in which the model writes it, as that streams."""

import contextlib
import re

from pydantic_core import from_json

from spectre.serving.generation.calls.formats import TEXT_ARGUMENT

# The call parser writes valid JSON with this spacing, and never cuts a piece within an escape.
_HEAD = f'{{"{TEXT_ARGUMENT}": "'
_WITHIN_STRING = re.compile(r'(?:[^"\\]+|\\.)*+')


class CustomInput:
    def __init__(self) -> None:
        self._start = ""  # of the arguments, no longer than the head
        self._held: list[str] = []  # all of them, for as long as they do not begin with the head
        self._is_over = False

    def add(self, arguments: str) -> str:
        """The text that is now certain."""
        missing = len(_HEAD) - len(self._start)
        self._start += arguments[:missing]
        if self._start != _HEAD:
            self._held.append(arguments)
            return ""
        within = None if self._is_over else _WITHIN_STRING.match(arguments, missing)
        if within is None:
            return ""
        self._is_over = within.end() < len(arguments)
        return str(from_json(f'"{within[0]}"'))

    def flush(self) -> str:
        if self._start == _HEAD:
            return ""
        # The model gave its argument another name. If there is only one, that is what it meant.
        arguments = "".join(self._held)
        with contextlib.suppress(ValueError):
            fields = from_json(arguments)
            values = [fields[TEXT_ARGUMENT]] if TEXT_ARGUMENT in fields else fields.values()
            [text] = values
            if isinstance(text, str):
                return text
        return arguments
