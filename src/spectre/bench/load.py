"""Sends streamed chat requests to a server, and times them."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp

from spectre.bench.prompts import Prompt
from spectre.bench.server import ServerUnderTest

ERROR_CHARACTERS = 300  # of a server's error that are kept for the report


class Arrivals(NamedTuple):
    """One of: so many requests at a time, Poisson arrivals at a rate, or a trace at a speed."""

    kind: str
    amount: float

    def __str__(self) -> str:
        unit = {"concurrency": "at a time", "rate": "a second", "replay": "× the trace"}[self.kind]
        return f"{self.amount:g} {unit}"


@dataclass
class Timing:
    """When a request was sent, and when its first and last tokens came."""

    sent: float = field(default_factory=time.perf_counter)
    first: float | None = None
    last: float = 0.0
    tokens: int = 0
    error: str = ""
    category: str = ""
    # How many of its tokens were drafts, and the rounds that followed its first token, if the
    # server tells these for each request.
    accepted: int = 0
    rounds: int | None = None


class Sender:
    def __init__(
        self, server: ServerUnderTest, options: dict[str, Any], done: Callable[[], None]
    ) -> None:
        """`options` are fields of every request, and outrank a prompt's own."""
        self._server, self._options, self._done = server, options, done
        self.timings: list[Timing] = []

    async def send(self, index: int, prompt: Prompt) -> None:
        body: dict[str, Any] = {"model": self._server.model, "messages": prompt.chat(index)}
        body |= {"temperature": 0} | prompt.options | self._options
        stream_options = {"include_usage": True}
        # With a prediction, the usage counts only the prediction's drafts.
        counts_rounds = self._server.is_spectre and not prompt.prediction
        if counts_rounds:
            stream_options["continuous_usage_stats"] = True
        body |= {"stream": True, "stream_options": stream_options}
        if prompt.max_tokens:
            body["max_tokens"] = prompt.max_tokens
        if prompt.prediction:
            body["prediction"] = {"type": "content", "content": prompt.prediction}
        self.timings.append(timing := Timing(category=prompt.category))
        try:
            async with self._server.request("POST", "/v1/chat/completions", body) as response:
                if response.status != 200:
                    text = await response.text(errors="replace")
                    timing.error = f"HTTP {response.status}: {text[:ERROR_CHARACTERS]}"
                else:
                    await _read(response, timing, counts_rounds)
        except TimeoutError:
            timing.error = "The server went silent"
        except (aiohttp.ClientError, ValueError, TypeError, AttributeError) as error:
            timing.error = f"{type(error).__name__}: {error}"[:ERROR_CHARACTERS]
        self._done()

    async def run(self, prompts: Iterable[Prompt], arrivals: Arrivals, seed: int) -> None:
        numbered = enumerate(prompts)
        async with asyncio.TaskGroup() as group:
            if arrivals.kind == "concurrency":
                for _ in range(int(arrivals.amount)):
                    group.create_task(self._in_turn(numbered))
                return
            began, rng, due = time.perf_counter(), random.Random(seed), 0.0
            for index, prompt in numbered:
                if arrivals.kind == "replay":
                    due = (prompt.at or 0) / arrivals.amount
                elif index:
                    due += rng.expovariate(arrivals.amount)
                await asyncio.sleep(began + due - time.perf_counter())
                group.create_task(self.send(index, prompt))

    async def _in_turn(self, numbered: Iterator[tuple[int, Prompt]]) -> None:
        for index, prompt in numbered:
            await self.send(index, prompt)

    async def beside(
        self, work: Coroutine[Any, Any, None], prompts: list[Prompt], rate: float, seed: int
    ) -> None:
        """Keeps sending for as long as `work` lasts."""
        sending = asyncio.create_task(
            self.run(itertools.cycle(prompts), Arrivals("rate", rate), seed)
        )
        try:
            await work
        finally:
            sending.cancel()
            await asyncio.wait([sending])


async def _read(response: aiohttp.ClientResponse, timing: Timing, counts_rounds: bool) -> None:
    finished, counted = False, 1  # the first token comes from the prefill, and not from a round
    async for line in response.content:
        if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
            continue
        event, now = json.loads(data), time.perf_counter()
        if error := event.get("error"):
            timing.error = str(error)[:ERROR_CHARACTERS]
            return
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            finished |= bool(choice.get("finish_reason"))
            if any(value for key, value in delta.items() if key != "role"):
                timing.first, timing.last = timing.first or now, now
                timing.tokens += 1  # a chunk may hold several; the usage corrects this
        if usage := event.get("usage"):
            timing.tokens = int(usage.get("completion_tokens"))
            details = usage.get("completion_tokens_details") or {}
            accepted = details.get("accepted_prediction_tokens")
            if counts_rounds and accepted is not None:
                timing.rounds = timing.rounds or 0
                if (new_tokens := timing.tokens - counted) > 0:
                    # Each round adds one bonus token, except a last one that ends on a draft.
                    timing.rounds += max(new_tokens - (accepted - timing.accepted), 1)
                    counted, timing.accepted = timing.tokens, accepted
        # vLLM sends this with --per-request-spec-decode-metrics.
        if drafts := (event.get("metrics") or {}).get("speculative_decoding"):
            timing.accepted = int(drafts.get("num_accepted_draft_tokens", 0))
            timing.rounds = int(drafts.get("num_spec_steps", 0))
    if not finished:
        timing.error = "The stream ended before the answer did"
