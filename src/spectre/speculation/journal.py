"""What a server tells its operator about its steps and its policy's choices."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from spectre.protocol.packing import TOP_SCORE

WARM_UP = "warm-up"
PRIVATE = "private"  # the name of a --draft-model, in logs and metrics
# About this many requests of a round have their drafts written down.
NOTED_REQUESTS = 8
Array = NDArray[Any]


class Judged(msgspec.Struct, gc=False):
    """One request's drafts in a round, up to the first that was wrong."""

    request: int
    confidences: list[float]
    missed: bool


class Round(msgspec.Struct, omit_defaults=True):
    """One launch on the device. docs/bench.md explains the fields. Times are in seconds."""

    mode: str = "plain"
    ended: float = 0.0
    seconds: float = 0.0
    steps: int = 1
    rows: int = 0
    tokens: int = 0
    context: int = 0
    attended: int = 0
    prefill: int = 0
    batch: int = 0
    committed: int = 0
    drafts: int = 0
    rolled_back: int = 0
    repaired: int = 0
    repair_depth: int = 0
    repair: float = 0.0
    ahead_depth: int = 0
    outcomes: int = 0
    ahead: float = 0.0
    judged: list[Judged] = []

    def note_drafts(self, serials: Array, scores: Array, judged: Array, right: Array) -> None:
        """The same requests are chosen in each round, so that a profile gets whole answers."""
        every = 1 << max((len(serials) // NOTED_REQUESTS).bit_length() - 1, 0)
        for row in np.flatnonzero((serials % every == 0) & (scores[:, 0] <= TOP_SCORE)).tolist():
            confidences = np.minimum(scores[row, : judged[row]] / TOP_SCORE, 1).round(3).tolist()
            missed = bool(right[row] < judged[row])
            self.judged.append(Judged(int(serials[row]), confidences, missed))


class PolicyChoices(msgspec.Struct, frozen=True):
    """What the policy last chose, and the estimates behind it."""

    plan: str = ""
    reason: str = ""
    chosen: dict[str, float] = {}
    speedups: dict[str, float] = {}  # that it expects of each plan
    estimates: dict[str, float] = {}
