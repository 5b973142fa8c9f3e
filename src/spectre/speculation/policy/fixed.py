"""The policies with one fixed depth. Their names and symbols are those of the SPECTRE paper."""

import math

from spectre.speculation.policy.estimates import Estimates
from spectre.speculation.policy.plan import Job, Plan, Situation


def off(estimates: Estimates, situation: Situation) -> Plan:
    return Plan()


def _for_all(situation: Situation) -> Plan:
    """A model that the round runs has nothing to wait for, so all three treat it alike."""
    return Plan(sessions=math.inf, in_round_requests=math.inf, in_round_depth=situation.depth)


def ordinary(estimates: Estimates, situation: Situation) -> Plan:
    """Waits for fresh drafts before every verification."""
    return _for_all(situation)._replace(repair_depth=situation.depth)


def parallel(estimates: Estimates, situation: Situation) -> Plan:
    """Drafts during verification. A request that rolls back has no drafts in the next round."""
    return _for_all(situation)._replace(ahead=Job(situation.depth, 1))


def hybrid(estimates: Estimates, situation: Situation) -> Plan:
    """Drafts during verification, and waits for repairs if enough requests roll back."""
    plan, depth, batch = parallel(estimates, situation), situation.depth, situation.batch
    repairs = [
        own.round_trip.mean + float(own.job_time(depth, batch * share))
        for own, in_round, _, share, *_ in situation.sources
        if own.timed and not in_round
    ]
    tolerated = 0
    if repairs and (length := estimates.acceptance_length.mean):
        share = threshold(estimates.verification.mean, max(repairs), length)
        if share >= 1:
            return plan
        tolerated = int(share * batch)
    return plan._replace(repair_depth=depth, tolerated=tolerated)


def threshold(verify: float, repair: float, length: float) -> float:
    """r*: the share of rollbacks above which waiting for repairs beats going on."""
    if length <= 1:
        return math.inf
    return repair * length / ((verify + repair) * (length - 1))
