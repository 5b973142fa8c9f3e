"""Draws the README's plot from the tables of docs/performance.md, where its figures stand."""

import argparse
from itertools import dropwhile, takewhile
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

GREY, ORANGE, BLUE, PALE = "#8a8a8a", "#e08a1e", "#1f5fbf", "#c4c4c4"
# A column of a race's table is drawn if its name starts with one of these, so a name may go on to
# give a depth. Each has its colour, and the GPUs that it uses. Stock vLLM's column comes first.
RACERS = {
    "vLLM in FP8": (PALE, 1),
    "vLLM's draft_model": ("#5c5c5c", 1),
    "vLLM with DFlash": ("#2e8b57", 1),
    "vLLM with EAGLE-3": ("#8fce9f", 1),
    "vLLM with MTP": ("#2aa7a7", 1),
    "Spectre's --draft-model": ("#8db4f0", 1),
    "vLLM with the plugin": (ORANGE, 2),
    "Spectre's engine": (BLUE, 2),
}


def columns(page: str, heading: str) -> dict[str, list[str]]:
    """The first table under a heading."""
    lines = page.partition(f"# {heading}\n")[2].split("\n")
    table = takewhile(str.strip, dropwhile(lambda line: not line.startswith("|"), lines))
    rows = [[cell.strip().replace("`", "") for cell in line.split("|")[1:-1]] for line in table]
    return {name: cells for name, _, *cells in zip(*rows, strict=True)}


def bars(axes: Axes, table: dict[str, list[str]], colours: dict[str, str]) -> None:
    """A bar for each column that has a colour, as a multiple of the first of those.

    Its label is the table's own figure.
    """
    across, groups = next(iter(table.items()))
    width = 0.84 / len(colours)
    speeds = np.array(
        [[float(cell.split()[0].replace(",", "")) for cell in table[name]] for name in colours]
    )
    for index, (name, colour) in enumerate(colours.items()):
        places = np.arange(len(groups)) + (index - (len(colours) - 1) / 2) * width
        drawn = axes.bar(places, speeds[index] / speeds[0], 0.93 * width, label=name, color=colour)
        axes.bar_label(
            drawn, [cell.split()[0] for cell in table[name]], fontsize=7, rotation=90, padding=2
        )
    axes.set(xticks=range(len(groups)), xticklabels=groups, xlabel=across)
    axes.margins(y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


def race(axes: Axes, table: dict[str, list[str]]) -> None:
    """Every server in the table, with its number of GPUs. Those that use two are hatched."""
    first = next(iter(table))
    labelled = {first: table[first], "vLLM (1 GPU)": table["vLLM"]}
    colours = {"vLLM (1 GPU)": GREY}
    for start, (colour, gpus) in RACERS.items():
        for name in (name for name in table if name.startswith(start)):
            label = f"{name} ({gpus} GPU{'s' * (gpus > 1)})"
            labelled[label], colours[label] = table[name], colour
    bars(axes, labelled, colours)
    for group in axes.containers:
        if group.get_label().endswith("GPUs)"):
            for bar in group:
                bar.set(hatch="//", edgecolor="white", linewidth=0)
    axes.legend(frameon=False, fontsize=8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    page, figure = args.page.read_text("utf-8"), Figure(figsize=(14, 4.2), layout="constrained")
    left, middle, right = figure.subplots(1, 3, width_ratios=(9, 12, 5))
    methods = "(synthetic weights; the second GPU is an emulated 0.6B drafter)"
    race(middle, columns(page, "At 8B"))
    middle.set_title(f"8B on an H100\n{methods}", fontsize=10)
    race(left, columns(page, "At 32B"))
    left.set_title(f"32B on an H200\n{methods}", fontsize=10)
    left.set_ylabel("speed over stock vLLM's, prefill included\n(labels are tokens a second)")
    colours = {"vLLM": GREY, "llama.cpp": PALE, "Spectre": BLUE}
    bars(right, columns(page, "Against other servers"), colours)
    right.set_title("1.7B and 135M on two AVX2 cores\n(real weights)", fontsize=10)
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
