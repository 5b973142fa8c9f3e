"""The families with recurrent state, experts or Gemma's layers, against transformers."""

import dataclasses
import json
import random

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from spectre.engine.device.loading import load_runners
from spectre.errors import NeedsVllm
from spectre.kernels.cpu.ops import CompiledOps, instruction_sets
from spectre.models.checkpoint import open_checkpoint
from tests.support.kinds import (
    KINDS,
    assert_has_the_logits_of,
    errors_of,
    expected_logits,
    logits_of,
    model_of,
)
from tests.support.models import (
    blurred,
    checkpoint_of,
    greedy_answer,
    made_uneven,
    random_model,
    random_prompt,
    save,
)
from tests.support.rig import BASE, Rig, rewrite_drafts

PROMPTS = [random_prompt(random.Random(length), length) for length in (1, 17, 70)]


@pytest.mark.parametrize("kind", KINDS)
def test_logits_equal_transformers(kind, tmp_path):
    save(model_of(kind), tmp_path, max_shard_size="30KB")
    assert_has_the_logits_of(model_of(kind), tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_answers_equal_transformers_with_any_drafter_or_none(kind):
    model = model_of(kind)
    target, expected = checkpoint_of(model), [greedy_answer(model, p, 20) for p in PROMPTS]
    shares = {}
    for name, drafter, policy in [
        ("absent", target, "off"),
        ("perfect", target, "ordinary"),
        ("wrong", target, "ordinary"),
        ("close", checkpoint_of(blurred(model)), "auto"),
    ]:
        rig = Rig()
        engine = rig.pair(target, drafter, policy=policy, max_num_batched_tokens=32)
        if name == "wrong":
            rewrite_drafts(rig, lambda branch: [(token + 1) % 256 for token in branch.drafts])
        assert rig.answers(PROMPTS, 20) == expected
        shares[name] = engine.stats.accepted_tokens / max(engine.stats.draft_tokens, 1)
    assert shares["absent"] == shares["wrong"] == 0
    assert 0 < shares["close"] <= shares["perfect"] == 1


@pytest.mark.skipif(not instruction_sets(), reason="for a CPU with AVX2")
@pytest.mark.parametrize("kind", KINDS)
def test_the_c_kernels_are_as_near_to_transformers_as_its_own_bfloat16(kind):
    family, changes = KINDS[kind]
    sizes = {"vocab_size": 288, "intermediate_size": 64, "head_dim": 128, "initializer_range": 0.1}
    if family == "gemma4_text":
        sizes["vocab_size_per_layer_input"] = sizes["vocab_size"]
    model = random_model(family, **changes | sizes).bfloat16()
    runner, _ = load_runners(dataclasses.replace(BASE, dtype="bfloat16"), checkpoint_of(model))
    assert isinstance(runner.model.ops, CompiledOps)
    ours, theirs, exact = logits_of(runner), expected_logits(model), expected_logits(model.float())
    assert errors_of(ours, exact).median() < 1.5 * errors_of(theirs, exact).median()


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1}
VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_heads": 2, "head_dim": 8}
VISION |= {"position_embedding_size": 4, "num_position_embeddings": 4, "out_hidden_size": 32}


@pytest.mark.parametrize("kind", ["qwen3.5", "qwen3.5 experts", "gemma3", "gemma4 experts"])
def test_the_decoder_of_a_model_that_also_sees_is_served(kind, tmp_path, caplog):
    text = model_of(kind).config
    config = AutoConfig.for_model(
        text.model_type.removesuffix("_text"),
        text_config=text.to_dict(),
        vision_config=VISION,
        tie_word_embeddings=text.tie_word_embeddings,
        eos_token_id=[7, 9],
    )
    model = made_uneven(AutoModelForImageTextToText.from_config(config))
    model.generation_config.eos_token_id = None
    assert {7, 9} < open_checkpoint(save(model, tmp_path)).eos
    assert_has_the_logits_of(model, tmp_path)
    assert "Ignoring" not in caplog.text


def test_experts_in_one_tensor_and_the_makers_own_drafting_layers_load(tmp_path, caplog):
    model = model_of("qwen3.5 experts")
    save(model, tmp_path)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert tensors["model.layers.0.mlp.experts.gate_up_proj"].ndim == 3
    tensors["mtp.layers.0.mlp.gate.weight"] = torch.ones(2, 2)
    save_file(tensors, tmp_path / "model.safetensors")
    assert_has_the_logits_of(model, tmp_path)
    assert "Ignoring" not in caplog.text
    assert "Cannot load the draft head" in caplog.text  # and the model is served all the same


def test_keys_that_gemma_saves_for_layers_that_share_kv_are_left_out():
    model = model_of("gemma4 with embeddings for each layer and shared KV")
    unused = {
        f"model.layers.3.self_attn.{name}.weight": torch.ones(2) for name in ("k_proj", "k_norm")
    }
    checkpoint = dataclasses.replace(
        checkpoint_of(model), tensors=(model.state_dict() | unused).items
    )
    runner, _ = load_runners(BASE, checkpoint)
    assert len(runner.memory.caches) == 2
    assert errors_of(logits_of(runner), expected_logits(model)).max() < 2e-4


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        ("qwen3.5", {"model_type": "qwen0", "architectures": ["Qwen0ForCausalLM"]}, "is a Qwen0"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "sigmoid"),
        ("qwen3.5", {"linear_key_head_dim": 96}, "linear_key_head_dim of 96"),
        ("qwen3.5", {"layer_types": ["linear_attention"] * 2}, "no layer with attention"),
        ("gemma3", {"use_bidirectional_attention": True}, "both directions"),
    ],
)
def test_a_form_that_we_lack_is_refused_before_any_weights_are_read(kind, change, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(model_of(kind).config.to_dict() | change))
    with pytest.raises(NeedsVllm, match=f"{named}.*--engine vllm"):
        open_checkpoint(str(tmp_path))
