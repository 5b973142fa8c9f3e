"""Another engine's own speculator, as one more proposer. Whatever its kind, it is called a head.

The engine runs it and keeps its cache. Spectre chooses its depth, and whose drafts are verified.
"""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from spectre.protocol.packing import TOP_SCORE
from spectre.speculation.arrays import Branches, Floats, Ints, Offer, Origin
from spectre.speculation.policy.acceptance import NO_DRAFT
from spectre.speculation.policy.estimates import SourceEstimates
from spectre.speculation.policy.plan import Source
from spectre.speculation.policy.planning import Planning
from spectre.speculation.proposers.proposer import Proposer, Round
from spectre.speculation.requests import Requests

ABSENT = -1  # in place of a draft
# The engines give no scores, so a draft's position stands for one. These values only have to tell
# positions apart, because a calibration then counts the true chance of each.
_CONFIDENCES = np.repeat([0.65, 0.72, 0.78, 0.83, 0.88, 0.92], [1, 1, 1, 2, 3, 8])
SCORES = np.rint(TOP_SCORE * _CONFIDENCES).astype(np.int64)
# A copy that is expected to bring this many times the head's tokens will probably go on in the
# next round too. If every request has one, the head is not asked for that round's drafts.
LONG_COPY = 2


class HeadShape(NamedTuple):
    depths: Sequence[int]  # that the engine can draft to, in rising order. 0 skips its pass
    in_blocks: bool = False  # whether one pass drafts to any depth
    sets_width: bool = False  # whether a step verifies only as many drafts as the head has made


class _Offered(NamedTuple):
    """The head's drafts for a round, verified or not."""

    round: Round
    tokens: Ints


class EngineHead(Proposer):
    def __init__(self, shape: HeadShape, requests: Requests, planning: Planning) -> None:
        super().__init__(requests, planning)
        self._depths, deepest = np.array(shape.depths), shape.depths[-1]
        self._estimates = SourceEstimates()
        self._source = Source(
            self._estimates,
            in_round=True,
            shares_device=True,
            is_head=True,
            in_blocks=shape.in_blocks,
            deepest=deepest,
        )
        # For each row: the drafts that follow its last verdict, and how many will follow the next.
        self._tokens = np.full((requests.size.rows, deepest), ABSENT)
        self._ordered = np.zeros(requests.size.rows, np.int64)
        self._sets_width, self._all_copy = shape.sets_width, False
        self._offered: deque[_Offered] = deque()
        # The engine alone would always draft, so a few slow first rounds must not pause the head.
        planning.give_credit()

    def sources(self) -> Sequence[Source]:
        return [self._source]

    def add(self, row: int) -> None:
        self._tokens[row], self._ordered[row] = ABSENT, 0

    def order(self, rows: Ints) -> int:
        """How deep the head should draft after these rows' next verdict."""
        plan = self._planning.plan
        wanted = plan.in_round_depth if plan.in_round_requests and not self._all_copy else 0
        if self._sets_width:
            remote = max(plan.ahead.depth, plan.repair_depth)
            wanted = self._source.deepest if self._all_copy else max(wanted, remote)
        nearest = self._depths[np.abs(self._depths - wanted).argmin()]
        self._ordered[rows], self._all_copy = nearest, False
        return int(nearest)

    def drafted(self, rows: Ints, tokens: Ints, seconds: float | None) -> None:
        """A pass that also read a prompt has no `seconds`, because it says little of the others."""
        tokens, self._tokens[rows] = tokens[:, : self._source.deepest], ABSENT
        self._tokens[rows, : tokens.shape[1]] = tokens
        depth = int((tokens != ABSENT).sum(axis=1).max(initial=0))
        if depth and seconds is not None:
            effort = self._source.effort(self._planning.estimates.cost, depth, len(rows))
            self._estimates.did_job(seconds, *effort)

    def propose(self, upcoming: Round, covered: Floats, now: float) -> Offer | None:
        rows, plan, calibration = upcoming.rows, self._planning.plan, self._estimates.calibration
        bands = calibration.band_of(self._requests.length[rows])
        chances = calibration.by_score[:, SCORES[: self._source.deepest]][bands]
        usual = chances[:, : plan.in_round_depth].cumprod(axis=1).sum(axis=1)
        self._all_copy = not plan.sessions and bool((covered > LONG_COPY * usual).all())

        is_queued = upcoming.launch_by is not None
        counts = self._ordered[rows] if is_queued else (self._tokens[rows] != ABSENT).sum(axis=1)
        if not (depth := int(counts.max())):
            return None
        places = np.flatnonzero(counts)
        chances = chances[places, :depth] * (np.arange(depth) < counts[places, None])
        branches = partial(self._branches, rows[places], chances)
        origins, expected = np.full(len(places), Origin.HEAD), chances.cumprod(axis=1)
        return Offer(places, origins, branches if is_queued else branches(depth), depth, expected)

    def _branches(self, rows: Ints, chances: Floats, needed: int) -> Branches:
        tokens = self._tokens[rows, : chances.shape[1]]
        return Branches(None, tokens[:, None], (chances * (tokens != ABSENT))[:, None])

    def started(self, current: Round, now: float) -> None:
        self._offered.append(_Offered(current, self._tokens[current.rows]))

    def tick(self, now: float) -> None:
        while self._offered and self._offered[0].round.ended <= now:
            ended, tokens = self._offered.popleft()
            there = self._requests.still_there(ended.rows, ended.serials)
            if (there := there & (tokens[:, 0] != ABSENT)).any():
                rows, starts, tokens = ended.rows[there], ended.lengths[there], tokens[there]
                scores = np.where(tokens == ABSENT, NO_DRAFT, SCORES[: tokens.shape[1]])
                calibration = self._estimates.calibration
                self._calibrate(calibration, ended.record, rows, starts, tokens, scores)
