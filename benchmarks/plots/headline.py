"""Draws the README's plot from the tables of docs/performance.md, where its figures stand."""

import argparse
from itertools import dropwhile, takewhile
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

GREY, ORANGE, BLUE, PALE = "#8a8a8a", "#e08a1e", "#1f5fbf", "#c4c4c4"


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
        axes.bar_label(drawn, [cell.split()[0] for cell in table[name]], fontsize=8)
    axes.set(xticks=range(len(groups)), xticklabels=groups, xlabel=across)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    page, figure = args.page.read_text("utf-8"), Figure(figsize=(14, 3.8), layout="constrained")
    left, middle, right = figure.subplots(1, 3, width_ratios=(11, 9, 6))
    colours = {"vLLM": GREY, "vLLM with the plugin": ORANGE, "Spectre's engine": BLUE}
    bars(middle, columns(page, "At 8B"), colours)
    middle.set_title("8B on an H100, with a 0.6B on a second GPU\n(planted target, paced drafter)")
    bars(left, columns(page, "At 32B"), {"vLLM": GREY, "vLLM in FP8": PALE} | colours)
    left.set_title("32B on an H200, with a 0.6B on a second GPU\n(planted target, paced drafter)")
    left.set_ylabel("speed over stock vLLM's, prefill included\n(labels are tokens a second)")
    colours = {"vLLM": GREY, "llama.cpp": PALE, "Spectre": BLUE}
    bars(right, columns(page, "Against other servers"), colours)
    right.set_title("1.7B and 135M on two AVX2 cores\n(real weights)")
    right.margins(y=0.1)
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
