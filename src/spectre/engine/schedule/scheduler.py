"""The server's own requests: which run, which wait, and what each adds to a step."""

import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from spectre.engine.commands import Output, Start, Stats, Submit
from spectre.engine.device.interface import Device
from spectre.engine.logits.constraints import Constraint
from spectre.engine.logits.hooks import Placed, StepHooks
from spectre.engine.schedule.lanes import Lanes, Verdict
from spectre.engine.schedule.pages import PagePool
from spectre.engine.schedule.prefills import Chunk, Prefills
from spectre.engine.schedule.queue import Queue
from spectre.engine.schedule.request import NOT_FINITE_ERROR, Request, priority_of
from spectre.engine.sequence import Row, Sequence
from spectre.engine.step import NO_DECODES, Decodes, Result
from spectre.kernels.layout import PAGE
from spectre.speculation import journal
from spectre.speculation.arrays import (
    MAX_DRAFTS,
    MAX_NODES,
    NO_ROWS,
    Bools,
    Ints,
    Proposal,
    Selection,
)
from spectre.speculation.requests import Hints
from spectre.speculation.speculator import Speculator, Timing

NATIVE_SALT = b"native"
# No page is ever cached under this.
UNCACHED_SALT = b"uncached"


@dataclass(slots=True)
class Work:
    """What the server's own requests do in a step."""

    chunks: list[Chunk]
    lanes: Ints  # that it samples for: the decodes, and then the prompts that it ends
    serials: Ints
    decodes: int
    hooked: bool
    selection: Selection | None = None  # for all of those lanes, once the step has started


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        max_running: int,
        device: Device,
        eos: frozenset[int],
        stats: Stats,
        speculator: Speculator | None,
        evict_session: Callable[[], bool],
    ) -> None:
        self._pool, self._device, capacity = pool, device, device.capacity
        self._max_running = min(max_running, capacity.lanes)
        # A ring of recurrent state has room for no more drafts than a chain has.
        self._most_drafts = MAX_NODES if capacity.tree_depth and not capacity.recent else MAX_DRAFTS
        self._eos = eos
        self._stats = stats
        self._speculator = speculator
        self._evict_session = evict_session
        self.lanes = Lanes(capacity.lanes, device.vocab_size)
        self.running: dict[int, Request] = {}  # oldest first
        self.waiting = Queue()
        self._prefills = Prefills(pool, self.lanes, self.waiting, self._admit)
        self._group_sizes: Counter[Hashable] = Counter()  # of the running requests
        self._unsettled: Verdict | None = None
        self.outputs: list[Output] = []

    def add(self, submit: Submit, window: int, constraint: Constraint | None) -> None:
        prompt = len(submit.prompt)
        sequence = Sequence(
            list(submit.prompt), submit.sampling, prompt, NATIVE_SALT + submit.tenant
        )
        ends = (frozenset() if submit.ignore_eos else self._eos).union(submit.stop_tokens)
        limit = min(prompt + submit.max_tokens, window)
        self.waiting.add(Request(submit, sequence, limit, constraint, ends))

    def remove(self, key: int, answer_tokens: int | None = None) -> None:
        """One that is given up or preempted has no `answer_tokens`."""
        self.settle()
        self.waiting.remove(key)
        if request := self.running.get(key):
            self._release(request, answer_tokens)

    def _release(self, request: Request, answer_tokens: int | None) -> None:
        del self.running[request.submit.id]
        self._prefills.under_way.pop(request.submit.id, None)
        self._group_sizes[request.group] -= 1
        if not self._group_sizes[request.group]:
            del self._group_sizes[request.group]
        if self._speculator:
            self._speculator.remove(request.sequence.lane, answer_tokens)
        self.lanes.remove(request.sequence.lane)
        self._pool.release(request.sequence)

    def _preempt(self, request: Request) -> None:
        self.remove(request.submit.id)
        self.waiting.add(request, first=True)
        self._stats.preemptions += 1

    @property
    def prefill_tokens(self) -> int:
        """About how many prompt tokens the next step would have."""
        tokens = sum(request.sequence.behind for request in self._prefills.under_way.values())
        if self.waiting and (places := self._max_running - len(self.running)):
            tokens += self.waiting.tokens * min(places, len(self.waiting)) // len(self.waiting)
        return min(tokens, self._device.capacity.step_tokens)

    # Building a step

    def ready(self) -> tuple[Decodes, Ints]:
        """The requests that can decode, and for how many drafts each has pages."""
        table = self.lanes
        if not len(lanes := table.ready()):
            return NO_DECODES, NO_ROWS
        room = table.reserved[lanes] - np.minimum(table.longest[lanes], table.limit[lanes])
        if room.min() < 0:
            self.settle()
            for lane in lanes[room < 0].tolist():
                self._make_room(lane)
            return self.ready()
        decodes = Decodes(lanes, table.length[lanes], Proposal.nothing(len(lanes)))
        return decodes, np.minimum(room, self._most_drafts)

    def _make_room(self, lane: int) -> None:
        """For a request's own next token. Drafts are not worth an eviction or a preemption."""
        while request := self.lanes.requests.get(lane):
            if self._reserve(request, int(min(self.lanes.longest[lane], request.limit))):
                self._device.add_pages([request.sequence])
                return
            if not self._evict_session():
                self._preempt(max(reversed(self.running.values()), key=priority_of))

    def _reserve(self, request: Request, tokens: int) -> bool:
        sequence = request.sequence
        enough = self._pool.reserve(sequence, tokens)
        self.lanes.reserved[sequence.lane] = sequence.room
        return enough

    def fit(self, decodes: Decodes, budget: int) -> Decodes:
        """With fewer drafts, or even fewer requests, if they would take more tokens than that."""
        lanes, lengths, proposal = decodes
        if len(lanes) > budget:
            return Decodes(lanes[:budget], lengths[:budget], Proposal.nothing(max(budget, 0)))
        prices = proposal.prices[: 1 + budget - len(lanes)]
        return decodes._replace(proposal=proposal._replace(prices=prices))

    def prefills(self, budget: int) -> list[Chunk]:
        return self._prefills.chunks(budget)

    def _admit(self, request: Request) -> bool:
        if len(self.running) >= self._max_running:
            return False
        submit, sequence = request.submit, request.sequence
        if request.constraint and request.constraint.prompt_scorer.unfinished:
            sequence.salt = UNCACHED_SALT
        # A page is left for each running request, or admitting would soon force a preemption.
        while not self._pool.admit(sequence, spare=len(self.running)):
            if not self._evict_session():
                return False
        sequence.salt = NATIVE_SALT + submit.tenant
        self.waiting.remove(submit.id)
        self.running[submit.id] = self._prefills.under_way[submit.id] = request
        self._group_sizes[request.group] += 1
        if request.start is None:
            request.start = Start(time.monotonic(), sequence.computed)
            self._stats.prompt_tokens += len(sequence.tokens)
            self._stats.cached_tokens += sequence.computed
        self.lanes.add(request)
        if self._speculator:
            # A request that is to have no drafts is one with no room for any.
            limit = request.limit if submit.speculate else 0
            hints = Hints(submit.sampling, submit.prediction, submit.tenant)
            self._speculator.add(
                sequence.lane, sequence.tokens, sequence.answer_start, limit, hints
            )
        return True

    def work(self, decodes: Decodes, chunks: list[Chunk]) -> Work:
        lanes = decodes.lanes
        if ending := [row.sequence.lane for _, row, _ in chunks if row.sampled]:
            lanes = np.append(lanes, ending)
        hooked = self.lanes.constrained[lanes].any() or any(c.request.constraint for c in chunks)
        serials = self.lanes.serial[lanes]
        return Work(chunks, lanes, serials, len(decodes.lanes), bool(hooked))

    # While a step runs

    def start(self, work: Work, selection: Selection) -> Selection:
        """Takes the selection of the decodes, and returns that of all the step's lanes."""
        work.selection = selection.padded(len(work.lanes))
        self.lanes.start(work.lanes, work.serials, work.selection)
        return work.selection

    def hooks(self, work: Work, decode_tokens: int) -> StepHooks | None:
        """For the requests that ask for more than sampling, and are still there."""
        if not (work.hooked and work.selection):
            return None
        self.settle()
        table, drafts, placed = self.lanes, work.selection.drafts, []
        firsts = (drafts.counts + 1).cumsum() - drafts.counts - 1
        wanted = table.constrained[work.lanes] & (table.serial[work.lanes] == work.serials)
        for index in np.flatnonzero(wanted[: work.decodes]).tolist():
            request = table.requests[lane := int(work.lanes[index])]
            assert request.constraint
            own, first = drafts.tokens[index, : drafts.counts[index]].tolist(), int(firsts[index])
            row = Row(
                request.sequence, int(table.length[lane]) - 1, 1 + len(own), 1 + len(own), own
            )
            placed.append(Placed(request.constraint, row, first, first))
        first_token = first_sample = decode_tokens
        for request, row, epoch in work.chunks:
            if request.constraint and epoch == row.sequence.epoch:
                placed.append(Placed(request.constraint, row, first_token, first_sample))
            first_token, first_sample = first_token + row.size, first_sample + row.sampled
        return StepHooks(placed)

    # After a step

    def commit(self, work: Work, result: Result, timing: Timing, record: journal.Round) -> None:
        """Does what the next step depends on, and leaves the rest to `settle`."""
        self.settle()
        for request, row, epoch in work.chunks:
            if epoch == row.sequence.epoch:  # else it was aborted or preempted while the step ran
                if request.constraint:
                    request.constraint.prompt_scorer.commit(row)
                self._pool.publish(row.sequence, len(row.sequence.tokens))
        assert work.selection is not None
        verdict = self.lanes.commit(work.lanes, work.serials, work.selection, result)
        record.batch, record.committed = len(verdict.lanes), int(verdict.committed.counts.sum())
        if self._speculator:
            self._speculator.commit(verdict.lanes, verdict.committed, timing, record.ended)
        elif record.batch:
            self._stats.rounds["plain"] = self._stats.rounds.get("plain", 0) + 1
        if verdict.urgent.any():
            record.committed -= self._extend(verdict, verdict.urgent)
        self._unsettled = verdict

    def settle(self) -> None:
        """Gives the last verdict's tokens to their requests. It can wait until after a launch."""
        if verdict := self._unsettled:
            self._unsettled = None
            self._extend(verdict, ~verdict.urgent)

    def _extend(self, verdict: Verdict, rows: Bools) -> int:
        """Returns how many tokens were dropped, because they came after a request's end."""
        dropped = 0
        columns = verdict.lanes, verdict.drafted, verdict.origins, verdict.finite
        for tokens, lane, drafted, origin, finite in zip(
            verdict.committed.take(rows).lists(),
            *(column[rows].tolist() for column in columns),
            strict=True,
        ):
            request = self.lanes.requests[lane]
            sequence = request.sequence
            if not finite and drafted:
                # A draft may be what overflowed, and no draft may change an answer.
                request.submit.speculate, dropped = False, dropped + len(tokens)
                self._preempt(request)
                continue
            if finite:
                output = request.extend(tokens, drafted, origin, self._stats)
                self._pool.publish(sequence, len(sequence.tokens))
            else:
                self._pool.withdraw(sequence)
                output = request.failure(NOT_FINITE_ERROR)
            self.outputs.append(output)
            dropped += len(tokens) - len(output.tokens)
            if output.finish:
                answer_tokens = len(sequence.tokens) - sequence.answer_start
                self._release(request, None if output.finish == "error" else answer_tokens)
        return dropped

    def prepare_next_step(self) -> None:
        """Does, while the device is busy, what would otherwise delay the next launch."""
        self.settle()
        self._make_a_place()
        table = self.lanes
        # When pages are scarce, a request takes one only as it needs it.
        growing = max(len(self.running), 1) * self._device.capacity.groups
        spare = (self._pool.free // growing - 1) * PAGE
        # It needs room for the step under way, and then for the next. Even near its end, the nodes
        # of a tree and the passes of a head take more than the tokens that it has left.
        wanted = table.length + min(2 + MAX_DRAFTS + self._most_drafts, spare)
        if not self._speculator:
            wanted = np.minimum(table.length + min(2, spare), table.limit)
        short = np.flatnonzero(table.decoding & (wanted > table.reserved)).tolist()
        for lane in short:
            self._reserve(table.requests[lane], int(wanted[lane]))
        self._device.add_pages([table.requests[lane].sequence for lane in short])

    def _make_a_place(self) -> None:
        """In a full server, a call with many places gives one up to a call that has none."""
        heads = self.waiting.heads()
        head = next((each for each in heads if each.group not in self._group_sizes), None)
        if not (head and self.running):
            return
        capacity, tokens = self._device.capacity, len(head.sequence.tokens)
        pages = capacity.pages_to_hold(tokens, capacity.step_tokens)
        pages += len(self.running) * capacity.groups
        has_place = len(self.running) < self._max_running and self._pool.has_lane
        if has_place and pages <= self._pool.free:
            return
        [(group, size)] = self._group_sizes.most_common(1)
        newest = next(each for each in reversed(self.running.values()) if each.group == group)
        many = size > max(min(len(self.running) / 2, 2 * self.waiting.group_size(head)), 1)
        if many and priority_of(newest) >= priority_of(head):
            self._preempt(newest)
        self.waiting.bring_forward(head)
