"""The server's own requests: which run, which wait, and what each adds to a step."""

import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from spectre.engine.commands import Output, Start, Stats, Submit
from spectre.engine.device.interface import Capacity
from spectre.engine.logits.constraints import Constraint
from spectre.engine.logits.hooks import Placed, StepHooks
from spectre.engine.schedule.lanes import Acceptance, Lanes, Sampled
from spectre.engine.schedule.pages import PagePool
from spectre.engine.schedule.queue import Queue
from spectre.engine.schedule.request import NOT_FINITE_ERROR, Request
from spectre.engine.sequence import NO_DECODES, Decodes, Row, Samples, Sequence
from spectre.kernels.layout import NOT_FINITE, PAGE, pages_for
from spectre.speculation.arrays import Bools, Ints, TokenRows
from spectre.speculation.sources.lookups import LOOKUP_DEPTH, Hints
from spectre.speculation.target.speculator import Speculator

NATIVE_SALT = b"native"
# No page is ever cached under this.
UNCACHED_SALT = b"uncached"
# The most that a request can need past its position: the step under way, and then the next.
LOOKAHEAD = 2 * LOOKUP_DEPTH + 1


class Chunk(NamedTuple):
    """Part of a prompt, in a step."""

    request: Request
    row: Row
    epoch: int


class Work(NamedTuple):
    """What the server's own requests do in a step."""

    chunks: list[Chunk]
    sampled: Sampled


class Verdict(NamedTuple):
    slots: Ints  # of the requests that go on, in the speculator's table
    committed: TokenRows
    requests: int  # that got tokens, with those that have ended
    tokens: int


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        max_running: int,
        capacity: Capacity,
        vocab_size: int,
        eos: frozenset[int],
        stats: Stats,
        speculator: Speculator | None,
        evict_session: Callable[[], bool],
    ) -> None:
        self._pool = pool
        self._max_running, self._step_tokens = (
            min(max_running, capacity.lanes),
            capacity.step_tokens,
        )
        self._eos = eos
        self._stats = stats
        self._speculator = speculator
        self._evict_session = evict_session
        self.lanes = Lanes(capacity.lanes, vocab_size)
        self.running: dict[int, Request] = {}  # oldest first
        self.waiting = Queue()
        self._prefilling: dict[int, Request] = {}
        self._group_sizes: Counter[Hashable] = Counter()  # of the running requests
        self._new_pages: list[tuple[int, int, int]] = []  # as in `Decodes.new_pages`
        self._unsettled: Acceptance | None = None
        self.outputs: list[Output] = []

    def add(self, submit: Submit, window: int, constraint: Constraint | None) -> None:
        prompt = len(submit.prompt)
        sequence = Sequence(
            list(submit.prompt), submit.sampling, prompt, NATIVE_SALT + submit.cache_salt
        )
        ends = (frozenset() if submit.ignore_eos else self._eos).union(submit.stop_tokens)
        limit = min(prompt + submit.max_tokens, window)
        self.waiting.add(Request(submit, sequence, limit, constraint, ends))

    def remember(self, request: Request) -> None:
        """Offers a finished answer to later lookups."""
        if self._speculator and self._speculator.lookups:
            tokens, prompt = request.sequence.tokens, request.sequence.answer_start
            self._speculator.lookups.remember(request.submit.tenant, tokens, prompt)

    def remove(self, key: int) -> None:
        self.settle()
        self.waiting.remove(key)
        if request := self.running.get(key):
            self._release(request, finished=False)

    def _release(self, request: Request, *, finished: bool) -> None:
        lane = request.sequence.lane
        del self.running[request.submit.id]
        self._prefilling.pop(request.submit.id, None)
        self._group_sizes[request.group] -= 1
        if not self._group_sizes[request.group]:
            del self._group_sizes[request.group]
        self._new_pages = [entry for entry in self._new_pages if entry[0] != lane]
        if self._speculator:
            self._speculator.remove(int(self.lanes.slot[lane]), finished=finished)
        if finished:
            self.remember(request)
        self.lanes.remove(lane)
        self._pool.release(request.sequence)

    def _preempt(self, request: Request) -> None:
        self.remove(request.submit.id)
        self.waiting.add(request, first=True)
        self._stats.preemptions += 1

    @property
    def prefill_tokens(self) -> int:
        """About how many prompt tokens the next step would have."""
        tokens = sum(request.sequence.behind for request in self._prefilling.values())
        if self.waiting and (places := self._max_running - len(self.running)):
            tokens += self.waiting.tokens * min(places, len(self.waiting)) // len(self.waiting)
        return min(tokens, self._step_tokens)

    # Building a step

    def decodes(self, lanes: Ints, drafts: TokenRows, budget: int) -> Decodes:
        """A row for each of these lanes, with the drafts that fit in memory and in the budget."""
        table = self.lanes
        if len(lanes) > budget:
            lanes, drafts = lanes[:budget], TokenRows.empty(budget)
        starts, counts = table.position[lanes], drafts.counts.copy()
        special = (starts + counts >= table.reserved[lanes]) | table.has_grammar[lanes]
        if np.count_nonzero(special):
            for row in np.flatnonzero(special).tolist():
                own = drafts.tokens[row, : counts[row]].tolist()
                counts[row] = self._drafts_that_fit(int(lanes[row]), own)
            if not (kept := table.decoding[lanes]).all():  # some were preempted
                lanes, starts, counts, drafts = (
                    lanes[kept],
                    starts[kept],
                    counts[kept],
                    drafts.take(kept),
                )
        if (size := len(lanes) + sum(counts.tolist())) > budget:
            counts = np.diff(np.minimum(counts.cumsum(), budget - len(lanes)), prepend=0)
            size = budget
        if not len(lanes):
            return NO_DECODES  # new pages wait for a step that is sure to be launched
        new_pages, self._new_pages = self._new_pages, []
        return Decodes(lanes, starts, TokenRows(counts, drafts.tokens), size, new_pages)

    def _drafts_that_fit(self, lane: int, drafts: list[int]) -> int:
        if (request := self.lanes.requests.get(lane)) is None:
            return 0
        needed = int(self.lanes.position[lane]) + 1
        while not self._reserve(request, needed):
            if not self._evict_session():
                self._preempt(newest := next(reversed(self.running.values())))
                if newest is request:
                    return 0
        if drafts and request.constraint:
            drafts = request.constraint.allowed(drafts)
        # Drafts are not worth an eviction or a preemption.
        return len(drafts) if self._reserve(request, needed + len(drafts)) else 0

    def _reserve(self, request: Request, tokens: int) -> bool:
        sequence = request.sequence
        if not self._pool.reserve(sequence, tokens):
            return False
        for index in range(sequence.uploaded_pages, len(sequence.pages)):
            self._new_pages.append((sequence.lane, index, sequence.pages[index]))
        sequence.uploaded_pages = len(sequence.pages)
        self.lanes.reserved[sequence.lane] = len(sequence.pages) * PAGE
        return True

    def prefills(self, budget: int) -> list[Chunk]:
        """Chunks of the prompts under way, then of newly admitted ones."""
        chunks = []
        while budget > 0 and (
            request := next(iter(self._prefilling.values()), None) or self._admit()
        ):
            sequence = request.sequence
            row = self._pool.next_chunk(sequence, budget)
            if not sequence.behind:
                row = row._replace(sampled=1)
                del self._prefilling[request.submit.id]
                self.lanes.begin_decoding(request)
            chunks.append(Chunk(request, row, sequence.epoch))
            budget -= row.size
            if sequence.behind:  # it may have stopped for a snapshot, and a step has one row of it
                break
        return chunks

    def _admit(self) -> Request | None:
        if not self.waiting or len(self.running) >= self._max_running:
            return None
        request = self.waiting.head()
        submit, sequence = request.submit, request.sequence
        if (scorer := request.constraint and request.constraint.scorer) and scorer.needs_prompt:
            sequence.salt = UNCACHED_SALT
        # A page is left for each running request, or admitting would soon force a preemption.
        while not self._pool.admit(sequence, spare=len(self.running)):
            if not self._evict_session():
                return None
        sequence.salt = NATIVE_SALT + submit.cache_salt
        self.waiting.remove(submit.id)
        self.running[submit.id] = self._prefilling[submit.id] = request
        self._group_sizes[request.group] += 1
        if request.start is None:
            request.start = Start(time.monotonic(), sequence.computed)
            self._stats.prompt_tokens += len(sequence.tokens)
            self._stats.cached_tokens += sequence.computed
        slot = 0
        if self._speculator:
            # A request that is to have no drafts is one with no room for any.
            limit = request.limit if submit.speculate else 0
            hints = Hints(submit.prediction, submit.tenant)
            slot = self._speculator.add(
                sequence.tokens, sequence.answer_start, limit, submit.sampling, hints
            )
        self.lanes.add(request, slot)
        return request

    def work(self, decodes: Decodes, chunks: list[Chunk]) -> Work:
        """Counts these rows as under way."""
        columns = decodes.lanes, decodes.starts, decodes.drafts.counts
        last_chunks = [(row.sequence.lane, row.start, 0) for _, row, _ in chunks if row.sampled]
        if last_chunks:
            columns = tuple(np.hstack([columns, np.array(last_chunks).T]))
        slots = self.lanes.slot[columns[0]]
        origins = self._speculator.table.origin[slots] if self._speculator else slots
        return Work(chunks, self.lanes.launch(*columns, origins))

    def hooks(self, decodes: Decodes, chunks: list[Chunk], *, queued: bool) -> StepHooks | None:
        """For the requests that ask for more than sampling. Their rows begin the step."""
        placed = []
        if np.count_nonzero(constrained := self.lanes.constrained[decodes.lanes]):
            sizes = decodes.drafts.counts + 1
            firsts = (sizes.cumsum() - sizes)[constrained].tolist()
            lanes, starts = (
                decodes.lanes[constrained].tolist(),
                decodes.starts[constrained].tolist(),
            )
            drafts = decodes.drafts.take(constrained).lists()
            for lane, start, own, first in zip(lanes, starts, drafts, firsts, strict=True):
                request = self.lanes.requests[lane]
                assert request.constraint
                row = Row(request.sequence, start, 1 + len(own), 1 + len(own), own)
                placed.append(Placed(request.constraint, row, first, first))
        first_token = first_sample = decodes.size
        for request, row, _ in chunks:
            if request.constraint:
                placed.append(Placed(request.constraint, row, first_token, first_sample))
            first_token, first_sample = first_token + row.size, first_sample + row.sampled
        return StepHooks(placed, queued=queued) if placed else None

    # After a step

    def commit(self, work: Work, samples: Samples) -> Verdict:
        """Does what the next step depends on, and leaves the rest to `settle`."""
        self.settle()
        for request, row, epoch in work.chunks:
            if epoch == row.sequence.epoch:  # else it was aborted or preempted while the step ran
                if request.constraint and request.constraint.scorer:
                    request.constraint.scorer.commit_prompt(row)
                self._pool.publish(row.sequence, len(row.sequence.tokens))
        self._unsettled = judged = self.lanes.judge(work.sampled, samples)
        self.lanes.advance(judged)
        lanes, committed = judged.rows.lanes, judged.committed
        requests, tokens = len(lanes), sum(committed.counts.tolist())
        if np.count_nonzero(judged.urgent):
            tokens -= self._extend(judged, judged.urgent)
            going_on = self.lanes.decoding[lanes]
            lanes, committed = lanes[going_on], committed.take(going_on)
        return Verdict(self.lanes.slot[lanes], committed, requests, tokens)

    def settle(self) -> None:
        """Gives the last verdict's tokens to their requests. It can wait until after a launch."""
        if judged := self._unsettled:
            self._unsettled = None
            self._extend(judged, ~judged.urgent)

    def _extend(self, judged: Acceptance, rows: Bools) -> int:
        """Returns how many tokens were dropped, because they came after a request's end."""
        dropped = 0
        picked = rows.nonzero()[0]
        committed = judged.committed.take(picked)
        last_reports = judged.reports[picked, committed.counts - 1]
        columns = judged.rows.lanes, judged.rows.starts, judged.rows.drafted, judged.rows.origins
        for tokens, report, lane, start, drafted, origin in zip(
            committed.lists(),
            last_reports.tolist(),
            *(column[picked].tolist() for column in columns),
            strict=True,
        ):
            request = self.lanes.requests[lane]
            if report == NOT_FINITE and drafted:
                # A draft may be what overflowed, and no draft may change an answer.
                request.submit.speculate, dropped = False, dropped + len(tokens)
                self._preempt(request)
                continue
            if report == NOT_FINITE:
                self._pool.withdraw(request.sequence)
                output = request.failure(NOT_FINITE_ERROR)
            else:
                output = request.extend(tokens, drafted, origin, start, self._stats)
                self._pool.publish(request.sequence, len(request.sequence.tokens))
            self.outputs.append(output)
            dropped += len(tokens) - len(output.tokens)
            if output.finish:
                self._release(request, finished=output.finish != "error")
        return dropped

    def prepare_next_step(self) -> None:
        """Does, while the device is busy, what would otherwise delay the next launch."""
        self.settle()
        self._make_a_place()
        table = self.lanes
        lookahead = LOOKAHEAD if self._speculator and self._speculator.drafting else 1
        # When pages are scarce, a request takes one only as it needs it.
        if self._pool.free > (pages_for(lookahead) + 1) * len(self.running):
            wanted = np.minimum(table.position + lookahead, table.limit)
            short = np.flatnonzero(table.decoding & (wanted > table.reserved))
            for lane, tokens in zip(short.tolist(), wanted[short].tolist(), strict=True):
                self._reserve(table.requests[lane], tokens)

    def _make_a_place(self) -> None:
        """A call that holds most of a full server gives up a choice to one that holds nothing."""
        if not (self.waiting and self.running):
            return
        head = self.waiting.head()
        pages = pages_for(len(head.sequence.tokens)) + len(self.running)
        has_place = len(self.running) < self._max_running and self._pool.has_lane
        if has_place and pages <= self._pool.free:
            return
        if head.group in self._group_sizes:
            self.waiting.send_back(head)
            return
        [(group, size)] = self._group_sizes.most_common(1)
        if size > max(len(self.running) / 2, 1):
            newest = next(each for each in reversed(self.running.values()) if each.group == group)
            self._preempt(newest)
            self.waiting.send_back(newest)
