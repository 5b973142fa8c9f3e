"""Steps that are launched before the last verdict, on a simulated clock."""

import pytest

from tests.support.network import Weather
from tests.support.simulated_drafter import Drafter
from tests.support.simulation import GPU, LOCKSTEP, PLUGIN, Target, World, true_answer

STEP, BATCH = 0.02, 4


def pair(stepping, policy, weather=None, **options):
    world = World(weather=weather)
    drafter = world.add(Drafter, "drafter")
    target = world.add(Target, "target", ["drafter"], stepping=stepping, policy=policy, **options)
    world.load(target, 40, count=400)
    return world, target, drafter


@pytest.mark.parametrize("stepping", [GPU, PLUGIN], ids=["engine", "plugin"])
def test_the_device_finds_the_drafts_that_a_step_after_the_verdict_would_have(stepping):
    speeds = []
    for own in (GPU._replace(overlaps=False, has_mailbox=False), stepping):
        world, target, _ = pair(own, "parallel")
        speeds.append(world.speed(target, 20))
        assert target.done
        assert all(r.answer == true_answer(r.prompt, r.count) for r in target.done)
    assert target.queued_steps > 0.9 * 20 / STEP
    assert (target.delivered_steps > 0.9 * 20 / STEP) == stepping.has_mailbox
    assert speeds[1] == pytest.approx(speeds[0], rel=0.05)
    assert speeds[1] > 1.3 * BATCH / STEP


def test_with_no_drafter_every_step_queues():
    world, target, drafter = pair(PLUGIN, "auto")
    drafter.frozen = True
    assert world.speed(target, 5) == pytest.approx(BATCH / STEP, rel=0.01)
    assert target.queued_steps == pytest.approx(5 / STEP, abs=2)


@pytest.mark.parametrize("policy", ["ordinary", "parallel", "hybrid", "auto"])
@pytest.mark.parametrize("fault", ["slow", "frozen", "far"])
def test_a_replica_that_may_not_wait_never_loses_a_step_to_its_drafter(policy, fault):
    world, target, drafter = pair(LOCKSTEP, policy)
    assert world.speed(target, 5) > 1.3 * BATCH / STEP
    if fault == "slow":
        drafter.step = 5 * STEP
    elif fault == "far":
        world.network.weather = Weather(delay=3 * STEP)
    drafter.frozen = fault == "frozen"
    before = target.committed - target.accepted
    world.run(5)
    assert target.committed - target.accepted - before >= 5 * BATCH / STEP - 2 * BATCH
    assert target.longest_wait == 0
