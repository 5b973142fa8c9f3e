"""Decoders that have no family: exact through transformers' code, or else refused by name."""

import dataclasses
import inspect
import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.olmo import modeling_olmo as olmo

from spectre.engine.device.loading import load_runners
from spectre.errors import NeedsVllm, SetupError
from spectre.kernels.cpu.ops import CompiledOps, instruction_sets
from spectre.models.checkpoint import open_checkpoint, open_models
from spectre.models.families import generic
from spectre.models.families.generic_rope import Rope
from spectre.settings import Settings
from spectre.speculation.policy.plan import Plan
from tests.support.decoders import DECODERS, decoder_of
from tests.support.fp8 import fp8_model, save_in_fp8
from tests.support.heads import saved_pair
from tests.support.kinds import assert_has_the_logits_of, errors_of, expected_logits, logits_of
from tests.support.models import (
    blurred,
    checkpoint_of,
    greedy_answer,
    made_uneven,
    random_model,
    random_prompt,
    save,
)
from tests.support.rig import BASE, Rig, follow_plan, next_drafts

PROMPTS = [random_prompt(random.Random(length), length) for length in (1, 50)]
TREES = Plan(in_round_requests=9, in_round_depth=3, trees=True)


@pytest.mark.parametrize("kind", DECODERS)
def test_logits_equal_transformers_in_chunks_of_any_size(kind, tmp_path):
    save(decoder_of(kind), tmp_path, max_shard_size="30KB")
    loaded = assert_has_the_logits_of(decoder_of(kind), tmp_path)
    assert isinstance(loaded.network, generic.Generic)


@pytest.mark.parametrize("kind", DECODERS)
def test_answers_equal_transformers_with_trees_of_drafts_and_cached_prefixes(kind):
    model, rig = decoder_of(kind), Rig()
    draft = checkpoint_of(blurred(model, 0.1))
    engine = rig.add("target", checkpoint_of(model), draft=draft, max_num_batched_tokens=32)
    follow_plan(engine, TREES)
    network, shapes = engine.runner.model.network, []
    forward = network.forward
    network.forward = lambda step: shapes.append(step.batch.shape) or forward(step)
    expected = [greedy_answer(model, prompt, 12) for prompt in PROMPTS]
    assert rig.answers(PROMPTS, 12) == expected
    assert rig.answers(PROMPTS[1:], 12) == expected[1:]
    assert any(shape.trees for shape in shapes)
    assert 0 < engine.stats.accepted_tokens < engine.stats.draft_tokens
    assert engine.stats.cached_tokens == 48


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_it_lends_branches_up_to_the_end_of_its_context(kind):
    model = random_model(kind, **DECODERS[kind], max_position_embeddings=64)
    rig, checkpoint = Rig(), checkpoint_of(model)
    engine = rig.pair(checkpoint, checkpoint, policy="parallel")
    assert rig.answers(PROMPTS[1:], 14) == [greedy_answer(model, PROMPTS[1], 14)]
    assert engine.stats.accepted_tokens >= 6


def test_a_drafter_with_a_cut_vocabulary_keeps_its_own_scale_of_logits():
    model = decoder_of("granite")
    loaded = load_runners(BASE, checkpoint_of(model))[0].model
    x, cut = torch.randn(3, 32), loaded.with_likely_head(64)
    torch.testing.assert_close(cut.logits(x), loaded.logits(x)[:, :64])


def test_a_draft_head_reads_the_same_states_as_from_a_family(tmp_path, monkeypatch):
    checkpoint, drafts = saved_pair("eagle3-specforge", tmp_path).open(), []
    for has_family in (True, False):
        monkeypatch.setattr("spectre.models.families.support.has_family", lambda _, x=has_family: x)
        follow_plan(engine := (rig := Rig()).add("target", checkpoint), Plan())
        assert isinstance(engine.runner.model.network, generic.Generic) != has_family
        rig.submit(PROMPTS[1], 20)
        rig.step(4)
        drafts.append(next_drafts(engine, beams=True))
    assert drafts[0] == drafts[1]


@pytest.mark.skipif(not instruction_sets(), reason="for a CPU with AVX2")
@pytest.mark.parametrize("kind", ["smollm3", "gemma2", "gpt2"])
def test_the_c_kernels_are_as_near_to_transformers_as_its_own_bfloat16(kind):
    sizes = {"vocab_size": 288, "hidden_size": 128, "head_dim": 32, "initializer_range": 0.1}
    model = random_model(kind, pad_token_id=None, **DECODERS[kind] | sizes).bfloat16()
    runner, _ = load_runners(dataclasses.replace(BASE, dtype="bfloat16"), checkpoint_of(model))
    assert isinstance(runner.model.ops, CompiledOps)
    ours, theirs, exact = logits_of(runner), expected_logits(model), expected_logits(model.float())
    assert errors_of(ours, exact).median() < 1.5 * errors_of(theirs, exact).median()


@pytest.mark.parametrize(("kind", "agrees"), [("olmo2", True), ("cohere2", False)])
def test_only_a_rope_that_agrees_is_replaced_and_only_during_a_pass(kind, agrees):
    code = inspect.getmodule(type(decoder_of(kind)))
    theirs = code.apply_rotary_pos_emb
    with Rope(code).replaced():
        assert (code.apply_rotary_pos_emb is not theirs) == agrees
    assert code.apply_rotary_pos_emb is theirs


@pytest.mark.long
def test_real_gpt2_has_the_logits_of_transformers():
    name = "openai-community/gpt2"
    assert_has_the_logits_of(AutoModelForCausalLM.from_pretrained(name), name)


@pytest.mark.parametrize("text", ["mistral", "ministral3"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_decoder_of_mistral3_is_served(text, tied, tmp_path, caplog):
    decoder = random_model(text, **DECODERS.get(text, {}), tie_word_embeddings=tied).config
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = AutoConfig.for_model(
        "mistral3", text_config=decoder.to_dict(), tie_word_embeddings=tied,
        vision_config=vision | {"num_attention_heads": 2, "model_type": "pixtral"},
    )  # fmt: skip
    save(model := made_uneven(AutoModelForImageTextToText.from_config(config)), tmp_path)
    # Mistral Small's config leaves this out, which transformers reads as tied, and has a head.
    stored = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps({k: v for k, v in stored.items() if k != "tie_word_embeddings"}))
    loaded = assert_has_the_logits_of(model, tmp_path)
    assert isinstance(loaded.network, generic.Generic) == (text == "ministral3")
    assert "Ignoring" not in caplog.text


@pytest.mark.parametrize("form", ["blocks", "compressed-tensors by tensor"])
def test_fp8_weights_are_dequantised(form, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("spectre.kernels.reference.ops.TorchOps.has_fp8", True)
    assert_has_the_logits_of(save_in_fp8(fp8_model("olmo2"), tmp_path, form), tmp_path)
    assert "is held in torch.float32" in caplog.text


def test_quantising_is_left_to_vllm(tmp_path, monkeypatch):
    monkeypatch.setattr("spectre.kernels.devices.is_hopper", lambda _: True)
    with pytest.raises(NeedsVllm, match="only 16 bits"):
        open_models(Settings(save(decoder_of("olmo2"), tmp_path), device="cpu", quantization="fp8"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model.norm.weight": None}, "lacks model.norm.weight"),
        ({"lm_head.weight": None}, "lacks lm_head.weight"),
        ({"model.norm.weight": torch.ones(5)}, r"model.norm.weight has shape \[5\]"),
        ({"model.layers.2.mlp.up_proj.weight": torch.ones(5)}, "no use for: model.layers.2"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused(change, named, tmp_path):
    file = save(decoder_of("olmo2"), tmp_path) + "/model.safetensors"
    save_file({k: v.clone() for k, v in (load_file(file) | change).items() if v is not None}, file)
    with pytest.raises(SetupError, match=named):
        load_runners(BASE, open_checkpoint(str(tmp_path)))


def test_the_context_ends_where_rope_would_begin_to_depend_on_the_length(caplog):
    dynamic = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    for model, window in [
        (decoder_of("phi3"), 160),
        (random_model("olmo2", rope_parameters=dynamic, max_position_embeddings=160), 160),
    ]:
        engine = (rig := Rig()).add("target", checkpoint_of(model), lookup=True)
        assert engine.runner.capacity.window == window
        prompts = [PROMPTS[0], PROMPTS[1] * 3]
        assert rig.answers(prompts, 10) == [greedy_answer(model, each, 10) for each in prompts]
    assert "The context length is 160" in caplog.text


def refusal_of(kind, folder, **changes):
    """The folder has only a config, so nothing else can have been read."""
    sizes = {"num_hidden_layers": 2, "max_position_embeddings": 512, "pad_token_id": None}
    (folder / "config.json").write_text(json.dumps({"model_type": kind} | sizes | changes))
    with pytest.raises(NeedsVllm, match=kind) as refusal:
        open_checkpoint(str(folder))
    assert ("build for CPUs" in str(refusal.value)) != torch.cuda.is_available()
    return str(refusal.value)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("gpt_oss", {}, "sinks"),
        ("bloom", {}, "ALiBi"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("llama4_text", {}, "chunked_attention layers"),
        ("llama4_text", {"no_rope_layers": [0, 0]}, "counts positions"),
        ("lfm2", {"full_attn_idxs": [1]}, "conv layers"),
        ("mamba", {}, "layer"),
        ("bert", {}, "both directions"),
        ("gemma2", {"use_bidirectional_attention": True}, "both directions"),
        ("doge", {}, "mask"),
        ("fuyu", {"text_config": {"model_type": "persimmon"}}, "not among the decoders"),
        ("bart", {"is_encoder_decoder": True}, "only decoders"),
    ],
)
def test_what_cannot_run_exactly_is_refused_from_its_config(kind, changes, cause, tmp_path):
    assert cause in refusal_of(kind, tmp_path, **changes).replace(str(tmp_path), "")


@pytest.mark.parametrize("kind", ["granite", "gemma3n_text"])
def test_rounding_does_not_fail_a_deep_model_with_sharp_attention(kind):
    config = AutoConfig.for_model(kind)
    assert len(generic.Generic.dimensions(config).heads) == config.num_hidden_layers > 30


def mixing_tokens(forward):
    return lambda self, x: forward(self, x + 0.05 * (x.cumsum(1) - x))


def with_one_more_key(forward):
    def attend(module, query, key, value, mask, **named):
        key, value = (torch.nn.functional.pad(each, (0, 0, 1, 0)) for each in (key, value))
        return forward(module, query, key, value, torch.nn.functional.pad(mask, (1, 0)), **named)

    return attend


def scaled_by_length(forward):
    return lambda self, x, position_ids: forward(
        self, x, position_ids / (1 + position_ids.max() // 300)
    )


def reading_a_matrix(forward):
    return lambda self, x: forward(self, x) + self.up_proj.weight[0]


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        (olmo.OlmoMLP, "forward", mixing_tokens),
        (olmo, "eager_attention_forward", with_one_more_key),
        (olmo.OlmoRotaryEmbedding, "forward", scaled_by_length),
        (olmo.OlmoMLP, "forward", reading_a_matrix),
    ],
)
def test_the_trial_finds_what_no_config_or_argument_shows(
    owner, name, change, tmp_path, monkeypatch
):
    monkeypatch.setattr(generic, "_trials", {})
    assert generic.Generic.dimensions(AutoConfig.for_model("olmo", num_hidden_layers=2)).heads
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    assert "with paged attention" in refusal_of("olmo", tmp_path)
