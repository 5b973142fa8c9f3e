"""The engine's unit of work: tokens, and how far their KV has caught up with them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from spectre.kernels.layout import PAGE
from spectre.protocol.messages import Sampling


class Snapshot(NamedTuple):
    """A copy of a sequence's recurrent state after so many tokens, and the lane that holds it."""

    tokens: int
    lane: int


@dataclass(slots=True, eq=False)
class Sequence:
    tokens: list[int]
    sampling: Sampling
    answer_start: int
    salt: bytes  # sequences share cached pages only under the same salt
    lane: int = -1  # its row in the device's tables
    pages: list[int] = field(default_factory=list)  # of the first cache group
    sliding: list[list[int]] = field(default_factory=list)  # the pages of each other group
    dropped: int = 0  # so many of their first pages are behind the window, and no longer its own
    hashes: list[bytes] = field(default_factory=list)  # of the pages offered to the prefix cache
    computed: int = 0  # tokens whose KV is written, or will be by a step under way
    epoch: int = 0  # changes when the steps under way no longer apply
    uploaded: tuple[int, ...] = ()  # each group's pages on the device; empty until its first step
    settled: int | None = None  # of a session: no rewind goes below this
    omitted: int = 0  # of a session: tokens that its target cut out, which an emulation needs
    # Only for a model with recurrent state:
    begins_from: int | None = None  # the lane of the snapshot that its first step copies
    wanted_snapshots: list[int] = field(default_factory=list)  # after how many tokens
    snapshots: list[Snapshot] = field(default_factory=list)  # not yet in the prefix cache

    @property
    def lent(self) -> bool:
        """Whether it is a session's, so that its samples are only drafts."""
        return self.settled is not None

    @property
    def page_counts(self) -> tuple[int, ...]:
        return len(self.pages), *map(len, self.sliding)

    @property
    def room(self) -> int:
        """How many tokens it has pages for, in every group."""
        return PAGE * len(self.sliding[0] if self.sliding else self.pages)

    @property
    def behind(self) -> int:
        """Tokens with no KV yet: 1 when decoding, more in a prefill."""
        return len(self.tokens) - self.computed


class Row(NamedTuple):
    """One sequence's part in a step: `size` tokens from `start`, drafts included."""

    sequence: Sequence
    start: int
    size: int
    sampled: int  # how many of the last tokens need a sample
    drafts: list[int] | None = None
    snapshot: Snapshot | None = None

    @property
    def settled(self) -> int:
        """How many of its sequence's first tokens can never be taken back, once it has run."""
        end, limit = self.start + self.size, self.sequence.settled
        return end if limit is None else min(end, limit)
