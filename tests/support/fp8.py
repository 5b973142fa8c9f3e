"""FP8 as makers store it, and plain torch that rounds as the FP8 kernels do."""

import copy
import json
import re
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from benchmarks.rigs.fp8 import in_blocks, narrowed
from spectre.kernels.reference.ops import TorchOps
from spectre.kernels.weights import Fp8Linear, Linear
from tests.support.models import random_model, save
from tests.support.steps import HALF, random_tensor


class NarrowingOps(TorchOps):
    """In float32."""

    has_fp8 = True

    def prepare(self, linear, experts=1):
        pass

    def linear(self, x, linear):
        bias = None if linear.bias is None else linear.bias.float()
        if not isinstance(linear, Fp8Linear):
            return F.linear(x, linear.weight.float(), bias)
        groups = [narrowed(part, 1) for part in x.split(128 if linear.blocked else x.shape[1], 1)]
        x = torch.cat([values.float() * scales for values, scales in groups], dim=1)
        return F.linear(x, linear.widened(), bias)


@cache
def fp8_model(family):
    """Its matrices are whole blocks, as real ones are."""
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 256,
        "head_dim": 64,
        "initializer_range": 0.05,
    }
    if "moe" in family:
        sizes |= {"num_experts": 3, "moe_intermediate_size": 128}
    if "3_5" in family:
        sizes |= {"linear_key_head_dim": 32, "shared_expert_intermediate_size": 128}
    return random_model(family, **sizes)


class Format(NamedTuple):
    config: dict
    covers: str  # what a scale does
    scale_name: str = "weight_scale"
    scale_type: torch.dtype = torch.float32
    others: tuple = ()  # scales that Spectre has no use for


def _compressed(strategy, **more):
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy, **more}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return config | {"config_groups": groups, "ignore": ["lm_head"], "sparsity_config": {}}


_QWEN = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_OLD_MODELOPT = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
FORMATS = {
    "blocks": Format(_QWEN, "block", "weight_scale_inv", torch.bfloat16),
    "compressed-tensors by channel": Format(
        _compressed("channel"), "row", scale_type=torch.bfloat16
    ),
    "compressed-tensors by tensor": Format(_compressed("tensor"), "all", others=("input_scale",)),
    "compressed-tensors by block": Format(
        _compressed("block", block_structure=[128, 128]), "block"
    ),
    "modelopt": Format(
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, "block of four sides"
    ),
    "modelopt with no method": Format({"quant_algo": "FP8"}, "all", others=("input_scale",)),
    "early modelopt": Format(_OLD_MODELOPT, "all", others=("input_scale", "k_scale")),
}


def save_in_fp8(model, folder, form):
    """Returns a model in transformers whose weights are what the saved ones stand for."""
    config, covers, scale_name, scale_type, others = FORMATS[form]
    save(model, folder)
    true = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    stored = dict(true)
    for name in [name for name in true if re.search(r"(proj|qkv|_z)\.weight$", name)]:
        if covers.startswith("block"):
            stored[name], scales = in_blocks(true[name])
            each = scales.to(scale_type).repeat_interleave(128, 0).repeat_interleave(128, 1)
            scales = scales if covers == "block" else scales[:, None, :, None]
        else:
            stored[name], scales = narrowed(true[name], (1,) if covers == "row" else (0, 1))
            each, scales = scales.to(scale_type), scales if covers == "row" else scales.squeeze()
        true[name] = stored[name].float() * each
        module = name.removesuffix("weight")
        stored[module + scale_name] = scales.to(scale_type)
        stored |= {module + other: torch.tensor(0.02) for other in others}
    save_file(true, folder / "model.safetensors", {"format": "pt"})
    widened = copy.deepcopy(AutoModelForCausalLM.from_pretrained(folder))
    save_file(stored, folder / "model.safetensors")
    if "quant_method" in config:
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))
    else:
        (folder / "hf_quant_config.json").write_text(json.dumps(config))
    return widened


def random_linear(rows, columns, storage, biased=False):
    # Rows and blocks differ in size, so that a scale in the wrong place shows.
    weight = random_tensor(rows, columns) * random_tensor(rows, 1).mul(0.5).exp() / columns**0.5
    weight[:, columns // 2 :] /= 3
    linear = Linear(weight.to(HALF), random_tensor(rows, dtype=HALF) if biased else None)
    if storage == "blocks":
        weight, scales = in_blocks(weight)
        return Fp8Linear(weight, linear.bias, scales=scales, blocked=True)
    return Fp8Linear.narrowed(linear) if storage == "rows" else linear
