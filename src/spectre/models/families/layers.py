"""Parts that several families share, under the names that their checkpoints share."""

from typing import NamedTuple

import torch
from torch import Tensor

from spectre.kernels.weights import Attention, Experts, Heads, Linear, Mlp
from spectre.models.families.network import Step
from spectre.models.weights import Weights


class SelfAttention(NamedTuple):
    qkv: Linear
    attention: Attention
    out: Linear

    def mixed(self, step: Step, x: Tensor, norm: Tensor) -> Tensor:
        """The heads' outputs, which `out` has yet to multiply."""
        return step.attend(step.ops.norm_linear(x, norm, self.qkv), self.attention)


def load_attention(
    weights: Weights,
    name: str,
    attention: Attention,
    hidden: int,
    *,
    inputs: int | None = None,  # if they are not as wide as its outputs
    qkv_bias: bool = False,
    out_bias: bool = False,
    values_from: str = "v_proj",
) -> SelfAttention:
    heads = attention.heads
    rows = [(f"{name}.q_proj", heads.queries * heads.query_stride)]
    if heads.stores:
        rows += [(f"{name}.{part}", heads.kv * heads.width) for part in ("k_proj", values_from)]
    qkv = weights.linear(rows, inputs or hidden, bias=qkv_bias)
    out = weights.linear([(f"{name}.o_proj", hidden)], heads.queries * heads.width, bias=out_bias)
    return SelfAttention(qkv, attention, out)


def load_qk_norm(weights: Weights, name: str, heads: Heads, *, from_one: bool = False) -> Tensor:
    """The checkpoint has one norm for all query heads and one for all key heads.

    Each is repeated for every head, so that the kernels need not tell the two kinds apart.
    """
    counts = {"q_norm": heads.queries} | ({"k_norm": heads.kv} if heads.stores else {})
    norms = (weights.norm(f"{name}.{part}", heads.width, from_one=from_one) for part in counts)
    return torch.cat([norm.expand(n, -1) for norm, n in zip(norms, counts.values(), strict=True)])


def load_mlp(weights: Weights, name: str, hidden: int, inner: int, *, bias: bool = False) -> Mlp:
    gate_up = [(f"{name}.gate_proj", inner), (f"{name}.up_proj", inner)]
    return Mlp(
        weights.linear(gate_up, hidden, bias=bias),
        weights.linear([(f"{name}.down_proj", hidden)], inner, bias=bias),
    )


class Mixture(NamedTuple):
    """Qwen's mixture of experts. A `shared` expert takes every token, behind a gate of its own."""

    router: Linear  # a row for each expert, and then any for the shared expert's gate
    experts: Experts
    shared: Mlp | None = None

    def added_to(self, step: Step, x: Tensor, norm: Tensor) -> Tensor:
        ops, count = step.ops, self.experts.count
        inputs = ops.norm(x, norm)
        scores = ops.linear(inputs, self.router)
        if self.shared:
            x.addcmul_(ops.mlp(x, norm, self.shared), scores[:, count : count + 1].sigmoid())
        return ops.add_experts(x, inputs, scores[:, :count], self.experts, step.real)


def feed_forward(step: Step, x: Tensor, norm: Tensor, mlp: Mlp | Mixture) -> Tensor:
    return step.ops.add_mlp(x, norm, mlp) if isinstance(mlp, Mlp) else mlp.added_to(step, x, norm)
