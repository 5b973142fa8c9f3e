"""Turns a config and a stream of named tensors into the decoder's fused weights."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from spectre.errors import SetupError
from spectre.kernels.weights import Dimensions, Layer, Linear


def dimensions_of(config: PreTrainedConfig) -> Dimensions:
    window, rope = config.max_position_embeddings, config.rope_parameters
    if rope["rope_type"] == "yarn":
        original = rope.get("original_max_position_embeddings") or window
        window = max(window, int(original * (rope.get("factor") or 1)))
    heads = config.num_attention_heads
    return Dimensions(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        inner=config.intermediate_size,
        heads=heads,
        kv_heads=config.num_key_value_heads or heads,
        head=getattr(config, "head_dim", None) or config.hidden_size // heads,
        vocab=config.vocab_size,
        window=window,
        epsilon=config.rms_norm_eps,
    )


@dataclass(slots=True)
class Weights:
    embedding: Tensor
    layers: list[Layer]
    norm: Tensor
    head: Linear


class _Allocator:
    """Makes empty weights, and remembers which named tensor belongs in which part of them."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self.places: dict[str, Tensor] = {}

    def stacked(self, parts: dict[str, int], *columns: int) -> Tensor:
        """One tensor that holds several, one under another. `parts` gives the rows of each."""
        whole = torch.empty(sum(parts.values()), *columns, device=self._device, dtype=self._dtype)
        self.places.update(zip(parts, whole.split(list(parts.values())), strict=True))
        return whole

    def linear(self, parts: dict[str, int], inputs: int, *, bias: bool) -> Linear:
        weight = self.stacked({f"{name}.weight": rows for name, rows in parts.items()}, inputs)
        if not bias:
            return Linear(weight)
        return Linear(weight, self.stacked({f"{name}.bias": rows for name, rows in parts.items()}))


def _sliding_window(config: PreTrainedConfig, index: int) -> int:
    if config.model_type == "llama":
        return 0
    slides = config.model_type == "mistral" or config.layer_types[index] == "sliding_attention"
    return (config.sliding_window or 0) if slides else 0


def _layer(config: PreTrainedConfig, size: Dimensions, index: int, allocator: _Allocator) -> Layer:
    prefix = f"model.layers.{index}."
    attention, mlp = prefix + "self_attn.", prefix + "mlp."
    queries, keys = size.heads * size.head, size.kv_heads * size.head
    qkv_rows = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    biased = config.model_type in ("llama", "qwen3") and config.attention_bias
    mlp_biased = config.model_type == "llama" and config.mlp_bias
    qk_norm = None
    if config.model_type == "qwen3":
        # The checkpoint has one norm for all query heads and one for all key heads. Each is
        # repeated for every head, so that the kernels need not tell the two kinds apart.
        norms = {
            attention + "q_norm.weight": size.heads,
            attention + "k_norm.weight": size.kv_heads,
        }
        qk_norm = allocator.stacked(norms, size.head)
    return Layer(
        attention_norm=allocator.stacked({prefix + "input_layernorm.weight": size.hidden}),
        qkv=allocator.linear(
            {attention + name: rows for name, rows in qkv_rows.items()},
            size.hidden,
            bias=biased or config.model_type == "qwen2",
        ),
        qk_norm=qk_norm,
        out=allocator.linear({attention + "o_proj": size.hidden}, queries, bias=biased),
        mlp_norm=allocator.stacked({prefix + "post_attention_layernorm.weight": size.hidden}),
        gate_up=allocator.linear(
            {mlp + "gate_proj": size.inner, mlp + "up_proj": size.inner},
            size.hidden,
            bias=mlp_biased,
        ),
        down=allocator.linear({mlp + "down_proj": size.hidden}, size.inner, bias=mlp_biased),
        sliding_window=_sliding_window(config, index),
    )


def load_weights(
    config: PreTrainedConfig,
    tensors: Iterable[tuple[str, Tensor]],
    device: torch.device,
    dtype: torch.dtype,
) -> Weights:
    size, allocator = dimensions_of(config), _Allocator(device, dtype)
    embedding = allocator.stacked({"model.embed_tokens.weight": size.vocab}, size.hidden)
    tied = config.tie_word_embeddings
    weights = Weights(
        embedding,
        [_layer(config, size, index, allocator) for index in range(size.layers)],
        allocator.stacked({"model.norm.weight": size.hidden}),
        Linear(embedding)
        if tied
        else allocator.linear({"lm_head": size.vocab}, size.hidden, bias=False),
    )
    for name, tensor in tensors:
        if (place := allocator.places.pop(name, None)) is not None:
            shared = name.endswith(("q_norm.weight", "k_norm.weight"))
            if tensor.shape != (expected := place.shape[1:] if shared else place.shape):
                raise SetupError(
                    f"{name} has shape {list(tensor.shape)}; the config says {list(expected)}"
                )
            place.copy_(tensor)
        elif name == "lm_head.weight":
            weights.head = Linear(tensor.to(device, dtype, copy=True))  # stored, so it is used
        elif not name.endswith("inv_freq"):
            raise SetupError(f"The checkpoint has a tensor that its config has no use for: {name}")
    if allocator.places:
        raise SetupError(f"The checkpoint lacks {next(iter(allocator.places))}")
    return weights


def rotary_table(config: PreTrainedConfig, positions: int, device: torch.device) -> Tensor:
    """[position, cos or sin, half of a head], in float32."""
    head, rope = dimensions_of(config).head, config.rope_parameters
    # Dynamic scaling begins only past the model's window, and no request gets there.
    if rope["rope_type"] in ("default", "dynamic"):
        frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, head, 2) / head), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    angles = torch.arange(positions, device=device)[:, None] * frequencies.to(device)
    return torch.stack([angles.cos(), angles.sin()], dim=1) * scale
