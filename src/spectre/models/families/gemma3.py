"""Gemma 3. Most layers see a sliding window, and each update is normed before it is added."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from spectre.kernels.weights import Attention, Dimensions, Heads, Mlp
from spectre.models.families import layers
from spectre.models.families.layers import SelfAttention
from spectre.models.families.network import Needs, Network, Step
from spectre.models.weights import Weights


class Norms(NamedTuple):
    before_attention: Tensor
    after_attention: Tensor
    before_mlp: Tensor
    after_mlp: Tensor

    @classmethod
    def load(cls, weights: Weights, name: str, hidden: int, *, from_one: bool) -> "Norms":
        parts = "input", "post_attention", "pre_feedforward", "post_feedforward"
        return cls(
            *(weights.norm(f"{name}.{p}_layernorm", hidden, from_one=from_one) for p in parts)
        )


def embedding_scale(width: int, dtype: torch.dtype) -> float:
    """Gemma was trained with this root rounded to the weights' type."""
    return float(torch.tensor(width**0.5).to(dtype))


class Gemma3(Network):
    @staticmethod
    def dimensions(config: PreTrainedConfig) -> Dimensions:
        heads = tuple(_heads(config, kind) for kind in config.layer_types)
        # The config states the window with its rope scaling already counted.
        limits = config.vocab_size, config.max_position_embeddings, config.rms_norm_eps
        return Dimensions(config.hidden_size, config.intermediate_size, heads, *limits, gelu=True)

    def __init__(self, config: PreTrainedConfig, weights: Weights, needs: Needs) -> None:
        hidden = config.hidden_size
        self.layers: list[tuple[Norms, SelfAttention, Mlp]] = []
        for index, kind in enumerate(config.layer_types):
            name = f"model.layers.{index}"
            norms = Norms.load(weights, name, hidden, from_one=True)
            attention = _attention(config, weights, f"{name}.self_attn", kind, needs)
            mlp = layers.load_mlp(weights, f"{name}.mlp", hidden, config.intermediate_size)
            self.layers.append((norms, attention, mlp))
        self.norm = weights.norm("model.norm", hidden, from_one=True)
        tied = config.tie_word_embeddings
        self.embedding, self.head = weights.ends(config.vocab_size, hidden, tied=tied)
        self.logit_cap = config.final_logit_softcapping
        self._scale = embedding_scale(hidden, weights.dtype)

    def forward(self, step: Step) -> Tensor:
        ops, x = step.ops, self.embedding.index_select(0, step.tokens).mul_(self._scale)
        for index, (norms, attention, mlp) in enumerate(self.layers):
            step.tap(index, x)
            mixed = attention.mixed(step, x, norms.before_attention)
            x = ops.add_norm(x, ops.linear(mixed, attention.out), norms.after_attention)
            x = ops.add_norm(x, ops.mlp(x, norms.before_mlp, mlp), norms.after_mlp)
        return x


def _heads(config: PreTrainedConfig, kind: str) -> Heads:
    queries, kv, width = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    window = config.sliding_window if kind == "sliding_attention" else 0
    return Heads(queries, kv, width, width, config.query_pre_attn_scalar**-0.5, window)


def _attention(
    config: PreTrainedConfig, weights: Weights, name: str, kind: str, needs: Needs
) -> SelfAttention:
    heads, biased = _heads(config, kind), config.attention_bias
    qk_norm = layers.load_qk_norm(weights, name, heads, from_one=True)
    attention = Attention(heads, qk_norm, needs.cache(heads), needs.rotary(heads, kind))
    return layers.load_attention(
        weights, name, attention, config.hidden_size, qkv_bias=biased, out_bias=biased
    )
