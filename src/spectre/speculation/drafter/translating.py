"""Translates the jobs of targets with another tokenizer, a little between any two steps."""

import numpy as np

from spectre.protocol import messages as wire
from spectre.protocol.packing import Drafted
from spectre.speculation.drafter.branches import to_arrays, to_lists
from spectre.speculation.drafter.sessions import SESSION_MARGIN, Job, SessionTable
from spectre.speculation.drafter.translation import SLICE, Translation

# A session with more new tokens than this is translated a part in each tick, and not at once.
TRANSLATED_AT_ONCE = 64
# A tick translates so many bytes for each second since the last, which takes about a quarter of
# that time, and at most so many, which take 10 to 20 ms.
BYTES_PER_SECOND, BYTES_PER_TICK = 400_000, 16_384
# When a session's translation outgrows the window, its target is told of a narrower one, so that it
# cuts the request to fit. That is this share of the tokens that did fit, for so many seconds.
NARROWED_SHARE, NARROWED_SECONDS = 0.9, 60.0


class Translating:
    """It takes jobs in a target's tokens, and gives jobs in the drafter's."""

    def __init__(self, table: SessionTable) -> None:
        self._table = table
        self.unfinished: dict[int, Job] = {}  # by row

    def _translation(self, row: int) -> Translation:
        translation = self._table.open[row].translation
        assert translation is not None
        return translation

    def begin(self, job: Job, committed: list[list[int]], pending: list[list[int]]) -> list[Job]:
        """Returns the work for the sessions that have little to read. `tick` has the others'."""
        steps: dict[int, int] = {}
        for row, new, drafts in zip(job.rows.tolist(), committed, pending, strict=True):
            translation = self._translation(row)
            translation.take(new, drafts, job.length)
            self.unfinished[row] = job
            if translation.unread <= TRANSLATED_AT_ONCE:
                steps |= self._read(row)[0]
        return self._jobs(job, steps)

    def tick(self, elapsed: float) -> list[Job]:
        jobs, budget = [], min(elapsed * BYTES_PER_SECOND, BYTES_PER_TICK)
        while self.unfinished and budget >= 0:
            row, job = next(iter(self.unfinished.items()))
            if self._table.job[row] != job.serial:  # the session has been closed
                del self.unfinished[row]
                continue
            steps, size = self._read(row)
            jobs += self._jobs(job, steps)
            budget -= max(size, SLICE)  # a slice counts for something even if it has no bytes
        return jobs

    def _read(self, row: int) -> tuple[dict[int, int], int]:
        """Reads a slice of what the target sent.

        Returns the row with the draft steps that it needs, if that was its last slice, and how
        many bytes the slice had.
        """
        table, translation, job = self._table, self._translation(row), self.unfinished.pop(row)
        settled, size = translation.read()
        tail, pending, steps = ([], [], 0) if translation.unread else translation.job()
        length = int(table.settled[row]) + len(settled) + len(tail)
        grown = length + translation.unread + SESSION_MARGIN - int(table.counted[row])
        if (needed := length + len(pending) + max(steps, 1)) > table.window:
            peer = job.peer
            fitting = (translation.received - translation.unread) * table.window / needed
            peer.narrowed_window, peer.welcome_due = int(NARROWED_SHARE * fitting), True
            peer.narrowed_until = peer.heard_at + NARROWED_SECONDS
            table.end(row, wire.TOO_LONG)
        elif not table.make_room(job.peer, grown):
            table.end(row, wire.FULL)
        else:
            table.count(row, grown)
            table.extend_one(row, settled, tail, pending)
            if not translation.unread:
                return {row: steps if length else 0}, size
            self.unfinished[row] = job  # behind the others that wait
        return {}, size

    def _jobs(self, job: Job, steps: dict[int, int]) -> list[Job]:
        """The sessions that can draft share a job, which is as long as any of them needs."""
        rows, needs = np.array(list(steps), np.int64), np.array(list(steps.values()), np.int64)
        drafting, others = rows[needs > 0], rows[needs == 0]
        jobs = [job._replace(rows=others, length=0)] if len(others) else []
        if len(drafting):
            length = min(needs.max(), self._table.window - self._table.trunk[drafting].max())
            jobs.append(job._replace(rows=drafting, length=int(length)))
        return jobs

    def translate_back(self, drafted: Drafted) -> Drafted:
        pairs = zip(drafted.sessions.tolist(), to_lists(drafted), strict=True)
        branches = [self._translation(row).reply(own) for row, own in pairs]
        return to_arrays(drafted.sessions, branches)
