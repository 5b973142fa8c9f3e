"""The table of a benchmark, as text: the terminal and the page show the same one."""

import statistics
from collections.abc import Callable, Sequence

from spectre.bench.results import MODES, Cell, Percentiles, Run, cells


def _number(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form)


def _spread(values: Sequence[float], form: str) -> str:
    if len(values) < 2 or format(min(values), form) == format(max(values), form):
        return _number(values[0] if values else None, form)
    return f"{statistics.median(values):{form}} ({min(values):{form}}–{max(values):{form}})"


def _latency(cell: Cell, of: Callable[[Run], Percentiles | None], form: str) -> str:
    found = [each for run in cell.runs if (each := of(run))]
    rows = [(each.p50, each.p90, each.p99) for each in found]
    return (
        " / ".join(
            f"{1000 * statistics.median(column):{form}}" for column in zip(*rows, strict=True)
        )
        or "–"
    )


def _modes(cell: Cell) -> str:
    known = [run.modes for run in cell.runs if run.modes]
    return (
        " / ".join(
            f"{100 * statistics.fmean(m[mode] for m in known):.0f}" for mode in MODES if known
        )
        or "–"
    )


def _column(cell: Cell) -> dict[str, str]:
    runs = cell.runs
    rows = {
        "tokens/s": _spread([run.target.throughput for run in runs], ",.1f"),
        f"over {cell.baseline[0].name}": _spread(cell.speedups, ".2f"),
        "first token, ms: p50 / p90 / p99": _latency(
            cell, lambda r: r.target.first_token_seconds, ".0f"
        ),
        "each token, ms: p50 / p90 / p99": _latency(cell, lambda r: r.target.token_seconds, ".1f"),
        "accepted length": _number(cell.median(lambda run: run.accepted_length), ".2f"),
        "rollback ratio": _number(cell.median(lambda run: run.rollback_ratio), ".2f"),
        f"rounds, %: {' / '.join(MODES)}": _modes(cell),
    }
    if runs[0].native:
        rows["native tokens/s"] = _number(
            cell.median(lambda r: r.native.throughput if r.native else None), ",.1f"
        )
        rows["native token, ms: p50 / p90 / p99"] = _latency(
            cell, lambda r: r.native.token_seconds if r.native else None, ".1f"
        )
    rows["benefit, $ / 1000 s / GPU"] = _number(cell.median(lambda run: run.benefit), ".4f")
    every = [each for run in runs for each in (run.target, run.native) if each]
    rows["failed requests"] = f"{sum(t.failed for t in every)} of {sum(t.requests for t in every)}"
    return rows


def tables(runs: Sequence[Run]) -> dict[str, list[list[str]]]:
    """For each load, rows under a header. A figure is the median of the repeats."""
    loads: dict[str, dict[str, dict[str, str]]] = {}
    for cell in cells(runs):
        loads.setdefault(cell.runs[0].load, {})[cell.runs[0].name] = _column(cell)
    return {
        load: [
            ["", *columns],
            *(
                [row, *(own[row] for own in columns.values())]
                for row in next(iter(columns.values()))
            ),
        ]
        for load, columns in loads.items()
    }


def errors(runs: Sequence[Run]) -> list[str]:
    every = ((run.name, each) for run in runs for each in (run.target, run.native) if each)
    found = (f"{name}: {error}" for name, each in every for error in each.errors)
    return [
        "".join(c if c.isprintable() else " " for c in text)
        for text in list(dict.fromkeys(found))[:10]
    ]
