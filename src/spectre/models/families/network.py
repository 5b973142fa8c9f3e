"""What the engine asks of a family: a forward pass, and what a sequence must keep between steps."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor
from transformers import PreTrainedConfig

from spectre.kernels import Memory, Ops
from spectre.kernels.layout import Batch
from spectre.kernels.weights import DeltaHeads, Dimensions, Heads, Linear
from spectre.models.weights import Weights


@dataclass
class Needs:
    """A family's layers note here what they keep, and each is told where its own is."""

    config: PreTrainedConfig  # of the layers that are being loaded
    caches: list[Heads] = field(default_factory=list)
    rotaries: list[tuple[PreTrainedConfig, str | None, int]] = field(default_factory=list)
    states: list[DeltaHeads] = field(default_factory=list)

    def cache(self, heads: Heads) -> int:
        self.caches.append(heads)
        return len(self.caches) - 1

    def rotary(self, heads: Heads, layer_type: str | None) -> int:
        """`layer_type` is for a config that has rope parameters for each type of layer."""
        for index, (config, *rest) in enumerate(self.rotaries):
            if config is self.config and rest == [layer_type, heads.rotated]:
                return index
        self.rotaries.append((self.config, layer_type, heads.rotated))
        return len(self.rotaries) - 1

    def state(self, heads: DeltaHeads) -> int:
        self.states.append(heads)
        return len(self.states) - 1


class Step:
    """One pass: a prefill, decoding and verifying are all the same to a family."""

    def __init__(self, ops: Ops, batch: Batch, memory: Memory) -> None:
        self.ops, self.batch, self.memory = ops, batch, memory
        self.attend = ops.attention(batch, memory)

    @cached_property
    def tokens(self) -> Tensor:
        return self.memory.tables.tokens[self.batch.lane, self.batch.slot]

    @cached_property
    def real(self) -> Tensor:
        """For each token, whether it is more than padding."""
        return self.batch.lane != self.memory.tables.padding_lane

    def tap(self, layer: int, x: Tensor) -> None:
        """Keeps that layer's input, if a draft head reads it."""
        if head := self.memory.head:
            places = head.tapped[: len(x)].unflatten(1, (len(head.layers), -1))
            for index, wanted in enumerate(head.layers):
                if wanted == layer:
                    places[:, index] = x


class Network(ABC):
    embedding: Tensor
    norm: Tensor  # before the head
    head: Linear
    logit_cap: float | None = None  # logits are squashed to within this of zero
    takes_fp8 = True  # whether its matrices can stay in FP8
    fits_graphs = True  # whether a CUDA graph can record its passes

    @staticmethod
    @abstractmethod
    def dimensions(config: PreTrainedConfig) -> Dimensions: ...

    @abstractmethod
    def __init__(self, config: PreTrainedConfig, weights: Weights, needs: Needs) -> None: ...

    @abstractmethod
    def forward(self, step: Step) -> Tensor:
        """A row for each token, before the last norm. It taps each layer's input."""

    def logits(self, ops: Ops, x: Tensor, head: Linear) -> Tensor:
        """`head` is its own, or a cheaper one for drafts."""
        logits = ops.norm_linear(x, self.norm, head)
        if cap := self.logit_cap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits
