"""What a benchmark found. docs/bench.md has the format."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from spectre.bench.load import Timing
from spectre.planner.prices import Prices
from spectre.speculation.journal import Round

MODES = ("plain", "ordinary", "parallel")
TIMELINE_ROUNDS = 24


class Percentiles(msgspec.Struct):
    p50: float
    p90: float
    p99: float


class Traffic(msgspec.Struct):
    requests: int
    failed: int
    errors: dict[str, int]
    output_tokens: int
    throughput: float
    first_token_seconds: Percentiles | None
    token_seconds: Percentiles | None


class Run(msgspec.Struct):
    name: str
    load: str
    repeat: int
    seconds: float
    target: Traffic
    native: Traffic | None
    accepted_length: float | None
    rollback_ratio: float | None
    modes: dict[str, float]
    benefit: float
    timeline: list[Round]


class Results(msgspec.Struct):
    version: int
    spectre: str
    setup: dict[str, str]
    prices: Prices
    runs: list[Run]


def _percentiles(values: Sequence[float]) -> Percentiles | None:
    return Percentiles(*np.percentile(values, (50, 90, 99)).tolist()) if values else None


def traffic(timings: Sequence[Timing], seconds: float) -> Traffic:
    errors = Counter(timing.error for timing in timings if timing.error)
    good = [timing for timing in timings if not timing.error]
    tokens = sum(timing.tokens for timing in good)
    firsts = [each.first - each.sent for each in good if each.first]
    gaps = [
        (each.last - each.first) / (each.tokens - 1)
        for each in good
        if each.first and each.tokens > 1
    ]
    return Traffic(
        len(timings), errors.total(), dict(errors.most_common(5)), tokens, tokens / seconds,
        _percentiles(firsts), _percentiles(gaps),
    )  # fmt: skip


def speculation(counted: Counter[str]) -> tuple[float | None, float | None, dict[str, float]]:
    """Accepted length, rollback ratio and mode shares, from what a server's counters grew by."""
    own = counted["request_rounds_total"]  # vLLM counts only the rounds that had drafts
    rounds = own or counted["spec_decode_num_drafts_total"]
    length = 1 + counted["spec_decode_num_accepted_tokens_total"] / rounds if rounds else None
    modes = {mode: counted[f"rounds_total/{mode}"] for mode in MODES}
    shares = (
        {mode: count / total for mode, count in modes.items()}
        if (total := sum(modes.values()))
        else {}
    )
    return length, counted["rollbacks_total"] / own if own else None, shares


def timeline(rounds: Sequence[Round]) -> list[Round]:
    """A stretch from the middle of a run, with as little prefill as there is."""
    starts = range(len(rounds) // 3, max(len(rounds) - TIMELINE_ROUNDS, len(rounds) // 3) + 1)
    first = min(
        starts[:500], key=lambda at: sum(r.prefill for r in rounds[at : at + TIMELINE_ROUNDS])
    )
    return [
        msgspec.structs.replace(each, judged=[]) for each in rounds[first : first + TIMELINE_ROUNDS]
    ]


class Cell(NamedTuple):
    """The repeats of one server or policy under one load, and those of the first beside them."""

    runs: list[Run]
    baseline: list[Run]

    def median(self, of: Callable[[Run], float | None]) -> float | None:
        values = [value for run in self.runs if (value := of(run)) is not None]
        return statistics.median(values) if values else None

    @property
    def speedups(self) -> list[float]:
        pairs = zip(self.runs, self.baseline, strict=False)
        return [a.target.throughput / b.target.throughput for a, b in pairs if b.target.throughput]


def cells(runs: Sequence[Run]) -> list[Cell]:
    groups: dict[str, dict[str, list[Run]]] = {}
    for run in runs:
        groups.setdefault(run.load, {}).setdefault(run.name, []).append(run)
    return [
        Cell(own, next(iter(load.values()))) for load in groups.values() for own in load.values()
    ]
