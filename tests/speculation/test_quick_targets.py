"""`auto` where a step is hardly longer than a drafter's job, so that the hosts' times matter."""

import itertools

import numpy as np
import pytest

from spectre.planner import fleet
from spectre.planner.fleet import Load, simulate
from spectre.speculation.journal import PolicyChoices
from spectre.speculation.policy.budget import drafts_to_verify
from spectre.speculation.policy.contention import Sharing
from spectre.speculation.policy.cost import CostCurve, LearnedCost
from spectre.speculation.policy.estimates import PROBE_ROUNDS, Estimates
from spectre.speculation.policy.job_time import JobTime
from spectre.speculation.policy.plan import Plan
from spectre.speculation.target.planning import Planning
from spectre.speculation.target.sessions import Sessions
from spectre.speculation.target.slots import SlotTable
from tests.support.profiles import profile
from tests.support.simulation import Drafter, Target, World


def quick_pair(verify):
    pair = profile(verify, step=0.0015)
    pair.target.host, pair.drafter.host = 0.001, 0.0004
    return pair


@pytest.fixture(scope="module")
def quick_run():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fleet, "MIN_TOKENS", 8000)
        yield lambda verify=0.005, **load: simulate(quick_pair(verify), Load(32, **load), 1)


def test_a_burst_of_new_sessions_does_not_pause_drafting(quick_run):
    found = quick_run()
    assert all(each.drafts for each in found.rounds[:20] if each.rolled_back)
    assert found.choices.plan == "ahead"
    assert found.target.overall > 1.15 * quick_run(policy="off").target.overall


def job_beside_prefill_over_usual(rounds):
    pairs = list(itertools.pairwise(rounds))
    # A round's record has the time of the job that ran beside the step before it.
    beside_prefill, usual = (
        np.median([later.ahead for each, later in pairs if bool(each.prefill) == prefill])
        for prefill in (True, False)
    )
    return beside_prefill / usual


def test_a_step_with_a_prefill_gets_a_longer_job(quick_run):
    assert job_beside_prefill_over_usual(quick_run().rounds) > 1.3


def test_the_fixed_part_of_a_job_is_told_from_its_steps():
    time = JobTime()

    def true(steps, branches):
        return 0.003 + 0.0015 * (branches > 1) + 0.002 * steps

    for steps, branches in [(2, 1), (3, 2), (6, 2), (3, 1)] * 20 + [(3, 2)] * 200:
        time.add(true(steps, branches), steps, 32, branches)
    for steps, branches in (2, 1), (8, 2):
        assert time(steps, 32, branches) == pytest.approx(true(steps, branches), rel=0.1)


def test_a_job_that_was_held_up_counts_only_if_it_was_quick():
    time = JobTime()
    time.add(0.01, 3, 32)
    time.add(0.05, 3, 32, held_up=True)
    assert time(3, 32) == pytest.approx(0.01)
    time.add(0.005, 3, 32, held_up=True)
    assert time(3, 32) < 0.008


def test_drafts_do_not_cost_a_step_its_graph_where_that_is_dear():
    cost = LearnedCost(CostCurve(largest_graph=512))
    for tokens, seconds in [(64, 0.008), (448, 0.013), (600, 0.03), (512, 0.014)] * 20:
        cost.add(tokens, seconds, prefill=tokens > 64)
    counts = drafts_to_verify(np.tile([0.8, 0.6, 0.4], (64, 1)), Plan(rate=8000), cost, 384)
    assert counts.sum() == 512 - 64 - 384


def test_the_hosts_times_count_only_while_the_device_waits_for_them():
    estimates = Estimates(CostCurve())
    estimates.verification.add(0.008)
    for _ in range(30):
        estimates.learn_host_round(0.008, gap=0.004)
        estimates.learn_turnaround(0.008, idle=0.004, seconds=0.006)
    assert (estimates.host_round.mean, estimates.turnaround.mean) == pytest.approx((0.012, 0.006))
    for _ in range(100):
        estimates.learn_host_round(0.02, gap=0)
        estimates.learn_turnaround(0.02, idle=0, seconds=0.015)
    assert estimates.host_round.mean < 0.006 and estimates.turnaround.mean < 0.003


def shared_device(batch):
    world = World()
    drafter = world.add(Drafter, "drafter", 0.85, 0.001, sessions=1024, budget=1024)
    roofline = lambda tokens: 0.02 * max(1, tokens / 128)  # noqa: E731
    return (
        world,
        drafter,
        world.add(Target, "target", ["drafter"], roofline, batch, Sharing.OVERLAPS),
    )


def test_a_batch_of_long_prompts_and_short_answers_pauses_on_a_shared_device():
    world, _, target = shared_device(8)
    world.load(target, 600, count=12, prompt=3000)
    world.run(6)
    assert (target.choices.plan, target.sessions["drafter"]) == ("rest", 0)


def test_a_lone_user_gets_a_probe_at_once_after_a_crowd_that_had_drafts_until_it_left():
    estimates, rest = Estimates(CostCurve()), Plan(probe_after=60, choices=PolicyChoices("rest"))
    estimates.probe_rounds_left = 0
    planning = Planning(estimates, Sessions(SlotTable(10), None), lambda *_: rest, 4)
    planning.review(64)
    planning.round_passed(0.02, had_job=True)
    assert estimates.probe_rounds_left == 0
    planning.review(1)
    planning.round_passed(0.02, had_job=False)
    assert estimates.probe_rounds_left == PROBE_ROUNDS


def test_a_drafter_with_users_of_its_own_gets_no_longer_jobs(quick_run):
    alone, busy = (quick_run(0.015, native_rate=rate).rounds for rate in (0, 8))
    assert job_beside_prefill_over_usual(busy) < 1.15 < job_beside_prefill_over_usual(alone)
