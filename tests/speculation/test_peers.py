"""What the two ends of the link tell an operator, in the light simulation."""

import logging

import pytest

from spectre.protocol import messages as wire
from spectre.speculation.drafter.lender import Terms
from spectre.speculation.drafter.targets import MAX_NAMES, OTHERS
from tests.support.network import Weather
from tests.support.simulated_drafter import Drafter
from tests.support.simulation import CPU, GPU, PLUGIN, Target, World


def verify(tokens):
    return 0.02 + 0.001 * tokens


def drafters_of(target):
    return {name: each.stats for name, each in target.speculator.drafters.connections.items()}


def test_both_ends_tell_a_good_drafter_from_a_useless_and_distant_one():
    world = World(weather=Weather(delay=0.001))
    good = world.add(Drafter, "good", 0.9, step=0.001, sessions=2)
    poor = world.add(Drafter, "poor", 0.2, step=0.003, sessions=2)
    options = {"policy": "ordinary", "num_speculative_tokens": 4}
    target = world.add(Target, "target", ["good", "poor"], **options)
    world.load(target, 4, count=10**6)
    world.run(10)
    for drafter in good, poor:
        here, there = drafters_of(target)[drafter.name], drafter.lender.targets.stats["target"]
        for stats in here, there:
            assert (stats.state, stats.sessions) == ("up", 2)
            assert stats.accepted / stats.judged == pytest.approx(drafter.agreement, abs=0.05)
            assert stats.lent_seconds == pytest.approx(drafter.lent_seconds, rel=0.05)
        assert there.reply_seconds / there.replies == pytest.approx(4 * drafter.step, rel=0.02)
        assert here.reply_seconds / here.replies == pytest.approx(
            4 * drafter.step + 0.002, rel=0.05
        )


def test_a_drafter_is_up_then_draining_then_dead_and_so_is_its_target(caplog):
    world = World()
    drafter, target = world.add(Drafter, "drafter"), world.add(Target, "target", ["drafter"])

    def states_after(seconds):
        world.run(seconds)
        return drafters_of(target)["drafter"].state, drafter.lender.targets.stats["target"].state

    assert states_after(1) == ("up", "up")
    drafter.lender.set_terms(Terms(enabled=False))
    assert states_after(1) == ("draining", "up")
    drafter.lender.set_terms(Terms())
    world.network.cut.add("target")
    assert states_after(40) == ("dead", "dead")
    assert caplog.text.count("Target 'target' has gone") == 1
    world.network.cut.clear()
    assert states_after(1) == ("up", "up")
    target.speculator.drafters.receive("drafter", wire.encode(wire.Refuse("no")), 0)
    world.network.cut.add("target")
    assert states_after(0.2)[0] == "refused"


def test_a_drafter_that_answers_pings_and_misses_its_deadlines_is_late():
    world = World()
    drafter = world.add(Drafter, "drafter")
    target = world.add(Target, "target", ["drafter"], policy="ordinary")
    world.load(target, 4, count=10**6)
    world.run(1)
    drafter.step, states = 0.3, []
    for _ in range(20):
        world.run(1)
        states.append(drafters_of(target)["drafter"].state)
    assert states.count("late") > 12


def test_each_end_logs_its_peers_work_once_a_minute_and_nothing_while_idle(caplog):
    caplog.set_level(logging.INFO, "spectre")
    world = World()
    world.add(Drafter, "drafter", 0.8)
    target = world.add(Target, "target", ["drafter"], lambda tokens: 0.1, policy="ordinary")
    world.load(target, 4, count=1000)
    world.run(130)
    lines = [record.fields for record in caplog.records if record.msg == "In the last minute"]
    assert sorted(next(iter(line.items())) for line in lines) == [
        ("drafter", "drafter"),
        ("target", "target"),
    ]
    assert [line["acceptance_rate"] for line in lines] == pytest.approx([0.8] * 2, abs=0.04)


def test_targets_that_name_themselves_make_few_names_and_only_printable_ones():
    lender = World().add(Drafter, "drafter").lender
    for index in range(200):
        hello = wire.Hello(wire.PROTOCOL_VERSION, "x" * 400 + f"\n\x1b[2J{index}", "same")
        lender.receive(b"%d" % index, "", wire.encode(hello), 0)
    names = lender.targets.stats
    assert (len(names), OTHERS in names) == (MAX_NAMES + 1, True)
    assert all(name.isprintable() and len(name) <= 100 for name in names)


def test_a_targets_false_totals_never_lower_a_counter():
    lender = World().add(Drafter, "drafter").lender
    for judged, accepted in (1000, 900), (1010, 999), (0, 0), (5, 0):
        hello = wire.Hello(wire.PROTOCOL_VERSION, "big", "same", judged=judged, accepted=accepted)
        lender.receive(b"peer", "", wire.encode(hello), 0)
    stats = lender.targets.stats["big"]
    assert (stats.judged, stats.accepted) == (15, 10)


@pytest.mark.parametrize(
    ("stepping", "policy", "agreement", "step"),
    [
        (GPU, "auto", 0.85, 0.001),
        (CPU, "auto", 0.85, 0.001),
        (PLUGIN, "auto", 0.85, 0.001),
        (GPU, "parallel", 0.5, 0.01),  # the round waits at the mailbox
        (CPU, "ordinary", 0.1, 0.005),  # drafting loses
    ],
)
def test_the_realised_speedup_is_what_a_race_with_plain_decoding_gives(
    stepping, policy, agreement, step
):
    world = World()
    world.add(Drafter, "drafter", agreement, step)
    options = {"stepping": stepping, "measured": stepping is not PLUGIN, "policy": policy}
    target = world.add(Target, "target", ["drafter"], verify, **options)
    world.load(target, 4, count=10**6)
    raced, speedup = world.speed(target, 8) / (4 / verify(4)), target.speculator.speedup
    assert abs(raced - 1) > 0.2
    assert speedup.plain_seconds / speedup.busy_seconds == pytest.approx(raced, rel=0.05)
    assert speedup.recent == pytest.approx(raced, rel=0.05)


def test_idle_time_is_no_part_of_the_speedup_and_plain_decoding_has_none():
    world = World()
    target = world.add(Target, "target", [], verify)
    for _ in range(3):
        world.load(target, 1, count=50)
        world.run(10)
    speedup = target.speculator.speedup
    assert speedup.busy_seconds == pytest.approx(150 * verify(1), rel=0.03)
    assert (speedup.plain_seconds, speedup.recent) == (speedup.busy_seconds, 1)
