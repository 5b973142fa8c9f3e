"""The sentence that a report opens with."""

import pytest

from spectre.bench.pair import Pair
from spectre.bench.report import verdict
from spectre.bench.results import Measurement, Served


def runs(name, rates, drafter="", baseline="", failed=0, load="1 at a time"):
    served = [Served(9, failed, {}, int(rate), rate, None, None) for rate in rates]
    return [
        Measurement(name, load, at, 1, each, None, None, None, {}, 0, [], {}, {}, drafter, baseline)
        for at, each in enumerate(served)
    ]


def compared(drafter, speedups, plain=100, policy="auto", **more):
    """A pair's runs, with its own plain decoding."""
    off, rates = f"off beside {drafter}", [plain * each for each in speedups]
    own = runs(f"{drafter} {policy}", rates, drafter, off, **more)
    return runs(off, [plain] * len(speedups), "", off) + own


@pytest.mark.parametrize(
    ("drafters", "lookups", "start", "winner"),
    [
        ({"a": [1.5], "b": [2, 2.2]}, [1.1], "b pays: it has 2.10× (2.00 to 2.20)", "b auto"),
        ({"a": [1.0, 1.4, 1.5]}, [1.1], "a may pay", "a auto"),
        ({"a": [2.05]}, [2], "Use lookups alone: they have 2.00×", "lookups auto"),
        ({"a": [0.9]}, [1.01], "Speculation does not pay here: a has 0.90×", None),
        ({}, [1.0], "Speculation does not pay here: lookups have 1.00×", None),
    ],
)
def test_a_drafter_has_to_beat_lookups_alone(drafters, lookups, start, winner):
    measured = [run for name, own in drafters.items() for run in compared(name, own)]
    found = verdict.of_runs(measured + compared("lookups", lookups))
    assert (found.sentence[: len(start)], found.winner) == (start, winner)


def test_a_machine_that_speeds_up_between_pairs_does_not_decide():
    assert verdict.of_runs(compared("a", [2]) + compared("b", [1.5], plain=300)).winner == "a auto"


def test_one_that_fails_requests_cannot_win():
    assert verdict.of_runs(compared("a", [3], failed=1) + compared("b", [2])).winner == "b auto"
    assert "no verdict" in verdict.of_runs(compared("a", [3], failed=1)).sentence


@pytest.mark.parametrize(("fixed", "winner"), [(204, "a auto"), (230, "a hybrid")])
def test_a_fixed_policy_has_to_beat_auto_clearly(fixed, winner):
    measured = compared("a", [2]) + runs("a hybrid", [fixed], "a", "off beside a")
    assert verdict.of_runs(measured).winner == winner


def test_servers_are_compared_over_all_loads():
    measured = runs("old", [100]) + runs("new", [400])
    measured += runs("old", [800], load="8 at a time") + runs("new", [800], load="8 at a time")
    sentence = "new is the fastest, at 2.00× the speed of old, averaged over 2 loads."
    assert verdict.of_runs(measured).sentence == sentence


def test_the_command_has_the_policy_and_no_key():
    pair = Pair("b", "my model", ["--api-k", "secret"], "small", ["--dtype", "float32"])
    assert pair.commands("hybrid:4") == [
        "spectre serve small --port 8001 --lend tcp://127.0.0.1:7100 --dtype float32",
        (
            "spectre serve 'my model' --api-k *** --policy hybrid --num-speculative-tokens 4 "
            "--drafter tcp://127.0.0.1:7100"
        ),
    ]
