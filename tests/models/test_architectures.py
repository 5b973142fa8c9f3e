"""Every supported kind of checkpoint, saved by transformers, answers as transformers does."""

import json
import random
from typing import get_args

import pytest
from safetensors.torch import load_file, save_file

from spectre.errors import SetupError
from spectre.models.checkpoint import open_checkpoint
from spectre.settings import PolicyName
from tests.support.models import (
    blurred,
    checkpoint_of,
    greedy_answer,
    random_model,
    random_prompt,
    save,
)
from tests.support.rig import Rig


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, "factor": 4.0, **more}}


LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
SLIDING = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
MINISTRAL = {
    "head_dim": 16,
    "sliding_window": 20,
    "layer_types": ["full_attention", "sliding_attention"],
}
VARIANTS = {
    "llama tied": ("llama", {"tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3 rope": ("llama", rope("llama3", **LLAMA3)),
    "linear rope": ("llama", rope("linear")),
    "dynamic rope": ("llama", rope("dynamic")),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 16}),
    "mistral sliding": ("mistral", {"sliding_window": 20}),
    "ministral": ("ministral", MINISTRAL),
    "qwen2": ("qwen2", {}),
    "qwen2 sliding": ("qwen2", SLIDING),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3 yarn": ("qwen3", {"head_dim": 16} | rope("yarn", original_max_position_embeddings=128)),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_greedy_answers_equal_transformers(variant, tmp_path):
    kind, changes = VARIANTS[variant]
    model, rng = random_model(kind, **changes), random.Random(0)
    checkpoint = open_checkpoint(save(model, tmp_path, max_shard_size="30KB"))
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    drafter = checkpoint_of(blurred(model), tokenizer=checkpoint.tokenizer)
    prompts = [random_prompt(rng, length) for length in (1, 17, 70)]
    expected = [greedy_answer(model, prompt, 30) for prompt in prompts]
    for policy in get_args(PolicyName):
        rig = Rig()
        engine = rig.pair(checkpoint, drafter, policy=policy, max_num_batched_tokens=32)
        assert rig.answers(prompts[1:2], 30) == expected[1:2]
        assert rig.answers(prompts, 30) == expected
        assert (engine.stats.accepted_tokens > 0) == (policy != "off")


def test_a_mistral_config_with_layer_types_slides_only_in_those_layers(tmp_path):
    model, prompt = random_model("ministral", **MINISTRAL), random_prompt(random.Random(0), 70)
    save(model, tmp_path)
    config = tmp_path / "config.json"
    as_published = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    config.write_text(json.dumps(json.loads(config.read_text()) | as_published))
    checkpoint, rig = open_checkpoint(str(tmp_path)), Rig()
    rig.pair(checkpoint, checkpoint, policy="off")
    assert rig.answers([prompt], 30) == [greedy_answer(model, prompt, 30)]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "own", "architectures": ["OwnForCausalLM"]}, "OwnForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"model_type": "t5", "architectures": None}, "t5"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"hidden_act": "wiggle"}, "wiggle"),
        ({"intermediate_size": 64}, r"proj.weight has shape"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_hidden_layers": 1}, "no use for: model.layers.1"),
    ],
)
def test_anything_else_is_refused_by_name(model, tmp_path, change, named):
    config = tmp_path / "config.json"
    save(model, tmp_path)
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(SetupError, match=named):
        Rig().add("target", open_checkpoint(str(tmp_path)))


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("model.safetensors", None, "lacks model.safetensors"),
        ("model.safetensors", b"cut short", "damaged"),
        ("config.json", b"{", "Cannot read"),
        ("config.json", None, "Cannot read"),
        ("tokenizer.json", None, "tokenizer"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(model, tmp_path, file, content, named):
    save(model, tmp_path)
    (tmp_path / file).write_bytes(content) if content else (tmp_path / file).unlink()
    with pytest.raises(SetupError, match=named):
        Rig().add("target", open_checkpoint(str(tmp_path)))


def test_a_missing_head_is_not_replaced_by_the_embedding(model, tmp_path):
    file = save(model, tmp_path) + "/model.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items() if "lm_head" not in k}, file)
    with pytest.raises(SetupError, match=r"lacks lm_head\.weight"):
        Rig().add("target", open_checkpoint(str(tmp_path)))
