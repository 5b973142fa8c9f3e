"""The sizes and weights of a model, as the operations take them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_LARGEST = torch.finfo(FP8).max
SCALE_BLOCK = 128  # the side of a square of weights that shares a scale


@dataclass(frozen=True)
class Heads:
    """The form of one layer's attention.

    A token's input is its queries, then its keys, then its values.
    """

    queries: int
    kv: int
    width: int
    rotated: int  # how many of a head's first values are rotated by position
    scale: float  # of the scores
    sliding_window: int = 0  # 0 when attention sees everything
    gated: bool = False  # each query is followed by a gate for its output
    normed_values: bool = False
    stores: bool = True  # if not, the input is only queries, and an earlier layer stored the KV
    softcap: float = 0.0  # scores are squashed to within this of zero, unless it is 0

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.queries // self.kv

    @property
    def query_stride(self) -> int:
        return self.width * (2 if self.gated else 1)

    @property
    def inputs(self) -> int:
        return self.queries * self.query_stride + 2 * self.kv * self.width * self.stores


@dataclass(frozen=True)
class DeltaHeads:
    """The form of a gated delta net. A token's input is its queries, keys, values and gates."""

    keys: int  # there are as many query heads
    values: int
    key_width: int
    value_width: int
    taps: int  # how many tokens its convolution spans

    @property
    def convolved(self) -> int:
        """The width of a token's queries, keys and values."""
        return 2 * self.keys * self.key_width + self.outputs

    @property
    def outputs(self) -> int:
        return self.values * self.value_width


@dataclass(frozen=True)
class Dimensions:
    hidden: int
    inner: int  # the most MLP values that a layer has for one token
    heads: tuple[Heads, ...]  # for each layer that has attention
    vocab: int
    window: int  # the most tokens that a sequence may have
    epsilon: float  # of the RMS norms
    gelu: bool = False  # the MLPs' activation; otherwise it is SiLU
    experts: int = 0  # how many of a layer's experts one token goes to


@dataclass(slots=True)
class Linear:
    weight: Tensor
    bias: Tensor | None = None
    panel: int = 0  # in the layout of the C kernels, how many rows are interleaved

    def part(self, index: int, count: int) -> "Linear":
        """One of the `count` matrices that it holds, one under another."""
        return replace(self, weight=self.weight.unflatten(0, (count, -1))[index])


@dataclass(slots=True, kw_only=True)
class Fp8Linear(Linear):
    """Each true weight is the stored one times its scale."""

    scales: Tensor  # float32: a column with one for each row, or one for each square block
    blocked: bool

    @classmethod
    def narrowed(cls, linear: Linear) -> "Fp8Linear":
        lowest, highest = linear.weight.aminmax(dim=1, keepdim=True)
        scales = torch.maximum(-lowest, highest).float().clamp(min=1e-12) / FP8_LARGEST
        weight = torch.empty_like(linear.weight, dtype=FP8)
        # In parts, because a float32 copy of all of a layer's experts can take many gigabytes.
        for to, rows, own in zip(
            *(t.split(8192) for t in (weight, linear.weight, scales)), strict=True
        ):
            to.copy_((rows / own).clamp_(-FP8_LARGEST, FP8_LARGEST))
        return cls(weight, linear.bias, scales=scales, blocked=False)

    def part(self, index: int, count: int) -> "Fp8Linear":
        weight, scales = (
            each.unflatten(0, (count, -1))[index] for each in (self.weight, self.scales)
        )
        return replace(self, weight=weight, scales=scales)

    def widened(self) -> Tensor:
        """The true weights, in float32."""
        (rows, columns), scales = self.weight.shape, self.scales
        if self.blocked:
            scales = scales.repeat_interleave(SCALE_BLOCK, 0)[:rows]
            scales = scales.repeat_interleave(SCALE_BLOCK, 1)[:, :columns]
        return self.weight.float() * scales


@dataclass(slots=True)
class Mlp:
    gate_up: Linear
    down: Linear


@dataclass(slots=True)
class Experts:
    """MLPs of one size, whose weights are stored one under another."""

    count: int
    chosen: int  # for each token
    renormalized: bool  # whether the chosen experts' shares are scaled to add up to 1
    gate_up: Linear
    down: Linear
    gains: Tensor | None = None  # a factor for each expert's share


@dataclass(slots=True)
class Attention:
    heads: Heads
    qk_norm: Tensor | None  # a row for each query head, then each key head
    cache: int  # which of `Memory.caches`
    rotary: int  # which of `Memory.rotaries`


@dataclass(slots=True)
class DeltaNet:
    """All of its own weights are in float32."""

    heads: DeltaHeads
    convolution: Tensor  # [tap, channel], with the oldest token's tap first
    decay_rate: Tensor  # for each value head
    decay_bias: Tensor
    norm: Tensor
    state: int  # which layer of `Memory.states`
