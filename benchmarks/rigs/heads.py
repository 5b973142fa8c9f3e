"""The draft heads of a race, as vLLM gets them: DFlash, EAGLE-3, and a model's own MTP layer.

A head has its published shape and random weights, so its drafts are wrong. vLLM's synthetic sampler
accepts them all the same, as often at each depth as the trace's drafter would be right. Each side
of the race thus has the same acceptance rate, and pays its own costs. `traced_heads.py` gives
Spectre the same heads, and `synthetic_vllm.py` gives them to the plugin.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models
from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from benchmarks.rigs.synthetic import synthetic, with_agreement
from spectre.planner.trace import Trace

METHODS = "dflash", "eagle3", "mtp"
RIG_VARIABLE = "SYNTHETIC_VLLM_RIG"  # tells `synthetic_vllm.py` of edits, and of a head to trace
# A head's layers have KV of their own, so its server gets this many times the target's memory.
KV_FACTOR = 1.25
DFLASH_LAYERS, DFLASH_BLOCK, DFLASH_MASK_TOKEN = 5, 16, 151_669
EAGLE_VOCAB = 32_000
_AS_THE_TARGET = (
    *("hidden_size", "intermediate_size", "vocab_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)


def acceptance_rates(ranks: np.ndarray, depth: int) -> list[float]:
    """Item n is the share of rounds in which over n drafts are accepted, along these ranks."""
    right, accepted, position = (ranks == 0).tolist(), [], 0
    while position + depth < len(right):
        accepted.append([*right[position : position + depth], False].index(False))
        position += accepted[-1] + 1  # the bonus token
    return (np.array(accepted)[:, None] > np.arange(depth)).mean(axis=0).tolist()


def save_target(folder: Path, trace: Trace, *, any_token: bool) -> None:
    """All but the weights of the shape that the folder is named for, for a server with a head."""
    config, tokenizer = (target := synthetic(folder.name, trace)).config, target.tokenizer
    config.mtp_num_hidden_layers = 1
    config.save_pretrained(folder)
    if any_token:  # may be accepted, and the client can count only those that have a spelling
        words = models.WordLevel({f"t{index}": index for index in range(config.vocab_size)}, "t0")
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
    tokenizer.save_pretrained(folder)


def speculative_config(
    method: str, depth: int, target: PreTrainedConfig, trace: Trace, folder: Path
) -> dict[str, Any]:
    """vLLM's --speculative-config. A head that is a model of its own is saved in the folder.

    With a `depth` of 0 it names none, which is for the plugin.
    """
    config: dict[str, Any] = {"method": method, "draft_load_config": {"load_format": "dummy"}}
    if depth:
        config |= {"num_speculative_tokens": depth, "rejection_sample_method": "synthetic"}
        config["synthetic_acceptance_rates"] = acceptance_rates(trace.rank, depth)
    if method == "mtp":  # it is a layer of the target
        return config
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(stored_config(method, target)))
    return config | {"model": str(folder)}


def stored_config(method: str, target: PreTrainedConfig) -> dict[str, Any]:
    own = _eagle3(target) if method == "eagle3" else _dflash(target)
    own |= {name: getattr(target, name) for name in _AS_THE_TARGET}
    own |= {"dtype": "bfloat16", "max_position_embeddings": 40_960}
    return own | {"rope_theta": 1e6, "rms_norm_eps": 1e-6}


def head_trace(trace: Trace, acceptance_rate: float | None) -> Trace:
    if acceptance_rate is None:
        return trace
    return trace.degraded(acceptance_rate) if acceptance_rate else with_agreement(trace, 0)


def _eagle3(target: PreTrainedConfig) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "draft_vocab_size": min(EAGLE_VOCAB, target.vocab_size),
        "tie_word_embeddings": False,
    }


def _dflash(target: PreTrainedConfig) -> dict[str, Any]:
    # It reads the hidden states of layers that are spread evenly through the target.
    target_layers, mask = target.num_hidden_layers, min(DFLASH_MASK_TOKEN, target.vocab_size - 1)
    read = np.linspace(1, target_layers - 3, DFLASH_LAYERS).round().astype(int)
    read = read.clip(0, target_layers - 1).tolist()
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": DFLASH_LAYERS,
        "block_size": DFLASH_BLOCK,
        "num_target_layers": target_layers,
        "dflash_config": {"mask_token_id": mask, "target_layer_ids": read},
    }
