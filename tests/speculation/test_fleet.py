"""Faults, placement and fair shares, one at a time, on a simulated clock."""

import logging

import pytest

from spectre.protocol import messages as wire
from spectre.speculation.drafter.lender import EXPIRY, Terms
from spectre.speculation.requests import Hints
from tests.support.simulated_drafter import Drafter
from tests.support.simulation import Target, World

PLAIN = 4 / 0.02


@pytest.fixture(autouse=True)
def _verbose(caplog):
    caplog.set_level(logging.INFO, "spectre")


def busy_target(world, name="target", drafters=("a",), batch=4, count=10**6, **changes):
    target = world.add(Target, name, drafters, batch=batch, **{"policy": "hybrid"} | changes)
    world.load(target, batch, count)
    return target


@pytest.mark.parametrize("policy", ["ordinary", "parallel", "hybrid", "auto"])
@pytest.mark.parametrize("fault", ["frozen", "cut off", "garbage", "pings only", "paused"])
def test_a_failed_drafter_costs_one_short_wait_and_two_log_lines(fault, policy, caplog):
    world = World()
    drafter, target = world.add(Drafter, "a"), busy_target(world, policy=policy)
    world.run(3)
    healthy = world.network.tamper
    if fault == "frozen":
        drafter.frozen = True
    elif fault == "cut off":
        world.network.cut.add("a")
    elif fault == "garbage":
        world.network.tamper = lambda source, message: b"\xc1" if source == "a" else message
    elif fault == "pings only":
        world.network.tamper = lambda _, m: None if isinstance(m, wire.Reply) else m
    else:
        drafter.lender.set_terms(Terms(enabled=False))
    world.run(1)
    assert world.speed(target, 40) == pytest.approx(PLAIN, 0.005)
    assert target.longest_wait < 4 * 0.02

    drafter.frozen, world.network.cut, world.network.tamper = False, set(), healthy
    drafter.lender.set_terms(Terms())
    world.run(4)
    assert world.speed(target, 3) > 1.5 * PLAIN
    assert caplog.text.count("Drafting with a stopped") == 1
    assert caplog.text.count("Drafting with a resumed") == 1


def test_a_drafter_too_slow_for_any_deadline_costs_little():
    world = World()
    world.add(Drafter, "a", step=0.3)
    target = busy_target(world, policy="ordinary")
    world.run(5)
    assert world.speed(target, 60) > 0.95 * PLAIN


def test_a_restarted_drafter_is_used_again_at_once():
    world = World()
    drafter, target = world.add(Drafter, "a"), busy_target(world)
    world.run(2)
    drafter.restart()
    world.run(0.3)
    assert drafter.lender.session_count == 4
    assert world.speed(target, 1) > 1.5 * PLAIN


def test_a_session_whose_close_was_lost_expires_while_its_target_lives():
    world = World()
    drafter, target = world.add(Drafter, "a"), busy_target(world, count=30)
    world.network.tamper = lambda _, m: None if getattr(m, "closed", None) else m
    world.run(EXPIRY - 5)
    assert (len(target.done), drafter.lender.session_count) == (4, 4)
    world.run(10)
    assert (drafter.lender.session_count, len(drafter.lender.peers)) == (0, 1)


def test_equal_drafters_share_the_sessions_and_keep_them():
    world = World()
    drafters = [world.add(Drafter, name) for name in "ab"]
    target = world.add(Target, "target", ["a", "b"], batch=8, policy="hybrid")
    world.run(0.5)
    world.load(target, 8, 10**6)
    world.run(0.5)
    held = [set(drafter.lender.peers[b"target"].sessions) for drafter in drafters]
    world.run(10)
    assert target.sessions == {"a": 4, "b": 4}
    assert held == [set(drafter.lender.peers[b"target"].sessions) for drafter in drafters]


@pytest.mark.parametrize("flaw", [{"agreement": 0.3}, {"step": 0.02}, {"window": 64}])
def test_new_sessions_go_to_the_drafter_that_serves_them_best(flaw):
    world = World()
    poor, good = world.add(Drafter, "a", **flaw), world.add(Drafter, "b")
    target = world.add(Target, "target", ["a", "b"], policy="ordinary")
    world.load(target, 1000, count=60, prompt=100)
    world.run(5)
    before = poor.lent_seconds, good.lent_seconds
    world.run(10)
    assert poor.lent_seconds == before[0]
    assert good.lent_seconds > before[1]


@pytest.mark.parametrize("how", ["fails", "drains"])
def test_sessions_move_when_their_drafter_goes(how):
    world = World()
    first, target = world.add(Drafter, "a"), busy_target(world, drafters=("a", "b"))
    world.run(1)
    world.add(Drafter, "b")
    world.run(1)
    assert target.sessions == {"a": 4, "b": 0}
    if how == "fails":
        first.frozen = True
    else:
        first.lender.set_terms(Terms(enabled=False))
    world.run(0.5)
    assert target.sessions == {"a": 0, "b": 4}
    assert world.speed(target, 1) > 1.5 * PLAIN


def test_a_latecomer_gets_a_fair_share_of_a_full_drafter():
    world = World()
    world.add(Drafter, "a", sessions=8)
    greedy = busy_target(world, "greedy", batch=32)
    world.run(2)
    assert greedy.sessions == {"a": 8}
    late = busy_target(world, "late", batch=16)
    world.run(5)
    assert (greedy.sessions, late.sessions) == ({"a": 4}, {"a": 4})


def test_a_large_target_cannot_crowd_a_small_one_out_of_the_steps():
    world = World()
    world.add(Drafter, "a", sessions=512, budget=8)
    busy_target(world, "large", batch=128, policy="ordinary")
    small = busy_target(world, "small", policy="ordinary")
    world.run(3)
    assert world.speed(small, 5) > 1.5 * PLAIN


@pytest.mark.parametrize("targets", [1, 3])
def test_the_time_cap_holds_and_trips_no_breaker(targets, caplog):
    world = World()
    drafter = world.add(Drafter, "a")
    drafter.restart(Terms(time_share=0.1))
    fleet = [busy_target(world, f"target{index}") for index in range(targets)]
    world.run(20)
    assert 0.08 < drafter.lent_seconds / 20 < 0.105
    assert min(t.accepted for t in fleet) > 0.7 * max(t.accepted for t in fleet)
    assert "stopped" not in caplog.text


def test_native_work_gets_a_step_after_the_fairness_interval():
    world = World()
    drafter = world.add(Drafter, "a", step=0.01)
    drafter.native_prefill = True
    for index in range(4):
        busy_target(world, f"target{index}")
    world.run(5)
    assert drafter.longest_run == 10
    assert drafter.native_steps >= 5 / 0.01 / 11 - 1


def test_a_drafter_keeps_its_device_free_for_a_repair_that_is_due():
    speeds = []
    for native in (False, True):
        world = World()
        drafter = world.add(Drafter, "a", agreement=1, step=0.003)
        drafter.native_prefill = native
        for prefill in (False, True):
            drafter.turns.timed(0.003, prefill=prefill)
        target = busy_target(world, policy="ordinary")
        world.run(1)
        speeds.append(world.speed(target, 10))
    assert speeds[1] > 0.99 * speeds[0]
    assert drafter.native_steps > 0.5 * 11 / 0.003


def test_a_session_has_its_requests_sampling_and_salt():
    world, sampling = World(), wire.Sampling(0.7, key=5, noise=wire.VLLM_NOISE, first_index=2)
    drafter = world.add(Drafter, "drafter")
    target = world.add(Target, "target", ["drafter"], policy="ordinary")
    target.speculator.add(0, [1, 2, 3], 3, 50, Hints(sampling, tenant=b"a tenant's"))
    world.run(1)
    [session] = drafter.lender.table.open.values()
    assert session.sampling == sampling
    assert session.cache_salt.endswith(b"a tenant's")
