"""Runs the chat template so that a slow rendering is bounded, and holds up no other request.

A template is a program, and some take quadratic time. Nothing tells how long one will take, so a
rendering starts with a small allowance of CPU time. If it uses that up, it starts again with a
larger one, on another thread. It thus waits only behind renderings that are about as slow.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from spectre.serving import limits
from spectre.serving.errors import ApiError
from spectre.serving.generation import neutral
from spectre.serving.generation.allowance import Allowance, TooLong, TooSlow

# In seconds of CPU time. Each is ten times the last, so little is lost by starting again.
ALLOWANCES = tuple(limits.RENDER_SECONDS / 10**power for power in (3, 2, 1, 0))
Render = Callable[[neutral.Chat], str]


class Renderer:
    def __init__(self, render: Render, allowances: tuple[float, ...] = ALLOWANCES) -> None:
        self._render = render
        self._threads = {seconds: ThreadPoolExecutor(1, "render") for seconds in allowances}

    async def render(self, chat: neutral.Chat) -> str:
        """If cancelled, it stops the template, or the rewriting of the history for it."""
        for seconds, thread in self._threads.items():
            allowance = Allowance(seconds)
            running = thread.submit(allowance.run, partial(self._render, chat))
            try:
                return await asyncio.wrap_future(running)
            except TooSlow:
                problem = f"takes over {seconds:g} s to render it"
            except TooLong:
                problem = f"makes over {limits.RENDERED_CHARACTERS} characters of it"
                break
            finally:
                allowance.abandon()
        raise ApiError.about(chat.param, f"the chat template {problem}. Send fewer messages")
