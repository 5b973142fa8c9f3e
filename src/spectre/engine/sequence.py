"""The engine's unit of work: tokens, and how far their KV has caught up with them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectre.protocol.messages import Sampling
from spectre.speculation.drafter.outcomes import CANDIDATES
from spectre.speculation.journal import Round


@dataclass(slots=True, eq=False)
class Sequence:
    tokens: list[int]
    sampling: Sampling
    answer_start: int
    salt: bytes  # sequences share cached pages only under the same salt
    lane: int = -1  # its row in the device's tables
    pages: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)  # of the pages offered to the prefix cache
    computed: int = 0  # tokens whose KV is written, or will be by a step under way
    unseen: int = 0  # tokens sampled by steps under way, which only the device knows
    epoch: int = 0  # changes when the steps under way no longer apply
    uploaded_tokens: int = 0
    uploaded_pages: int = 0

    @property
    def behind(self) -> int:
        """Tokens with no KV yet: 1 when decoding, more in a prefill."""
        return len(self.tokens) + self.unseen - self.computed

    def rewind(self, computed: int) -> None:
        """Forgets the KV from `computed` on, and whatever steps under way will return."""
        self.computed = min(self.computed, computed)
        self.uploaded_tokens = min(self.uploaded_tokens, self.computed)
        self.unseen = 0
        self.epoch += 1


class Tree(NamedTuple):
    """A row with one token for each branch. A branch's tokens are stored a row's size apart."""

    visible: list[int]  # how many of the sequence's first tokens each branch sees
    step: int  # how many tokens of its own it has before this one


class Row(NamedTuple):
    """One sequence's part in a step: `size` tokens from `start`, drafts included."""

    sequence: Sequence
    start: int
    size: int
    sampled: int  # how many of the last tokens need a sample
    drafts: list[int] | None = None
    tree: Tree | None = None


def describe_step(rows: list[Row], record: Round | None = None) -> Round:
    """Fills in the sizes that a step's time depends on."""
    record = record or Round()
    record.rows = len(rows)
    for _, start, size, sampled, _, _ in rows:
        record.tokens += size
        record.context += start
        record.attended += size * (start + size // 2)
        record.prefill += size - sampled if size > sampled + 1 else 0
    return record


class Samples(NamedTuple):
    """A step's result. Each list has an entry for each sampled token, in the order of the rows."""

    tokens: list[int]
    agreed: list[int]  # whether the sample equals the draft that follows it
    confidences: list[float]
    result: NDArray[np.int32]  # as `Ops.sample` returns it

    @classmethod
    def of(cls, result: NDArray[np.int32]) -> "Samples":
        confidences = np.fmin(result[1 + CANDIDATES].view(np.float32), 1)
        return cls(result[1].tolist(), result[0].tolist(), confidences.tolist(), result)

    def candidates(self) -> tuple[list[list[int]], list[list[float]]]:
        """Each sample with its runners-up, and their confidences."""
        tokens, shares = self.result[1 : 1 + CANDIDATES], self.result[1 + CANDIDATES :]
        return tokens.T.tolist(), shares.view(np.float32).T.tolist()


NO_SAMPLES = Samples.of(np.zeros((1 + 2 * CANDIDATES, 0), np.int32))
