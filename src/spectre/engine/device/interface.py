"""What an engine needs of whatever runs its steps: a `Runner`, or the planner's stand-in."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from spectre.engine.sequence import NO_DECODES, Decodes, Row, Samples


class Capacity(NamedTuple):
    window: int
    pages: int
    lanes: int
    step_tokens: int
    step_samples: int  # most tokens of a step's decodes and draft rows, which each need logits
    recent: int = 0  # places in the ring of a lane's recurrent state; 0 if the model has none


class Hooks(Protocol):
    """Both calls run on the step's stream, so what they copy out is there when it is done."""

    waits: bool  # whether they depend on the verdict of a step that is still under way

    def adjust(self, logits: Tensor) -> Tensor:
        """Changes the logits, one row for each sample, before they are sampled."""

    def observe(
        self, hidden: Tensor, tokens: Tensor | None, logits_of: Callable[[Tensor], Tensor]
    ) -> None:
        """`hidden` has a row for each token of the step, and `tokens` are its samples, if any."""


class Launched(Protocol):
    def done(self) -> bool: ...


class Unsampled(NamedTuple):
    """A step whose forward pass is queued, and whose hooks wait for the verdict before it."""

    sample: Callable[[], Launched]  # to be called after that verdict, and before another launch

    def done(self) -> bool:
        return False


class Device(Protocol):
    capacity: Capacity
    vocab_size: int
    overlaps: bool  # whether `launch` leaves the host free, so that a second step can be queued

    def launch(
        self,
        rows: list[Row],
        hooks: Hooks | None = None,
        steps: int = 1,
        decodes: Decodes = NO_DECODES,
    ) -> Launched:
        """Starts a step. With more `steps`, each takes the last one's samples as its tokens."""

    def rehearse(self, decodes: Decodes) -> None:
        """Does the host's part of launching these rows, and launches nothing."""

    def collect(self, ticket: Any) -> tuple[Samples, float]:
        """The samples, and the seconds that the device took."""
