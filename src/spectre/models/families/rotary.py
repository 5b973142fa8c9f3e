"""Rotary position embedding: its tables, and the window that its scaling gives."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


def _parameters(config: PreTrainedConfig, layer_type: str | None) -> dict[str, Any]:
    parameters: dict[str, Any] = config.rope_parameters
    return parameters[layer_type] if layer_type else parameters


def window_of(config: PreTrainedConfig) -> int:
    """For a family whose layers all rotate alike."""
    stated: int = config.max_position_embeddings
    rope = _parameters(config, None)
    factor = rope.get("factor") or 1
    if rope["rope_type"] in ("linear", "dynamic"):
        # With these, the config states the length that the model was trained on, as vLLM reads it.
        return int(stated * factor)
    if rope["rope_type"] == "yarn":
        # Some configs state the scaled length, and others the trained one.
        trained = rope.get("original_max_position_embeddings") or stated
        return max(stated, int(trained * factor))
    return stated


def rotary_table(
    config: PreTrainedConfig,
    layer_type: str | None,
    rotated: int,
    positions: int,
    device: torch.device,
) -> Tensor:
    """[position, cos or sin, half of the `rotated` values], in float32."""
    if not rotated:
        return torch.empty(positions, 2, 0, device=device)
    rope = _parameters(config, layer_type)
    kind, factor = rope["rope_type"], rope.get("factor") or 1
    position = torch.arange(positions, device=device)[:, None]
    exponents, scale = torch.arange(0, rotated, 2) / rotated, 1.0
    frequencies = 1.0 / rope["rope_theta"] ** exponents
    if kind == "proportional":  # the slowest pairs do not turn at all
        frequencies[int(rope.get("partial_rotary_factor", 1) * rotated // 2) :] = 0
    if kind in ("linear", "proportional"):
        frequencies /= factor
    elif kind not in ("default", "dynamic"):
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    frequencies = frequencies.to(device)
    if kind == "dynamic":
        # Past the trained length, the base grows with the text. Each position gets the base of a
        # text that ends there, as when transformers decodes a token at a time. So a token's keys
        # do not depend on how a prompt was chunked, or on the drafts beside it.
        excess = ((position + 1) / config.max_position_embeddings - 1).clamp(min=0)
        growth = (1 + factor * excess) ** (rotated / (rotated - 2))
        frequencies = frequencies / growth ** exponents.to(device)
    angles = position * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1).mul_(scale)
