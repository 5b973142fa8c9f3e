"""Whole engines in float16, and what happens when it overflows."""

import dataclasses
import random

import pytest
import torch

from tests.support.models import blurred, checkpoint_of, random_model, random_prompt
from tests.support.rig import BASE, Rig, rewrite_drafts

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
PROMPTS = [random_prompt(random.Random(length), length) for length in (5, 40)]
LOUD = 260  # a padding id, which no prompt above has
NEAR_TIE = 0.05


def rig_on(device):
    small = {"kv_cache_memory_bytes": 1 << 24, "max_num_batched_tokens": 64}
    return Rig(base=dataclasses.replace(BASE, device=device, dtype="float16", **small))


def answer(rig, prompt, count=30, **options):
    request = rig.submit(prompt, count, **options)
    rig.finish()
    return rig.tokens(request), rig.outputs[request][-1]


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_each_token_is_float32s_choice_or_a_near_tie(device):
    model, rig = random_model("qwen3", head_dim=32), rig_on(device)
    draft = checkpoint_of(blurred(model))
    engine = rig.add("target", checkpoint_of(model), draft=draft, policy="ordinary")
    for prompt in PROMPTS:
        tokens, _ = answer(rig, prompt)
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        assert (logits.max(1).values - logits[range(30), tokens]).max() < NEAR_TIE
    assert engine.stats.accepted_tokens > 10


@torch.no_grad()
def overflowing_model():
    """Its weights fit in float16, but the activations of one token, which it never says, do not."""
    model = random_model("qwen3", head_dim=32)
    embedding, first = model.model.embed_tokens.weight, model.model.layers[0]
    embedding[:, 0], embedding[LOUD] = 0, 0
    embedding[LOUD, 0], model.lm_head.weight[LOUD] = 1, 0
    first.self_attn.v_proj.weight[:, 0] = 60_000
    return model


@pytest.mark.parametrize("device", DEVICES)
def test_an_overflow_fails_its_own_request_with_the_cause_and_poisons_no_cache(device):
    rig, shared = rig_on(device), PROMPTS[1]
    engine = rig.add("target", checkpoint_of(overflowing_model()))
    neighbour = rig.submit(PROMPTS[0], 30)
    tokens, last = answer(rig, [*shared, LOUD, *shared])
    assert (tokens, last.finish) == ([], "error")
    assert "not finite" in last.error and "--dtype" in last.error
    assert rig.tokens(neighbour) == answer(rig, PROMPTS[0])[0]
    assert answer(rig, shared)[1].finish == "length"
    assert engine.stats.cached_tokens == 0
    rig.assert_nothing_leaked()


@pytest.mark.parametrize("device", DEVICES)
def test_a_draft_that_overflows_changes_no_answer(device):
    target, rig = checkpoint_of(overflowing_model()), rig_on(device)
    engine = rig.pair(target, target, policy="ordinary")
    expected, _ = answer(rig, PROMPTS[0], speculate=False)
    rewrite_drafts(rig, lambda branch: [branch.drafts[0], LOUD])
    tokens, last = answer(rig, PROMPTS[0])
    assert (tokens, last.finish) == (expected, "length")
    assert engine.stats.drafts + engine.stats.preemptions > 0
