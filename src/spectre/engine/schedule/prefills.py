"""Which prompts a step reads."""

from collections.abc import Callable
from typing import NamedTuple

from spectre.engine.schedule.lanes import Lanes
from spectre.engine.schedule.pages import PagePool
from spectre.engine.schedule.queue import Queue
from spectre.engine.schedule.request import Request, priority_of
from spectre.engine.sequence import Row
from spectre.kernels.layout import PAGE


class Chunk(NamedTuple):
    """Part of a prompt, in a step."""

    request: Request
    row: Row
    epoch: int


class Prefills:
    def __init__(
        self, pool: PagePool, lanes: Lanes, waiting: Queue, admit: Callable[[Request], bool]
    ) -> None:
        """`admit` moves a waiting request to `under_way`, if there is room for it."""
        self._pool, self._lanes, self._waiting, self._admit = pool, lanes, waiting, admit
        self.under_way: dict[int, Request] = {}  # the oldest first

    def chunks(self, budget: int) -> list[Chunk]:
        """Chunks of prompts, by priority and then in order of arrival.

        A prompt that would take the whole step leaves half of it to those that can end sooner.
        """
        chunks: list[Chunk] = []
        while budget > 0 and (first := self._first_prefill()):
            passing = budget // 2 if self._unread(first) > budget else 0
            while passing > 0 and (other := self._shorter_than(first)):
                chunks.append(chunk := self._next_chunk(other, passing))
                budget, passing = budget - chunk.row.size, passing - chunk.row.size
                if other.sequence.behind:
                    break
            chunks.append(chunk := self._next_chunk(first, budget))
            budget -= chunk.row.size
            if any(each.request.sequence.behind for each in chunks):
                break  # it may have stopped for a snapshot, and a step has one row of it
        return chunks

    def _next_chunk(self, request: Request, budget: int) -> Chunk:
        sequence = request.sequence
        row = self._pool.next_chunk(sequence, budget)
        if not sequence.behind:
            row = row._replace(sampled=1)
            del self.under_way[request.submit.id]
            self._lanes.begin_decoding(request)
        return Chunk(request, row, sequence.epoch)

    def _readable(self) -> list[Request]:
        """One may have to wait for sliding pages, if a later request has shared those it frees."""
        return [
            each for each in self.under_way.values() if self._pool.reserve_next_chunk(each.sequence)
        ]

    def _first_prefill(self) -> Request | None:
        first = min(self._readable(), key=priority_of, default=None)
        head = next(self._waiting.heads(), None)
        if head and (first is None or priority_of(head) < priority_of(first)) and self._admit(head):
            return head
        return first

    def _shorter_than(self, first: Request) -> Request | None:
        """The prompt with least left to read, if it has less than `first` and can be admitted."""
        candidates = [
            request
            for request in (*self._readable(), *self._waiting.heads())
            if priority_of(request) <= priority_of(first) and request.group != first.group
        ]
        shortest = min(candidates, key=self._unread, default=first)
        if self._unread(shortest) >= self._unread(first):
            return None
        return shortest if shortest.submit.id in self.under_way or self._admit(shortest) else None

    def _unread(self, request: Request) -> int:
        """Its prompt's tokens that have no KV. For one that waits, that is looked up only once."""
        sequence = request.sequence
        if request.submit.id in self.under_way:
            return sequence.behind
        if request.cached is None:
            request.cached = PAGE * len(self._pool.cached_hashes(sequence))
        return len(sequence.tokens) - request.cached
