"""Reading inputs, and reporting figures with their spread."""

import json
import statistics
import time
from collections import Counter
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


class Meter:
    """Adds up the thread's CPU time in the methods that it wraps."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()

    def count(self, owner: object, name: str, sign: int = 1, part: str = "all") -> None:
        inner = getattr(owner, name)

        def timed(*args: object, **kwargs: object) -> object:
            began = time.thread_time()
            try:
                return inner(*args, **kwargs)
            finally:
                self.seconds[part] += sign * (time.thread_time() - began)

        setattr(owner, name, timed)


def first_difference(one: list[int], other: list[int]) -> int:
    """How many tokens the two have in common at their start."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))
