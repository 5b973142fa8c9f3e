"""The plan in force, when the policy is asked for a new one, and when a source is probed."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from spectre.settings import Settings
from spectre.speculation.arrays import MAX_DRAFTS
from spectre.speculation.policy.estimates import Estimates, SourceEstimates
from spectre.speculation.policy.plan import Job, Plan, Policy, Situation, Source

log = logging.getLogger(__name__)

# A plan is made afresh as soon as the batch has grown or shrunk by this share.
BATCH_CHANGE = 0.2
# What was measured beside this many times as many requests says little, so a probe need not wait.
STALE_RATIO = 2
# Drafting may lose this many of the seconds that it has saved before it pauses. On a busy host the
# forecast dips for a second or two, and a pause would last until the next probe.
MOST_CREDIT = 0.25


class _SourceState(NamedTuple):
    """A change in any of these calls for a new plan."""

    estimates: SourceEstimates
    timed: bool
    probing: bool


class Planning:
    def __init__(self, estimates: Estimates, policy: Policy, settings: Settings) -> None:
        self.estimates = estimates
        self._measured_batch = 0  # when a source last had a job
        self.set_policy(policy, settings)

    def set_policy(self, policy: Policy, settings: Settings) -> None:
        self._policy, self.policy_name, self.depth = policy, settings.policy, settings.depth
        self.lookup_depth = settings.num_speculative_tokens or MAX_DRAFTS
        self.plan = Plan()
        self._batch = self._rounds_left = 0
        self._credit = 0.0  # in seconds
        self._planned_for: list[_SourceState] = []
        self.review(1, ())

    @property
    def paused(self) -> bool:
        return self.plan.choices.plan == "rest"

    def give_credit(self) -> None:
        """Lets drafting lose some time before it pauses, as if it had saved that time already."""
        self._credit = MOST_CREDIT

    def round_passed(self, seconds: float, sources: Sequence[Source]) -> None:
        """Whatever keeps a source out of use, its estimates go stale, so a probe must follow."""
        self._rounds_left -= 1
        self._credit = min(max(self._credit + seconds * self.plan.gain, 0), MOST_CREDIT)
        for own in (source.estimates for source in sources):
            if not own.unused_seconds:
                self._measured_batch = self._batch
            own.unused_seconds += seconds
            crowd_has_gone = self.paused and self._batch * STALE_RATIO <= self._measured_batch
            overdue = own.unused_seconds > self.plan.probe_after
            if (overdue or crowd_has_gone) and not own.probe_jobs:
                own.begin_probe()

    def review(self, requests: int, sources: Sequence[Source]) -> None:
        estimates, was_paused = self.estimates, self.paused
        batch = math.ceil(requests / estimates.stepping.stages)
        owns = [source.estimates for source in sources]
        states = [_SourceState(own, own.timed, own.probe_jobs > 0) for own in owns]
        changed = abs(batch - self._batch) > BATCH_CHANGE * self._batch
        changed |= states != self._planned_for
        if not (batch and (changed or self._rounds_left <= 0)):
            return
        # During a pause only the target is timed, so a slow spell of the whole host would look like
        # a reason to draft. The forecast is sound only as a probe ends, which has timed both.
        probed = any(not each.probing and each not in self._planned_for for each in states)
        may_switch = probed if was_paused else not self._credit
        situation = Situation(batch, self.depth, sources, was_paused, may_switch)
        self.plan = self._policy(estimates, situation)
        if not estimates.stepping.may_wait:
            self.plan = _without_waits(self.plan)
        self._batch, self._rounds_left, self._planned_for = batch, self.plan.holds_for, states
        if self.paused and not was_paused:
            reason = self.plan.choices.reason
            log.info("Drafting paused: at batch %d, plain decoding is as fast (%s)", batch, reason)
        elif was_paused and self.plan.choices.reason == "fastest":
            log.info("Drafting resumed: it pays again, at batch %d", batch)


def _without_waits(plan: Plan) -> Plan:
    """What a plan would have waited for is drafted ahead instead, and used if it comes in time."""
    ahead = plan.ahead if plan.ahead.depth else Job(plan.repair_depth, 1)
    return plan._replace(ahead=ahead, waits_for_ahead=False, repair_depth=0)
