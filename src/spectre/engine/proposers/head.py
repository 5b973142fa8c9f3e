"""A draft head as a proposer. It absorbs every step, so it can draft for any request at any time."""

from functools import partial

import numpy as np

from spectre.engine.proposers.in_round import InRound
from spectre.speculation.arrays import Floats, Offer, Origin
from spectre.speculation.proposers.proposer import Round


class DraftHead(InRound):
    origin = Origin.HEAD

    def propose(self, upcoming: Round, covered: Floats, now: float) -> Offer | None:
        plan, passes, rows = self._planning.plan, self._runner.head_passes, upcoming.rows
        if self._failed or not plan.in_round_requests:
            return None
        assert passes is not None
        wanted = self._requests.room(rows) > 0
        # A pass takes hardly longer for one more row, so a row is left out only if all can be.
        if not (wanted & self._uncovered(covered)).any():
            return None
        places = np.flatnonzero(wanted)[: int(min(plan.in_round_requests, len(rows)))]
        # A CPU is compute-bound from a few tokens on, and there a beam would slow a batch.
        beams = upcoming.trees and (self._runner.overlaps or len(places) == 1)
        depth = min(plan.in_round_depth, passes.deepest(len(places), beams=beams))
        lengths = self._requests.length[rows[places]]
        draft = partial(passes.draft, rows[places], lengths, beams=beams)
        return self._offer(upcoming, places, depth, draft)
