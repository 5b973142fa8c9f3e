"""Profiles, and what the planner makes of them."""

import json
from types import SimpleNamespace

import msgspec
import pytest
from typer.testing import CliRunner

from spectre.cli import app
from spectre.errors import SetupError
from spectre.planner import fleet
from spectre.planner import plan as planning
from spectre.planner.fit import fit_profile, fit_steps
from spectre.planner.fleet import Load, simulate
from spectre.planner.plan import Planner
from spectre.planner.prices import Prices
from spectre.planner.profile import StepTimes, bundled_names, load_profile
from spectre.planner.results import Demand
from spectre.speculation.journal import WARM_UP, Judged, Round
from tests.support.profiles import profile

PAIR = profile()
VERSION_1 = """{"version": 1, "description": "kept", "largest_batch": 4,
"target": {"curve": {"1": 0.02, "2048": 0.3}, "queued": true, "scale": 1, "fixed": 0, "per_row": 0,
  "per_context": 0, "per_prefill": 0, "per_attended": 0, "host": 0.001, "host_per_row": 0},
"drafter": {"curve": {"1": 0.001, "2048": 0.006}},
"rank": [0, 0, 0, 1, 0, 0, 0, 0, 4, 0, 0, 0, 0, 2, 0, 0],
"confidence": [1, 1, 1, 0.4, 1, 1, 1, 1, 0.2, 1, 1, 1, 1, 0.5, 1, 1]}"""


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(fleet, "MIN_TOKENS", 1500)
    monkeypatch.setattr(fleet, "NATIVE_REQUESTS", 4)


def warm_up(times):
    return [Round(WARM_UP, seconds=seconds, tokens=size) for size, seconds in times.curve.items()]


def test_plain_decoding_and_a_perfect_drafter_take_what_the_profile_says():
    perfect = profile(agreement=1)
    assert simulate(perfect, Load(4, policy="off"), 1).target.round_ms == pytest.approx(20)
    found = simulate(perfect, Load(4, 16, 4000, 0, 0.002, "ordinary", 3), 1).target
    assert found.length == pytest.approx(4, abs=0.03)
    assert found.round_ms == pytest.approx(20 + 0.3 + 2 + 0.1 + 3 * 1.02, abs=0.15)


def test_a_profile_fitted_to_two_loads_predicts_another():
    true = msgspec.structs.replace(
        PAIR, target=msgspec.structs.replace(PAIR.target, per_context=3e-7)
    )
    runs, lent = [warm_up(true.target)], warm_up(true.drafter)
    for batch in (2, 48):
        runs.append(simulate(true, Load(batch, policy="hybrid"), 1).rounds)
    lent += [
        Round(seconds=seconds, tokens=size, rows=1) for size, seconds in true.drafter.curve.items()
    ]
    fitted, load = fit_profile("fitted", runs, lent), Load(16, round_trip=0.005)
    expected = simulate(true, load, 1).target.overall
    assert simulate(fitted, load, 1).target.overall == pytest.approx(expected, rel=0.1)


def test_a_token_that_no_draft_met_still_counts_in_the_agreement():
    """Each pass is three hits and a miss, a round with no drafts, and a miss at once."""
    step = {"seconds": 0.02, "rows": 1, "tokens": 1}
    rounds = [
        Round(judged=[Judged(0, [0.9] * 4, missed=True)], **step),
        Round(rolled_back=1, **step),
        Round(judged=[Judged(0, [0.2], missed=True)], **step),
    ]
    fitted = fit_profile("", [warm_up(PAIR.target), rounds * 5], warm_up(PAIR.drafter) + rounds)
    assert [rank == 0 for rank in fitted.rank] == ([True] * 3 + [False] * 3) * 5


def test_a_term_that_the_rounds_leave_open_is_not_made_up():
    alone = [Round(seconds=0.021, rows=1, tokens=1, context=500, attended=500)] * 50
    times = fit_steps(warm_up(PAIR.target) + alone)
    busy = Round(rows=128, tokens=128, context=64_000, attended=64_000)
    assert times.seconds(0.02, busy) == pytest.approx(0.021, rel=0.06)


def test_a_draft_model_on_the_targets_device_takes_its_time_from_each_round():
    load = Load(4, 16, 4000, policy="ordinary", depth=3)
    found = simulate(profile(agreement=1), load, 1, private=True)
    assert found.target.length == pytest.approx(4, abs=0.03)
    assert found.target.round_ms == pytest.approx(20 + 3 * 1.01, abs=0.15)
    assert found.token_seconds == pytest.approx(0.023 / 4, rel=0.02)


def test_the_short_answers_that_start_a_simulation_do_not_pause_a_draft_model():
    assert simulate(load_profile("qwen3-32b-h200"), Load(64), 1, private=True).target.length > 2.2


def test_every_row_has_the_same_gpus_and_the_best_earns_most_with_them():
    load, prices = Load(8, 64, 128, native_rate=4), Prices(2.0, 0.5, target_gpus=2)
    plan = Planner(profile(step=0.002), load, [0.001], prices, 9).plan()
    none, private, dedicated, *shared = found = plan.arrangements
    assert [(each.targets, each.drafters, each.gpus) for each in found] == [
        (4, 0, 8), (4, 0, 8), (3, 3, 9), (3, 3, 9), (4, 1, 9), (4, 1, 9), (4, 1, 9),
    ]  # fmt: skip
    for each in found:
        native = 4 * 128 * 0.5 * each.drafters * (each.kind == "shared")
        assert each.benefit == pytest.approx((each.target_throughput * 2.0 + native) / 1000 / 9)
    assert dedicated.speedup > private.speedup > 1.5
    assert shared[-1].native_token > none.native_token > 0
    best, carried = plan.advice()
    winner = max(found, key=lambda each: each.benefit)
    assert f"highest with 4 targets and 1 remote drafter ({winner.targets_each} to a" in best
    assert carried.startswith("One drafter carries")


def test_a_drafter_that_only_costs_time_is_no_option_under_auto():
    def speedups(policy):
        load = Load(4, 16, 64, policy=policy)
        plan = Planner(profile(agreement=0), load, [0.001], Prices(), 16).plan()
        assert "highest with 16 targets with no drafter" in next(plan.advice())
        return [each.speedup for each in plan.arrangements]

    assert min(speedups("ordinary")) < 0.9
    assert min(speedups("auto")) == 1


def test_auto_asks_a_drafter_on_another_cpu_only_for_what_it_has_time_for():
    target, drafter = (
        StepTimes({size: step * max(1, size / 5) for size in (1, 4, 8, 64)}, queued=False)
        for step in (0.14, 0.018)
    )
    cpus = msgspec.structs.replace(PAIR, target=target, drafter=drafter)
    ordinary, auto = (simulate(cpus, Load(1, 64, 128, policy=p), 1) for p in ("ordinary", "auto"))
    assert auto.target.overall > ordinary.target.overall


def test_the_bundled_profile_has_the_measured_times_of_long_contexts():
    bundled = load_profile("qwen3-32b-h200")

    def ms(times, tokens, context):
        prefill, attended = tokens * (tokens > 1), tokens * (context + tokens // 2)
        step = Round(rows=1, tokens=tokens, prefill=prefill, context=context, attended=attended)
        return 1000 * times.seconds(times.cost_curve()(tokens), step)

    assert ms(bundled.target, 2048, 8000) == pytest.approx(295, rel=0.05)
    assert ms(bundled.drafter, 2048, 8000) == pytest.approx(16.0, rel=0.15)
    added = ms(bundled.target, 1, 32_000) - ms(bundled.target, 1, 512)
    assert added == pytest.approx(18.91 - 16.41, rel=0.15)


@pytest.mark.long
def test_targets_that_wait_for_an_overloaded_drafter_still_launch_in_time():
    bundled = load_profile("qwen3-32b-h200")
    plain = simulate(bundled, Load(32, policy="off"), 1).target.overall
    assert simulate(bundled, Load(32, native_rate=8), 12).target.overall > 0.98 * plain


@pytest.mark.long
def test_a_demand_gets_the_fewest_gpus_that_meet_its_tpot():
    """Plain decoding takes 20 ms a token up to 128 requests, so only drafts can reach 12."""
    pair, load = profile(step=0.002), Load(24, 32, 128)
    plan = Planner(pair, load, [0.001], Prices(), 0, Demand(50, 0.012)).plan()
    assert "none" not in [each.kind for each in plan.arrangements]
    for each in plan.arrangements:
        rate = each.target_throughput / each.targets
        assert (each.targets - 1) * rate < 50 * 128 <= each.targets * rate
        assert each.token_seconds <= 0.012
        # Little's law, less the round or two in which a request waits for its first token.
        assert 0.95 < rate * each.token_seconds / each.concurrency < 1
    [advice] = plan.advice()
    assert f"takes {min(each.gpus for each in plan.arrangements):g} GPUs" in advice
    assert "Plain decoding cannot reach that TPOT" in advice


@pytest.mark.parametrize(("limit", "largest"), [(0.019, 0), (0.02015, 1), (0.05, 300), (1, 512)])
def test_the_search_ends_near_the_largest_batch_within_a_tpot(limit, largest):
    def at(batch):
        found = SimpleNamespace(token_seconds=0.02 + batch / 10_000, lent=0)
        return SimpleNamespace(found=found, rate=batch)

    best = planning.largest_within(limit, at, 32, 512)
    assert (best.rate if best else 0) == pytest.approx(largest, rel=0.07)
    assert not best or best.found.token_seconds <= limit


def test_time_that_runs_out_leaves_a_plan_that_says_so():
    planner = Planner(PAIR, Load(4, 16, 64), [0.001], Prices(), 64)
    planner.say = lambda stage: "shared" in stage and setattr(planner, "deadline", 0)
    plan = planner.plan()
    assert [each.kind for each in plan.arrangements] == ["none", "private", "dedicated"]
    assert "Time ran out" in list(plan.advice())[-1]


def test_the_command_plans_a_thousand_gpus_from_a_stored_profile(tmp_path):
    (tmp_path / "profile.json").write_text(VERSION_1, "utf-8-sig")
    flags = "--gpus 1000 --concurrency 1 --native-rate 0 --round-trip-ms 500 --output-tokens 2000"
    out = tmp_path / "plan.json"
    result = CliRunner().invoke(app, ["plan", str(tmp_path), *flags.split(), "--out", str(out)])
    assert "A remote drafter does not pay" in result.output
    assert "highest with 1,000 targets with no drafter" in result.output
    saved = json.loads(out.read_text())
    assert (saved["version"], {each["gpus"] for each in saved["arrangements"]}) == (1, {1000})


def test_the_command_sizes_a_fleet_and_shows_it_again(tmp_path):
    msgspec.structs.replace(PAIR, largest_batch=4).save(tmp_path / "profile.json")
    flags = "--demand 100 --tpot-ms 30 --round-trip-ms 500 --prompt-tokens 16 --output-tokens 500"
    out = tmp_path / "plan.json"
    result = CliRunner().invoke(app, ["plan", str(tmp_path), *flags.split(), "--out", str(out)])
    saved = json.loads(out.read_text())
    plain, private = (each["gpus"] for each in saved["arrangements"][:2])
    # The profile saw 4 requests at a time, so a target gets 8, at 20 ms a step.
    assert (saved["version"], plain) == (1, pytest.approx(100 * 500 * 0.020 / 8, rel=0.03))
    assert f"takes {private:g} GPUs: {private:g} targets with one-GPU speculation" in result.stdout
    assert f"Plain decoding takes {plain:g}, so this saves {plain - private:g}." in result.stdout
    assert "Simulating dedicated, 500 ms away" in result.stderr
    assert CliRunner().invoke(app, ["plan", "--show", str(out)]).stdout == result.stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--demand 5", "give both"),
        ("--demand 5 --tpot-ms 20 --gpus 8", "Give either"),
        ("--gpus 1 --target-gpus 2", "too few"),
        ("--show plan.json --gpus 8", "takes no other flag"),
    ],
)
def test_a_mistake_is_named(flags, cause):
    assert cause in str(CliRunner().invoke(app, ["plan", *flags.split()]).exception)


@pytest.mark.parametrize("name", bundled_names())
def test_a_bundled_profile_shows_a_gain(name):
    speeds = [
        simulate(load_profile(name), Load(4, policy=each), 1).target for each in ("off", "auto")
    ]
    assert speeds[1].decode > 2 * speeds[0].decode


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (('"version": 1', '"version": 2'), "version"),
        (('"1": 0.02', '"1": -1'), "curve"),
        (("[0, 0, 0, 1", "[0, 0, 0, 0, 1"), "differ in length"),
        (("]}", "]"), "truncated"),
    ],
)
def test_a_damaged_profile_is_refused_with_the_cause(tmp_path, change, cause):
    (path := tmp_path / "profile.json").write_text(VERSION_1.replace(*change))
    with pytest.raises(SetupError, match=cause):
        load_profile(str(path))
