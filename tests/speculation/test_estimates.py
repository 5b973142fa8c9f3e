"""What `auto` counts and times, one estimate at a time."""

import math

import numpy as np
import pytest

from spectre.protocol.messages import MAX_BRANCHES, MAX_DEPTH
from spectre.protocol.packing import TOP_SCORE
from spectre.speculation.arrays import Branches, Offer, Origin
from spectre.speculation.policy.acceptance import BIN_CHANCES, BranchHits, Calibration
from spectre.speculation.policy.budget import budget
from spectre.speculation.policy.cost import CostCurve, LearnedCost
from spectre.speculation.policy.estimates import Estimates, Stepping
from spectre.speculation.policy.job_time import JobTime
from spectre.speculation.policy.plan import Plan
from spectre.speculation.selection import likeliest


def drafts_to_verify(chances, plan, cost, prefill, selects=True):
    estimates, (rows, depth) = Estimates(CostCurve(), Stepping(selects)), chances.shape
    estimates.cost = cost
    origins, unread = np.full(rows, Origin.DRAFTER), Branches(None, None, None)
    offer = Offer(np.arange(rows), origins, unread, depth, chances)
    most, prices = budget([offer], np.full(rows, depth), prefill, plan, estimates)
    return likeliest(chances * (np.arange(depth) < most[:, None]), prices)


def steps_at_the_best_size(cost, true, tokens, count):
    for _ in range(count):
        size = max(true, key=lambda size: tokens[size] / cost(size))
        cost.add(size, true[size])
    return size


def test_a_size_that_is_cheaper_than_it_measured_is_found():
    cost = LearnedCost(CostCurve({128: 0.02, 256: 0.0345, 512: 0.08}, 512))
    assert steps_at_the_best_size(cost, {128: 0.02, 256: 0.028}, {128: 100, 256: 165}, 30) == 256
    assert cost(256) == pytest.approx(0.028, rel=0.03)


@pytest.mark.parametrize("measured", [{64: 0.02, 256: 0.03}, {}], ids=["engine", "plugin"])
def test_a_size_that_was_slow_once_is_tried_again_though_it_is_avoided(measured):
    cost, tokens = LearnedCost(CostCurve(measured)), {64: 64, 256: 190}
    cost.add(64, 0.02)
    for _ in range(30):
        cost.add(256, 0.2)
    assert steps_at_the_best_size(cost, {64: 0.02, 256: 0.03}, tokens, 300) == 256
    assert cost(256) == pytest.approx(0.03, rel=0.03)


def test_a_stall_in_the_first_step_is_soon_forgotten():
    cost = LearnedCost(CostCurve({32: 0.02, 64: 0.03}, 64))
    for seconds in [2.0] + [0.02] * 10:
        cost.add(32, seconds)
    assert (cost(32), cost(64)) == pytest.approx((0.02, 0.03), rel=0.06)


@pytest.mark.parametrize("seed", range(20))
def test_stalls_at_any_sizes_leave_a_plugins_times_within_what_was_seen(seed):
    cost, rng, slowest = LearnedCost(CostCurve(largest_graph=512)), np.random.default_rng(seed), 0
    for batch in rng.choice([1, 2, 5, 16, 40, 90, 300], 30):
        for tokens in rng.integers(1, 2 * batch + 1, rng.choice([1, 3, 60])).tolist():
            stall = rng.choice([0.05, 1, 5]) * (rng.random() < 0.03)
            slowest = max(slowest, seconds := 0.003 * (1 + tokens / 200) + stall)
            cost.add(tokens, seconds, prefill=rng.random() < 0.3)
            # A size that has not been tried is hoped to be quicker in proportion to its tokens.
            assert cost(tokens) > 0.003 / 200 and cost(1024) < 4 * slowest


def test_a_prompt_does_not_make_a_plugins_decoding_look_dear():
    cost = LearnedCost(CostCurve())
    for _ in range(20):
        cost.add(32, 0.02)
        cost.add(2048, 0.3, prefill=True)
    assert (cost(32), cost(2048)) == pytest.approx((0.02, 0.3), rel=0.01)


def test_a_drafters_prices_are_learned_from_whole_jobs():
    time = JobTime()
    for steps, sessions, branches in [(4, 1, 1), (9, 1, 14), (5, 32, 1), (7, 32, 7)] * 150:
        seconds = steps * (0.01 + sessions * (1e-5 + 4e-4 * branches))
        time.add(seconds, steps, sessions, branches)
    assert time(3, 16, 8) == pytest.approx(0.18408, rel=0.05)


def test_a_boastful_drafter_is_counted_at_its_true_rate():
    calibration, rng = Calibration(), np.random.default_rng(0)
    for _ in range(100):
        right = np.minimum(rng.geometric(0.4, 32) - 1, MAX_DEPTH)
        scores = np.full((32, MAX_DEPTH), TOP_SCORE)
        calibration.count(scores, np.minimum(right + 1, MAX_DEPTH), right)
    assert calibration.by_score[TOP_SCORE] == pytest.approx(0.6, abs=0.02)
    assert calibration.forecast()[3] @ BIN_CHANCES == pytest.approx(0.6 + 0.36 + 0.216, abs=0.06)


def test_branches_are_counted_by_rank_and_only_as_far_as_they_were_asked_for():
    hits = BranchHits()
    ranks = np.repeat([0, 1, 2, MAX_BRANCHES], [500, 200, 100, 200])
    hits.count(3, ranks)
    hits.count(1, np.where(ranks, MAX_BRANCHES, 0))
    assert hits.foreseen()[:4] == pytest.approx([0, 0.5, 0.7, 0.8], abs=0.002)


CURVE = {size: 0.02 * max(1, size / 8) for size in (1, 8, 64, 512)}


def test_the_budget_takes_the_likeliest_drafts_while_they_are_free():
    chances = np.array([[0.9, 0.8, 0.7, 0.6], [0.5, 0.1, 0, 0], [0.65, 0.2, 0.1, 0]])
    plan, cost = Plan(rate=400), CostCurve(CURVE)
    assert drafts_to_verify(chances, plan, cost, 0).tolist() == [4, 0, 1]
    assert drafts_to_verify(chances, plan, cost, prefill=3).tolist() == [2, 0, 0]


def test_an_engine_that_pads_verifies_to_its_full_depth_or_takes_a_plain_step():
    chances, padded = np.tile([0.5, 0.25, 0.125], (8, 1)), CostCurve(CURVE, depths={3: math.inf})
    assert drafts_to_verify(chances, Plan(rate=110), CostCurve(CURVE), 0).tolist() == [1] * 8
    # The wide step adds 7 tokens in 0.06 s, which is 117 a second.
    assert drafts_to_verify(chances, Plan(rate=110), padded, 0).tolist() == [3] * 8
    assert drafts_to_verify(chances, Plan(rate=120), padded, 0).tolist() == [0] * 8


def test_drafts_do_not_cost_a_step_its_graph_where_that_is_dear():
    cost = LearnedCost(CostCurve(largest_graph=512))
    for tokens, seconds in [(64, 0.008), (448, 0.013), (600, 0.03), (512, 0.014)] * 20:
        cost.add(tokens, seconds, prefill=tokens > 64)
    chances = np.tile([0.8, 0.6, 0.4], (64, 1))
    counts = drafts_to_verify(chances, Plan(rate=8000), cost, 384, selects=False)
    assert counts.sum() == 512 - 64 - 384


def test_a_plugins_plain_step_keeps_its_time_while_only_drafted_ones_run():
    cost = LearnedCost(CostCurve())
    for tokens, seconds in [(64, 0.008)] * 5 + [(128, 0.009)] * 5 + [(192, 0.01)] * 500:
        cost.add(tokens, seconds)
    assert (cost(64), cost(128)) == pytest.approx((0.008, 0.009), rel=0.05)
