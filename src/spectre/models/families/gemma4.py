"""Gemma 4. It has Gemma 3's outline, and wider heads in the layers that see everything.

The small sizes give each layer an embedding of its own, and their last layers use the KV of
earlier ones. One size has experts beside each MLP.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from spectre.kernels.weights import Attention, Dimensions, Experts, Heads, Linear, Mlp
from spectre.models.families import layers
from spectre.models.families.gemma3 import Norms, embedding_scale
from spectre.models.families.layers import SelfAttention
from spectre.models.families.network import Needs, Network, Step
from spectre.models.weights import Weights


class BesideMlp(NamedTuple):
    """Experts, whose output and the MLP's are each normed and then added."""

    router_norm: Tensor
    router: Linear
    before: Tensor
    experts: Experts
    after_mlp: Tensor
    after: Tensor

    def joined(self, step: Step, x: Tensor, from_mlp: Tensor) -> Tensor:
        ops = step.ops
        scores, inputs = ops.norm_linear(x, self.router_norm, self.router), ops.norm(x, self.before)
        own = ops.add_experts(torch.zeros_like(x), inputs, scores, self.experts, step.real)
        return ops.add_norm(ops.norm(from_mlp, self.after_mlp), own, self.after)


class LayerInput(NamedTuple):
    """Adds a layer's own embedding of the token, behind a gate."""

    gate: Linear
    out: Linear
    norm: Tensor


class LayerEmbeddings(NamedTuple):
    table: Tensor
    scale: float
    projection: Linear  # of the usual embedding
    norm: Tensor

    def of(self, step: Step, x: Tensor) -> Tensor:
        """[token, layer, value]."""
        projected = step.ops.linear(x, self.projection).mul_(x.shape[1] ** -0.5)
        projected = projected.unflatten(1, (-1, len(self.norm)))
        own = self.table.index_select(0, step.tokens).mul_(self.scale).view_as(projected)
        return step.ops.add_norm(own, projected, self.norm, 0.5**0.5)


class Layer(NamedTuple):
    norms: Norms
    attention: SelfAttention
    mlp: Mlp
    beside: BesideMlp | None
    own_input: LayerInput | None
    factor: float  # of all that leaves the layer


class Gemma4(Network):
    @staticmethod
    def dimensions(config: PreTrainedConfig) -> Dimensions:
        inner, experts = _inner(config, config.num_hidden_layers - 1), 0
        if _has_experts(config):
            experts = config.top_k_experts
            inner += experts * config.moe_intermediate_size
        heads = tuple(_heads(config, index) for index in range(config.num_hidden_layers))
        limits = config.vocab_size, config.max_position_embeddings, config.rms_norm_eps
        return Dimensions(config.hidden_size, inner, heads, *limits, gelu=True, experts=experts)

    def __init__(
        self,
        config: PreTrainedConfig,
        weights: Weights,
        needs: Needs,
        caches: dict[str, int] | None = None,
    ) -> None:
        """An assistant is given its target's `caches`."""
        hidden, own_width = config.hidden_size, getattr(config, "hidden_size_per_layer_input", 0)
        self.layers, unused = [], list[str]()
        self.caches = caches = caches or {}  # of the last layer of each type that stores KV
        for index, kind in enumerate(config.layer_types):
            name, heads = f"model.layers.{index}", _heads(config, index)
            if heads.stores:
                caches[kind] = needs.cache(heads)
            else:
                unused += [f"{name}.self_attn.k_", f"{name}.self_attn.v_"]
            qk_norm = layers.load_qk_norm(weights, f"{name}.self_attn", heads)
            attention = Attention(heads, qk_norm, caches[kind], needs.rotary(heads, kind))
            layer = Layer(
                Norms.load(weights, name, hidden, from_one=False),
                _attention(config, weights, f"{name}.self_attn", attention),
                layers.load_mlp(weights, f"{name}.mlp", hidden, _inner(config, index)),
                _experts(config, weights, name) if _has_experts(config) else None,
                _layer_input(weights, name, hidden, own_width) if own_width else None,
                float(weights.tensor(f"{name}.layer_scalar", 1)),
            )
            self.layers.append(layer)
        self._own_embeddings = _layer_embeddings(config, weights) if own_width else None
        self.norm = weights.norm("model.norm", hidden)
        tied = config.tie_word_embeddings
        self.embedding, self.head = weights.ends(config.vocab_size, hidden, tied=tied)
        self.logit_cap = config.final_logit_softcapping
        self._scale = embedding_scale(hidden, weights.dtype)
        weights.discard(*unused)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding.index_select(0, tokens).mul_(self._scale)

    def forward(self, step: Step) -> Tensor:
        return self.through_layers(step, self.embed(step.tokens))

    def through_layers(self, step: Step, x: Tensor) -> Tensor:
        ops = step.ops
        embeddings = self._own_embeddings.of(step, x) if self._own_embeddings else None
        for index, (norms, attention, mlp, beside, own_input, factor) in enumerate(self.layers):
            step.tap(index, x)
            mixed = attention.mixed(step, x, norms.before_attention)
            x = ops.add_norm(x, ops.linear(mixed, attention.out), norms.after_attention)
            update, norm = ops.mlp(x, norms.before_mlp, mlp), norms.after_mlp
            if beside:
                update = beside.joined(step, x, update)
            if own_input and embeddings is not None:
                x = ops.add_norm(x, update, norm)
                gate = F.gelu(ops.linear(x, own_input.gate), approximate="tanh")
                update = ops.linear(gate.mul_(embeddings[:, index]), own_input.out)
                norm = own_input.norm
            x = ops.add_norm(x, update, norm, factor)
        return x


def _has_experts(config: PreTrainedConfig) -> bool:
    return getattr(config, "enable_moe_block", False)


def _stores(config: PreTrainedConfig, index: int) -> bool:
    return bool(index < config.num_hidden_layers - config.num_kv_shared_layers)


def _inner(config: PreTrainedConfig, index: int) -> int:
    doubled = config.use_double_wide_mlp and not _stores(config, index)
    return int(config.intermediate_size * (2 if doubled else 1))


def _heads(config: PreTrainedConfig, index: int) -> Heads:
    own = config.per_layer_config[index]
    window = config.sliding_window if config.layer_types[index] == "sliding_attention" else 0
    sizes = config.num_attention_heads, own.num_key_value_heads, own.head_dim, own.head_dim
    return Heads(*sizes, 1.0, window, normed_values=True, stores=_stores(config, index))


def _attention(
    config: PreTrainedConfig, weights: Weights, name: str, attention: Attention
) -> SelfAttention:
    one_projection = config.attention_k_eq_v and not attention.heads.sliding_window
    return layers.load_attention(
        weights,
        name,
        attention,
        config.hidden_size,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        values_from="k_proj" if one_projection else "v_proj",
    )


def _experts(config: PreTrainedConfig, weights: Weights, name: str) -> BesideMlp:
    hidden, count = config.hidden_size, config.num_experts
    matrices = weights.experts(f"{name}.experts", count, hidden, config.moe_intermediate_size)
    gains = weights.tensor(f"{name}.router.per_expert_scale", count, dtype=torch.float32)
    return BesideMlp(
        weights.tensor(f"{name}.router.scale", hidden, dtype=torch.float32) * hidden**-0.5,
        weights.linear([(f"{name}.router.proj", count)], hidden, exact=True),
        weights.norm(f"{name}.pre_feedforward_layernorm_2", hidden),
        Experts(count, config.top_k_experts, True, *matrices, gains),
        weights.norm(f"{name}.post_feedforward_layernorm_1", hidden),
        weights.norm(f"{name}.post_feedforward_layernorm_2", hidden),
    )


def _layer_input(weights: Weights, name: str, hidden: int, width: int) -> LayerInput:
    return LayerInput(
        weights.linear([(f"{name}.per_layer_input_gate", width)], hidden, exact=True),
        weights.linear([(f"{name}.per_layer_projection", hidden)], width, exact=True),
        weights.norm(f"{name}.post_per_layer_input_norm", hidden),
    )


def _layer_embeddings(config: PreTrainedConfig, weights: Weights) -> LayerEmbeddings:
    width = config.hidden_size_per_layer_input
    total = config.num_hidden_layers * width
    return LayerEmbeddings(
        weights.tensor("model.embed_tokens_per_layer.weight", config.vocab_size, total),
        embedding_scale(width, weights.dtype),
        weights.linear(
            [("model.per_layer_model_projection", total)], config.hidden_size, exact=True
        ),
        weights.norm("model.per_layer_projection_norm", width),
    )
