"""The sizes and weights of a model, as the operations take them."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Dimensions:
    layers: int
    hidden: int
    inner: int  # the width of the MLP
    heads: int
    kv_heads: int
    head: int  # the width of one attention head
    vocab: int
    window: int  # the most tokens that a sequence may have
    epsilon: float  # of the RMS norms


@dataclass(slots=True)
class Linear:
    weight: Tensor
    bias: Tensor | None = None


@dataclass(slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None  # a row for each query head, then each key head
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
    sliding_window: int  # 0 when attention sees everything
