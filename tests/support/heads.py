"""Small random targets with random draft heads, saved as each kind's makers save them."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.rigs.fp8 import in_blocks
from spectre.models.checkpoint import open_models
from spectre.settings import Settings
from tests.support.models import GEMMA4, VOCAB, made_uneven, random_model, save

KINDS = (
    *("mtp", "mtp-experts", "mtp-fp8", "eagle3-specforge", "eagle3-speculators"),
    *("dflash", "dflash-speculators", "assistant", "assistant-clusters"),
)
# With only these tokens, a random head is right often enough, and its runners-up nearly always.
FEW_TOKENS = [97, 98, 99, 100, 32]
DRAFT_VOCAB = 128
LAYERS = 8  # the fewest at which EAGLE-3's three layers differ and are inside the model
_OF_A_LAYER = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size", "max_position_embeddings", "initializer_range"),
)


class Pair(NamedTuple):
    model: torch.nn.Module
    target: str
    head: str | None  # None if it is in the target's checkpoint

    def open(self, **settings):
        return open_models(Settings(self.target, draft_model=self.head, device="cpu", **settings))[
            0
        ]


def saved_pair(kind, folder, *, few_tokens=False, **sizes):
    family, _, form = kind.partition("-")
    folder, sizes = Path(folder, kind), {"head_dim": 16} | sizes
    if family == "mtp":
        model = random_model("qwen3_5_moe_text" if form == "experts" else "qwen3_5_text", **sizes)
    elif family == "assistant":
        model = random_model("gemma4_text", **sizes)
    else:
        model = random_model("qwen3", **{"num_hidden_layers": LAYERS} | sizes)
    keep = _keep_few if few_tokens else lambda matrix, ids=None: matrix
    keep(model.lm_head.weight.data)
    if family == "mtp":
        model.config.mtp_num_hidden_layers = 1
    target = save(model, folder / "target")
    if family == "mtp":
        path = Path(target, "model.safetensors")
        save_file(load_file(path) | _mtp(model.config, fp8=form == "fp8"), path)
        return Pair(model, target, None)
    if family == "assistant":
        _assistant(model.config, keep, clusters=bool(form)).save_pretrained(folder / "head")
        return Pair(model, target, str(folder / "head"))
    return Pair(model, target, save_head(kind, model.config, folder / "head", keep))


def save_head(kind, target, folder, keep=lambda matrix, ids: matrix):
    """One of a kind that has its own checkpoint. `target` is a config."""
    family, _, form = kind.partition("-")
    config, tensors = {"eagle3": _eagle3, "dflash": _dflash, "dspark": _dspark}[family](
        target, form
    )
    if "lm_head.weight" in tensors:
        keep(tensors["lm_head.weight"], tensors["d2t"] + torch.arange(DRAFT_VOCAB))
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: each.contiguous() for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def _keep_few(matrix, ids=None):
    ids = torch.arange(len(matrix)) if ids is None else ids
    matrix[~torch.isin(ids, torch.tensor(FEW_TOKENS))] *= 0.01
    return matrix


def _layers_of(config):
    """Random tensors for a model of this config, less its ends."""
    tensors = made_uneven(AutoModelForCausalLM.from_config(config)).model.state_dict()
    return {name: each for name, each in tensors.items() if "embed_tokens" not in name}


def _matrix(rows, columns):
    return torch.randn(rows, columns) * 1.5 / columns**0.5


def _gain(size):
    return 1 + 0.2 * torch.randn(size)


def _mtp(target, *, fp8):
    own = target.to_dict() | {"layer_types": ["full_attention"], "num_hidden_layers": 1}
    hidden, tensors = target.hidden_size, _layers_of(type(target)(**own))
    tensors["fc.weight"] = _matrix(hidden, 2 * hidden)
    for part in ("embedding", "hidden"):
        tensors[f"pre_fc_norm_{part}.weight"] = _gain(hidden) - 1
    for name in [name for name in tensors if fp8 and name.endswith("proj.weight")]:
        tensors[name], tensors[f"{name}_scale_inv"] = in_blocks(tensors[name])
    return {f"mtp.{name}": each.contiguous() for name, each in tensors.items()}


def _own_layers(target, model_type, count, **changes):
    layer = {name: getattr(target, name) for name in _OF_A_LAYER} | changes
    layer |= {"num_hidden_layers": count, "rms_norm_eps": 1e-5, "rope_theta": 5000.0}
    layer["hidden_act"] = "silu"
    tensors = _layers_of(AutoConfig.for_model(model_type, **layer))
    return layer | {"model_type": model_type}, tensors


def _own_vocabulary(hidden):
    others = [token for token in torch.randperm(VOCAB).tolist() if token not in FEW_TOKENS]
    ids = torch.tensor(sorted([*FEW_TOKENS, *others][:DRAFT_VOCAB]))
    return {
        "lm_head.weight": _matrix(DRAFT_VOCAB, hidden),
        "d2t": ids - torch.arange(DRAFT_VOCAB),
        "t2d": torch.isin(torch.arange(VOCAB), ids),
    }


def _as_speculators(kind, saved_as, layer, **options):
    about = {
        "algorithm": kind,
        "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
        "verifier": {"name_or_path": "makers/tiny", "architectures": ["Qwen3ForCausalLM"]},
    }
    return options | {
        "architectures": [saved_as],
        "speculators_model_type": kind,
        "speculators_config": about,
        "transformer_layer_config": layer,
        "draft_vocab_size": DRAFT_VOCAB,
    }


def _eagle3(target, form):
    hidden, specforge = target.hidden_size, form == "specforge"
    layer, tensors = _own_layers(target, "llama" if specforge else "qwen3", 1)
    for part in "qkv":
        name = f"layers.0.self_attn.{part}_proj.weight"
        tensors[name] = _matrix(len(tensors[name]), 2 * hidden)
    tensors |= {"layers.0.hidden_norm.weight": _gain(hidden), **_own_vocabulary(hidden)}
    # A random target's states are far larger than its embeddings.
    tensors["fc.weight"] = _matrix(hidden, 3 * hidden) / 8
    if specforge:
        config = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": DRAFT_VOCAB}
        return layer | config, {n.replace("layers.0", "midlayer"): t for n, t in tensors.items()}
    tensors["embed_tokens.weight"] = _matrix(VOCAB, hidden)
    tensors["input_norm.weight"] = _gain(3 * hidden)
    tensors |= {f"fc_norm.{index}.weight": _gain(hidden) for index in range(3)}
    options = {"norm_before_fc": True, "fc_norm": True, "norm_output": True}
    options["eagle_aux_hidden_state_layer_ids"] = [0, 3, target.num_hidden_layers]
    return _as_speculators("eagle3", "Eagle3DraftModel", layer, **options), tensors


def _dflash(target, form):
    hidden, sliding = target.hidden_size, {}
    if form:
        sliding = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
        sliding["use_sliding_window"] = True
    layer, tensors = _own_layers(target, "qwen3", 2, **sliding)
    tensors |= {"fc.weight": _matrix(hidden, 2 * hidden), "hidden_norm.weight": _gain(hidden)}
    if not form:
        config = {"architectures": ["DFlashDraftModel"], "block_size": 8}
        config["num_target_layers"] = target.num_hidden_layers
        config["dflash_config"] = {"mask_token_id": VOCAB - 2, "target_layer_ids": [0, 1]}
        return layer | config, tensors
    options = {"block_size": 8, "mask_token_id": VOCAB - 2, "aux_hidden_state_layer_ids": [1, 2]}
    options["sliding_window_non_causal"] = False
    config = _as_speculators("dflash", "DFlashDraftModel", layer, **options)
    return config, tensors | _own_vocabulary(hidden)


def _dspark(target, form):
    """Only vLLM runs it."""
    config, tensors = _dflash(target, form)
    config |= {"architectures": ["Qwen3DSparkModel"], "markov_rank": 8, **config["dflash_config"]}
    return config, tensors | {f"markov_head.markov_w{n}.weight": _matrix(VOCAB, 8) for n in (1, 2)}


def _assistant(target, keep, *, clusters):
    own = {name: getattr(target, name) for name in _OF_A_LAYER if name != "head_dim"}
    sliding, full = (target.per_layer_config[index].head_dim for index in range(2))
    own |= GEMMA4 | {"head_dim": sliding, "global_head_dim": full, "num_hidden_layers": 2}
    own |= {"hidden_size": 64, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = AutoConfig.for_model(
        "gemma4_assistant",
        text_config=own | {"model_type": "gemma4_text"},
        backbone_hidden_size=target.hidden_size,
        use_ordered_embeddings=clusters,
        num_centroids=8,
        centroid_intermediate_top_k=5,
        initializer_range=0.25,
    )
    head = made_uneven(AutoModelForCausalLM.from_config(config))
    keep(head.lm_head.weight.data)
    if clusters:
        head.masked_embedding.token_ordering.copy_(torch.randperm(target.vocab_size))
    return head
