"""Keeps a planner's estimates in line with what steps, replies and verdicts show."""

from typing import NamedTuple

import numpy as np

from spectre.speculation.policy.plans import FIXED_HOST, Planner
from spectre.speculation.policy.policies import Job, Step, Verdict

LEARN_FROM = 16  # requests of a round
# Only a round with no drafting beside it shows what that drafting costs. They grow rarer.
FIRST_ALONE, LAST_ALONE = 6, 400
# A cost that is avoided is not measured, so it is slowly forgotten and gets another try.
# That is sooner where a drafter was only busy, and a try takes nothing from the target's device.
FADE, QUICK_FADE = 0.001, 0.02
RECENT_ROUNDS = 4
# Of drafts made ahead. A repair goes deeper, which would make outcomes look hard to foresee.
USUALLY_VERIFIED = 3


class _Timed(NamedTuple):
    round: int
    batch: int
    tokens: int
    beside: float  # seconds of drafting that ran with it
    excess: float  # its time, over what was expected


class Learner:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self.rounds = 0
        self._batch = 0.0
        self._prefilled = 0
        self._alone_in = self._alone_every = FIRST_ALONE
        self._last = _Timed(0, 0, 1, 0.0, 0.0)

    @property
    def wants_a_step_alone(self) -> bool:
        return self._alone_in <= 0

    def timed(self, step: Step, *, resting: bool) -> None:
        """A change in a step's time is put down to drafting only when that starts or stops."""
        planner, cost, before = self._planner, self._planner.cost, self._last
        batch, tokens, prefill, seconds, ahead, host, drafted = step
        if host is not None and drafted != resting:  # a probe is neither
            planner.host[drafted].add_clipped(host / (batch + FIXED_HOST), slack=2e-5, first=5e-5)
        self._prefilled, since = prefill, self.rounds - before.round
        # A step with a prefill is a poor sample, but under a heavy load there may be no other.
        if prefill and (since < RECENT_ROUNDS or prefill > 4 * (tokens - prefill)):
            return
        beside = float(planner.working(batch, *np.array(ahead))) if ahead.depth else 0.0
        seconds -= planner.contention.mean * beside
        switched = (
            bool(before.beside) != bool(beside)
            and since <= RECENT_ROUNDS
            and abs(batch - before.batch) <= 0.1 * batch
            and abs(cost(tokens) - cost(before.tokens)) < 0.2 * max(beside, before.beside)
        )
        if not switched:
            cost.add(tokens, seconds)
        self._last = _Timed(self.rounds, batch, tokens, beside, seconds - cost(tokens))
        if switched:
            surprise = (self._last.excess - before.excess) / (beside - before.beside)
            planner.contention.add(min(max(planner.contention.mean + surprise, -0.1), 1.5))

    def replied(self, job: Job, seconds: float, working: float) -> None:
        planner, (sessions, depth, outcomes) = self._planner, job
        if outcomes:
            if not planner.ahead.samples:
                planner.ahead.lean_to(planner.repairs, 1)
            work = planner.ahead_work(sessions, np.array(depth), np.array(outcomes))
            # A reply that was late took longer than its drafter knows.
            late = planner.cost(sessions) + seconds - planner.round_trip.mean
            late -= planner.host_seconds(sessions)
            if spent := max(working, late if seconds > 0.001 else 0):
                planner.ahead.add(spent, *map(float, work))
        else:
            working = min(working, seconds) or seconds
            planner.round_trip.add_clipped(seconds - working)
            planner.repairs.add(working, depth, depth * sessions, depth * sessions)

    def judged(self, verdict: Verdict, *, resting: bool, drafts_ahead: bool) -> None:
        planner, (offers, verified, committed, *_) = self._planner, verdict
        batch, stride = len(committed), -(-len(committed) // LEARN_FROM)
        sample = range(self.rounds % stride, batch, stride)
        if drafted := [at for at in sample if offers[at].drafts]:
            planner.chances.learn([offers[at] for at in drafted], [committed[at] for at in drafted])
        if not resting:  # a round with no drafts rejects none, which would flatter every plan
            most = planner.depth if drafts_ahead else USUALLY_VERIFIED
            counts = {at: min(verified[at], most) for at in sample}
            planner.unrejected.add(
                sum(len(committed[at]) > counts[at] for at in sample) / len(sample)
            )
            planner.verified.add(sum(counts.values()) / len(sample))
        self._batch += 0.2 * (batch - self._batch)
        if batch < 1.1 * self._batch + 1:  # prompts that only fill the batch do not recur
            each = sum(len(committed[at]) for at in sample) / len(sample)
            planner.traffic.add(self._prefilled, batch * each)
        if verdict.answered and verdict.ahead.outcomes:
            expected = verdict.answered * float(planner.foreseen(*np.array(verdict.ahead)))
            planner.luck += (verdict.foreseen - expected) / (verdict.answered + 100)
            planner.luck = min(max(planner.luck, -1), 0.3)
        self._age(drafts_ahead)
        self.rounds += 1

    def _age(self, drafts_ahead: bool) -> None:
        planner = self._planner
        if not drafts_ahead:
            planner.ahead.lean_to(planner.repairs, FADE if planner.shares_time else QUICK_FADE)
            planner.contention.mean *= 1 - FADE
            planner.luck *= 1 - QUICK_FADE
        elif self._alone_in > 0:
            self._alone_in -= 1
        elif not self._last.beside or self.rounds % 4 == 0:  # a prefill may spoil every try
            self._alone_in = self._alone_every = min(4 * self._alone_every, LAST_ALONE)
