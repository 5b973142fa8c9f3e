"""The plan in force, and when the policy is asked for a new one."""

import logging
import math

from spectre.speculation.policy.estimates import PROBE_ROUNDS, Estimates
from spectre.speculation.policy.plan import Plan, Policy, Situation
from spectre.speculation.target.sessions import Sessions

log = logging.getLogger(__name__)

# A plan is made afresh as soon as the batch has grown or shrunk by this share.
BATCH_CHANGE = 0.2
# What was measured beside this many times as many requests says little, so a probe need not wait.
STALE_RATIO = 4
# Estimates move fastest after a change. So the first plan holds for at most this many rounds, and
# each that follows for twice as many as the last.
FIRST_HOLD = 8


def _alike(batch: int, earlier: int) -> bool:
    return abs(batch - earlier) <= BATCH_CHANGE * earlier


def _without_waits(plan: Plan) -> Plan:
    """What a plan would have waited for is drafted ahead instead, and used if it comes in time."""
    return plan._replace(
        ahead_depth=plan.ahead_depth or max(plan.repair_depths),
        outcomes=plan.outcomes or 1,
        waits_for_ahead=False,
        repair_depths=(0,),
        queues=True,
    )


class Planning:
    def __init__(
        self, estimates: Estimates, sessions: Sessions, policy: Policy, depth: int
    ) -> None:
        self._estimates, self._sessions = estimates, sessions
        self._measured_batch = 0  # when a source last had a job
        self._resumed_batch = 0  # when drafting last resumed, or 0 if it has changed since
        self.set_policy(policy, depth)

    def set_policy(self, policy: Policy, depth: int) -> None:
        self._policy, self.depth = policy, depth
        self.plan = Plan()
        self._batch = self._rounds_left = self._source_count = self._hold = 0
        self._probing = False
        self.review(1)

    @property
    def paused(self) -> bool:
        return self.plan.choices.plan == "rest"

    def round_passed(self, seconds: float, *, had_job: bool) -> None:
        self._rounds_left -= 1
        estimates = self._estimates
        for source in self._sessions.sources.values():
            source.estimates.fade(
                drafts_ahead=self.plan.ahead_depth > 0,
                shares_device=estimates.contention.shares_device,
            )
        estimates.seconds_paused += seconds * self.paused
        if had_job:
            self._measured_batch = self._batch
        if self.plan.probe_after < math.inf:
            estimates.seconds_without_drafts += seconds
        # Whatever keeps drafts away, the estimates behind it go stale, so a probe must follow.
        overdue = estimates.seconds_without_drafts > self.plan.probe_after
        crowd_has_gone = self.paused and self._batch * STALE_RATIO <= self._measured_batch
        if (overdue or crowd_has_gone) and not self._probing:
            estimates.probe_rounds_left = PROBE_ROUNDS
            if crowd_has_gone:
                estimates.drafted_gap.doubt()
                estimates.host_round.reset()
                estimates.turnaround.reset()
            for source in self._sessions.sources.values():
                source.estimates.doubt()

    def review(self, batch: int) -> None:
        estimates, sessions = self._estimates, self._sessions
        batch = math.ceil(batch / estimates.stepping.stages)
        probing = estimates.probe_rounds_left > 0
        changed = probing != self._probing or not _alike(batch, self._batch)
        changed |= len(sessions.sources) != self._source_count
        if not (batch and (changed or self._rounds_left <= 0)):
            return
        was_paused = self.paused
        shares = sessions.shares(self.depth, estimates.verification.mean)
        situation = Situation(batch, sessions.count, self.depth, shares, was_paused)
        self.plan = self._policy(estimates, situation)
        if not estimates.stepping.may_wait:
            self.plan = _without_waits(self.plan)
        self._hold = min(
            FIRST_HOLD if changed else max(2 * self._hold, FIRST_HOLD), self.plan.holds_for
        )
        self._batch, self._rounds_left, self._probing = batch, self._hold, probing
        self._source_count = len(sessions.sources)
        if self.paused and not was_paused:
            estimates.wasted_sessions, estimates.seconds_paused = situation.sessions, 0.0
            reason = self.plan.choices.reason
            log.info("Drafting paused: at batch %d, plain decoding is as fast (%s)", batch, reason)
        elif was_paused and not self.paused:
            self._resumed_batch = batch
            log.info("Drafting resumed: it pays again, at batch %d", batch)
        if not _alike(batch, self._resumed_batch):
            estimates.wasted_sessions = self._resumed_batch = 0
