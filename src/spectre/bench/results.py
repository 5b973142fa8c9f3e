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

MODES = ("plain", "ordinary", "parallel", "lookup")
TIMELINE_ROUNDS = 24  # as many as can be told apart across the page
TIMELINE_CANDIDATES = 500  # stretches that are compared to find one with little prefill
KEPT_ERRORS = 5
# Other requests may have this share of a server's tokens before its counters stop being ours.
OTHERS_SHARE = 0.01


class Percentiles(msgspec.Struct):
    p50: float
    p90: float
    p99: float


class Served(msgspec.Struct):
    """How one server did with the requests that it was sent."""

    requests: int
    failed: int
    errors: dict[str, int]
    output_tokens: int
    throughput: float
    first_token_seconds: Percentiles | None
    token_seconds: Percentiles | None


class Measurement(msgspec.Struct):
    """One server or policy under one load, once."""

    name: str
    load: str
    repeat: int
    seconds: float
    target: Served
    native: Served | None
    accepted_length: float | None
    rollback_ratio: float | None
    modes: dict[str, float]
    benefit: float
    timeline: list[Round]
    sources: dict[str, float] = {}


class Results(msgspec.Struct):
    version: int
    spectre: str
    setup: dict[str, str]
    prices: Prices
    runs: list[Measurement]


def _percentiles(values: Sequence[float]) -> Percentiles | None:
    return Percentiles(*np.percentile(values, (50, 90, 99)).tolist()) if values else None


def summarise(timings: Sequence[Timing], seconds: float) -> Served:
    errors = Counter(timing.error for timing in timings if timing.error)
    good = [timing for timing in timings if not timing.error]
    tokens = sum(timing.tokens for timing in good)
    firsts = [each.first - each.sent for each in good if each.first]
    gaps = [
        (each.last - each.first) / (each.tokens - 1)
        for each in good
        if each.first and each.tokens > 1
    ]
    return Served(
        len(timings), errors.total(), dict(errors.most_common(KEPT_ERRORS)),
        tokens, tokens / seconds, _percentiles(firsts), _percentiles(gaps),
    )  # fmt: skip


def speculation(counted: Counter[str]) -> tuple[float | None, float | None, dict[str, float]]:
    """Acceptance length, rollback ratio and mode shares, from what a server's counters grew by."""
    request_rounds = counted["request_rounds_total"]
    # vLLM has no such counter, and its own counts only the rounds that had drafts.
    rounds = request_rounds or counted["spec_decode_num_drafts_total"]
    length = 1 + counted["spec_decode_num_accepted_tokens_total"] / rounds if rounds else None
    modes = {mode: counted[f"rounds_total/{mode}"] for mode in MODES}
    total = sum(modes.values())
    shares = {mode: count / total for mode, count in modes.items()} if total else {}
    rollback_ratio = counted["rollbacks_total"] / request_rounds if request_rounds else None
    return length, rollback_ratio, shares


def served_others(counted: Counter[str], timings: Sequence[Timing]) -> bool:
    ours = sum(timing.tokens for timing in timings)
    return ours < (1 - OTHERS_SHARE) * counted["generation_tokens_total"]


def own_accepted_length(timings: Sequence[Timing]) -> float | None:
    """From the requests' usage. After a request's first token, each round adds one bonus token."""
    answered = [each for each in timings if each.tokens and not each.error]
    if any(each.accepted is None for each in answered):
        return None
    later_tokens = sum(each.tokens - 1 for each in answered)
    rounds = later_tokens - sum(each.accepted or 0 for each in answered)
    return later_tokens / rounds if rounds > 0 else None


def source_shares(counted: Counter[str]) -> dict[str, float]:
    """The share of the generated tokens that were each source's drafts, for those that gave any."""
    prefix, tokens = "source_accepted_tokens_total/", counted["generation_tokens_total"]
    given = {name: count for name, count in counted.items() if name.startswith(prefix) and tokens}
    return {name.removeprefix(prefix): count / tokens for name, count in given.items() if count}


def timeline(rounds: Sequence[Round]) -> list[Round]:
    """A stretch from after the first third of a measurement, with as little prefill as any."""
    earliest = len(rounds) // 3
    latest = max(len(rounds) - TIMELINE_ROUNDS, earliest)
    starts = range(earliest, latest + 1)[:TIMELINE_CANDIDATES]
    stretches = (rounds[at : at + TIMELINE_ROUNDS] for at in starts)
    best = min(stretches, key=lambda stretch: sum(each.prefill for each in stretch))
    return [msgspec.structs.replace(each, judged=[]) for each in best]


class Repeats(NamedTuple):
    """The measurements of one server or policy under one load, beside the baseline's."""

    runs: list[Measurement]
    baseline: list[Measurement]

    def median(self, of: Callable[[Measurement], float | None]) -> float | None:
        values = [value for run in self.runs if (value := of(run)) is not None]
        return statistics.median(values) if values else None

    @property
    def speedups(self) -> list[float]:
        pairs = zip(self.runs, self.baseline, strict=False)
        return [a.target.throughput / b.target.throughput for a, b in pairs if b.target.throughput]


def by_load_and_name(runs: Sequence[Measurement]) -> list[Repeats]:
    groups: dict[str, dict[str, list[Measurement]]] = {}
    for run in runs:
        groups.setdefault(run.load, {}).setdefault(run.name, []).append(run)
    return [
        Repeats(own, next(iter(load.values()))) for load in groups.values() for own in load.values()
    ]
