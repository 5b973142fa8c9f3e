"""Draws the README's plot from the tables of docs/performance.md, where its figures stand."""

import argparse
from itertools import dropwhile, takewhile
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = ["#1f5fbf", "#e08a1e", "#8a8a8a"]


def columns(page: str, heading: str) -> dict[str, list[str]]:
    """The first table under a heading."""
    lines = page.partition(f"# {heading}\n")[2].split("\n")
    table = takewhile(str.strip, dropwhile(lambda line: not line.startswith("|"), lines))
    rows = [[cell.strip().replace("`", "") for cell in line.split("|")[1:-1]] for line in table]
    return {name: cells for name, _, *cells in zip(*rows, strict=True)}


def bars(axes: Axes, table: dict[str, list[str]], names: list[str], *, each: bool = False) -> None:
    """With `each`, a figure is divided by its group's number of requests."""
    across, groups = next(iter(table.items()))
    width = 0.84 / len(names)
    for index, name in enumerate(names):
        figures = [cell.split()[0].replace(",", "") for cell in table[name]]
        if each:
            figures = [f"{float(a) / int(b):.0f}" for a, b in zip(figures, groups, strict=True)]
        places = np.arange(len(groups)) + (index - (len(names) - 1) / 2) * width
        heights = list(map(float, figures))
        drawn = axes.bar(places, heights, 0.93 * width, label=name, color=COLOURS[index])
        axes.bar_label(drawn, figures, fontsize=8)
    axes.set(xticks=range(len(groups)), xticklabels=groups, xlabel=across)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    page, figure = args.page.read_text("utf-8"), Figure(figsize=(12, 3.8), layout="constrained")
    left, middle, right = figure.subplots(1, 3, width_ratios=(4, 3, 3))
    bars(left, columns(page, "Policies"), ["auto", "best fixed"])
    left.axhline(1, color="grey", linewidth=0.8, linestyle="--", zorder=0)
    left.set_title("32B on an H200, with a remote 0.6B\n(planted target, paced drafter)")
    left.set_ylabel("decoding speed over plain")
    ways = ["Spectre", "with --draft-model", "transformers"]
    bars(middle, columns(page, "Against transformers"), ways, each=True)
    middle.set_title("8B on an H200\n(planted weights)")
    middle.set_ylabel("tokens a second for each request,\nprefill included")
    bars(right, columns(page, "Against other servers"), ["Spectre", "llama.cpp", "vLLM"])
    right.set_title("1.7B with 135M on two AVX2 cores\n(real weights)")
    right.set_ylabel("tokens a second, prefill included")
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
