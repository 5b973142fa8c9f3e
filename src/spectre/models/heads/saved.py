"""Reads a draft head's config, as its makers save it, and checks it against a target."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from spectre.errors import NeedsVllm, SetupError
from spectre.models.families.support import Json

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedConfig

Tensors = Callable[[], Iterable[tuple[str, "Tensor"]]]

MTP_PREFIX = "mtp."
_PACKAGE = __name__.rpartition(".")[0]
_EAGLE3 = "LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Eagle3Qwen3ForCausalLM"
_ASSISTANTS = "gemma4_assistant", "gemma4_unified_assistant"
# Only a head has one of these in the name of its class, and each is a method of vLLM's.
_METHODS = "eagle3", "eagle", "dflash", "dspark", "medusa"
# Any of these would change how a head drafts, in a way that Spectre lacks.
_UNKNOWN_OPTIONS = (
    *("sample_from_anchor", "attention_sink_bias", "add_swa_attention_sink_bias"),
    *("attention_value_scale", "parallel_drafting", "logit_scale"),
)


@dataclass(frozen=True)
class SavedHead:
    name: str
    network: str  # a module and its class
    config: "PreTrainedConfig"  # of its own layers
    # The target's layers whose inputs it reads. One past the last stands for that layer's output.
    layers: tuple[int, ...]
    tensors: Tensors
    options: Json = field(default_factory=dict)  # the rest of its config.json, as one flat table


def method_of(stored: Json) -> str | None:
    """What vLLM calls this kind of head. None if the config is not a head's."""
    if stored.get("model_type") in _ASSISTANTS:
        return "mtp"
    named = (method for method in _METHODS if method in _saved_as(stored).lower())
    return stored.get("speculators_model_type") or next(named, None)


def _saved_as(stored: Json) -> str:
    return str((stored.get("architectures") or [stored.get("model_type")])[0])


def built_in(name: str, target: "PreTrainedConfig", tensors: Tensors) -> SavedHead | None:
    """`tensors` are those under MTP_PREFIX. A fine-tuned model's config often outlives them."""
    has_one = target.model_type.startswith("qwen3_5") and next(iter(tensors()), None)
    layers = (target.num_hidden_layers,)
    return SavedHead(name, f"{_PACKAGE}.mtp:Mtp", target, layers, tensors) if has_one else None


def separate(
    name: str, stored: Json, tensors: Tensors, target_name: str, target: "PreTrainedConfig"
) -> SavedHead:
    """`stored` is its config.json."""
    options = stored | (stored.get("transformer_layer_config") or {})
    options |= (stored.get("eagle_config") or {}) | (stored.get("dflash_config") or {})
    saved_as, depth = _saved_as(stored), target.num_hidden_layers
    kind = stored.get("speculators_model_type")
    if stored.get("model_type") in _ASSISTANTS:
        network, layers = "gemma4:Assistant", [depth]
    elif kind == "eagle3" or (not kind and saved_as in _EAGLE3):
        network = "eagle3:Eagle3"
        layers = options.get("eagle_aux_hidden_state_layer_ids") or [2, depth // 2, depth - 3]
        options.setdefault("norm_before_residual", bool(kind))
    elif kind == "dflash" or (not kind and saved_as == "DFlashDraftModel"):
        network = "dflash:DFlash"
        # z-lab names the layers whose outputs are read, and speculators those whose inputs are.
        outputs = options.get("target_layer_ids") or ()
        layers = options.get("aux_hidden_state_layer_ids") or [each + 1 for each in outputs]
        if not layers or options.get("mask_token_id") is None:
            raise SetupError(f"The config of {name} lacks target_layer_ids or mask_token_id")
    else:
        raise NeedsVllm(
            f"{name} is a {kind or saved_as} head; Spectre has EAGLE-3, DFlash, Qwen3.5's MTP and "
            "Gemma 4's assistant"
        )
    config = _layer_config(stored)
    if problem := _unknown_form(network, config, options):
        raise NeedsVllm(f"{name} is a head with {problem}, which Spectre lacks")
    head = SavedHead(name, f"{_PACKAGE}.{network}", config, tuple(layers), tensors, options)
    if problem := _misfit(head, target):
        verifier = (options.get("speculators_config") or {}).get("verifier") or {}
        made_for = verifier.get("name_or_path") or "another model"
        raise SetupError(f"{name} is a head for {made_for}, not for {target_name}: {problem}")
    return head


def _layer_config(stored: Json) -> "PreTrainedConfig":
    from transformers import AutoConfig

    own: dict[str, Any] = copy.deepcopy(stored.get("transformer_layer_config") or stored)
    whole = AutoConfig.for_model(own.pop("model_type", "llama"), **own)
    config: PreTrainedConfig = whole.get_text_config()
    config.tie_word_embeddings = whole.tie_word_embeddings
    return config


def _unknown_form(network: str, config: "PreTrainedConfig", options: Json) -> str | None:
    if network.startswith("gemma4"):
        return None
    if config.model_type not in ("llama", "qwen3"):
        return f"layers of {config.model_type}"
    if network.startswith("eagle3") and config.num_hidden_layers != 1:
        return f"{config.num_hidden_layers} layers"
    for name in ("is_neox_style", "use_aux_hidden_state"):
        if options.get(name) is False:
            return f"{name} off"
    return next((name for name in _UNKNOWN_OPTIONS if options.get(name)), None)


def _misfit(head: SavedHead, target: "PreTrainedConfig") -> str | None:
    """Its sizes are all that tells. A head for a model of the same sizes only fails to pay."""
    config, options = head.config, head.options
    stated = options.get("backbone_hidden_size") or options.get("target_hidden_size")
    pairs = {
        "hidden size": (stated or config.hidden_size, target.hidden_size),
        "vocabulary": (config.vocab_size, target.vocab_size),
        "number of layers": (options.get("num_target_layers"), target.num_hidden_layers),
    }
    if "backbone_hidden_size" in options:
        pairs = {"family": ("gemma4", target.model_type.split("_")[0])} | pairs
    for what, (own, theirs) in pairs.items():
        if own not in (None, theirs):
            return f"it needs a {what} of {own}, and finds {theirs}"
    if outside := [each for each in head.layers if not 0 <= each <= target.num_hidden_layers]:
        return f"it reads layer {outside[0]}, and there are {target.num_hidden_layers}"
    return None
