"""Lets a reader treat an answer that is still being written as if it were whole.

Each reader is a generator. It yields when it cannot decide without the next character.
"""

from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

# This follows an answer that the model has ended itself. No decoded text holds a lone surrogate.
END = "\ud800"
# A pattern is matched again for each new character, so none may look ahead without a bound.
SPACE = r"\s{0,64}+"
# Unlike `re`, `regex` can say that a text may yet match, once there is more of it.
_compiled = cache(regex.compile)


class CutShortError(Exception):
    """The answer ended in the middle of a value, so nobody knows what was meant."""


class Scanner:
    """Patterns must come from the code and never from a request, since they are kept compiled."""

    def __init__(self, text: str = "") -> None:
        self.rest = text  # what has been written and not yet read
        self.taken: list[str] = []  # what has been read

    def peek(self, pattern: str) -> Reading["regex.Match[str] | None"]:
        """The first match that is complete counts, so a pattern must not end in a repetition."""
        while (found := self._match(pattern)) and found.partial:
            yield
        return found

    def take(self, pattern: str) -> Reading[str]:
        """Reads past the pattern. Empty if it does not come next."""
        found = yield from self.peek(pattern)
        return self.skip(found.end() if found else 0)

    def until(self, pattern: str, write: Write = len) -> Reading[bool]:
        """Passes on the text before the pattern. False if the answer ends without it."""
        while True:
            if found := self._match(pattern):
                if not found.partial:
                    return True
                yield
            elif self.rest == END:
                return False
            else:
                write(self.skip(1))

    def skip(self, count: int) -> str:
        text, self.rest = self.rest[:count], self.rest[count:]
        self.taken.append(text)
        return text

    def _match(self, pattern: str) -> "regex.Match[str] | None":
        # Letting go of the GIL for each character would stall the event loop behind any thread.
        partial = not self.rest.endswith(END)
        return _compiled(pattern).match(self.rest, partial=partial, concurrent=False)


def any_of(*texts: str) -> str:
    """A pattern for any one of these texts."""
    return f"(?:{'|'.join(map(regex.escape, texts))})"
