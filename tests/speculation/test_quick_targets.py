"""`auto` where a step is hardly longer than a drafter's job, so that the hosts' times matter."""

import itertools

import numpy as np
import pytest

from spectre.planner import fleet
from spectre.planner.fleet import Load, simulate
from spectre.settings import Settings
from spectre.speculation.journal import PolicyChoices
from spectre.speculation.policy.cost import CostCurve
from spectre.speculation.policy.estimates import PROBE_JOBS, Estimates, SourceEstimates
from spectre.speculation.policy.plan import Plan, Source
from spectre.speculation.policy.planning import Planning
from tests.support.profiles import profile
from tests.support.simulated_drafter import Drafter
from tests.support.simulation import GPU, Target, World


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
    # A round's record has the size of the job that ran beside the step before it.
    beside_prefill, usual = (
        np.median([b.ahead_depth * b.outcomes for a, b in pairs if bool(a.prefill) == prefill])
        for prefill in (True, False)
    )
    return beside_prefill / usual


def test_a_step_with_a_prefill_gets_a_longer_job(quick_run):
    assert job_beside_prefill_over_usual(quick_run().rounds) > 1.3


def shared_device(batch, **changes):
    world = World()
    drafter = world.add(Drafter, "drafter", 0.85, 0.001, sessions=1024, budget=1024)
    roofline = lambda tokens: 0.02 * max(1, tokens / 128)  # noqa: E731
    stepping = GPU._replace(shares_cores=True)
    target = world.add(Target, "target", ["drafter"], roofline, batch, stepping, **changes)
    return world, drafter, target


def test_a_batch_of_long_prompts_and_short_answers_pauses_on_a_shared_device():
    world, _, target = shared_device(8, draft_context_keep="1")
    world.load(target, 600, count=12, prompt=3000)
    world.run(6)
    assert (target.choices.plan, target.sessions["drafter"]) == ("rest", 0)


@pytest.mark.parametrize(("answer", "plan"), [(8, "rest"), (12, "wait")])
def test_a_shared_device_pays_only_for_the_part_of_a_prompt_that_is_kept(answer, plan):
    world, _, target = shared_device(8)
    world.load(target, 120, count=answer, prompt=3000)
    world.run(1)
    assert target.queue and target.speculator.drafters.sessions.kept == 2048
    assert (target.choices.plan, target.sessions["drafter"] > 0) == (plan, plan == "wait")


def test_a_lone_user_gets_a_probe_at_once_after_a_crowd_that_had_drafts_until_it_left():
    own, rest = SourceEstimates(), Plan(probe_after=60, choices=PolicyChoices("rest"))
    own.probe_jobs, sources = 0, [Source(own)]
    planning = Planning(Estimates(CostCurve(), GPU), lambda *_: rest, Settings("target"))
    planning.review(64, sources)
    planning.round_passed(0.02, sources)
    assert own.probe_jobs == 0
    planning.review(1, sources)
    planning.round_passed(0.02, sources)
    assert own.probe_jobs == PROBE_JOBS


def test_a_drafter_with_users_of_its_own_gets_no_longer_jobs(quick_run):
    alone, busy = (quick_run(0.015, native_rate=rate).rounds for rate in (0, 8))
    assert job_beside_prefill_over_usual(busy) < 1.15 < job_beside_prefill_over_usual(alone)
