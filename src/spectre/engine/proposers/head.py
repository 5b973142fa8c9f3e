"""A draft head as a proposer. It absorbs every step, so it can always draft for any request."""

from functools import partial

import numpy as np

from spectre.engine.device.head_passes import Drafted
from spectre.engine.device.runner import Runner
from spectre.engine.proposers.in_round import InRound
from spectre.speculation.arrays import Floats, Ints, Offer, Origin
from spectre.speculation.policy.planning import Planning
from spectre.speculation.proposers.proposer import Round
from spectre.speculation.requests import Requests

# In a tree, a head's drafts also help where a copy goes wrong. That is worth a pass unless the copy
# is expected to bring this many times as many tokens.
LONG_COPY = 2


class DraftHead(InRound):
    origin = Origin.HEAD

    def __init__(self, runner: Runner, requests: Requests, planning: Planning) -> None:
        super().__init__(runner, requests, planning)
        assert runner.head_passes is not None
        self._passes, head = runner.head_passes, runner.head_passes.head
        self._source = self._source._replace(
            is_head=True, in_blocks=head.in_blocks, deepest=head.most_drafts
        )
        self._noticed = np.zeros(requests.size.rows, np.int64)  # of each request's tokens

    def add(self, row: int) -> None:
        self._noticed[row] = 0

    def propose(self, upcoming: Round, covered: Floats, now: float) -> Offer | None:
        plan, passes, rows = self._planning.plan, self._passes, upcoming.rows
        if self._failed or not plan.in_round_requests:
            return None
        places = np.flatnonzero(self._requests.room(rows) > 0)
        if not len(places := places[: int(min(plan.in_round_requests, len(rows)))]):
            return None
        # A CPU is compute-bound from a few tokens on, and there a beam would slow a batch.
        beams = upcoming.trees and (self._runner.overlaps or len(places) == 1)
        depth = min(plan.in_round_depth, passes.deepest(len(places), beams=beams))
        offer = self._offer(upcoming, places, depth, partial(self._draft, rows[places], beams))
        # A pass takes hardly longer for one more request, so it is skipped only if all have copies
        # to verify. Whether a remote branch is valid is not known yet.
        enough = offer.expected.sum(axis=1) * (LONG_COPY if upcoming.trees else 1)
        return offer if plan.sessions or (covered[places] <= enough).any() else None

    def _draft(self, rows: Ints, beams: bool, depth: int) -> Drafted:
        self._notice(self._passes.head.likely, rows, self._noticed[rows])
        self._noticed[rows] = lengths = self._requests.length[rows]
        return self._passes.draft(rows, lengths, depth, beams=beams)
