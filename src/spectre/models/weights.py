"""Turns a config and a stream of named tensors into the decoder's fused weights."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from spectre.errors import SetupError
from spectre.kernels.weights import Dimensions, Layer, Linear

log = logging.getLogger(__name__)

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def _window(config: PreTrainedConfig) -> int:
    stated: int = config.max_position_embeddings
    rope = config.rope_parameters
    factor = rope.get("factor") or 1
    if rope["rope_type"] in ("linear", "dynamic"):
        # With these, the config states the length that the model was trained on, as vLLM reads it.
        return int(stated * factor)
    if rope["rope_type"] == "yarn":
        # Some configs state the scaled length, and others the trained one.
        trained = rope.get("original_max_position_embeddings") or stated
        return max(stated, int(trained * factor))
    return stated


def dimensions_of(config: PreTrainedConfig) -> Dimensions:
    heads = config.num_attention_heads
    return Dimensions(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        inner=config.intermediate_size,
        heads=heads,
        kv_heads=config.num_key_value_heads or heads,
        head=getattr(config, "head_dim", None) or config.hidden_size // heads,
        vocab=config.vocab_size,
        window=_window(config),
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
    embedding = allocator.stacked({EMBEDDING: size.vocab}, size.hidden)
    layers = [_layer(config, size, index, allocator) for index in range(size.layers)]
    norm = allocator.stacked({"model.norm.weight": size.hidden})
    tied, places = config.tie_word_embeddings, allocator.places
    head = embedding if tied else allocator.stacked({HEAD: size.vocab}, size.hidden)
    missing, ignored = dict.fromkeys(places), []
    for stored_name, tensor in tensors:
        name = _full_name(stored_name)
        if name == HEAD and HEAD not in places:
            # As in transformers, a head that was stored is used even if the config ties it.
            head = allocator.stacked({HEAD: size.vocab}, size.hidden)
        if name in places:
            _fill(places[name], tensor, name)
            missing.pop(name, None)
        elif name.endswith("inv_freq"):
            continue  # older releases of transformers stored what `rotary_table` works out
        elif name.startswith("model.layers.") and name.endswith((".weight", ".bias")):
            # The config is not these weights' own, so the answers would be wrong.
            raise SetupError(f"The checkpoint has a tensor that its config has no use for: {name}")
        else:
            ignored.append(stored_name)
    if tied and EMBEDDING in missing and head is not embedding:
        embedding = head  # either of two tied tensors may be the one that was saved
        del missing[EMBEDDING]
    if missing:
        raise SetupError(f"The checkpoint lacks {next(iter(missing))}")
    if ignored:
        log.warning(
            "Ignoring %d tensors that are not weights, such as %s", len(ignored), ignored[0]
        )
    return Weights(embedding, layers, norm, Linear(head))


def _full_name(name: str) -> str:
    """A decoder that was saved without its head has no "model." before its tensors' names."""
    return f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name


def _fill(place: Tensor, tensor: Tensor, name: str) -> None:
    for_every_head = name.endswith(("q_norm.weight", "k_norm.weight"))
    expected = place.shape[1:] if for_every_head else place.shape
    if tensor.shape != expected:
        raise SetupError(f"{name} has shape {list(tensor.shape)}; the config says {list(expected)}")
    place.copy_(tensor)
    narrowed = place.dtype is torch.float16 and tensor.dtype is not torch.float16
    if narrowed and _reaches_infinity(place) and not _reaches_infinity(tensor):
        raise SetupError(
            f"{name} holds {float(tensor.abs().max()):g}, which is too large for float16. "
            "Pass --dtype bfloat16 or --dtype float32"
        )


def _reaches_infinity(tensor: Tensor) -> bool:
    return any(math.isinf(extreme) for extreme in tensor.aminmax())


def rotary_table(config: PreTrainedConfig, positions: int, device: torch.device) -> Tensor:
    """[position, cos or sin, half of a head], in float32."""
    head, rope = dimensions_of(config).head, config.rope_parameters
    position = torch.arange(positions, device=device)[:, None]
    exponents, scale = torch.arange(0, head, 2) / head, 1.0
    if rope["rope_type"] in ("default", "dynamic"):
        frequencies = (1.0 / rope["rope_theta"] ** exponents).to(device)
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        frequencies = frequencies.to(device)
    if rope["rope_type"] == "dynamic":
        # Past the trained length, the base grows with the text. Each position gets the base of a
        # text that ends there, as when transformers decodes a token at a time. So a token's keys
        # do not depend on how a prompt was chunked, or on the drafts beside it.
        excess = ((position + 1) / config.max_position_embeddings - 1).clamp(min=0)
        growth = (1 + (rope.get("factor") or 1) * excess) ** (head / (head - 2))
        frequencies = frequencies / growth ** exponents.to(device)
    angles = position * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1) * scale
