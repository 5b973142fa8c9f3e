"""What an engine needs of whatever runs its steps: a `Runner`, or the planner's stand-in."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from spectre.engine.sequence import Sequence
from spectre.engine.step import Result, Step
from spectre.kernels.layout import PAGE, pages_for
from spectre.speculation.arrays import Branches, Selection


class Capacity(NamedTuple):
    window: int
    pages: int
    lanes: int
    step_tokens: int
    step_samples: int  # most tokens of a step's decodes and draft rows, which each need logits
    recent: int = 0  # places in the ring of a lane's recurrent state; 0 if the model has none
    tree_depth: int = 0  # the most drafts on a path of a tree; 0 if it verifies only chains
    groups: int = 1  # cache groups, of which all but the first slide
    kept: int = 0  # how many of a sequence's last tokens a sliding group keeps

    @property
    def tokens(self) -> int:
        """That the KV cache holds of short sequences. With sliding groups, more of long ones."""
        return (self.pages - 1) // self.groups * PAGE

    def pages_to_hold(self, tokens: int, ahead: int = 0) -> int:
        """For a sequence of so many tokens, whose sliding groups have room for `ahead` more."""
        sliding = pages_for(min(tokens, self.kept + ahead))
        return pages_for(tokens) + (self.groups - 1) * sliding


class Hooks(Protocol):
    """Both calls run on the step's stream, so what they copy out is there when it is done."""

    def adjust(self, logits: Tensor) -> Tensor:
        """Changes the logits, one row for each sample, before they are sampled."""

    def observe(
        self, hidden: Tensor, tokens: Tensor | None, logits_of: Callable[[Tensor], Tensor]
    ) -> None:
        """`hidden` has a row for each token of the step, and `tokens` are its samples, if any."""


class Ticket(Protocol):
    """A step that has been launched."""

    @property
    def decode_tokens(self) -> int:
        """The places that come before its rows, whether or not drafts fill them all."""

    def selection(self) -> Selection | None:
        """The drafts of its decodes. None until the device has chosen them."""

    def done(self) -> bool: ...


class Device(Protocol):
    """Each step is launched, resumed once its selection is known, and collected, in that order."""

    capacity: Capacity
    vocab_size: int
    overlaps: bool  # whether it leaves the host free, so that a second step can be queued
    uuid: str  # of its GPU; empty on a CPU

    @property
    def has_mailbox(self) -> bool:
        """Whether a step can be launched before its branches have come."""

    def add_pages(self, sequences: list[Sequence]) -> None:
        """Tells it of the pages that these have gained since their first step."""

    def launch(self, step: Step) -> Ticket:
        """Queues all of the step that need not wait for the host."""

    def deliver(self, ticket: Any, branches: Branches) -> None:
        """Gives a step the branches that its proposal awaits."""

    def resume(self, ticket: Any, hooks: Hooks | None) -> None:
        """Does the rest: any sampling that was held back, and on a CPU the forward pass too."""

    def collect(self, ticket: Any) -> Result: ...
