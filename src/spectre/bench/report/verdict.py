"""The answer that a report opens with."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from spectre.bench.results import LOOKUPS, Measurement, Repeats, Score, by_load_and_name

# A smaller gain is within a benchmark's noise, and is not worth another model or flag.
WORTHWHILE = 1.05


class Gain(NamedTuple):
    """One column's speed over its baseline's, as the geometric mean over the loads."""

    name: str
    drafter: str
    median: float
    lowest: float  # of the repeats
    highest: float

    def __str__(self) -> str:
        low, high = f"{self.lowest:.2f}", f"{self.highest:.2f}"
        return f"{self.median:.2f}×" + (f" ({low} to {high})" if low != high else "")


class Verdict(NamedTuple):
    sentence: str
    winner: str | None  # the name of the runs to copy; None if no speculation is worth it


def _is_comparable(repeats: Repeats) -> bool:
    """A server that fails requests may seem fast, because it has less to do."""
    pairs = zip(repeats.runs, repeats.baseline, strict=False)
    fails_more = any(run.target.failed > plain.target.failed for run, plain in pairs)
    return min(repeats.speedups, default=0) > 0 and not fails_more


def gains(runs: Sequence[Measurement]) -> list[Gain]:
    """Of all but the baseline, the fastest first."""
    loads: dict[str, list[Repeats]] = {}
    for repeats in by_load_and_name(runs):
        if repeats.runs is not repeats.baseline:
            loads.setdefault(repeats.runs[0].name, []).append(repeats)
    found = []
    for name, own in loads.items():
        if all(map(_is_comparable, own)):
            median, lowest, highest = (
                statistics.geometric_mean(of(each.speedups) for each in own)
                for of in (statistics.median, min, max)
            )
            found.append(Gain(name, own[0].runs[0].drafter, median, lowest, highest))
    return sorted(found, key=lambda gain: -gain.median)


def _best(found: Sequence[Gain]) -> Gain | None:
    """A fixed policy has to beat `auto` clearly, since only `auto` follows a change of load."""

    def merit(gain: Gain) -> float:
        return gain.median * (WORTHWHILE if gain.name.split()[-1] == "auto" else 1)

    return max(found, key=merit, default=None)


def of_runs(runs: Sequence[Measurement]) -> Verdict:
    if found := gains(runs):
        verdict = _of_pairs(found) if found[0].drafter else _of_servers(found, runs[0].name)
        loads = len({run.load for run in runs})
        ending = f", averaged over {loads} loads." if loads > 1 else "."
        return verdict._replace(sentence=verdict.sentence + ending)
    if not any(run.target.output_tokens for run in runs) or len({run.name for run in runs}) > 1:
        return Verdict("There is no verdict, because requests failed.", None)
    rate = max(
        each.median(lambda run: run.target.throughput) or 0 for each in by_load_and_name(runs)
    )
    return Verdict(
        f"{runs[0].name} gave {rate:,.1f} tokens/s, with nothing to compare it to.", None
    )


def _of_servers(found: list[Gain], baseline: str) -> Verdict:
    best = found[0]
    if best.median >= WORTHWHILE and best.lowest > 1:
        return Verdict(f"{best.name} is the fastest, at {best} the speed of {baseline}", best.name)
    sentence = f"Nothing is clearly faster than {baseline}: {best.name} has {best} its speed"
    return Verdict(sentence, None)


def _of_pairs(found: list[Gain]) -> Verdict:
    lookups = _best([gain for gain in found if gain.drafter == LOOKUPS])
    best = _best([gain for gain in found if gain.drafter != LOOKUPS])
    beside = f", and lookups alone have {lookups}" if lookups else ""
    to_beat = max(lookups.median if lookups else 1, 1)
    if best and best.median >= WORTHWHILE * to_beat:
        verb = "pays" if best.lowest > to_beat else "may pay"
        sentence = f"{best.drafter} {verb}: it has {best} the speed of plain decoding{beside}"
        return Verdict(sentence, best.name)
    if lookups and lookups.median >= WORTHWHILE:
        sentence = f"Use lookups alone: they have {lookups} the speed of plain decoding"
        sentence += f", and the best drafter, {best.drafter}, has {best}" if best else ""
        return Verdict(sentence, lookups.name)
    if best:
        figures = f"{best.drafter} has {best} the speed of plain decoding{beside}"
    else:
        figures = f"lookups have {lookups} the speed of plain decoding"
    return Verdict(f"Speculation does not pay here: {figures}", None)


def of_scores(scores: Sequence[Score]) -> Verdict:
    """The winner is a drafter's name. A log cannot tell how long its drafts would take."""
    [lookups] = (each.accepted_length for each in scores if each.drafter == LOOKUPS)
    drafted = [each for each in scores if each.drafter != LOOKUPS]
    if not drafted:
        return Verdict(
            f"Lookups alone have an acceptance length of {lookups:.2f} on this log.", None
        )
    best = max(drafted, key=lambda each: each.accepted_length)
    figure = f"{best.accepted_length:.2f} with {best.drafts} drafts a round"
    if best.accepted_length < WORTHWHILE * lookups:
        sentence = (
            f"Use lookups alone: they have an acceptance length of {lookups:.2f} on this log, "
            f"and the best drafter, {best.drafter}, has {figure}."
        )
        return Verdict(sentence, None)
    sentence = (
        f"{best.drafter} drafts this log best: its acceptance length is {figure}, against "
        f"{lookups:.2f} for lookups alone, before the cost of drafting."
    )
    return Verdict(sentence, best.drafter)
