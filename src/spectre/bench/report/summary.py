"""The table of a benchmark, as text: the terminal and the page show the same one."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence

from spectre.bench.results import (
    MODES,
    Measurement,
    Percentiles,
    Repeats,
    Results,
    Score,
    by_load_and_name,
)

SHOWN_ERRORS = 10
SHOWN_CATEGORIES = 40  # the largest; results.json has them all

Table = list[list[str]]  # its first row is the header


def _number(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form)


def _spread(values: Sequence[float], form: str) -> str:
    if len(values) < 2 or format(min(values), form) == format(max(values), form):
        return _number(values[0] if values else None, form)
    return f"{statistics.median(values):{form}} ({min(values):{form}}–{max(values):{form}})"


def _latency(repeats: Repeats, of: Callable[[Measurement], Percentiles | None], form: str) -> str:
    found = [each for run in repeats.runs if (each := of(run))]
    rows = [(each.p50, each.p90, each.p99) for each in found]
    medians = [statistics.median(column) for column in zip(*rows, strict=True)]
    return " / ".join(format(1000 * seconds, form) for seconds in medians) or "–"


def _modes(repeats: Repeats) -> str:
    known = [run.modes for run in repeats.runs if run.modes]
    if not known:
        return "–"
    means = [statistics.fmean(shares.get(mode, 0) for shares in known) for mode in MODES]
    return " / ".join(f"{100 * mean:.0f}" for mean in means)


def _sources(repeats: Repeats) -> str:
    runs = repeats.runs
    names = dict.fromkeys(name for run in runs for name in run.sources if name.isalpha())
    means = {name: statistics.fmean(run.sources.get(name, 0) for run in runs) for name in names}
    return ", ".join(f"{name} {100 * mean:.0f}" for name, mean in means.items()) or "–"


def _column(repeats: Repeats, baseline: str) -> dict[str, str]:
    runs = repeats.runs
    rows = {
        "tokens/s": _spread([run.target.throughput for run in runs], ",.1f"),
        f"over {baseline}": _spread(repeats.speedups, ".2f"),
        "TTFT, ms: p50 / p90 / p99": _latency(
            repeats, lambda r: r.target.first_token_seconds, ".0f"
        ),
        "TPOT, ms: p50 / p90 / p99": _latency(repeats, lambda r: r.target.token_seconds, ".1f"),
        "acceptance length": _number(repeats.median(lambda run: run.accepted_length), ".2f"),
        "rollback ratio": _number(repeats.median(lambda run: run.rollback_ratio), ".2f"),
        f"rounds, %: {' / '.join(MODES)}": _modes(repeats),
        "tokens that were drafts, %": _sources(repeats),
    }
    if runs[0].native:
        rows["native tokens/s"] = _number(
            repeats.median(lambda r: r.native.throughput if r.native else None), ",.1f"
        )
        rows["native TPOT, ms: p50 / p90 / p99"] = _latency(
            repeats, lambda r: r.native.token_seconds if r.native else None, ".1f"
        )
    rows["benefit, $ / 1000 s / GPU"] = _number(repeats.median(lambda run: run.benefit), ".4f")
    every = [each for run in runs for each in (run.target, run.native) if each]
    rows["failed requests"] = f"{sum(t.failed for t in every)} of {sum(t.requests for t in every)}"
    return rows


def _category_rate(run: Measurement, category: str) -> float | None:
    own = run.categories.get(category)
    return own.output_tokens / own.seconds if own and own.seconds else None


def _category_cell(repeats: Repeats, category: str) -> str:
    speedups = [
        rate / plain
        for run, baseline in zip(repeats.runs, repeats.baseline, strict=False)
        if (rate := _category_rate(run, category)) and (plain := _category_rate(baseline, category))
    ]
    length = repeats.median(
        lambda r: own.accepted_length if (own := r.categories.get(category)) else None
    )
    speedup = statistics.median(speedups) if speedups else None
    return f"{_number(speedup, '.2f')} / {_number(length, '.2f')}"


def figures(compared: Sequence[Repeats]) -> Table:
    """A column for each of those that ran under one load. A figure is the median of the repeats."""
    names = [repeats.runs[0].name for repeats in compared]
    columns = [_column(repeats, names[0]) for repeats in compared]
    labels = max(columns, key=len)  # only those with a remote drafter have native users
    return [
        ["", *names],
        *([label, *(each.get(label, "–") for each in columns)] for label in labels),
    ]


def categories(compared: Sequence[Repeats]) -> Table | None:
    sizes = Counter[str]()
    for run in (run for repeats in compared for run in repeats.runs):
        sizes |= Counter({name: own.requests for name, own in run.categories.items()})
    rows = [
        [f"{name or 'no category'} ({size})", *(_category_cell(each, name) for each in compared)]
        for name, size in sizes.most_common(SHOWN_CATEGORIES)
    ]
    return (
        [["category (requests)", *(each.runs[0].name for each in compared)], *rows]
        if rows
        else None
    )


def scores(found: Sequence[Score]) -> Table:
    names = [
        f"{each.drafter}, {each.drafts} drafts" if each.drafts else each.drafter for each in found
    ]
    rows = [
        ["acceptance length", *(f"{each.accepted_length:.2f}" for each in found)],
        ["acceptance rate", *(_number(each.acceptance_rate, ".2f") for each in found)],
    ]
    for name in list(found[0].categories)[:SHOWN_CATEGORIES]:
        lengths = (_number(each.categories.get(name), ".2f") for each in found)
        rows.append([f"length in {name or 'no category'}", *lengths])
    return [["", *names], *rows]


def by_load(runs: Sequence[Measurement]) -> dict[str, list[Repeats]]:
    loads: dict[str, list[Repeats]] = {}
    for repeats in by_load_and_name(runs):
        loads.setdefault(repeats.runs[0].load, []).append(repeats)
    return loads


def heading(results: Results) -> dict[str, str]:
    """What follows the verdict and its command. Early releases recorded neither of these."""
    return {"hardware": results.hardware or "not recorded", "date": results.date or "not recorded"}


def errors(runs: Sequence[Measurement]) -> list[str]:
    every = ((run.name, each) for run in runs for each in (run.target, run.native) if each)
    found = (f"{name}: {error}" for name, each in every for error in each.errors)
    return list(dict.fromkeys(found))[:SHOWN_ERRORS]


def notes(runs: Sequence[Measurement]) -> list[str]:
    return [
        f"The metrics of {name} do not match these requests, so it seems to have served other "
        "requests too. Those took some of its speed, and the figures from its metrics are left out."
        for name in dict.fromkeys(run.name for run in runs if run.other_traffic)
    ]
