"""Reading inputs, and reporting figures with their spread."""

import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    lines = path.read_text("utf-8-sig").split("\n")
    return [json.loads(line) for line in lines if line.strip()]


def first_prompts(path: Path, categories: Iterable[str], each: int) -> list[str]:
    rows = read_jsonl(path)
    return [
        row["prompt"]
        for category in categories
        for row in [row for row in rows if row["category"] == category][:each]
    ]


def spread(values: Iterable[float], digits: int = 2) -> str:
    """The median, then the lowest and highest."""
    ordered = sorted(values)
    low, middle, high = ordered[0], statistics.median(ordered), ordered[-1]
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def save(path: Path | None, results: Any) -> None:
    if path:
        path.write_text(json.dumps({"version": 1, "results": results}))
