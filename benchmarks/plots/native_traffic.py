"""Draws what `native_traffic --out` saved."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    results = json.loads(args.results.read_text())["results"]

    def column(key: str) -> np.ndarray:
        return np.array([[row[key] for row in rows] for rows in results.values()])

    speed, rates = column("tokens_per_second"), list(results)[1:]
    each = column("lending_ms")[1:] / column("alone_ms")[1:]
    first = column("lending_first_ms")[1:] / column("alone_first_ms")[1:]
    panels = [
        ("Target's throughput lost, %", 100 * (1 - speed[1:] / speed[0]), 2),
        ("Native time per token,\nlending over not lending", each, 1.5),
        ("Native time to first token,\nlending over not lending", first, None),
    ]
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, (title, values, goal) in zip(figure.subplots(1, 3), panels, strict=True):
        middle = np.median(values, axis=1)
        errors = middle - values.min(axis=1), values.max(axis=1) - middle
        axes.errorbar(rates, middle, errors, marker="o", capsize=3)
        axes.set(title=title, xlabel="native requests a second")
        axes.spines[["top", "right"]].set_visible(False)
        if goal:
            axes.axhline(goal, color="grey", linestyle="--")
            axes.annotate("goal", (0, goal), (0, -12), textcoords="offset points", color="grey")
        else:
            axes.set_yscale("log")
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
