"""`auto`'s parts, in whole engines on a simulated clock."""

import pytest

from spectre.planner import fleet
from spectre.planner.fleet import Load, simulate
from spectre.protocol.messages import Branch
from spectre.speculation.drafter.outcomes import Outcome, likeliest, share_out
from spectre.speculation.policy.auto import TRIED, Auto
from spectre.speculation.policy.estimates import CostCurve, DraftCost
from spectre.speculation.policy.policies import Job
from spectre.speculation.policy.rest import PROBE_ROUNDS
from spectre.speculation.target.sessions import NO_DRAFTS, matching_branch
from tests.support.network import Weather
from tests.support.profiles import profile
from tests.support.simulation import Drafter, Target, World, true_answer

PAIR = profile()


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(fleet, "MIN_TOKENS", 2000)


def run(batch, pair=PAIR, prepare=lambda borrower: None, **load):
    borrowers = []

    def keep(node):
        borrowers.append(node.engine.borrower)
        prepare(node.engine.borrower)

    found = simulate(pair, Load(batch, 32, 256, **load), 1, keep)
    return found.target, borrowers[0] and borrowers[0].choices


def with_outcomes(*outcomes):
    def prepare(borrower):
        borrower.policy = type("Fewer", (Auto,), {"outcomes": outcomes})(16, borrower.cost)

    return prepare


def test_the_likeliest_outcomes_come_first_and_none_repeats_a_draft():
    candidates = [[5, 9, 1, 2], [7, 6, 3, 4], [8, 2, 1, 0]]
    shares = [[0.9, 0.08, 0, 0], [0.5, 0.4, 0.06, 0], [0.7, 0.2, 0, 0]]
    found = likeliest([5, 6], candidates, shares, 16)
    assert [each[1:] for each in found] == [(1, 7), (2, 8), (2, 2), (0, 9), (1, 3)]
    assert likeliest([5, 6], candidates, shares, 2) == found[:2]


@pytest.mark.parametrize(("room", "kept"), [(0, [1, 1]), (4, [1, 3]), (5, [2, 3]), (9, [3, 3])])
def test_scarce_branches_go_to_the_sessions_in_most_doubt(room, kept):
    chances = [(0.9, 0.05, 0.01), (0.4, 0.3, 0.2)]
    wanted = [[Outcome(chance, 0, 0) for chance in own] for own in chances]
    assert share_out(wanted, room) == [own[:count] for own, count in zip(wanted, kept, strict=True)]


@pytest.mark.parametrize("batch", [1, 32])
def test_each_part_adds_speed(batch):
    waiting, one, several = (
        run(batch, prepare=with_outcomes(*outcomes))[0] for outcomes in ((), (1,), Auto.outcomes)
    )
    assert several.decode > 1.04 * one.decode > 1.04 * waiting.decode
    assert several.rollback < 0.7 * one.rollback


@pytest.mark.parametrize(("batch", "round_trip"), [(1, 0), (32, 0), (32, 0.02)])
def test_it_beats_hybrid_at_any_depth(batch, round_trip):
    fixed = (run(batch, policy="hybrid", depth=d, round_trip=round_trip)[0] for d in (2, 3, 5, 8))
    assert run(batch, round_trip=round_trip)[0].decode > 1.05 * max(each.decode for each in fixed)


@pytest.mark.parametrize(
    ("batch", "pair", "round_trip", "reason"),
    [
        (1, profile(agreement=0), 0, "low_agreement"),
        (8, PAIR, 0.1, "slow_link"),
        (8, profile(step=0.03), 0, "slow_drafter"),
        (256, PAIR, 0, "busy_target"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_rests_when_nothing_pays_and_says_why(batch, pair, round_trip, reason):
    plain, _ = run(batch, pair, policy="off")
    figures, choices = run(batch, pair, round_trip=round_trip)
    assert (choices.plan, choices.reason) == ("rest", reason)
    assert figures.overall > 0.97 * plain.overall


def test_a_stall_in_the_first_step_is_soon_forgotten():
    def stall(borrower):
        borrower.cost.add(32, 2.0)

    assert run(32, prepare=stall)[0].decode > 0.97 * run(32)[0].decode


def test_a_drafter_that_was_slow_for_a_while_soon_drafts_ahead_again():
    def spell(borrower):
        for _ in range(TRIED):
            borrower.policy.replied(Job(32, 6, 4), 0.05, 0.07)

    assert run(32, prepare=spell)[1].plan == "ahead"


def test_a_size_that_is_cheaper_than_it_measured_is_found():
    cost, true = CostCurve({128: 0.02, 256: 0.0345, 512: 0.08}, 512), {128: 0.02, 256: 0.028}
    for _ in range(30):
        size = max(true, key=lambda size: {128: 100, 256: 165}[size] / cost(size))
        cost.add(size, true[size])
    assert size == 256
    assert cost(256) == pytest.approx(0.028, rel=0.03)


def test_a_drafters_prices_are_learned_from_whole_jobs():
    cost = DraftCost()
    jobs = [(4, 4, 4), (9, 9, 130), (5, 160, 160), (7, 224, 1600)]
    for steps, rows, tokens in jobs * 150:
        cost.add(0.01 * steps + 1e-5 * rows + 4e-4 * tokens, steps, rows, tokens)
    assert cost.seconds(3, 48, 400) == pytest.approx(0.19048, rel=0.05)


def test_an_engine_that_pads_gets_every_draft_for_nothing():
    curve = {size: 0.02 * max(1, size / 8) for size in (1, 8, 64, 512)}
    offers = [Branch(0, [], [1, 2, 3], [0.5] * 3)] * 8
    assert sum(Auto(3, CostCurve(curve)).select(offers, prefill=False)) == 0
    assert Auto(3, CostCurve(curve, width=4)).select(offers, prefill=False) == [3] * 8


def on_a_shared_device(agreement=0.8):
    world = World()
    world.add(Drafter, "drafter", agreement)
    target = world.add(Target, "target", ["drafter"], lambda n: 0.02 + 0.005 * n, batch=32)
    target.borrower.share_device(overlaps=False)
    return world, target


def test_a_long_prompt_with_a_short_answer_gets_no_session_on_a_shared_device():
    world, target = on_a_shared_device()
    world.load(target, 1, count=200)
    world.run(4)
    policy = target.borrower.policy
    assert policy.worth_a_session(1000, 0, 200)
    assert not policy.worth_a_session(1000, 0, 8)


def test_a_burst_that_drafts_would_not_help_costs_a_shared_device_no_prefill():
    world, target = on_a_shared_device()
    world.load(target, 1, count=200)
    world.run(6)
    assert target.borrower.choices.plan == "wait"
    world.load(target, 32, count=200, prompt=200)
    for _ in range(20):
        world.run(0.1)
        assert target.sessions["drafter"] <= 1


def probed_rounds(prompt=12, idle=0):
    world, target = on_a_shared_device(agreement=0)
    for length in [12] * 2 + [prompt] * 40:
        world.load(target, 1, count=40, prompt=length)
        world.run(1.5 + idle)
    assert target.borrower.choices.plan == "rest"
    return target.borrower.rounds["ordinary"]


def test_idle_time_brings_no_probe_nearer():
    assert probed_rounds(idle=10) <= probed_rounds() + PROBE_ROUNDS


def test_probes_are_rarer_where_their_prefill_is_dear():
    assert probed_rounds(prompt=1000) < probed_rounds() - 2 * PROBE_ROUNDS


def test_what_is_left_of_a_late_branch_is_used_only_when_asked_for():
    branches = [Branch(4, [7], [8, 9, 10], [0.1, 0.2, 0.3])]
    assert matching_branch(branches, 4, [7, 8], 8, 99) is NO_DRAFTS
    left = matching_branch(branches, 4, [7, 8], 8, 99, late=True)
    assert (left.drafts, left.confidences) == ([9, 10], [0.2, 0.3])
    for committed in ([], [7, 9], [7, 8, 9, 10]):
        assert matching_branch(branches, 4, committed, 8, 99, late=True) is NO_DRAFTS


@pytest.mark.parametrize(("policy", "used"), [("auto", True), ("ordinary", False)])
def test_a_reply_that_missed_its_round_still_serves_under_auto(policy, used):
    world = World(weather=Weather())
    world.add(Drafter, "drafter", agreement=1, step=0.0005)
    target = world.add(
        Target, "target", ["drafter"], batch=1, policy=policy, num_speculative_tokens=8
    )
    target.borrower.share_device(overlaps=False)
    world.load(target, 1, count=2000)
    world.run(1)
    world.network.weather.delay, late = 0.02, []
    for _ in range(12):
        world.run(0.01)
        late += (
            s.late and bool(s.request.verifying) for s in target.borrower.roster.sessions.values()
        )
    assert any(late) == used
    [request] = target.running.values()
    assert request.answer == true_answer(request.prompt, len(request.answer))
