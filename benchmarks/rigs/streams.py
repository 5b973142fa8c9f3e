"""Users who stream from a server with synthetic weights, and check every token that they get."""

import asyncio
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import aiohttp
import msgspec
import numpy as np

from benchmarks.rigs.edits import Edits
from benchmarks.rigs.readings import Readings
from benchmarks.rigs.steady import Workload
from benchmarks.rigs.traces import load_trace
from spectre.planner.trace import Trace

# Only so many of a prompt's last tokens follow the ring. A longer run could come round to its own
# answer, which lookups would then copy.
ORDERED_TOKENS = 2048
# How long a crowd's streams get to catch up, after their server has made its /metrics page.
SETTLING_SECONDS = 0.1
DECODED_TOKENS = 160


def unordered(seed: int, count: int) -> list[int]:
    """Tokens in which there is nothing to copy."""
    return np.random.default_rng(seed).integers(len(load_trace()), size=count).tolist()


class Speed(NamedTuple):
    tokens_a_second: float  # of answers, over all the time, so with prefill
    first_token_ms: float  # the median
    p99_gap_ms: float  # between two chunks of one stream


class Users:
    def __init__(
        self, client: aiohttp.ClientSession, ring: Trace, *, checks: bool = True, seed: int = 0
    ) -> None:
        """Without `checks`, an answer may leave the ring, and only its length is checked.

        With another `seed`, long prompts begin otherwise, so a prefix cache does not have them.
        """
        self._client, self._ring, self._checks, self._seed = client, len(ring), checks, seed
        self._started = 0
        self._restart_clock()

    def _restart_clock(self) -> None:
        self._began, self._tokens = time.perf_counter(), 0
        self._first_waits, self._gaps = list[float](), list[float]()

    def _speed(self) -> Speed:
        return Speed(
            self._tokens / (time.perf_counter() - self._began),
            1000 * statistics.median(self._first_waits or [math.nan]),
            1000 * float(np.quantile(self._gaps, 0.99)),
        )

    def _request(self, key: int, prompt_tokens: int, answer_tokens: int) -> tuple[list[int], int]:
        ordered = load_trace().prompt(key, min(prompt_tokens, ORDERED_TOKENS))
        return unordered(
            self._seed << 32 | key, prompt_tokens - len(ordered)
        ) + ordered, answer_tokens

    def drafted_places(self, keys: Iterable[int], work: Workload) -> np.ndarray:
        """Where these requests' answers are in the ring, but for each one's first token."""
        requests = (self._request(key, work.prompt, work.answer) for key in keys)
        places = [prompt[-1] + np.arange(2, 1 + answer) for prompt, answer in requests]
        return np.concatenate(places) % self._ring

    async def ask(self, key: int, *sizes: int) -> None:
        await self._answer(*self._request(key, *sizes))

    async def _answer(self, prompt: list[int], answer_tokens: int) -> list[int]:
        body = {"prompt": prompt, "max_tokens": answer_tokens, "temperature": 0, "stream": True}
        last_at, answer = time.perf_counter(), list[int]()
        async with self._client.post("/v1/completions", json=body | {"ignore_eos": True}) as reply:
            reply.raise_for_status()
            async for line in reply.content:
                if not line.startswith(b"data: {"):
                    continue
                text = msgspec.json.decode(line[6:])["choices"][0]["text"]
                if not (new := [int(number) for number in text.split("t")[1:]]):
                    continue
                got = len(answer)
                truth = [(prompt[-1] + 1 + got + place) % self._ring for place in range(len(new))]
                if self._checks and new != truth:
                    raise RuntimeError(f"An answer left the trace after {got} tokens: {text}")
                now = time.perf_counter()
                (self._gaps if got else self._first_waits).append(now - last_at)
                self._started += not got
                self._tokens += len(new)
                last_at = now
                answer += new
        if len(answer) != answer_tokens:
            raise RuntimeError(f"An answer has {len(answer)} of its {answer_tokens} tokens")
        return answer

    async def alone(
        self, work: Workload, keys: Iterable[int], warm_tokens: int, readings: Readings
    ) -> Speed:
        """One request after another. A key decides a request's place in the trace."""
        await self.ask(1000, work.prompt, warm_tokens)
        readings.start()
        self._restart_clock()
        for key in keys:
            await self.ask(key, work.prompt, work.answer)
        speed = self._speed()
        readings.stop()
        return speed

    async def together(
        self, batch: int, prompt_tokens: int, answer_tokens: int, on_start: Callable[[], object]
    ) -> int:
        """Calls `on_start` when each has its first token. Returns how many tokens came after."""
        async with asyncio.TaskGroup() as group:
            for key in range(batch):
                group.create_task(self.ask(key, prompt_tokens, answer_tokens))
            while self._started < batch:
                await asyncio.sleep(0.002)
            await asyncio.to_thread(on_start)
            self._restart_clock()
        return self._tokens

    async def decoding(self, work: Workload, readings: Readings) -> Speed:
        """The prompts are first put in the prefix cache, so that all begin to decode at once.

        The speed is that of the median step, since a few at each end have a smaller batch.
        """
        await self.together(work.batch, work.context, 1, lambda: None)
        readings.start()
        self._started = 0
        await self.together(work.batch, work.context, DECODED_TOKENS, lambda: None)
        speed = self._speed()._replace(tokens_a_second=work.batch / statistics.median(self._gaps))
        readings.stop()
        return speed

    async def _user(self, index: int, work: Workload, keys: Iterator[int]) -> None:
        """The first answers differ in length, so that ends are spread evenly."""
        first_answer = work.answer * (index + 1) // work.batch
        for answer in itertools.chain([first_answer], itertools.repeat(work.answer)):
            await self.ask(next(keys), work.prompt + work.answer - answer, answer)

    async def crowd(self, work: Workload, seconds: float, readings: Readings) -> Speed:
        """A steady batch."""
        keys = itertools.count()
        async with asyncio.TaskGroup() as group:
            users = [group.create_task(self._user(at, work, keys)) for at in range(work.batch)]
            while self._started < work.batch:
                await asyncio.sleep(0.02)
            await asyncio.sleep(seconds / 2)
            await asyncio.to_thread(readings.start)
            await asyncio.sleep(SETTLING_SECONDS)
            self._restart_clock()
            await asyncio.sleep(seconds)
            speed = self._speed()
            await asyncio.to_thread(readings.stop)
            for each in users:
                each.cancel()
        return speed


class Editors(Users):
    """Each asks for a recorded edit. Only a crowd's first ones start part-way through theirs."""

    def __init__(self, client: aiohttp.ClientSession, work: Workload, *, checks: bool) -> None:
        self._edits, self._work = Edits(), work
        super().__init__(client, self._edits.trace, checks=checks)

    def _request(self, key: int, prompt_tokens: int, answer_tokens: int) -> tuple[list[int], int]:
        share = answer_tokens / self._work.answer if self._work.batch > 1 else 1
        return self._edits.request(key, share)


def open_client(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(60)
    )
