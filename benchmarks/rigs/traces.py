"""The recorded traces of agreement. benchmarks/traces/README.md says how each was made."""

from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.rigs.common import read_jsonl
from spectre.planner.trace import Trace

FOLDER = Path(__file__).parents[1] / "traces"
MAIN = "135m-1.7b-greedy"
OTHERS = "360m-1.7b-greedy", "135m-360m-sampled"


@cache
def load_trace(name: str = MAIN, length: int | None = None) -> Trace:
    """A trace that ships, or a file of `record_trace`'s. A `length` repeats or cuts it."""
    rows = read_jsonl(FOLDER / f"{name}.jsonl" if name in (MAIN, *OTHERS) else Path(name))
    columns = [np.concatenate([row[key] for row in rows]) for key in ("rank", "confidence")]
    return Trace(*(np.resize(column, length or len(column)) for column in columns))
