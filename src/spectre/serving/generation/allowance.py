"""Bounds the CPU time that making a prompt's text may take, and the length of that text.

Python cannot stop a thread from outside, and tracing one makes it four times as slow. So the work
itself calls `check_allowance` often: a template through its sandbox, and our rewrites directly.
"""

import time
from collections.abc import Callable, Iterable
from contextvars import Context, ContextVar
from typing import Any, TypeVar

from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedEnvironment

from spectre.serving import limits

# Python would let a template keep the GIL for 5 ms, each time that the event loop needs it.
TURN_SECONDS = 0.0005
T = TypeVar("T")


# Neither is an `Exception`, which would be reported as the template's own error.
class TooSlow(BaseException): ...


class TooLong(BaseException): ...


class Allowance:
    def __init__(self, seconds: float) -> None:
        self.turn_ends = 0.0
        self._seconds, self._deadline, self._abandoned = seconds, 0.0, False

    def run(self, work: Callable[[], T]) -> T:
        self._deadline = time.thread_time() + self._seconds
        self.turn_ends = time.monotonic() + TURN_SECONDS
        context = Context()
        context.run(_current.set, self)
        return context.run(work)

    def abandon(self) -> None:
        """Stops the work at its next check. Any thread may call this."""
        self._abandoned = True

    def end_turn(self) -> None:
        if self._abandoned or time.thread_time() > self._deadline:
            raise TooSlow
        time.sleep(0)  # lets another thread take the GIL
        self.turn_ends = time.monotonic() + TURN_SECONDS


_current: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


def check_allowance() -> None:
    """Raises `TooSlow` if the work must stop. Outside `Allowance.run` it does nothing."""
    if (allowance := _current.get()) and time.monotonic() > allowance.turn_ends:
        allowance.end_turn()


def _in_turns(look_up: Callable[[Any, Any, Any], Any]) -> Callable[[Any, Any, Any], Any]:
    def checked(environment: Any, owner: Any, name: Any) -> Any:
        check_allowance()
        return look_up(environment, owner, name)

    return checked


def _join(pieces: Iterable[str]) -> str:
    """A template that repeats the tools for each message could make gigabytes from a megabyte."""
    kept, characters, allowance = [], 0, _current.get()
    for piece in pieces:
        kept.append(piece)
        characters += len(piece)
        if allowance and characters > limits.RENDERED_CHARACTERS:
            raise TooLong
    return "".join(kept)


# A template reads every field of a message through its sandbox, so the checks go there. They are
# set on the class because transformers makes the sandbox itself.
_sandbox: Any = ImmutableSandboxedEnvironment
_sandbox.getattr = _in_turns(SandboxedEnvironment.getattr)
_sandbox.getitem = _in_turns(SandboxedEnvironment.getitem)
_sandbox.concat = staticmethod(_join)
