"""How `auto` plans for a draft head, alone and beside a remote drafter."""

import numpy as np
import pytest

from spectre.protocol.messages import MAX_DEPTH
from spectre.protocol.packing import TOP_SCORE
from spectre.speculation.policy.auto import auto
from spectre.speculation.policy.cost import CostCurve
from spectre.speculation.policy.estimates import Estimates, SourceEstimates, Stepping
from spectre.speculation.policy.plan import Situation, Source

STEP, SHORT, LONG = 0.01, 500, 20_000
ROOFLINE = CostCurve({1 << power: STEP * max(1, 2**power / 128) for power in range(13)})


def taught(source, rates, seconds, depths=(2, 6, 15), batches=(1, 16, 64)):
    """`rates` has its acceptance rate at each length, and `seconds` gives a job's time."""
    own, rng = source.estimates, np.random.default_rng(0)
    scores = np.full((8, MAX_DEPTH), TOP_SCORE // 2)
    for _ in range(60):
        for length, rate in rates.items():
            right = (rng.random(scores.shape) < rate).cumprod(axis=1).sum(axis=1)
            judged = np.minimum(right + 1, MAX_DEPTH)
            own.calibration.count(np.full(8, length), scores, judged, right)
        depth, rows = rng.choice(depths), rng.choice(batches)
        own.did_job(seconds(depth, rows), *source.effort(ROOFLINE, depth, rows))
    own.round_trip.add(1e-4)
    return source


def head(rates, in_blocks=False, **timed):
    source = Source(SourceEstimates(), True, True, is_head=True, in_blocks=in_blocks, deepest=15)
    if in_blocks:
        return taught(source, rates, lambda depth, rows: ROOFLINE(rows * (1 + depth)) / 4, **timed)
    return taught(source, rates, lambda depth, rows: STEP / 20 * depth)


def plan_for(lengths, *sources):
    for source in sources:
        source.estimates.calibration.follow(np.array(lengths))
    estimates = Estimates(ROOFLINE, Stepping(has_mailbox=True))
    return auto(estimates, Situation(len(lengths), MAX_DEPTH, sources, paused=False))


@pytest.mark.parametrize("in_blocks", [False, True])
def test_a_head_drafts_less_deep_as_the_batch_grows_and_then_pauses(in_blocks):
    source = head({SHORT: 0.8}, in_blocks)
    plans = [plan_for([SHORT] * batch, source) for batch in (1, 32, 512)]
    assert plans[0].in_round_depth > 6 > plans[1].in_round_depth > 1
    assert (plans[2].in_round_requests, plans[2].choices.plan) == (0, "rest")
    assert plans[0].least_to_come == 0  # it reads no prompts, so the shortest answer is worth it


def test_a_block_that_was_timed_at_one_depth_is_priced_rightly_at_the_others():
    sources = [head({SHORT: 0.8}, True, depths=[depth], batches=[32]) for depth in (2, 15)]
    assert [plan_for([SHORT] * 32, each).in_round_depth for each in sources] == [3, 3]


def test_a_longer_block_that_seems_quicker_gives_no_chance_below_zero():
    """A drafter's probe would be asked with that chance, and would refuse the ask."""
    source, estimates = head({SHORT: 0.8}, True), Estimates(ROOFLINE, Stepping())
    for _ in range(20):
        estimates.cost.add(2, 1.2 * STEP)
        estimates.cost.add(4, STEP)
    assert auto(estimates, Situation(1, MAX_DEPTH, [source], paused=False)).least_chance == 0


def test_a_head_that_fades_is_paused_for_long_contexts_alone():
    source = head({SHORT: 0.8, LONG: 0.02})
    assert plan_for([LONG], source).choices.plan == "rest"
    assert plan_for([SHORT], source).in_round_depth > 4
    # In a mixed batch it drafts, and the short requests' drafts are the ones that are verified.
    assert plan_for([SHORT, LONG], source).in_round_depth > 2
    short, long = source.estimates.calibration.typical(np.array([SHORT, LONG]))[:, 0]
    assert short == pytest.approx(0.8, abs=0.05) and long < 0.05


def test_a_length_that_has_not_been_met_is_taken_to_be_like_the_nearest():
    calibration = head({SHORT: 0.8, LONG: 0.3}).estimates.calibration
    assert calibration.at(100_000).acceptance_rate == pytest.approx(0.3, abs=0.06)


@pytest.mark.parametrize(
    ("head_rate", "remote_rate", "used"),
    [(0.6, 0.85, (True, True)), (0.0, 0.85, (False, True)), (0.6, 0.0, (True, False))],
)
def test_a_head_and_a_remote_drafter_are_each_used_if_they_add(head_rate, remote_rate, used):
    remote = Source(SourceEstimates(), idle=True)
    remote = taught(remote, {SHORT: remote_rate}, lambda depth, rows: STEP / 8 * depth)
    for _ in range(50):  # half of all verdicts are not foreseen
        remote.estimates.branch_hits.count(16, np.array([0, 16]))
    plan = plan_for([SHORT] * 8, remote, head({SHORT: head_rate}))
    assert (bool(plan.in_round_requests), bool(plan.sessions)) == used
    assert not (plan.in_round_requests and plan.repair_depth)
