"""Agents' sessions, as a load for the race. Each turn sends all that came before it again."""

import itertools
from collections.abc import Iterator

import aiohttp

from benchmarks.rigs.edits import Edits
from benchmarks.rigs.steady import Workload
from benchmarks.rigs.streams import Users, unordered
from benchmarks.rigs.traces import load_trace

# As shares of the length at which a session ends: the instructions and tools that all sessions
# begin with, and a tool's result.
SHARED, TOOL_RESULT = 1 / 8, 1 / 16
# One turn in so many is a recorded edit. The others have new text, with nothing to copy.
TURNS_AN_EDIT, NEW_TOKENS = 3, 256


class Agents(Users):
    """A session grows to the workload's context length, and then a new one begins."""

    def __init__(self, client: aiohttp.ClientSession, repeat: int, *, checks: bool) -> None:
        """Each `repeat` has other tools' results, so it finds none of the last one's in a cache."""
        self._edits, self._seeds = Edits(), itertools.count((1 + repeat) << 20)
        super().__init__(client, self._edits.trace, checks=checks)

    def _request(self, key: int, prompt_tokens: int, answer_tokens: int) -> tuple[list[int], int]:
        """The end of a tool's result, which decides the answer, and that answer's length."""
        if key % TURNS_AN_EDIT:
            return load_trace().prompt(key, 1), NEW_TOKENS
        return self._edits.request(key // TURNS_AN_EDIT, 1)

    async def _user(self, index: int, work: Workload, keys: Iterator[int]) -> None:
        shared = unordered(0, int(SHARED * work.context))
        # The first sessions are part of the way through, so that their lengths are spread evenly.
        so_far = (work.context - len(shared)) * index // work.batch
        text = shared + unordered(next(self._seeds), so_far)
        # Its turns have keys of their own, because one that came twice would be copied.
        for key in itertools.count(index * len(self._edits.answers) // work.batch * TURNS_AN_EDIT):
            ending, answer_tokens = self._request(key + index % TURNS_AN_EDIT, 0, 0)
            filling = max(int(TOOL_RESULT * work.context) - len(ending), 1)
            result = unordered(next(self._seeds), filling) + ending
            if len(text) + len(result) + answer_tokens > work.context:
                text = shared
            prompt = text + result
            text = prompt + await self._answer(prompt, answer_tokens)
