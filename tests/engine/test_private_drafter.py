"""A --draft-model that shares a GPU, and one thread, with its target. Both devices are paced."""

import pytest

from benchmarks.rigs.traces import load_trace
from spectre.engine.commands import Submit
from spectre.planner.paced import PacedDevice, paced_checkpoint, paced_engine
from spectre.planner.profile import load_profile
from spectre.settings import Settings
from spectre.speculation.policy.auto import RESUME_ABOVE, auto
from spectre.speculation.policy.contention import Sharing
from spectre.speculation.policy.estimates import Estimates, SourceEstimates
from spectre.speculation.policy.plan import Situation, SourceShare
from tests.support.rig import Clock

PAIR = load_profile("qwen3-32b-h200")


def test_all_steps_of_a_repair_are_launched_before_the_target_takes_the_thread_again():
    trace, clock, depth = load_trace(), Clock(), 4
    settings = Settings(
        "target", draft_model="drafter", policy="ordinary", num_speculative_tokens=depth
    )
    pacing = trace, clock, lambda _: None
    drafter = PacedDevice(Settings("drafter", lend="x"), PAIR.drafter, *pacing)
    private = paced_checkpoint("drafter", trace), drafter
    engine, target = paced_engine(settings, PAIR.target, *pacing, private=private)
    for key in range(8):
        engine.handle(Submit(key, trace.prompt(key, 20), 200, ignore_eos=True))
    launches_at_once = []
    while clock.now < 0.5:
        clock.now += 0.0002
        was_idle = not drafter.ends
        engine.step()
        if was_idle and drafter.ends and not target.ends:
            assert not engine.private._drafting.has_drafts
            launches_at_once.append(len(drafter.ends))
    assert launches_at_once.count(2) > 5


@pytest.mark.parametrize("host_seconds", [0.0002, 0.002])
def test_the_hosts_time_for_a_job_is_no_part_of_the_price_of_a_prefill(host_seconds):
    estimates, source = Estimates(PAIR.target.cost_curve(), Sharing.OVERLAPS), SourceEstimates()
    estimates.probe_rounds_left, step_seconds = 0, 0.0008
    for steps in (1, 8, 3) * 50:
        for job_time in (source.repair_time, source.ahead_time):
            job_time.add(host_seconds + steps * step_seconds, steps, 1)
    plan = auto(estimates, Situation(1, 1, 16, [SourceShare(source, 1, 0)], paused=False))
    saving = estimates.cost(1) / RESUME_ABOVE - 1 / plan.rate
    expected = estimates.cost.per_token * step_seconds / estimates.cost(1)
    assert plan.least_to_come * saving == pytest.approx(expected, rel=0.1)
