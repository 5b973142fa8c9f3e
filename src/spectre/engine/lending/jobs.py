"""The steps that take a job from its ask to its reply.

The first step is a **survey**. It catches up with the session, and samples after the last committed
token and after each pending draft. From those samples the device picks the likeliest outcomes of
the verification, and begins a branch for each. Every later step adds a token to each branch. The
host needs none of the results before the last, so all the steps can be queued at once.
"""

from typing import NamedTuple

from spectre.engine.sequence import Row
from spectre.engine.step import Kind, Spans
from spectre.speculation.arrays import Bools, Ints
from spectre.speculation.drafter.sessions import Job


class Part(NamedTuple):
    """A step of some of a job's sessions. A job is split into parts only if a step is full."""

    job: Job
    rows: Ints  # of the session table
    drafted: int = 0  # tokens that each branch has before this step
    spans: Spans | None = None  # of this step or an earlier one; None until its survey is planned

    def take(self, which: Bools | slice) -> "Part":
        if (spans := self.spans) is not None:
            lanes, starts, sizes, sampled, settled, kind, width, step, tokens, _ = spans
            columns = lanes[which], starts[which], sizes[which], sampled[which], settled[which]
            spans = Spans(*columns, kind, width, step, None if tokens is None else tokens[which])
        return Part(self.job, self.rows[which], self.drafted, spans)

    def next_spans(self) -> Spans | None:
        """Those of this step. They are worked out only now, so that no survey waits for them."""
        spans = self.spans
        while spans and self.drafted > (0 if spans.kind is Kind.SURVEY else spans.step + 1):
            spans = spans.following()
        return spans


class Prefill(NamedTuple):
    """What a chunk of a session's prefill is for."""

    job: Job
    row: int  # of the session table
    last: bool


class Lent(NamedTuple):
    """The lent sessions' share of a step: either chunks of prefills, or drafts."""

    rows: list[Row] = []
    prefills: list[Prefill] = []  # one for each of `rows`
    spans: list[Spans] = []
    parts: list[Part] = []  # one for each of `spans`
    repeats: int = 1
    size: int = 0  # its tokens in one pass

    def __bool__(self) -> bool:
        return self.size > 0


NOTHING_LENT = Lent()
