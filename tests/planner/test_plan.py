"""Profiles, and what the planner makes of them."""

import json

import msgspec
import pytest
from typer.testing import CliRunner

from spectre.cli import app
from spectre.errors import SetupError
from spectre.planner import fleet
from spectre.planner.fit import fit_profile, fit_steps
from spectre.planner.fleet import Load, simulate
from spectre.planner.plan import advice, arrangements
from spectre.planner.prices import Prices
from spectre.planner.profile import bundled_names, load_profile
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


def test_sharing_costs_each_target_speed_and_spreads_the_drafters_gpu():
    load, prices = Load(8, 64, 128, native_rate=4), Prices(2.0, 0.5, target_gpus=2)
    found = list(arrangements(profile(step=0.002), load, [0.001], prices, 9))
    none, dedicated, *shared = found
    assert [(each.targets, each.drafters, each.gpus) for each in found] == [
        (4, 0, 8), (3, 3, 9), (3, 3, 9), (2, 1, 5), (3, 1, 7), (4, 1, 9),
    ]  # fmt: skip
    assert none.benefit == pytest.approx(none.target_throughput * 2.0 / 1000 / 8)
    assert dedicated.benefit == pytest.approx(dedicated.target_throughput * 2.0 / 1000 / 9)
    last = shared[-1]
    assert last.benefit == pytest.approx((last.target_throughput * 2.0 + 4 * 128 * 0.5) / 1000 / 9)
    assert dedicated.speedup > last.speedup > 1.5
    assert last.native_token > none.native_token > 0
    assert "one drafter carries" in next(advice(found))


def test_the_command_plans_a_thousand_gpus_from_a_stored_profile(tmp_path):
    (tmp_path / "profile.json").write_text(VERSION_1, "utf-8-sig")
    flags = "--gpus 1000 --concurrency 1 --native-rate 0 --round-trip-ms 500 --output-tokens 2000"
    out = tmp_path / "plan.json"
    result = CliRunner().invoke(app, ["plan", str(tmp_path), *flags.split(), "--out", str(out)])
    assert "At 500 ms, drafts do not pay." in result.output
    assert "highest with no drafter" in result.output
    saved = json.loads(out.read_text())
    assert (saved["version"], [each["gpus"] for each in saved["arrangements"]]) == (1, [1000] * 3)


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
