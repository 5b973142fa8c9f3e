"""The server's own requests: which run, which wait, and what each adds to a step.

There is no prefill phase and no decode phase. Computed tokens catch up with known ones, which
covers chunked prefill, verification and resuming after a preemption alike.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from spectre.engine.commands import Finish, Output, Start, Stats, Submit
from spectre.engine.logits.constraints import Constraint
from spectre.engine.logits.hooks import Placed, StepHooks
from spectre.engine.schedule.pages import PagePool
from spectre.engine.sequence import Row, Samples, Sequence
from spectre.speculation.target.borrower import Borrower

NATIVE_SALT = b"native"
# No page is ever cached under this.
UNCACHED_SALT = b"uncached"


@dataclass(slots=True, eq=False)
class Request:
    submit: Submit
    sequence: Sequence
    limit: int  # prompt and answer together
    constraint: Constraint | None
    ends: frozenset[int]
    start: Start | None = None


class Work(NamedTuple):
    request: Request
    row: Row
    epoch: int


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        max_running: int,
        eos: frozenset[int],
        stats: Stats,
        borrower: Borrower | None,
        evict_session: Callable[[], bool],
    ) -> None:
        self._pool = pool
        self._max_running = max_running
        self._eos = eos
        self._stats = stats
        self._borrower = borrower
        self._evict_session = evict_session
        self.running: dict[int, Request] = {}  # oldest first
        self.waiting: dict[int, Request] = {}
        self._queue: deque[Request] = deque()  # may still hold aborted ones

    def add(self, submit: Submit, window: int, constraint: Constraint | None) -> None:
        prompt = len(submit.prompt)
        sequence = Sequence(list(submit.prompt), submit.sampling, prompt, NATIVE_SALT)
        ends = (frozenset() if submit.ignore_eos else self._eos).union(submit.stop_tokens)
        limit = min(prompt + submit.max_tokens, window)
        request = Request(submit, sequence, limit, constraint, ends)
        self.waiting[submit.id] = request
        self._queue.append(request)

    def remove(self, key: int) -> None:
        if self.waiting.pop(key, None) and len(self._queue) > 2 * len(self.waiting):
            self._queue = deque(r for r in self._queue if r.submit.id in self.waiting)
        if request := self.running.pop(key, None):
            self._pool.release(request.sequence)
            if self._borrower:
                self._borrower.close(key)

    @property
    def has_prefill(self) -> bool:
        return bool(self.waiting and len(self.running) < self._max_running) or any(
            request.sequence.behind > 1 for request in self.running.values()
        )

    def decodes(self, budget: int) -> list[Work]:
        """A row for each request that has caught up, with the drafts that fit."""
        ready: list[Request] = []
        for request in list(self.running.values()):
            sequence = request.sequence
            if sequence.lane < 0 or sequence.behind != 1 or len(ready) == budget:
                continue
            if sequence.unseen and (
                sequence.computed + 1 >= request.limit
                or (request.constraint and request.constraint.follows_tokens)
            ):
                continue
            if self._make_room(request):
                ready.append(request)
        budget -= len(ready)
        work = []
        for request, drafts in zip(ready, self._drafts(ready), strict=True):
            sequence = request.sequence
            if drafts and request.constraint:
                drafts = request.constraint.allowed(drafts)
            # Drafts are not worth an eviction or a preemption.
            if drafts and not self._pool.reserve(sequence, sequence.computed + 1 + len(drafts)):
                drafts = []
            drafts = drafts[:budget]
            budget -= len(drafts)
            work.append(_advance(request, 1, drafts))
        return work

    def _drafts(self, ready: list[Request]) -> list[list[int]]:
        if self._borrower and self._borrower.speculating:
            keys = [request.submit.id for request in ready]
            admitting = bool(self.waiting) and len(self.running) < self._max_running
            return self._borrower.drafts(keys, prefill=admitting or len(ready) < len(self.running))
        return [[]] * len(ready)

    def _make_room(self, request: Request) -> bool:
        while not self._pool.reserve(request.sequence, request.sequence.computed + 1):
            if self._evict_session():
                continue
            key, newest = next(reversed(self.running.items()))
            self.remove(key)
            self.waiting[key] = newest
            self._queue.appendleft(newest)
            self._stats.preemptions += 1
            if newest is request:
                return False
        return True

    def prefills(self, budget: int) -> list[Work]:
        """Chunks of the prompts under way, then of newly admitted ones."""
        work = []
        behind = deque(r for r in self.running.values() if r.sequence.behind > 1)
        while budget > 0 and (request := behind.popleft() if behind else self._admit()):
            work.append(_advance(request, min(request.sequence.behind, budget), []))
            budget -= work[-1].row.size
        return work

    def _admit(self) -> Request | None:
        while self._queue and self._queue[0].submit.id not in self.waiting:
            self._queue.popleft()
        if not self._queue or len(self.running) >= self._max_running:
            return None
        request = self._queue[0]
        submit, sequence = request.submit, request.sequence
        if (scorer := request.constraint and request.constraint.scorer) and scorer.needs_prompt:
            sequence.salt = UNCACHED_SALT
        # A page is left for each running request, or admitting would soon force a preemption.
        while not self._pool.admit(sequence, spare=len(self.running)):
            if not self._evict_session():
                return None
        sequence.salt = NATIVE_SALT
        self._queue.popleft()
        self.running[submit.id] = self.waiting.pop(submit.id)
        if request.start is None:
            request.start = Start(time.monotonic(), sequence.computed)
            self._stats.prompt_tokens += len(sequence.tokens)
            self._stats.cached_tokens += sequence.computed
        if self._borrower:
            # A request that is to have no drafts is one with no room for any.
            limit = request.limit if submit.speculate else 0
            self._borrower.open(
                submit.id, sequence.tokens, sequence.answer_start, limit, submit.sampling
            )
        return request

    def commit(self, work: list[Work], samples: Samples, at: int) -> list[Output]:
        """Applies a step's samples, which for this work begin at `at`."""
        outputs = []
        for request, row, epoch in work:
            sequence, first = row.sequence, at
            at += row.sampled
            if epoch != sequence.epoch:
                continue  # aborted, finished or preempted while the step ran
            if request.constraint and request.constraint.scorer:
                request.constraint.scorer.commit_prompt(row)
            if row.sampled:
                last = first
                while last < at - 1 and samples.agreed[last]:
                    last += 1
                sequence.unseen -= 1
                sequence.computed += last - first  # the KV of rejected drafts is rolled back
                outputs.append(self._extend(request, samples.tokens[first : last + 1], row))
            self._pool.publish(sequence, len(sequence.tokens))
            if row.sampled and outputs[-1].finish:
                self.remove(request.submit.id)
        return outputs

    def _extend(self, request: Request, tokens: list[int], row: Row) -> Output:
        sequence, stats, accepted = request.sequence, self._stats, len(tokens) - 1
        finish: Finish | None = None
        if not request.ends.isdisjoint(tokens):
            end = next(index for index, token in enumerate(tokens) if token in request.ends) + 1
            tokens, accepted, finish = tokens[:end], min(accepted, end), "stop"
        output = Output(request.submit.id, tokens, accepted, finish)
        if sequence.answer_start < len(sequence.tokens):
            stats.request_rounds += 1
        else:
            output.start = request.start
        sequence.tokens += tokens
        sequence.uploaded_tokens = len(sequence.tokens)
        stats.generated_tokens += len(tokens)
        if row.drafts:
            # Drafts after an accepted end-of-text were never part of the answer.
            output.drafted = accepted if accepted == len(tokens) else len(row.drafts)
            stats.drafts += 1
            stats.draft_tokens += output.drafted
            stats.accepted_tokens += accepted
        if constraint := request.constraint:
            constraint.commit(tokens)
            if error := constraint.error:
                return Output(request.submit.id, [], finish="error", error=error)
            if constraint.scorer:
                output.scores = constraint.scorer.commit_answer(row, len(tokens))
                if output.start:
                    output.start.scores = constraint.scorer.prompt_scores
        if finish is None and len(sequence.tokens) >= request.limit:
            output.finish = "length"
        return output


def hooks_for(work: list[Work], first_token: int, first_sample: int) -> StepHooks | None:
    """This work's tokens and samples begin at these places in the step."""
    placed = []
    for request, row, _ in work:
        if request.constraint:
            placed.append(Placed(request.constraint, row, first_token, first_sample))
        first_token += row.size
        first_sample += row.sampled
    return StepHooks(placed) if placed else None


def _advance(request: Request, size: int, drafts: list[int]) -> Work:
    sequence = request.sequence
    start, caught_up = sequence.computed, size == sequence.behind
    sequence.computed += size
    sequence.unseen += caught_up
    row = Row(sequence, start, size + len(drafts), caught_up + len(drafts), drafts)
    return Work(request, row, sequence.epoch)
