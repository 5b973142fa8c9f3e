"""The table of a benchmark, as text: the terminal and the page show the same one."""

import statistics
from collections.abc import Callable, Sequence

from spectre.bench.results import MODES, Measurement, Percentiles, Repeats, by_load_and_name

SHOWN_ERRORS = 10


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


def _column(repeats: Repeats) -> dict[str, str]:
    runs = repeats.runs
    rows = {
        "tokens/s": _spread([run.target.throughput for run in runs], ",.1f"),
        f"over {repeats.baseline[0].name}": _spread(repeats.speedups, ".2f"),
        "first token, ms: p50 / p90 / p99": _latency(
            repeats, lambda r: r.target.first_token_seconds, ".0f"
        ),
        "each token, ms: p50 / p90 / p99": _latency(
            repeats, lambda r: r.target.token_seconds, ".1f"
        ),
        "acceptance length": _number(repeats.median(lambda run: run.accepted_length), ".2f"),
        "rollback ratio": _number(repeats.median(lambda run: run.rollback_ratio), ".2f"),
        f"rounds, %: {' / '.join(MODES)}": _modes(repeats),
        "tokens that were drafts, %": _sources(repeats),
    }
    if runs[0].native:
        rows["native tokens/s"] = _number(
            repeats.median(lambda r: r.native.throughput if r.native else None), ",.1f"
        )
        rows["native token, ms: p50 / p90 / p99"] = _latency(
            repeats, lambda r: r.native.token_seconds if r.native else None, ".1f"
        )
    rows["benefit, $ / 1000 s / GPU"] = _number(repeats.median(lambda run: run.benefit), ".4f")
    every = [each for run in runs for each in (run.target, run.native) if each]
    rows["failed requests"] = f"{sum(t.failed for t in every)} of {sum(t.requests for t in every)}"
    return rows


def tables(runs: Sequence[Measurement]) -> dict[str, list[list[str]]]:
    """For each load, rows under a header. A figure is the median of the repeats."""
    loads: dict[str, dict[str, dict[str, str]]] = {}
    for repeats in by_load_and_name(runs):
        loads.setdefault(repeats.runs[0].load, {})[repeats.runs[0].name] = _column(repeats)
    return {load: _rows(columns) for load, columns in loads.items()}


def _rows(columns: dict[str, dict[str, str]]) -> list[list[str]]:
    labels = next(iter(columns.values()))
    rows = [[label, *(column[label] for column in columns.values())] for label in labels]
    return [["", *columns], *rows]


def errors(runs: Sequence[Measurement]) -> list[str]:
    every = ((run.name, each) for run in runs for each in (run.target, run.native) if each)
    found = (f"{name}: {error}" for name, each in every for error in each.errors)
    return [
        "".join(c if c.isprintable() else " " for c in text)
        for text in list(dict.fromkeys(found))[:SHOWN_ERRORS]
    ]
