"""The policies, on a simulated clock."""

import math

import pytest

from spectre.speculation.policy.fixed import threshold
from tests.support.network import Weather
from tests.support.simulated_drafter import Drafter
from tests.support.simulation import Target, World

VERIFY, STEP = 0.02, 0.002


def roofline(tokens):
    """Free up to 128 tokens, as on a GPU, and then in proportion."""
    return VERIFY * max(1, tokens / 128)


def fleet(policy, batch, agreement=0.8, delay=0.0, step=STEP, verify=lambda tokens: VERIFY):
    world = World(weather=Weather(delay=delay))
    world.add(Drafter, "drafter", agreement, step, sessions=1024, budget=1024)
    target = world.add(Target, "target", ["drafter"], verify, batch, most=384, policy=policy)
    world.load(target, batch, count=10**6)
    world.run(2)
    return world, target


def speed_up(policy, batch, seconds=6, **options):
    world, target = fleet(policy, batch, **options)
    return world.speed(target, seconds) / (batch / target.verify(batch))


def test_the_threshold_is_where_the_two_throughputs_cross():
    verify, repair, length = 0.02, 0.006, 2.9
    r = threshold(verify, repair, length)
    assert length / (verify + repair) == pytest.approx((r + (1 - r) * length) / verify)
    assert r == pytest.approx(0.3522, abs=1e-4)


@pytest.mark.parametrize("length", [1.0, 0.0])
def test_drafts_that_never_help_are_never_waited_for(length):
    assert threshold(0.02, 0.006, length) == math.inf


def test_a_perfect_drafter_gives_each_policy_its_formula():
    assert speed_up("ordinary", 4, agreement=1) == pytest.approx(
        4 * VERIFY / (VERIFY + 3 * STEP), 0.01
    )
    assert speed_up("parallel", 4, agreement=1) == pytest.approx(4, 0.01)


@pytest.mark.parametrize(("agreement", "mode"), [(0.7, "ordinary"), (0.98, "parallel")])
def test_hybrid_follows_the_better_of_the_two(agreement, mode):
    speeds = {p: speed_up(p, 32, agreement=agreement) for p in ("ordinary", "parallel")}
    assert max(speeds, key=speeds.get) == mode
    world, target = fleet("hybrid", 32, agreement)
    assert world.speed(target, 6) / (32 / VERIFY) > 0.97 * speeds[mode]
    assert target.speculator.rounds.most_common(1)[0][0] == mode


@pytest.mark.parametrize("policy", ["ordinary", "parallel", "hybrid"])
@pytest.mark.parametrize("slowness", [{"delay": 0.05}, {"step": 0.03}])
def test_a_healthy_but_slow_drafter_is_waited_for_and_never_dropped(policy, slowness, caplog):
    world, target = fleet(policy, 4, agreement=0.95, **slowness)
    world.run(20)
    assert "stopped" not in caplog.text
    assert target.accepted > target.committed / 2


@pytest.mark.parametrize(
    "case",
    [
        {"batch": 1},
        {"batch": 32},
        {"batch": 64},
        {"batch": 8, "agreement": 0.98},
        {"batch": 8, "agreement": 0},
        {"batch": 8, "delay": 0.05},
        {"batch": 256},
    ],
    ids=str,
)
@pytest.mark.long
def test_auto_keeps_up_with_the_best_of_off_and_the_fixed_policies(case):
    options = {"seconds": 30 if case["batch"] == 1 else 6, "verify": roofline, **case}
    best = max(1, *(speed_up(policy, **options) for policy in ("ordinary", "parallel", "hybrid")))
    assert speed_up("auto", **options) >= 0.97 * best


def test_no_dip_below_plain_decoding_as_concurrency_rises_and_drafts_return_as_it_falls():
    world, target = fleet("auto", 4, verify=roofline)
    assert world.speed(target, 2) > 2 * 4 / VERIFY
    for batch in (32, 96, 128, 192, 384):
        target.batch = batch
        world.load(target, batch - len(target.running), count=10**6)
        world.run(0.5)
        assert world.speed(target, 6) > 0.97 * batch / roofline(batch)
    assert sum(target.sessions.values()) <= 1
    for key in list(target.running)[4:]:
        target.stop(key)
    world.run(1)
    assert world.speed(target, 2) > 2 * 4 / VERIFY


def test_auto_finds_a_drafter_that_has_become_useful():
    world, target = fleet("auto", 8, agreement=0)
    world.run(5)
    assert sum(target.sessions.values()) <= 1
    world.actors[0].agreement = 0.9
    world.run(10)
    assert world.speed(target, 2) > 2 * 8 / VERIFY
