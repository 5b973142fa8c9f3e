"""Runs the chat template so that a slow rendering is bounded, and holds up no other request.

A template is a program, and some take quadratic time. Nothing tells how long one will take, so a
rendering starts with a small allowance of CPU time. If it uses that up, it starts again with a
larger one, on another thread. It thus waits only behind renderings that are about as slow.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedEnvironment

from spectre.serving import limits
from spectre.serving.errors import ApiError
from spectre.serving.generation import neutral

# In seconds of CPU time. Each is ten times the last, so little is lost by starting again.
ALLOWANCES = tuple(limits.RENDER_SECONDS / 10**power for power in (3, 2, 1, 0))
# Python would let a template keep the GIL for 5 ms, each time that the event loop needs it.
TURN_SECONDS = 0.0005
Render = Callable[[neutral.Chat], str]


class Renderer:
    def __init__(self, render: Render, allowances: tuple[float, ...] = ALLOWANCES) -> None:
        self._render = render
        self._threads = {seconds: ThreadPoolExecutor(1, "render") for seconds in allowances}

    async def render(self, chat: neutral.Chat) -> str:
        """If cancelled, it stops the template."""
        for seconds, thread in self._threads.items():
            attempt = _Attempt(seconds)
            running = thread.submit(Context().run, attempt.run, self._render, chat)
            try:
                return await asyncio.wrap_future(running)
            except _TooSlow:
                problem = f"takes over {seconds:g} s to render it"
            except _TooLong:
                problem = f"makes over {limits.RENDERED_CHARACTERS} characters of it"
                break
            finally:
                attempt.abandoned = True
        raise ApiError.about(chat.param, f"the chat template {problem}. Send fewer messages")


# Neither is an `Exception`, which would be reported as the template's own error.
class _TooSlow(BaseException): ...


class _TooLong(BaseException): ...


class _Attempt:
    def __init__(self, seconds: float) -> None:
        self.abandoned, self.turn_ends = False, 0.0
        self._seconds, self._deadline = seconds, 0.0

    def run(self, render: Render, chat: neutral.Chat) -> str:
        self._deadline = time.thread_time() + self._seconds
        self.turn_ends = time.monotonic() + TURN_SECONDS
        _attempt.set(self)
        return render(chat)

    def end_turn(self) -> None:
        if self.abandoned or time.thread_time() > self._deadline:
            raise _TooSlow
        time.sleep(0)  # lets another thread take the GIL
        self.turn_ends = time.monotonic() + TURN_SECONDS


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


def _in_turns(look_up: Callable[[Any, Any, Any], Any]) -> Callable[[Any, Any, Any], Any]:
    def checked(environment: Any, owner: Any, name: Any) -> Any:
        if (attempt := _attempt.get()) and time.monotonic() > attempt.turn_ends:
            attempt.end_turn()
        return look_up(environment, owner, name)

    return checked


def _join(pieces: Iterable[str]) -> str:
    """A template that repeats the tools for each message could make gigabytes from a megabyte."""
    kept, characters, attempt = [], 0, _attempt.get()
    for piece in pieces:
        kept.append(piece)
        characters += len(piece)
        if attempt and characters > limits.RENDERED_CHARACTERS:
            raise _TooLong
    return "".join(kept)


# Python cannot stop a thread from outside, and tracing one makes it four times as slow. But a
# template reads every field of a message through its sandbox, so the checks go there. They are set
# on the class because transformers makes the sandbox itself.
_sandbox: Any = ImmutableSandboxedEnvironment
_sandbox.getattr = _in_turns(SandboxedEnvironment.getattr)
_sandbox.getitem = _in_turns(SandboxedEnvironment.getitem)
_sandbox.concat = staticmethod(_join)
