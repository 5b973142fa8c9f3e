"""Small random models that have no family, and so run through transformers' code."""

from functools import cache

from tests.support.models import random_model

_WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [9.0] * 4}
_LLAMA4_SCALING = {
    "rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "llama_4_scaling_beta": 0.5,
    "original_max_position_embeddings": 32,
}  # fmt: skip
_LATENT = {
    "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16, "v_head_dim": 16, "first_k_dense_replace": 1, "n_routed_experts": 4,
    "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 32,
}  # fmt: skip
# By `model_type`. Each has something that the others lack.
DECODERS = {
    "smollm3": {"no_rope_layers": [1, 0], "tie_word_embeddings": True},
    "phi": {"partial_rotary_factor": 0.5},  # parallel layers, and a head with a bias
    "phi3": {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 160},
    "olmo2": {},
    "granite": {"attention_multiplier": 0.2, "logits_scaling": 0.5, "embedding_multiplier": 2.0},
    "mixtral": {"num_local_experts": 4, "sliding_window": 20},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma2": _WINDOWED | {
        "head_dim": 16, "query_pre_attn_scalar": 12, "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 5.0, "attn_implementation": "eager",
    },
    "cohere2": _WINDOWED | {"logit_scale": 0.5},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.25},
    "starcoder2": {"sliding_window": 20},
    "ministral3": {"head_dim": 16, "rope_parameters": _LLAMA4_SCALING},
    "deepseek_v3": _LATENT,  # its values are narrower than its keys
    "llama": {"hidden_act": "gelu"},  # which its family lacks
}  # fmt: skip


@cache
def decoder_of(kind):
    return random_model(kind, pad_token_id=None, **DECODERS[kind])
