"""The sizes of real models, as their makers' configs give them."""

from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from spectre.models.families import FAMILIES

# After a shape's name, this makes a checkpoint in FP8 with 128×128 blocks, as Qwen publishes them.
FP8_SUFFIX = "-FP8"
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def _sizes(layers: int, hidden: int, inner: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


_QWEN3 = {"model_type": "qwen3", "vocab_size": 151_936, "head_dim": 128}
_QWEN3_5 = {"model_type": "qwen3_5_text", "vocab_size": 248_320}
_EXPERTS = {"num_experts_per_tok": 8, "norm_topk_prob": True}
_GEMMA3 = {"model_type": "gemma3_text", "vocab_size": 262_208, "head_dim": 128}
_GEMMA4 = {"model_type": "gemma4_text", "vocab_size": 262_144, "hidden_size_per_layer_input": 0}
_GEMMA4 |= {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 4,
    "final_logit_softcapping": 30.0,
}
_SHAPES = {
    "32B": _QWEN3 | _sizes(64, 5120, 25600, 64, 8),
    "8B": _QWEN3 | _sizes(36, 4096, 12288, 32, 8),
    "1.7B": _QWEN3 | _sizes(28, 2048, 6144, 16, 8),
    "0.6B": _QWEN3 | _sizes(28, 1024, 3072, 16, 8),
    "llama-8B": {"model_type": "llama", "vocab_size": 128_256} | _sizes(32, 4096, 14336, 32, 8),
    "30B-A3B": _QWEN3 | _sizes(48, 2048, 6144, 32, 4) | _EXPERTS
    | {"model_type": "qwen3_moe", "num_experts": 128, "moe_intermediate_size": 768},
    "3.5-27B": _QWEN3_5 | _sizes(64, 5120, 17408, 24, 4) | {"linear_num_value_heads": 48},
    "3.5-0.8B": _QWEN3_5 | _sizes(24, 1024, 3584, 8, 2) | {"linear_num_value_heads": 16},
    "3.5-35B-A3B": _QWEN3_5 | _sizes(40, 2048, 0, 16, 2) | _EXPERTS
    | {"model_type": "qwen3_5_moe_text", "num_experts": 256, "moe_intermediate_size": 512},
    "gemma3-27B": _GEMMA3 | _sizes(62, 5376, 21504, 32, 16)
    | {"sliding_window": 1024, "query_pre_attn_scalar": 168},
    "gemma4-31B": _GEMMA4 | _sizes(60, 5376, 21504, 32, 16) | {"sliding_window": 1024},
}  # fmt: skip
# These are for trying a script on a CPU. Each has every kind of layer that its family has.
_SMALL = _sizes(2, 256, 128, 4, 2)
_WINDOWED = _SMALL | {"layer_types": ["sliding_attention", "full_attention"]}
_SHAPES |= {
    "tiny": _QWEN3 | _sizes(1, 256, 64, 8, 8),
    "tiny-llama": _SHAPES["llama-8B"] | _SMALL,
    "tiny-experts": _SHAPES["30B-A3B"] | _SMALL | {"num_experts": 16, "moe_intermediate_size": 128},
    "tiny-3.5": _SHAPES["3.5-27B"] | _SMALL
    | {"layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "tiny-gemma3": _SHAPES["gemma3-27B"] | _WINDOWED,
    "tiny-gemma4": _SHAPES["gemma4-31B"] | _WINDOWED | {"num_global_key_value_heads": 1},
}  # fmt: skip
SHAPES = [name + suffix for suffix in ("", FP8_SUFFIX) for name in _SHAPES]


def config_of(shape: str, **changes: Any) -> PreTrainedConfig:
    common = {"max_position_embeddings": 40_960, "tie_word_embeddings": False, "dtype": "bfloat16"}
    config = AutoConfig.for_model(**_SHAPES[shape.removesuffix(FP8_SUFFIX)] | common | changes)
    config.architectures = [FAMILIES[config.model_type].saved_as + "ForCausalLM"]
    if shape.endswith(FP8_SUFFIX):
        config.quantization_config = _FP8
    return config
