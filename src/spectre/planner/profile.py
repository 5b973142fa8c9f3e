"""What the planner knows about a pair of models on their hardware. docs/bench.md has the format."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta

from spectre.planner.stored import read_stored
from spectre.planner.trace import Trace
from spectre.speculation.journal import Round
from spectre.speculation.policy.cost import CostCurve

BUNDLED = Path(__file__).with_name("profiles")
Seconds = Annotated[float, Meta(ge=-3600, le=3600)]
Positive = Annotated[float, Meta(gt=0, le=3600)]


class StepTimes(msgspec.Struct, forbid_unknown_fields=True):
    """A step takes `scale` times the curve at its tokens, and the other terms on top."""

    curve: Annotated[dict[Annotated[int, Meta(ge=1, le=1 << 20)], Positive], Meta(min_length=1)]
    queued: bool = True  # as on a GPU, where steps are padded to the curve's sizes and can queue
    scale: Positive = 1.0
    fixed: Seconds = 0.0
    per_row: Seconds = 0.0
    per_context: Seconds = 0.0
    per_prefill: Seconds = 0.0
    per_attended: Seconds = 0.0
    host: Seconds = 0.0  # before an idle device can start
    host_per_row: Seconds = 0.0

    def cost_curve(self) -> CostCurve:
        return CostCurve(self.curve, max(self.curve) if self.queued else 0)

    def stretched(self, seconds: float) -> "StepTimes":
        """The same shape, for a device on which one request's step takes so long."""
        one = Round(rows=1, tokens=1)
        ratio = seconds / self.seconds(self.cost_curve()(1), one)
        terms = "fixed", "per_row", "per_context", "per_prefill", "per_attended"
        changed = {name: ratio * getattr(self, name) for name in terms}
        curve = {tokens: ratio * each for tokens, each in self.curve.items()}
        return msgspec.structs.replace(self, curve=curve, **changed)

    def seconds(self, base: float, step: Round) -> float:
        """`base` is the curve's own time for the step."""
        extra = self.fixed + self.per_row * step.rows + self.per_context * step.context
        extra += self.per_prefill * step.prefill + self.per_attended * step.attended
        # Fitted terms can be negative, and must not take a step far from the data to no time.
        return max(self.scale * base + extra, base / 2)


class Profile(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1]
    description: str
    largest_batch: Annotated[int, Meta(ge=1)]
    target: StepTimes
    drafter: StepTimes
    rank: Annotated[list[Annotated[int, Meta(ge=0, le=1 << 20)]], Meta(min_length=16)]
    confidence: list[Annotated[float, Meta(ge=0, le=1)]]

    def __post_init__(self) -> None:
        if len(self.rank) != len(self.confidence):
            raise ValueError("`rank` and `confidence` differ in length")

    def trace(self) -> Trace:
        return Trace(np.array(self.rank), np.array(self.confidence))

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.encode(self) + b"\n")


def bundled_names() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.json"))


def load_profile(name: str) -> Profile:
    """`name` is a file, a folder that `spectre bench` wrote, or a bundled profile."""
    path = BUNDLED / f"{name}.json" if name in bundled_names() else Path(name)
    path = path / "profile.json" if path.is_dir() else path
    advice = (
        ". Make a profile with `spectre bench --model M --draft-model D`, "
        f"or name a bundled one: {', '.join(bundled_names())}"
    )
    return read_stored(path, Profile, "a profile", advice)
