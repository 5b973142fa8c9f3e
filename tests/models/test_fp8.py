"""FP8 checkpoints, saved as their makers save them, against transformers with the same weights."""

import copy
import dataclasses
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from spectre.engine.device.loading import load_runners
from spectre.errors import NeedsVllm, SetupError
from spectre.kernels.weights import FP8, Fp8Linear
from spectre.models.checkpoint import open_checkpoint, open_models
from spectre.settings import Settings
from tests.support.fp8 import FORMATS, NarrowingOps, fp8_model, save_in_fp8
from tests.support.kinds import PROMPT, errors_of, expected_logits, logits_of
from tests.support.models import checkpoint_of, greedy_answer
from tests.support.rig import BASE, Rig

FAMILIES = ["qwen3", "qwen3_moe", "qwen3_5_moe_text"]


@pytest.fixture
def fp8_hardware(monkeypatch):
    monkeypatch.setattr("spectre.models.decoder.ops_for", lambda size, *_: NarrowingOps(size))


@pytest.mark.parametrize(
    ("family", "form"),
    [*(("qwen3", form) for form in FORMATS), *((f, "blocks") for f in FAMILIES[1:])],
)
def test_with_no_fp8_hardware_the_stored_weights_are_used_exactly(family, form, tmp_path, caplog):
    true = save_in_fp8(fp8_model(family), tmp_path, form)
    runner, _ = load_runners(BASE, checkpoint := open_checkpoint(str(tmp_path)))
    assert errors_of(logits_of(runner), expected_logits(true)).max() < 2e-4
    assert "is held in torch.float32" in caplog.text
    assert "Ignoring" not in caplog.text
    rig = Rig()
    rig.pair(checkpoint, checkpoint_of(fp8_model(family), tokenizer=checkpoint.tokenizer))
    assert rig.answers([PROMPT], 8) == [greedy_answer(true, PROMPT, 8)]


@pytest.mark.usefixtures("fp8_hardware")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("form", ["blocks", "compressed-tensors by tensor", "on load"])
def test_with_fp8_hardware_the_layers_stay_in_fp8(family, form, tmp_path):
    true, settings = fp8_model(family), BASE
    if form == "on load":
        checkpoint, settings = checkpoint_of(true), dataclasses.replace(BASE, quantization="fp8")
    else:
        true, checkpoint = save_in_fp8(true, tmp_path, form), open_checkpoint(str(tmp_path))
    runner, _ = load_runners(settings, checkpoint)
    network = runner.model.network
    for _, mixer, _, mlp in network.layers:
        for linear in (
            mixer[0],
            mixer.out,
            *(getattr(getattr(mlp, "experts", mlp), name) for name in ("gate_up", "down")),
        ):
            assert isinstance(linear, Fp8Linear)
            assert linear.blocked == (form == "blocks")
    assert not isinstance(network.head, Fp8Linear)
    # FP8 keeps three bits of each value.
    assert 1e-3 < errors_of(logits_of(runner), expected_logits(true)).median() < 0.15


@pytest.mark.parametrize(
    ("capability", "dtype", "refused"),
    [
        ((0, 0), "auto", True),
        ((8, 0), "auto", True),
        ((9, 0), "float32", True),
        ((9, 0), "auto", False),
    ],
)
def test_quantization_that_cannot_be_done_is_refused_before_the_model_is_looked_for(
    monkeypatch, tmp_path, capability, dtype, refused
):
    monkeypatch.setattr("spectre.kernels.devices.capability", lambda _: capability)
    with pytest.raises(SetupError) as caught:
        open_models(Settings(str(tmp_path), device="cpu", dtype=dtype, quantization="fp8"))
    assert ("--quantization fp8 needs" in str(caught.value)) == refused


def ct(**weights):
    config = copy.deepcopy(FORMATS["compressed-tensors by channel"].config)
    config["config_groups"]["group_0"]["weights"] |= weights
    return config


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, r"blocks of \[1, 32\]"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ({"quant_method": "gptq"}, "gptq"),
        (ct(type="int"), "int8 by channel"),
        (ct(num_bits=4, strategy="tensor_group"), "float4"),
        (ct(strategy="group", group_size=32), "float8 by group"),
        (ct(symmetric=False), "zero points"),
        (ct() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        (ct() | {"transform_config": {"config_groups": {"R1": {}}}}, "transforms"),
    ],
)
def test_other_storage_is_refused_before_any_weights_are_read(config, named, model, tmp_path):
    stored = model.config.to_dict() | {"quantization_config": config}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    with pytest.raises(NeedsVllm, match=named):
        open_checkpoint(str(tmp_path))


def test_modelopts_own_file_is_checked_too(model, tmp_path):
    model.config.save_pretrained(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(NeedsVllm, match="W4A8_AWQ"):
        open_checkpoint(str(tmp_path))


UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({f"{UP}_scale_inv": None}, f"no scales for {UP}"),
        ({f"{UP}_scale_inv": torch.ones(4, 4)}, "has shape [4, 4]"),
        ({UP: torch.ones(256, 128)}, f"no use for: {UP}_scale_inv"),
        ({UP: torch.ones(256, 128, dtype=torch.int8)}, "stored as torch.int8"),
        ({"model.norm.weight": torch.ones(128).to(FP8)}, "model.norm.weight is in FP8"),
    ],
)
def test_weights_are_never_read_without_their_scales(change, named, tmp_path):
    save_in_fp8(fp8_model("qwen3"), tmp_path, "blocks")
    tensors = load_file(file := tmp_path / "model.safetensors") | change
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, file)
    with pytest.raises(SetupError, match=re.escape(named)):
        load_runners(BASE, open_checkpoint(str(tmp_path)))
