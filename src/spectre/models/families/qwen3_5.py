"""Qwen3.5, dense or with experts. Most layers have a gated delta net in place of attention."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from spectre.kernels.weights import (
    Attention,
    DeltaHeads,
    DeltaNet,
    Dimensions,
    Experts,
    Heads,
    Linear,
    Mlp,
)
from spectre.models.families import layers
from spectre.models.families.layers import Mixture, SelfAttention
from spectre.models.families.network import Needs, Network, Step
from spectre.models.families.rotary import window_of
from spectre.models.weights import Weights

# The libraries multiply fastest by a matrix whose rows are a multiple of this many.
ROW_ALIGNMENT = 8


class Recurrence(NamedTuple):
    inputs: Linear
    rates: Linear | None  # if None, they are the last rows of `inputs`
    net: DeltaNet
    out: Linear

    def mixed(self, step: Step, x: Tensor, norm: Tensor) -> Tensor:
        ops, heads, states = step.ops, self.net.heads, step.memory.states
        assert states is not None
        inputs = ops.norm_linear(x, norm, self.inputs)
        width = heads.convolved + heads.outputs
        rates = ops.norm_linear(x, norm, self.rates) if self.rates else inputs[:, width:]
        return ops.delta_net(inputs[:, :width], rates, self.net, step.batch, states)


class Layer(NamedTuple):
    mixer_norm: Tensor
    mixer: SelfAttention | Recurrence
    mlp_norm: Tensor
    mlp: Mlp | Mixture


class Qwen35(Network):
    @staticmethod
    def dimensions(config: PreTrainedConfig) -> Dimensions:
        if _has_experts(config):
            experts = config.num_experts_per_tok
            inner = experts * config.moe_intermediate_size + config.shared_expert_intermediate_size
        else:
            inner, experts = config.intermediate_size, 0
        heads = (_heads(config),) * config.layer_types.count("full_attention")
        limits = config.vocab_size, window_of(config), config.rms_norm_eps
        return Dimensions(config.hidden_size, inner, heads, *limits, experts=experts)

    def __init__(self, config: PreTrainedConfig, weights: Weights, needs: Needs) -> None:
        hidden, self.layers = config.hidden_size, []
        for index, kind in enumerate(config.layer_types):
            name = f"model.layers.{index}"
            layer = Layer(
                weights.norm(f"{name}.input_layernorm", hidden, from_one=True),
                _recurrence(config, weights, f"{name}.linear_attn", needs)
                if kind == "linear_attention"
                else load_attention(config, weights, f"{name}.self_attn", needs),
                weights.norm(f"{name}.post_attention_layernorm", hidden, from_one=True),
                load_mlp(config, weights, f"{name}.mlp"),
            )
            self.layers.append(layer)
        self.norm = weights.norm("model.norm", hidden, from_one=True)
        tied = config.tie_word_embeddings
        self.embedding, self.head = weights.ends(config.vocab_size, hidden, tied=tied)

    def forward(self, step: Step) -> Tensor:
        x = self.embedding.index_select(0, step.tokens)
        for index, (mixer_norm, mixer, mlp_norm, mlp) in enumerate(self.layers):
            step.tap(index, x)
            x = step.ops.add_linear(x, mixer.mixed(step, x, mixer_norm), mixer.out)
            x = layers.feed_forward(step, x, mlp_norm, mlp)
        return x


def _has_experts(config: PreTrainedConfig) -> bool:
    return config.model_type == "qwen3_5_moe_text"


def _heads(config: PreTrainedConfig) -> Heads:
    # Images would have three positions. Text has the same one three times, so it rotates as usual.
    width = config.head_dim
    rotated = int(width * dict(config.rope_parameters or {}).get("partial_rotary_factor", 1))
    queries, kv = config.num_attention_heads, config.num_key_value_heads
    return Heads(queries, kv, width, rotated, width**-0.5, gated=True)


def load_attention(
    config: PreTrainedConfig, weights: Weights, name: str, needs: Needs
) -> SelfAttention:
    heads, biased = _heads(config), config.attention_bias
    qk_norm = layers.load_qk_norm(weights, name, heads, from_one=True)
    attention = Attention(heads, qk_norm, needs.cache(heads), needs.rotary(heads, None))
    return layers.load_attention(
        weights, name, attention, config.hidden_size, qkv_bias=biased, out_bias=biased
    )


def _recurrence(config: PreTrainedConfig, weights: Weights, name: str, needs: Needs) -> Recurrence:
    heads = DeltaHeads(
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
    )

    def exact(part: str, *shape: int) -> Tensor:
        return weights.tensor(f"{name}.{part}", *shape, dtype=torch.float32)

    net = DeltaNet(
        heads,
        convolution=exact("conv1d.weight", heads.convolved, 1, heads.taps)[:, 0].T.contiguous(),
        decay_rate=exact("A_log", heads.values).exp(),
        decay_bias=exact("dt_bias", heads.values),
        norm=weights.norm(f"{name}.norm", heads.value_width),
        state=needs.state(heads),
    )
    hidden = config.hidden_size
    rows = [(f"{name}.in_proj_qkv", heads.convolved), (f"{name}.in_proj_z", heads.outputs)]
    rate_rows = [(f"{name}.in_proj_b", heads.values), (f"{name}.in_proj_a", heads.values)]
    if weights.will_be_fp8(rows[0][0]):  # an error in a rate would last, so those keep 16 bits
        inputs, rates = weights.linear(rows, hidden), weights.linear(rate_rows, hidden, exact=True)
    else:
        inputs, rates = weights.linear(rows + rate_rows, hidden), None
    out = weights.linear([(f"{name}.out_proj", hidden)], heads.outputs)
    return Recurrence(inputs, rates, net, out)


def load_mlp(config: PreTrainedConfig, weights: Weights, name: str) -> Mlp | Mixture:
    hidden = config.hidden_size
    if not _has_experts(config):
        return layers.load_mlp(weights, name, hidden, config.intermediate_size)
    count, shared_inner = config.num_experts, config.shared_expert_intermediate_size
    rows = [(f"{name}.gate", count), *[(f"{name}.shared_expert_gate", 1)] * ROW_ALIGNMENT]
    matrices = weights.experts(f"{name}.experts", count, hidden, config.moe_intermediate_size)
    return Mixture(
        weights.linear(rows, hidden, exact=True),
        Experts(count, config.num_experts_per_tok, True, *matrices),
        layers.load_mlp(weights, f"{name}.shared_expert", hidden, shared_inner),
    )
