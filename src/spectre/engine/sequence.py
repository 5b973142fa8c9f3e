"""The engine's unit of work: tokens, and how far their KV has caught up with them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from spectre.core.messages import Sampling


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
    """For each token of a row that is not a straight continuation: where it is, what it sees."""

    positions: list[int]
    visible: list[int]  # it sees this many of the sequence's first tokens
    masks: list[int]  # and, if bit b is set, the token stored b places before its own


class Row(NamedTuple):
    """One sequence's part in a step: `size` tokens from `start`, drafts included."""

    sequence: Sequence
    start: int
    size: int
    sampled: int  # how many of the last tokens need a sample
    drafts: list[int] | None = None
    tree: Tree | None = None


class Samples(NamedTuple):
    """A step's result. Each list has an entry for each sampled token, in the order of the rows."""

    tokens: list[int]
    agreed: list[int]  # whether the sample equals the draft that follows it
    confidences: list[float]
