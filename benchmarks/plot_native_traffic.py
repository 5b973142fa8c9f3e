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
    panels = [
        ("Throughput that the target loses, %", 100 * (1 - speed[1:] / speed[0]), 2, "2%"),
        (
            "Native time per token, over not lending",
            column("lending_ms")[1:] / column("alone_ms")[1:],
            1.5,
            "1.5×",
        ),
    ]
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (title, values, goal, label) in zip(figure.subplots(1, 2), panels, strict=True):
        middle = np.median(values, axis=1)
        errors = middle - values.min(axis=1), values.max(axis=1) - middle
        axes.errorbar(rates, middle, errors, marker="o", capsize=3)
        axes.axhline(goal, color="grey", linestyle="--", label=f"goal: under {label}")
        axes.set(title=title, xlabel="native requests a second")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper left")
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
