"""What a benchmark found. docs/bench.md has the format."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from spectre.bench.load import Timing
from spectre.planner.prices import Prices
from spectre.planner.stored import read_stored
from spectre.speculation.journal import Round

LOOKUPS = "lookups"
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


class Category(msgspec.Struct):
    """The answered requests of one category."""

    requests: int
    output_tokens: int
    seconds: float  # the sum of their latencies
    accepted_length: float | None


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
    categories: dict[str, Category] = {}
    drafter: str = ""  # or LOOKUPS. Empty for plain decoding, and for a server given by its URL
    baseline: str = ""  # the name of the runs that it took turns with. Empty for the first name
    other_traffic: bool = False


class Score(msgspec.Struct):
    """How well one drafter, or lookups, would have drafted the answers of a log."""

    drafter: str
    drafts: int | None  # in each round. For lookups, `auto` chooses
    accepted_length: float
    acceptance_rate: float | None
    categories: dict[str, float]  # the acceptance length of each


class Results(msgspec.Struct):
    version: Literal[1]
    spectre: str
    setup: dict[str, str]
    prices: Prices
    runs: list[Measurement]
    scores: list[Score] = []
    verdict: str = ""
    commands: list[str] = []
    hardware: str = ""
    date: str = ""


def load_results(path: Path) -> Results:
    """`path` is a results.json, or the folder that has it."""
    return read_stored(path / "results.json" if path.is_dir() else path, Results, "a results file")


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


def counted_only_ours(counted: Counter[str], timings: Sequence[Timing]) -> bool:
    """Behind a load balancer, the counters are one replica's, and may lack some of our tokens."""
    ours = sum(timing.tokens for timing in timings)
    return abs(counted["generation_tokens_total"] - ours) <= OTHERS_SHARE * ours


def own_accepted_length(timings: Sequence[Timing]) -> float | None:
    """From the requests' own responses, which no other traffic can change."""
    answered = [each for each in timings if not each.error]
    if any(each.rounds is None for each in answered):
        return None
    rounds = sum(each.rounds or 0 for each in answered)
    return 1 + sum(each.accepted for each in answered) / rounds if rounds else None


def by_category(timings: Sequence[Timing]) -> dict[str, Category]:
    """Empty unless some prompt has a category."""
    groups: dict[str, list[Timing]] = {}
    for timing in timings:
        if timing.first and not timing.error:
            groups.setdefault(timing.category, []).append(timing)
    return {
        name: Category(
            len(own),
            sum(each.tokens for each in own),
            sum(each.last - each.sent for each in own),
            own_accepted_length(own),
        )
        for name, own in groups.items()
        if any(groups)
    }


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
    """Each target that `bench` starts has a baseline. Only the first of those is in the list."""
    groups: dict[str, dict[str, list[Measurement]]] = {}
    for run in runs:
        groups.setdefault(run.load, {}).setdefault(run.name, []).append(run)
    return [
        Repeats(own, load.get(own[0].baseline) or next(iter(load.values())))
        for load in groups.values()
        for at, (name, own) in enumerate(load.items())
        if not at or name != own[0].baseline
    ]
