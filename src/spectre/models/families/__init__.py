"""One file for each family of models, and the table that says which runs a checkpoint.

This file imports no torch, so that a checkpoint can be refused at once.
"""

from typing import NamedTuple


class Family(NamedTuple):
    network: str  # a module of this package, and its class
    saved_as: str  # how the names of its classes in transformers begin
    activation: tuple[str, ...] = ("silu", "swish")
    rotates_in_part: bool = False


_GELU = ("gelu_pytorch_tanh",)
# By the `model_type` of the decoder's config.
FAMILIES = {
    "llama": Family("llama:Llama", "Llama"),
    "mistral": Family("llama:Llama", "Mistral"),
    # transformers reads a `mistral` config that has `layer_types` as one of these.
    "ministral": Family("llama:Llama", "Ministral"),
    "qwen2": Family("llama:Llama", "Qwen2"),
    "qwen3": Family("llama:Llama", "Qwen3"),
    "qwen3_moe": Family("llama:Llama", "Qwen3Moe"),
    "qwen3_5_text": Family("qwen3_5:Qwen35", "Qwen3_5", rotates_in_part=True),
    "qwen3_5_moe_text": Family("qwen3_5:Qwen35", "Qwen3_5Moe", rotates_in_part=True),
    "gemma3_text": Family("gemma3:Gemma3", "Gemma3", _GELU),
    "gemma4_text": Family("gemma4:Gemma4", "Gemma4", _GELU),
    "gemma4_unified_text": Family("gemma4:Gemma4", "Gemma4Unified", _GELU),
}
