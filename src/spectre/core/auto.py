"""The policy that maximises expected committed tokens a second, from measured costs.

It verifies the likeliest drafts of the batch while one more pays for its time, waits for a
repair only as deep as pays, drafts ahead only where that beats waiting, and rests when plain
decoding is as fast.
"""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spectre.core.chances import BIN_CHANCES, BINS, Chances, Floats
from spectre.core.estimates import CostCurve, Estimate
from spectre.core.messages import Branch
from spectre.core.policies import Outlook, Policy, Verdict

log = logging.getLogger(__name__)

REVIEW_ROUNDS = 4
ALONE_EVERY = 32
# Speculating has small costs that are not modelled, so a narrow win is no reason to go on.
REST_BELOW, WAKE_ABOVE = 1.03, 1.10
# Estimates go stale during a rest, so one request drafts for a few rounds now and then.
PROBE_ROUNDS = 6
PROBE_DEPTH = 2
PROBE_SHARE = 0.01
MIN_REST_SECONDS = 2.0
# While nothing is drafted ahead, its cost is slowly forgotten, so that it gets another try.
CONTENTION_FADE = 0.998


class Plan(NamedTuple):
    tokens: float
    seconds: float
    depth: int  # of the repair

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class Auto(Policy):
    def __init__(self, depth: int, cost: CostCurve) -> None:
        super().__init__(depth)
        self._cost = cost
        self._chances = Chances(depth)
        self._round_trip, self._draft_step = Estimate(), Estimate()
        self._ahead_wait = Estimate()
        self._unrejected = Estimate(0.05)
        self._ahead = 0
        self._ahead_cost = 0.0
        self._waited = 0.0  # what a round spends beside its step, as last planned
        self._rounds = 0
        self._probe_left = 0
        self._probe_at = math.inf

    def ahead_depth(self) -> int:
        # Only a round with no drafting beside it shows what a step alone costs.
        return self._ahead if self._rounds % ALONE_EVERY else 0

    def repair_depth(self, outlook: Outlook) -> int:
        if self._probe_left or not self._draft_step.samples:
            return min(PROBE_DEPTH, self.depth)
        held = np.zeros(BINS)
        if outlook.offers:
            held = self._chances.histogram(self._chances.of(outlook.offers)).sum(axis=0)
        extra = self._ahead_cost if self._ahead else 0.0
        return self._best(outlook.batch, held, outlook.rolled_back, extra).depth

    def _best(self, batch: int, held: Floats, missing: float, extra: float) -> Plan:
        """The best repair, given a histogram of the drafts in hand and how many have none."""
        fresh = np.vstack([np.zeros(BINS), self._chances.forecast.cumsum(axis=0)])
        counts = np.zeros((self.depth + 1, BINS + 1))  # [repair depth, bins verified]
        counts[:, 1:] = held + missing * fresh
        tokens = batch + (counts * np.append(0, BIN_CHANCES)).cumsum(axis=1)
        depths = np.arange(self.depth + 1)
        waits = (depths > 0) * self._round_trip.mean + depths * self._draft_step.mean
        seconds = self._cost.smooth(batch + counts.cumsum(axis=1)) + waits[:, None] + extra
        best = np.unravel_index((tokens / seconds).argmax(), tokens.shape)
        return Plan(float(tokens[best]), float(seconds[best]), int(best[0]))

    def select(self, offers: Sequence[Branch]) -> list[int]:
        if not any(offer.drafts for offer in offers):
            return [0] * len(offers)
        # A draft is never likelier than the one before it, so the likeliest form prefixes.
        chances = self._chances.of(offers).ravel()
        order = np.argsort(-chances, kind="stable")[: np.count_nonzero(chances)]
        tokens = len(offers) + np.append(0, chances[order].cumsum())
        seconds = self._cost.exact(len(offers) + np.arange(len(tokens))) + self._waited
        kept = order[: (tokens / seconds).argmax()]
        counts: list[int] = np.bincount(kept // self.depth, minlength=len(offers)).tolist()
        return counts

    def replied(self, depth: int, seconds: float, working: float, *, ahead: bool) -> None:
        if ahead:
            self._ahead_wait.add(seconds)
            return
        working = min(working, seconds) or seconds
        self._round_trip.add_clipped(seconds - working)
        self._draft_step.add_clipped(working / depth)

    def learn(self, verdict: Verdict, now: float) -> None:
        drafted = [at for at, offer in enumerate(verdict.offers) if offer.drafts]
        if drafted:
            self._chances.learn(
                [verdict.offers[at] for at in drafted], [verdict.committed[at] for at in drafted]
            )
            self._probe_left = max(self._probe_left - 1, 0)
        if not (batch := len(verdict.committed)):
            return
        pairs = zip(verdict.verified, verdict.committed, strict=True)
        self._unrejected.add(sum(len(new) > count for count, new in pairs) / batch)
        if verdict.drafted_ahead:
            self._ahead_cost = max(self._cost.contention.mean, 0.0) + self._ahead_wait.mean
        else:
            self._ahead_cost *= CONTENTION_FADE
        self._rounds += 1
        if self._rounds % REVIEW_ROUNDS == 0 and self._draft_step.samples and not self._probe_left:
            self._review(batch, now)

    def _review(self, batch: int, now: float) -> None:
        """Chooses between waiting for every draft, drafting ahead, and resting."""
        serial = self._best(batch, np.zeros(BINS), batch, 0.0)
        ahead, depth = self._plan_ahead(batch)
        best = ahead if ahead.rate > 1.02 * serial.rate else serial
        gain = best.rate * self._cost(batch) / batch
        resting = self.max_sessions != math.inf
        if gain > (WAKE_ABOVE if resting else REST_BELOW):
            if resting:
                log.info("Drafting resumed: it pays again, at batch %d", batch)
            self.max_sessions, self._probe_at = math.inf, math.inf
            self._ahead = depth if best is ahead else 0
            repair = self._round_trip.mean + best.depth * self._draft_step.mean
            self._waited = repair * bool(best.depth) + self._ahead_cost * (best is ahead)
        elif now >= self._probe_at:
            self.max_sessions, self._probe_left, self._probe_at = 1, PROBE_ROUNDS, math.inf
        else:
            if not resting:
                log.info("Drafting paused: at batch %d, plain decoding is as fast", batch)
            self.max_sessions = self._ahead = 0
            if self._probe_at == math.inf:
                repair = self._round_trip.mean + PROBE_DEPTH * self._draft_step.mean
                self._probe_at = now + max(PROBE_ROUNDS * repair / PROBE_SHARE, MIN_REST_SECONDS)

    def _plan_ahead(self, batch: int) -> tuple[Plan, int]:
        # As deep as is worth verifying, and no deeper than one verification can hide.
        forecast = self._chances.forecast
        spare = self._cost(2 * batch) - self._round_trip.mean
        depth = min(max(int(spare / max(self._draft_step.mean, 1e-6)) - 1, 1), self.depth)
        whole = self._best(batch, batch * forecast[:depth].sum(axis=0), 0, self._ahead_cost)
        hit = self._unrejected.mean * self._chances.agreement
        all_hit = hit**batch
        missing = batch * (1 - hit) / max(1 - all_hit, 1e-6)
        held = max(batch - missing, 0) * forecast[:depth].sum(axis=0)
        part = self._best(batch, held, missing, self._ahead_cost)
        tokens = all_hit * whole.tokens + (1 - all_hit) * part.tokens
        seconds = all_hit * whole.seconds + (1 - all_hit) * part.seconds
        return Plan(tokens, seconds, part.depth), depth
