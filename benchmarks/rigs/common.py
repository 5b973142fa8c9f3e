"""Reading inputs, and reporting figures with their spread."""

import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
THINKER = "HuggingFaceTB/SmolLM3-3B"


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    lines = path.read_text("utf-8-sig").split("\n")
    return [json.loads(line) for line in lines if line.strip()]


def first_prompts(path: Path, categories: Iterable[str], each: int) -> list[str]:
    """The categories take turns."""
    rows = read_jsonl(path)
    own = [[row["prompt"] for row in rows if row["category"] == name] for name in categories]
    return [prompts[at] for at in range(each) for prompts in own if at < len(prompts)]


def spread(values: Iterable[float], digits: int = 2) -> str:
    """The median, then the lowest and highest."""
    ordered = sorted(values)
    low, middle, high = ordered[0], statistics.median(ordered), ordered[-1]
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def save(path: Path | None, results: Any) -> None:
    if path:
        path.write_text(json.dumps({"version": 1, "results": results}))


def first_difference(one: list[int], other: list[int]) -> int:
    """How many tokens the two have in common at their start."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))
