"""Draws the README's plot from the tables of docs/performance.md, where its figures stand."""

import argparse
from itertools import dropwhile, takewhile
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

GREY, PALE, BLUE = "#8a8a8a", "#c4c4c4", "#1f5fbf"
# One for each of the race's first rows, which are those that draft.
RACE_COLOURS = GREY, BLUE, PALE, "#8db4f0", "#8fce9f", "#2e8b57", "#e08a1e"


def table(page: str, heading: str) -> list[list[str]]:
    """The first under a heading, without the line below its header."""
    lines = page.partition(f"# {heading}\n")[2].split("\n")
    own = takewhile(str.strip, dropwhile(lambda line: not line.startswith("|"), lines))
    header, _, *rows = (
        [cell.strip().replace("`", "") for cell in line.split("|")[1:-1]] for line in own
    )
    return [header, *rows]


def bars(axes: Axes, groups: list[str], series: dict[str, list[str]], colours: tuple) -> None:
    """A series has a cell for each group, which starts with its median."""
    width = 0.84 / len(series)
    for index, ((name, cells), colour) in enumerate(zip(series.items(), colours, strict=True)):
        places = np.arange(len(groups)) + (index - (len(series) - 1) / 2) * width
        medians = [cell.split()[0] for cell in cells]
        style = {"color": colour, "edgecolor": "white", "hatch": "//" * ("2 GPUs" in name)}
        drawn = axes.bar(places, list(map(float, medians)), width, label=name, **style)
        axes.bar_label(drawn, medians, fontsize=7, padding=2)
    axes.set(xticks=range(len(groups)), xticklabels=groups)
    axes.margins(y=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    page, figure = args.page.read_text("utf-8"), Figure(figsize=(12, 4.4), layout="constrained")
    gpu, cpu = figure.subplots(1, 2, width_ratios=(2, 1))

    header, *rows = table(page, "At 8B")
    series = {
        f"{name} ({gpus} GPU{'s' * (gpus != '1')})": cells[:3]
        for name, gpus, *cells in rows[: len(RACE_COLOURS)]
    }
    bars(gpu, [each.split()[-1] for each in header[2:5]], series, RACE_COLOURS)
    gpu.axhline(1, color=GREY, linestyle=":")
    gpu.set(xlabel="requests at once", ylabel="speed over stock vLLM's, prefill included")
    gpu.set_title(
        "8B on an H200 with a slow host (synthetic; a second GPU is emulated)", fontsize=10
    )

    columns = {name: own for name, *own in zip(*table(page, "Against other servers"), strict=True)}
    series = {name: columns[name] for name in ("vLLM", "llama.cpp")}
    series["Spectre"] = columns["Spectre, tokens/s"]
    bars(cpu, columns["load"], series, (GREY, PALE, BLUE))
    cpu.set_ylabel("tokens a second")
    cpu.set_title("1.7B on two cores (real weights)", fontsize=10)
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
