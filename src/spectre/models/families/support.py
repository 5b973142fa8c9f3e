"""Says from its config alone why Spectre cannot run a checkpoint, so nothing need be downloaded."""

import re
from typing import Any

from spectre.models.families import FAMILIES, Family

Json = dict[str, Any]

ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "proportional")
# The class that saved a checkpoint matters only in that it must have had the usual head, or none.
_KINDS = "ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "Model", "TextModel"
_BLOCK = [128, 128]
_MODELOPT_FP8 = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"
_DELTA_WIDTHS = 16, 32, 64, 128
_MOST_EXPERTS = 4096  # as the CUDA kernels count them
_MOST_TAPS = 8  # a ring of recurrent state has room for no more


def quantization_of(config: Json, modelopt: Json | None) -> Json | None:
    """`modelopt` is the checkpoint's hf_quant_config.json, if it has one."""
    text = config.get("text_config") or config
    stated = config.get("quantization_config") or text.get("quantization_config")
    return stated or (modelopt and {"quant_method": "modelopt", **modelopt}) or None


def problem_with(config: Json, quantized: Json | None) -> str | None:
    """The rest of a sentence that begins with the model's name.

    A model that passes, and has no family, must still pass the trial in `generic.py`.
    """
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    model_type = str(config.get("model_type"))
    saved_as = str((config.get("architectures") or [model_type])[0])
    # A model that is built around another's decoder may change that decoder's inputs or logits.
    inner = (config.get("text_config") or {}).get("model_type")
    is_own_decoder = inner in (None, f"{model_type}_text")
    if family := FAMILIES.get(model_type) or FAMILIES.get(f"{model_type}_text"):
        stem = family.saved_as
    elif model_type == "mistral3":  # its decoder is of another type, and is used as it stands
        stem = "Mistral3"
    elif is_own_decoder and (usual := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)):
        stem = re.sub(f"({'|'.join(_KINDS)})$", "", usual)
    else:
        return f"is a {saved_as}, which is not among the decoders of the installed transformers"
    # transformers goes by `model_type` alone. Early checkpoints spell Llama as LLaMA.
    names = [model_type, stem, *(stem + kind for kind in _KINDS)]
    if saved_as.lower() not in map(str.lower, names) or config.get("is_encoder_decoder"):
        return f"is a {saved_as}; Spectre runs only decoders that generate text"
    if quantized and (form := _unknown_storage(quantized)):
        return f"is quantised ({form}); Spectre runs 16-bit and FP8 weights"
    return None


def has_family(text: Json) -> bool:
    """Whether a family runs the decoder of this config. If not, transformers' code may."""
    return text.get("model_type") in FAMILIES and not family_problem(text)


def family_problem(text: Json) -> str | None:
    """An option that its family, if it has one, does not honour."""
    if not (family := FAMILIES.get(text.get("model_type", ""))):
        return None
    return _rope_problem(text, family) or _layer_problem(text, family)


def _unknown_storage(config: Json) -> str | None:
    # Some releases of ModelOpt state only their algorithm.
    method = str(config.get("quant_method", "modelopt" if "quant_algo" in config else None))
    if method in ("fp8", "fbgemm_fp8"):
        if (block := config.get("weight_block_size")) not in (None, _BLOCK):
            return f"fp8 in blocks of {block}"
        stored = config.get("store_dtype") or config.get("expert_dtype") or "fp8"
        return None if stored == "fp8" else f"fp8 with {stored}"
    if method == "modelopt":
        algorithm = str(config.get("quantization", config).get("quant_algo")).upper()
        return None if algorithm in _MODELOPT_FP8 else f"modelopt {algorithm}"
    if method != "compressed-tensors":
        return method
    sparse = (config.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if sparse or config.get("transform_config"):
        return f"{method}, {'sparse' if sparse else 'with transforms'}"
    for group in (config.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        kind, strategy = (
            f"{weights.get('type', 'int')}{weights.get('num_bits')}",
            weights.get("strategy"),
        )
        in_blocks = strategy == "block" and weights.get("block_structure") == _BLOCK
        if kind != "float8" or not (in_blocks or strategy in ("channel", "tensor")):
            return f"{method}, {kind} by {strategy}"
        if not weights.get("symmetric", True):
            return f"{method}, with zero points"
    return None


def _rope_problem(text: Json, family: Family) -> str | None:
    stated = text.get("rope_parameters") or text.get("rope_scaling") or {}
    # Gemma has parameters for each type of layer.
    for rope in [each for each in stated.values() if isinstance(each, dict)] or [stated]:
        kind = rope.get("rope_type") or rope.get("type") or "default"
        if kind not in ROPE_TYPES:
            return f"uses {kind} rope scaling; Spectre has {', '.join(ROPE_TYPES)}"
        part = rope.get("partial_rotary_factor", text.get("partial_rotary_factor"))
        if part not in (None, 1) and not (family.rotates_in_part or kind == "proportional"):
            return f"uses partial_rotary_factor, which Spectre does not have for {family.saved_as}"
    return None


def _layer_problem(text: Json, family: Family) -> str | None:
    usual = family.activation[0]
    activation = text.get("hidden_activation") or text.get("hidden_act") or usual
    if activation not in family.activation:
        return f"uses the activation {activation}; Spectre has {usual} for {family.saved_as}"
    if text.get("use_bidirectional_attention") in (True, "all"):
        return "attends in both directions, as a model for embeddings does"
    if (gate := text.get("output_gate_type") or "silu") not in ("silu", "swish"):
        return f"gates its delta net with {gate}; Spectre has silu"
    if text.get("attn_logit_softcapping") or text.get("attn_output_gate") is False:
        return f"has a form of attention that Spectre lacks for {family.saved_as}"
    for name in ("linear_key_head_dim", "linear_value_head_dim"):
        if text.get(name, _DELTA_WIDTHS[-1]) not in _DELTA_WIDTHS:
            return f"has a {name} of {text[name]}; Spectre has {_DELTA_WIDTHS}"
    if text.get("linear_conv_kernel_dim", 1) > _MOST_TAPS:
        return f"has a linear_conv_kernel_dim over {_MOST_TAPS}"
    if (text.get("num_experts") or 0) > _MOST_EXPERTS:
        return f"has more than {_MOST_EXPERTS} experts"
    if set(text.get("layer_types") or ()) == {"linear_attention"}:
        return "has no layer with attention, and Spectre needs one"
    return None
