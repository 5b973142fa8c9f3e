"""Does the lender's jobs on an engine: it catches sessions up, plans draft steps, and answers.

A target waits from its ask to the survey's launch, and from the last step's result to the reply.
So those two paths work on whole arrays, and only the rare cases loop over sessions. On such small
arrays `np.count_nonzero` takes a quarter of the time of `any` or `all`.
"""

import numpy as np

from spectre.engine.device.interface import Device
from spectre.engine.lending.jobs import Lent, Part, Prefill
from spectre.engine.lending.memory import NOT_STARTED, SessionMemory
from spectre.engine.schedule.pages import PagePool
from spectre.engine.sequence import Sequence
from spectre.engine.step import Kind, Sampled, Spans
from spectre.kernels.layout import PAGE
from spectre.protocol import messages as wire
from spectre.protocol.packing import Drafted, scores_of
from spectre.speculation.arrays import Ints
from spectre.speculation.drafter.lender import Lender
from spectre.speculation.drafter.sessions import Job

# A job that may stop early is checked after this many steps, which keeps a GPU busy meanwhile.
STEPS_BETWEEN_CHECKS = 2
# So few tokens are better caught up by the next survey than by a step of their own.
NEARLY_CAUGHT_UP = wire.MAX_DEPTH


class Drafting:
    def __init__(
        self, lender: Lender, pool: PagePool, device: Device, chunk: int, most_unsettled: int
    ) -> None:
        """A session's prefill takes at most `chunk` tokens of a step that others wait for.

        `most_unsettled` is how many of a session's tokens the model can take back.
        """
        self.lender, self.chunk, self._most_unsettled = lender, chunk, most_unsettled
        self._table = table = lender.table
        self._memory = SessionMemory(table, pool, device)
        # A session that needs a longer survey is too far behind to be worth its target's wait.
        self._longest_survey = min(chunk + 2 * wire.MAX_DEPTH, device.capacity.step_samples)
        self._parts: list[Part] = []  # the next step of each job
        self._prefilling: dict[int, Job] = {}  # by row
        self._surveyed: list[tuple[Job, Ints, Ints]] = []  # with rows and the positions they took
        # Steps are collected in order, so a job's results overwrite those of any that it replaced.
        shape = table.max_sessions, wire.MAX_BRANCHES, 1 + wire.MAX_DEPTH
        self._tokens, self._confidences = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        self._passed = np.zeros(shape[:2], np.int8)
        table.before_close = self._release

    @property
    def has_drafts(self) -> bool:
        return bool(self._parts)

    @property
    def has_prefill(self) -> bool:
        return any(self.lender.has_time(job.peer) for job in self._prefilling.values())

    def sequences(self) -> list[Sequence]:
        return list(self._memory.sequences.values())

    def _release(self, row: int) -> None:
        self._prefilling.pop(row, None)
        self._memory.release(row)

    def evict(self) -> bool:
        evicted = self._table.evict()
        self._drop_unwanted()
        return evicted

    def _drop_unwanted(self) -> None:
        """Stops drafting for sessions that have been answered, closed or asked again."""
        parts, self._parts = self._parts, []
        for part in parts:
            if (awaiting := self._table.awaiting(part.job, part.rows)).all():
                self._parts.append(part)
            elif awaiting.any():
                self._parts.append(part.take(awaiting))

    def take_asks(self) -> None:
        self._drop_unwanted()
        for job in self.lender.take_jobs():
            if job.length:
                self._start(job)
            else:
                self._catch_up(job, job.rows)

    def _catch_up(self, job: Job, rows: Ints) -> None:
        """Queues a prefill for each session that needs one, and answers for the others."""
        table, ready = self._table, []
        for row in rows.tolist():
            if not self._has_room(row):
                table.end(row, wire.FULL)
                continue
            behind = table.committed[row] - table.computed[row]
            if behind > NEARLY_CAUGHT_UP or self._memory.lanes[row] == NOT_STARTED:
                self._prefilling[row] = job
            else:
                self._prefilling.pop(row, None)
                ready.append(row)
        self.lender.answer(job, Drafted.nothing(np.array(ready, np.int64)))

    def _has_room(self, row: int) -> bool:
        tail = self._table.committed[row] - self._table.settled[row]
        return tail < self._most_unsettled and self._memory.admit(row)

    def _start(self, job: Job) -> None:
        """Reserves what the job needs for one branch. Sessions that cannot draft leave it."""
        table, rows = self._table, job.rows
        trunk = table.trunk[rows]
        survey = trunk - np.minimum(table.computed[rows], table.committed[rows] - 1)
        behind = (survey > self._longest_survey) | (self._memory.lanes[rows] == NOT_STARTED)
        if np.count_nonzero(behind):
            self.lender.answer(job, Drafted.nothing(rows[behind]))
            self._catch_up(job, rows[behind])
            rows, trunk = rows[~behind], trunk[~behind]
        too_deep = trunk - table.settled[rows] >= self._most_unsettled - job.length
        no_room = self._memory.reserve(rows, trunk + (job.length - 1))
        if no_room or np.count_nonzero(too_deep):
            for row in {*no_room, *rows[too_deep].tolist()}:
                table.end(row, wire.FULL)
            rows = rows[table.awaiting(job, rows)]
        if self._prefilling:
            for row in self._prefilling.keys() & rows.tolist():
                del self._prefilling[row]
        if len(rows):
            self._parts.append(Part(job, rows))

    def _width(self, part: Part, trunk: Ints, most: int) -> int:
        """How many branches each session gets. Their pages are reserved."""
        job, rows = part.job, part.rows
        if (width := min(job.outcomes, most, self.chunk)) <= 1:
            return 1
        table, steps = self._table, job.length - 1
        within_share = table.committed[rows] + table.headroom
        within_ring = table.settled[rows] + (self._most_unsettled - 1)
        positions = int((np.minimum(within_share, within_ring) - trunk).min())
        width = max(min(width, positions // max(steps, 1)), 1)
        return 1 if self._memory.reserve(rows, trunk + width * steps) else width

    def _survey(self, part: Part, most_branches: int) -> Spans:
        table, rows = self._table, part.rows
        trunk = table.trunk[rows]
        width = self._width(part, trunk, most_branches)
        # A lone branch assumes that every pending draft passes, so it needs only the last logits.
        first_sampled = (table.committed[rows] if width > 1 else trunk) - 1
        starts = np.minimum(table.computed[rows], first_sampled)
        sizes = trunk - starts
        tokens = self._memory.known(table.read(rows, starts, int(sizes.max())))
        lanes, settled = self._memory.lanes[rows], np.maximum(table.settled[rows] - 1, 0)
        sampled = trunk - first_sampled
        return Spans(lanes, starts, sizes, sampled, settled, Kind.SURVEY, width, 0, tokens)

    def draft_rows(self, budget: int, room: int, most_repeats: int, now: float) -> Lent:
        """The next step of each job that fits in `budget` tokens.

        Past one branch for each session, the branches of all jobs may take `room` tokens a step.
        """
        waiting = sorted(self._parts, key=lambda part: part.job.peer.served_at)
        most_branches = room // max(sum(len(part.rows) for part in waiting), 1)
        parts, spans, size, repeats = [], [], 0, most_repeats
        while waiting:
            part = waiting.pop(0)
            own = part.next_spans() or self._survey(part, most_branches)
            part, ends = Part(part.job, part.rows, part.drafted, own), own.sizes.cumsum()
            fitting = int(ends.searchsorted(budget - size, "right"))
            if full := fitting < len(ends):
                waiting.insert(0, part.take(slice(fitting, None)))
                part, repeats = part.take(slice(fitting)), 1
            if fitting:
                assert part.spans is not None
                parts.append(part)
                spans.append(part.spans)
                size += int(ends[fitting - 1])
                repeats = min(repeats, _repeats_for(part))
            if full:
                break
        for part, own in zip(parts, spans, strict=True):
            if own.kind is Kind.SURVEY:
                self._table.computed[part.rows] = trunk = own.starts + own.sizes
                self._surveyed.append((part.job, part.rows, trunk + own.width * part.job.length))
        self._parts = waiting + [
            Part(job, rows, drafted + repeats, own)
            for job, rows, drafted, own in parts
            if drafted + repeats < job.length
        ]
        self.lender.served((part.job.peer for part in parts), now)
        return Lent([], [], spans, parts, repeats, size)

    def prefill_rows(self, budget: int, now: float) -> Lent:
        table, chunks, prefills, size = self._table, [], [], 0
        for row, job in sorted(self._prefilling.items(), key=lambda item: item[1].peer.served_at):
            if size >= budget:
                break
            if not self.lender.has_time(job.peer):
                continue
            # An ask that never became a job here may have changed the session meanwhile.
            if not self._has_room(row):
                table.end(row, wire.FULL)
            elif table.computed[row] >= table.committed[row]:
                del self._prefilling[row]
            else:
                chunks.append(chunk := self._memory.next_chunk(row, budget - size))
                prefills.append(Prefill(job, row, last=not chunk.sequence.behind))
                size += chunk.size
                if not chunk.sequence.behind:
                    del self._prefilling[row]
        self.lender.served((prefill.job.peer for prefill in prefills), now)
        return Lent(chunks, prefills, size=size)

    def prepare(self) -> None:
        """While the device is busy, does the chores that the next jobs would else wait for."""
        table = self._table
        while self._surveyed:
            job, rows, positions = self._surveyed.pop()
            if not (awaiting := table.awaiting(job, rows)).all():
                rows, positions = rows[awaiting], positions[awaiting]
            # A verdict seldom commits more than a page of tokens.
            within_share = table.committed[rows] + table.headroom - PAGE
            self._memory.reserve(rows, np.minimum(positions + PAGE, within_share))
            self._memory.publish_full_pages(rows)

    def commit(self, lent: Lent, sampled: list[Sampled], token_seconds: float) -> None:
        """Takes in a step's results, and answers the jobs that it has finished."""
        for part, spans, result in zip(lent.parts, lent.spans, sampled, strict=True):
            tokens = len(part.rows) * spans.width if part.drafted else int(spans.sizes.sum())
            self.lender.charge(part.job.peer, tokens * lent.repeats * token_seconds)
            self._commit_part(part, spans.width, result, part.drafted + lent.repeats)
        done: dict[int, tuple[Job, list[int]]] = {}
        for chunk, (job, row, last) in zip(lent.rows, lent.prefills, strict=True):
            self.lender.charge(job.peer, chunk.size * token_seconds)
            if self._memory.sequences.get(row) is chunk.sequence:
                self._memory.publish(row)
            if last:
                done.setdefault(job.serial, (job, []))[1].append(row)
        for job, rows in done.values():
            self.lender.answer(job, Drafted.nothing(np.array(rows)))

    def _commit_part(self, part: Part, width: int, result: Sampled, length: int) -> None:
        """The step has brought each branch to `length` tokens."""
        table, job, rows = self._table, part.job, part.rows
        self._tokens[rows, :width, part.drafted : length] = result.tokens
        self._confidences[rows, :width, part.drafted : length] = result.confidences
        if not part.drafted:
            all_pass = (table.trunk[rows] - table.committed[rows])[:, None]
            self._passed[rows, :width] = result.passed if width > 1 else all_pass
        if length < job.length and not job.least:
            return
        rows = rows[table.awaiting(job, rows)]
        confidences = self._confidences[rows, :width, :length]
        if length < job.length and (confidences.prod(axis=2) >= job.least).any():
            return
        tokens = self._tokens[rows, :width, :length]
        if width == 1:  # several branches are stored side by side, so their KV cannot be kept
            table.keep_drafts(rows, tokens[:, 0, :-1])
        passed = self._passed[rows, :width]
        self.lender.answer(job, Drafted(rows, passed, tokens, scores_of(confidences)))
        if length < job.length:
            self._drop_unwanted()


def _repeats_for(part: Part) -> int:
    """How many of its steps can be launched as one."""
    left = part.job.length - part.drafted if part.drafted else 1
    return min(left, STEPS_BETWEEN_CHECKS) if part.job.least else left
