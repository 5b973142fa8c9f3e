"""The page's plots, as SVG."""

import io
import itertools
import statistics
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from spectre.bench.results import MODES, Repeats
from spectre.speculation.journal import Round

# These can be told apart with the common kinds of colour blindness.
BLUE, ORANGE, GREEN, PINK, GREY = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#b8bec6"
MODE_COLOURS = dict(zip(MODES, (GREY, ORANGE, GREEN, BLUE), strict=True))
STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
WIDTH = 10  # inches
NAME_CHARACTERS = 28
TARGET, DRAFTER = 0, 1  # the tracks of a timeline


def _svg(figure: Figure) -> str:
    out = io.StringIO()
    figure.savefig(out, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return out.getvalue()[out.getvalue().index("<svg") :]


def _name(repeats: Repeats) -> str:
    name = "".join(char for char in repeats.runs[0].name if char.isprintable())
    return name if len(name) <= NAME_CHARACTERS else f"…{name[1 - NAME_CHARACTERS :]}"


def _throughput(axes: Axes, compared: Sequence[Repeats]) -> None:
    for at, repeats in enumerate(compared):
        rates = [run.target.throughput for run in repeats.runs]
        middle = statistics.median(rates)
        axes.barh(at, middle, 0.6, color=BLUE, xerr=[[middle - min(rates)], [max(rates) - middle]])
    axes.set_xlabel("tokens/s, lowest to highest")


def _latency(axes: Axes, compared: Sequence[Repeats], field: str, label: str) -> None:
    for at, repeats in enumerate(compared):
        if found := [each for run in repeats.runs if (each := getattr(run.target, field))]:
            points = [
                1000 * statistics.median(getattr(p, name) for p in found)
                for name in ("p50", "p90", "p99")
            ]
            axes.plot(points, [at] * 3, color=GREY, zorder=1)
            axes.scatter(points, [at] * 3, [60, 25, 10], color=BLUE)
    axes.set_xlim(0, axes.get_xlim()[1] * 1.05)
    axes.set_xlabel(f"{label}, ms: p50, p90, p99")


def _modes(axes: Axes, compared: Sequence[Repeats]) -> None:
    for at, repeats in enumerate(compared):
        left, known = 0.0, [run.modes for run in repeats.runs if run.modes]
        for mode, colour in MODE_COLOURS.items() if known else ():
            share = 100 * statistics.fmean(modes.get(mode, 0) for modes in known)
            axes.barh(at, share, 0.6, left, color=colour)
            left += share
    marks = [Patch(color=colour, label=mode) for mode, colour in MODE_COLOURS.items()]
    axes.legend(handles=marks, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    axes.set_xlim(0, 100)
    axes.set_xlabel("% of rounds")


def overview(compared: Sequence[Repeats]) -> str:
    with matplotlib.rc_context(STYLE):
        figure = Figure((WIDTH, 1.5 + 0.7 * len(compared)), layout="constrained")
        (speed, modes), (first, token) = figure.subplots(2, 2, sharey=True)
        _throughput(speed, compared)
        _modes(modes, compared)
        _latency(first, compared, "first_token_seconds", "TTFT")
        _latency(token, compared, "token_seconds", "TPOT")
        speed.set_yticks(range(len(compared)), list(map(_name, compared)))
        speed.set_ylim(len(compared) - 0.4, -0.6)
        return _svg(figure)


def _rounds(axes: Axes, rounds: Sequence[Round]) -> None:
    def bar(track: int, start: float, seconds: float, colour: str) -> None:
        span = 1000 * (start - rounds[0].ended), 1000 * seconds
        axes.broken_barh([span], (track - 0.4, 0.8), color=colour, edgecolor="white", linewidth=0.6)

    for before, each in itertools.pairwise(rounds):
        began = max(each.ended - each.seconds, before.ended)
        bar(TARGET, before.ended, began - before.ended, GREY)
        bar(TARGET, began, each.ended - began, PINK if each.prefill else BLUE)
        if each.ahead:
            bar(DRAFTER, before.ended - before.seconds, each.ahead, GREEN)
        if each.repair:
            bar(DRAFTER, began - each.repair, each.repair, ORANGE)


def timelines(compared: Sequence[Repeats]) -> str | None:
    """All share one time axis, so a faster policy shows more tokens in the same width."""
    if not (compared := [repeats for repeats in compared if len(repeats.runs[-1].timeline) > 1]):
        return None
    stretches = [repeats.runs[-1].timeline for repeats in compared]
    span = min(rounds[-1].ended - rounds[0].ended for rounds in stretches)
    with matplotlib.rc_context(STYLE):
        figure = Figure((WIDTH, 0.9 + 0.95 * len(compared)), layout="constrained")
        grid = figure.subplots(len(compared), sharex=True, squeeze=False)[:, 0]
        for axes, repeats, rounds in zip(grid, compared, stretches, strict=True):
            _rounds(axes, rounds)
            tokens = sum(
                each.committed for each in rounds[1:] if each.ended <= rounds[0].ended + span
            )
            axes.set_title(f"{_name(repeats)}: {tokens} tokens", loc="left", fontsize=10)
            axes.set_yticks([TARGET, DRAFTER], ["target", "drafter"])
            axes.set(xlim=(0, 1000 * span), ylim=(1.5, -0.5))
        grid[-1].set_xlabel("ms")
        parts = {
            "verify": BLUE,
            "with prefill": PINK,
            "wait": GREY,
            "draft ahead": GREEN,
            "draft a repair": ORANGE,
        }
        marks = [Patch(color=colour, label=label) for label, colour in parts.items()]
        figure.legend(handles=marks, loc="outside upper right", ncols=len(parts), frameon=False)
        return _svg(figure)
