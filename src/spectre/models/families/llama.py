"""Llama, and the families that differ from it only in details: Mistral, Qwen2 and Qwen3."""

from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig

from spectre.kernels.weights import Attention, Dimensions, Experts, Heads, Mlp
from spectre.models.families import layers
from spectre.models.families.layers import Mixture, SelfAttention
from spectre.models.families.network import Needs, Network, Step
from spectre.models.families.rotary import window_of
from spectre.models.weights import Weights


class Layer(NamedTuple):
    attention_norm: Tensor
    attention: SelfAttention
    mlp_norm: Tensor
    mlp: Mlp | Mixture


class Llama(Network):
    @staticmethod
    def dimensions(config: PreTrainedConfig) -> Dimensions:
        inner, experts = config.intermediate_size, 0
        if config.model_type == "qwen3_moe":
            experts = config.num_experts_per_tok
            inner = max(inner, experts * config.moe_intermediate_size)
        heads = tuple(_heads(config, index) for index in range(config.num_hidden_layers))
        limits = config.vocab_size, window_of(config), config.rms_norm_eps
        return Dimensions(config.hidden_size, inner, heads, *limits, experts=experts)

    def __init__(self, config: PreTrainedConfig, weights: Weights, needs: Needs) -> None:
        hidden, self.layers = config.hidden_size, []
        for index in range(config.num_hidden_layers):
            name = f"model.layers.{index}"
            layer = Layer(
                weights.norm(f"{name}.input_layernorm", hidden),
                _attention(config, weights, f"{name}.self_attn", _heads(config, index), needs),
                weights.norm(f"{name}.post_attention_layernorm", hidden),
                _mlp(config, weights, f"{name}.mlp", index),
            )
            self.layers.append(layer)
        self.norm = weights.norm("model.norm", hidden)
        tied = config.tie_word_embeddings
        self.embedding, self.head = weights.ends(config.vocab_size, hidden, tied=tied)

    def forward(self, step: Step) -> Tensor:
        x = self.embedding.index_select(0, step.tokens)
        for index, (attention_norm, attention, mlp_norm, mlp) in enumerate(self.layers):
            step.tap(index, x)
            x = step.ops.add_linear(x, attention.mixed(step, x, attention_norm), attention.out)
            x = layers.feed_forward(step, x, mlp_norm, mlp)
        return x


def _heads(config: PreTrainedConfig, index: int) -> Heads:
    queries = config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // queries
    slides = config.model_type in ("mistral", "qwen3_moe") or (
        config.model_type != "llama" and config.layer_types[index] == "sliding_attention"
    )
    window = (config.sliding_window or 0) if slides else 0
    return Heads(queries, config.num_key_value_heads or queries, width, width, width**-0.5, window)


def _attention(
    config: PreTrainedConfig, weights: Weights, name: str, heads: Heads, needs: Needs
) -> SelfAttention:
    family = config.model_type
    qk_norm = layers.load_qk_norm(weights, name, heads) if family.startswith("qwen3") else None
    attention = Attention(heads, qk_norm, needs.cache(heads), needs.rotary(heads, None))
    biased = family not in ("mistral", "ministral", "qwen2") and config.attention_bias
    return layers.load_attention(
        weights,
        name,
        attention,
        config.hidden_size,
        qkv_bias=biased or family == "qwen2",
        out_bias=biased,
    )


def _mlp(config: PreTrainedConfig, weights: Weights, name: str, index: int) -> Mlp | Mixture:
    hidden = config.hidden_size
    if (
        config.model_type == "qwen3_moe"
        and (count := config.num_experts)
        and index not in config.mlp_only_layers
        and (index + 1) % config.decoder_sparse_step == 0
    ):
        router = weights.linear([(f"{name}.gate", count)], hidden, exact=True)
        matrices = weights.experts(f"{name}.experts", count, hidden, config.moe_intermediate_size)
        chosen = config.num_experts_per_tok
        return Mixture(router, Experts(count, chosen, config.norm_topk_prob, *matrices))
    biased = config.model_type == "llama" and config.mlp_bias
    return layers.load_mlp(weights, name, hidden, config.intermediate_size, bias=biased)
