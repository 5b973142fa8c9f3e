"""`auto`, in whole engines and in the light simulation, on a simulated clock."""

import logging
import random
import re
from functools import partial

import msgspec
import pytest

from benchmarks.rigs.traces import MAIN, OTHERS, load_trace
from spectre.planner import fleet
from spectre.planner.fleet import Load, simulate
from spectre.planner.profile import load_profile
from spectre.speculation.policy import POLICIES
from spectre.speculation.policy.auto import OUTCOMES, auto
from spectre.speculation.policy.estimates import PROBE_JOBS
from tests.support.network import Weather
from tests.support.profiles import profile
from tests.support.simulated_drafter import Drafter
from tests.support.simulation import CPU, GPU, Target, World, true_answer

PAIR = profile()


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(fleet, "MIN_TOKENS", 2000)


def run(batch, pair=PAIR, outcomes=OUTCOMES, **load):
    policies = POLICIES | {"auto": partial(auto, outcomes=outcomes)}
    found = simulate(pair, Load(batch, 32, 256, **load), 1, policies=policies)
    return found.target, found.choices


def recorded(name):
    trace = load_trace(name)
    rank, confidence = trace.rank.tolist(), trace.confidence.tolist()
    return msgspec.structs.replace(load_profile("qwen3-32b-h200"), rank=rank, confidence=confidence)


@pytest.mark.parametrize("batch", [1, 32])
def test_each_part_adds_speed(batch):
    waiting, one, several = (run(batch, outcomes=each)[0] for each in ((), (1,), OUTCOMES))
    assert several.decode > 1.04 * one.decode > 1.04 * waiting.decode
    assert several.rollback < 0.7 * one.rollback


@pytest.mark.long
@pytest.mark.parametrize(("batch", "round_trip"), [(1, 0), (32, 0), (32, 0.02)])
def test_it_beats_hybrid_at_any_depth(batch, round_trip):
    fixed = (run(batch, policy="hybrid", depth=d, round_trip=round_trip)[0] for d in (2, 3, 5, 8))
    assert run(batch, round_trip=round_trip)[0].decode > 1.05 * max(each.decode for each in fixed)


@pytest.mark.parametrize("trace", [MAIN, *OTHERS])
def test_it_beats_the_fixed_policies_on_each_recorded_trace(trace):
    pair = recorded(trace)
    fixed = [("ordinary", 3), ("parallel", 6), ("hybrid", 3)]
    best = max(run(32, pair, policy=policy, depth=depth)[0].decode for policy, depth in fixed)
    assert run(32, pair)[0].decode > best


def test_a_link_of_50_ms_is_used_and_beats_waiting_for_deep_drafts():
    pair = recorded(MAIN)
    figures, choices = run(1, pair, round_trip=0.05)
    waiting, _ = run(1, pair, round_trip=0.05, policy="ordinary", depth=16)
    assert choices.plan == "ahead"
    assert figures.decode > max(waiting.decode, 1.14 * run(1, pair, policy="off")[0].decode)


@pytest.mark.parametrize(
    ("batch", "pair", "round_trip", "reason"),
    [
        (1, profile(agreement=0), 0, "low_agreement"),
        (8, PAIR, 0.3, "slow_link"),
        (8, profile(step=0.03), 0, "slow_drafter"),
        (256, PAIR, 0, "busy_target"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_rests_when_nothing_pays_and_says_why(batch, pair, round_trip, reason, monkeypatch):
    monkeypatch.setattr(fleet, "WARM_ROUNDS", 80)  # past the first repair, which times the link
    plain, _ = run(batch, pair, policy="off")
    figures, choices = run(batch, pair, round_trip=round_trip)
    assert (choices.plan, choices.reason) == ("rest", reason)
    assert figures.overall > 0.97 * plain.overall


def roofline(tokens):
    return 0.02 * max(1, tokens / 128)


def busy_pair(batch, **options):
    world = World()
    drafter = world.add(Drafter, "drafter", 0.85, 0.001, sessions=1024, budget=1024)
    target = world.add(Target, "target", ["drafter"], roofline, batch, **options)
    world.load(target, batch, count=10**6)
    return world, drafter, target


@pytest.mark.parametrize("measured", [True, False], ids=["engine", "plugin"])
@pytest.mark.parametrize("slowness", [3, 10])
def test_a_slow_spell_of_the_target_is_forgotten(measured, slowness):
    world, _, target = busy_pair(16, measured=measured)
    world.run(4)
    before = world.speed(target, 4)
    target.slowness = slowness
    world.run(2 * slowness)
    target.slowness = 1
    world.run(8)
    assert world.speed(target, 4) > 0.95 * before > 2 * 16 / 0.02


def test_a_drafter_that_was_slow_for_a_while_soon_drafts_ahead_again():
    world, drafter, target = busy_pair(16)
    world.run(3)
    before, drafter.step = world.speed(target, 3), 0.0025
    world.run(3)
    drafter.step = 0.001
    world.run(3)
    assert world.speed(target, 3) > 0.95 * before


def on_a_shared_device(agreement=0.8):
    world = World()
    world.add(Drafter, "drafter", agreement)
    verify = lambda tokens: 0.02 + 0.005 * tokens  # noqa: E731
    return world, world.add(Target, "target", ["drafter"], verify, 32, CPU)


@pytest.mark.parametrize(("answer", "sessions"), [(200, 1), (8, 0)])
def test_a_long_prompt_with_a_short_answer_gets_no_session_on_a_shared_device(answer, sessions):
    world, target = on_a_shared_device()
    world.load(target, 1, count=200)
    world.run(6)
    world.load(target, 1, count=answer, prompt=1000)
    world.run(0.1)
    assert (len(target.running), target.sessions["drafter"]) == (1, sessions)


def test_a_burst_that_drafts_would_not_help_costs_a_shared_device_no_prefill():
    world, target = on_a_shared_device()
    world.load(target, 1, count=200)
    world.run(6)
    assert target.choices.plan == "wait"
    world.load(target, 32, count=200, prompt=200)
    for _ in range(20):
        world.run(0.1)
        assert target.sessions["drafter"] <= 1


def test_a_lone_user_soon_gets_drafts_after_a_crowd_that_slowed_the_drafter():
    world = World()
    drafter = world.add(Drafter, "drafter", 0.85, 0.03, sessions=1024, budget=1024)
    target = world.add(Target, "target", ["drafter"], roofline, 64, GPU._replace(shares_cores=True))
    world.load(target, 64, count=10**6)
    world.run(3)
    assert target.choices.plan == "rest"
    for slot in list(target.running)[1:]:
        target.stop(slot)
    drafter.step = 0.002
    world.run(1)
    assert world.speed(target, 2) > 1.8 / 0.02


def test_it_probes_even_when_no_request_is_worth_a_session():
    world, target = on_a_shared_device()
    world.load(target, 1, count=200)
    world.run(6)
    before, target.batch = target.speculator.rounds["ordinary"], 1
    world.load(target, 600, count=8, prompt=300)
    world.run(110)
    assert PROBE_JOBS <= target.speculator.rounds["ordinary"] - before < 100


def test_a_request_that_is_aborted_says_nothing_about_the_length_of_answers():
    world, target = on_a_shared_device()
    world.load(target, 1, count=50)
    world.load(target, 1, count=5000)
    world.run(3)
    target.stop(*target.running)
    answers = target.speculator.estimates.answer_tokens
    assert (answers.samples, answers.mean) == (1, pytest.approx(50, abs=1))


def probed_rounds(prompt=12, idle=0):
    world, target = on_a_shared_device(agreement=0)
    for length in [12] * 2 + [prompt] * 40:
        world.load(target, 1, count=40, prompt=length)
        world.run(1.5 + idle)
    assert target.choices.plan == "rest"
    return target.speculator.rounds["ordinary"]


def test_idle_time_brings_no_probe_nearer():
    assert probed_rounds(idle=10) <= probed_rounds() + PROBE_JOBS


def test_probes_are_rarer_where_their_prefill_is_dear():
    assert probed_rounds(prompt=1000) < probed_rounds() - 2 * PROBE_JOBS


def test_a_reply_that_missed_its_round_still_serves():
    world = World(weather=Weather())
    world.add(Drafter, "drafter", agreement=1, step=0.0005)
    target = world.add(
        Target, "target", ["drafter"], batch=1, policy="ordinary", num_speculative_tokens=8
    )
    world.load(target, 1, count=2000)
    world.run(1)
    world.network.weather.delay, verified = 0.02, set()
    for _ in range(12):
        world.run(0.01)
        verified |= {len(step.drafts[0]) for step in target.under_way if step.drafts}
    assert verified > {0, 8}
    [request] = target.running.values()
    assert request.answer == true_answer(request.prompt, len(request.answer))


def test_each_drafter_has_its_own_counts():
    world = World()
    for name, agreement in (("good", 0.95), ("poor", 0.5)):
        world.add(Drafter, name, agreement, sessions=4)
    target = world.add(Target, "target", ["good", "poor"], batch=8)
    world.load(target, 8, count=10**6)
    world.run(6)
    good, poor = (each.estimates for each in target.speculator.drafters.connections.values())
    assert good.calibration.acceptance_rate == pytest.approx(0.95, abs=0.05)
    assert poor.calibration.acceptance_rate == pytest.approx(0.5, abs=0.08)
    assert good.branch_hits.foreseen()[1] > 1.5 * poor.branch_hits.foreseen()[1]


def on_a_busy_host(seed, agreement):
    """Other programs slow the target and its drafter, each in spells of about half a second."""
    world, noise = World(seed), random.Random(seed)
    drafter = world.add(Drafter, "drafter", agreement, 0.006)
    target = world.add(Target, "target", ["drafter"], lambda tokens: 0.03 + 0.005 * tokens, 1, CPU)
    world.load(target, 100, count=100, prompt=30)
    while world.clock.now < 60:
        target.slowness = noise.choice((1, 1, 2, 3))
        drafter.step = 0.006 * noise.choice((1, 1, 2, 3, 5))
        world.run(noise.expovariate(2))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("agreement", [0.4, 0.6])
@pytest.mark.long
def test_it_does_not_flap_on_a_busy_host(seed, agreement, caplog):
    caplog.set_level(logging.INFO, "spectre")
    on_a_busy_host(seed, agreement)
    assert len(re.findall("Drafting (paused|resumed)", caplog.text)) <= 3


def test_it_pauses_when_a_drafter_stays_slow_and_resumes_when_it_is_quick_again():
    world, target = on_a_shared_device()
    world.load(target, 1, count=10**4)
    world.run(5)
    for step in 0.004, 0.008, 0.016, 0.03:  # a sudden change would trip the breaker
        world.actors[0].step = step
        world.run(1)
    world.run(4)
    assert (target.choices.plan, target.choices.reason) == ("rest", "slow_drafter")
    world.actors[0].step = 0.002
    world.run(25)
    assert target.choices.reason == "fastest"
