"""Whole engines on a GPU."""

import dataclasses
import random

import pytest
import torch

from spectre.core.messages import Sampling
from tests.support.models import (
    blurred,
    checkpoint_of,
    greedy_answer,
    random_model,
    random_prompt,
)
from tests.support.rig import BASE, Rig

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = dataclasses.replace(BASE, device="cuda", kv_cache_memory_bytes=1 << 26)


def finish_slowly(rig, prompts, **options):
    requests = [rig.submit(prompt, 60, **options) for prompt in prompts]
    rig.finish(limit=400_000)
    return [rig.tokens(request) for request in requests]


def test_graphs_eager_runs_and_transformers_agree():
    model, rng = random_model("qwen3", head_dim=32), random.Random(0)
    target, draft = checkpoint_of(model), checkpoint_of(blurred(model))
    prompts = [random_prompt(rng, length) for length in (1, 17, 70, 33, 400, 250, 5)]
    sampling = Sampling(0.8, 50, 0.9, 0.01, key=7)
    on_cpu = Rig()
    on_cpu.add("target", target)
    sampled = on_cpu.answers(prompts, 60, sampling=sampling, logit_bias={5: 2.0})
    greedy = [greedy_answer(model, prompt, 60) for prompt in prompts]
    for eager, policy in [(True, "hybrid"), (False, "off"), (False, "ordinary"), (False, "hybrid")]:
        rig = Rig(base=CUDA)
        engine = rig.add("target", target, draft=draft, policy=policy, enforce_eager=eager)
        assert finish_slowly(rig, prompts) == greedy
        assert finish_slowly(rig, prompts, sampling=sampling, logit_bias={5: 2.0}) == sampled
        assert (engine.stats.accepted_tokens > 0) == (policy != "off")
        rig.assert_nothing_leaked()
