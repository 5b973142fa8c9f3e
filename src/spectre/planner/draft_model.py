"""A `--draft-model` on an emulated device: it follows the trace, and takes the target's time."""

from collections import deque
from functools import partial
from typing import NamedTuple

import numpy as np

from spectre.planner.emulated import EmulatedDevice
from spectre.planner.profile import StepTimes
from spectre.protocol.packing import scores_of
from spectre.speculation import journal
from spectre.speculation.arrays import MAX_DRAFTS, Branches, Floats, Ints, Offer, Origin
from spectre.speculation.policy.estimates import SourceEstimates
from spectre.speculation.policy.plan import Source
from spectre.speculation.policy.planning import Planning
from spectre.speculation.proposers.proposer import Proposer, Round
from spectre.speculation.requests import Requests


class _Job(NamedTuple):
    round: Round
    rows: Ints
    serials: Ints
    starts: Ints
    tokens: Ints
    scores: Ints
    reads_a_prompt: bool


class EmulatedDraftModel(Proposer):
    """It drafts chains. The real one also grows trees for a small batch, which gain more."""

    def __init__(
        self, times: StepTimes, device: EmulatedDevice, requests: Requests, planning: Planning
    ) -> None:
        super().__init__(requests, planning)
        self._times, self._cost, self._device = times, times.cost_curve(), device
        self._estimates = SourceEstimates()
        self._computed = np.zeros(requests.size.rows, np.int64)  # tokens whose KV it has
        self._jobs: deque[_Job] = deque()

    def sources(self) -> list[Source]:
        return [Source(self._estimates, in_round=True, shares_device=True)]

    def add(self, row: int) -> None:
        self._computed[row] = 0

    def propose(self, upcoming: Round, covered: Floats, now: float) -> Offer | None:
        plan, lengths = self._planning.plan, self._requests.length[upcoming.rows]
        unread = np.maximum(lengths - self._computed[upcoming.rows], 1)
        places = np.flatnonzero(self._worth_a_prefill(upcoming.rows, unread))
        if not (plan.in_round_requests and len(places)):
            return None
        if len(places) > plan.in_round_requests:  # a probe takes the one that is least behind
            places = places[[unread[places].argmin()]]
        # A lone request's drafts go on until they become unlikely.
        least = plan.least_chance * (len(lengths) == 1)
        depth = min(plan.in_round_depth * (2 if least else 1), self._planning.depth)
        expected = self._estimates.calibration.typical(lengths[places])[:, :depth]
        draft = partial(self._draft, upcoming, upcoming.rows[places], depth, least)
        return Offer(places, np.full(len(places), Origin.DRAFTER), draft, depth, expected)

    def _draft(
        self, upcoming: Round, rows: Ints, depth: int, least: float, needed: int
    ) -> Branches | None:
        if (depth := min(depth, needed)) <= 0:
            return None
        starts, tokens, confidences = self._device.drafts_after(rows, depth)
        scores, calibration = scores_of(confidences).astype(np.int64), self._estimates.calibration
        chances = np.take_along_axis(calibration.by_score[calibration.band_of(starts)], scores, 1)
        if least:  # a GPU has one more pass under way by the time that the host can stop it
            likely = int((chances[0].cumprod() >= least).sum())
            depth = min(likely + 1 + self._times.queued, depth)
        unread = starts - np.minimum(self._computed[rows], starts - 1)
        first = self._pass_seconds(starts - unread, unread)
        self._device.spend(first + (depth - 1) * self._pass_seconds(starts, np.ones_like(rows)))
        self._computed[rows] = starts + depth - 1
        tokens, scores, serials = tokens[:, :depth], scores[:, :depth], self._requests.serial[rows]
        reads_a_prompt = bool(unread.max() > 2 + MAX_DRAFTS)
        self._jobs.append(_Job(upcoming, rows, serials, starts, tokens, scores, reads_a_prompt))
        return Branches(None, tokens[:, None], chances[:, None, :depth])

    def _pass_seconds(self, contexts: Ints, sizes: Ints) -> float:
        tokens, attended = int(sizes.sum()), int(sizes @ (contexts + sizes // 2))
        step = journal.Round(
            rows=len(sizes), context=int(contexts.sum()), attended=attended,
            prefill=tokens - len(sizes),
        )  # fmt: skip
        return self._times.seconds(self._cost(tokens), step)

    def tick(self, now: float) -> None:
        while self._jobs and self._jobs[0].round.ended <= now:
            ended, rows, serials, starts, tokens, scores, reads_a_prompt = self._jobs.popleft()
            if not reads_a_prompt:  # which the policy prices apart
                self._estimates.did_job(ended.proposing_seconds, tokens.shape[1], len(rows))
            there = self._requests.still_there(rows, serials)
            judged = (each[there] for each in (rows, starts, tokens, scores))
            self._calibrate(self._estimates.calibration, ended.record, *judged)
