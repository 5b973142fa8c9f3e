"""With the C kernels, a token's logits depend only on the tokens before it, to the bit."""

import dataclasses
import random

import pytest
import torch

from spectre.engine.device.loading import load_runners
from spectre.kernels.cpu.ops import CompiledOps, instruction_sets
from spectre.protocol.messages import Sampling
from spectre.speculation.policy.plan import Plan
from tests.support.decoders import DECODERS
from tests.support.kinds import KINDS, logits_of
from tests.support.models import blurred, checkpoint_of, random_model, random_prompt
from tests.support.rig import BASE, Rig, follow_plan

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="for a CPU with AVX2")

SETTINGS = dataclasses.replace(BASE, dtype="bfloat16")
# Sizes that the C kernels take, with as many experts as make a whole panel of the router's.
SIZES = {"vocab_size": 288, "hidden_size": 64, "intermediate_size": 64, "head_dim": 128}
DELTA = {"linear_num_key_heads": 8, "linear_num_value_heads": 16}
MODELS = {
    "dense": ("qwen3", {}),
    "experts": ("qwen3_moe", {"num_experts": 32}),
    "recurrent": ("qwen3_5_text", DELTA),
    "sliding": KINDS["gemma3"],
    "transformers' code": ("olmo2", DECODERS["olmo2"]),
}
PROMPTS = [random_prompt(random.Random(length), length) for length in (1, 30, 170)]


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    family, changes = MODELS[request.param]
    return random_model(family, **SIZES | changes, initializer_range=0.1).bfloat16()


def test_logits_do_not_depend_on_how_a_text_is_cut_into_steps(model):
    runner, _ = load_runners(SETTINGS, checkpoint_of(model))
    assert isinstance(runner.model.ops, CompiledOps)
    whole = logits_of(runner, PROMPTS[2], [170])
    for chunks in [5] * 34, [37, *[1] * 20, 5, 20, 88]:
        assert torch.equal(logits_of(runner, PROMPTS[2], chunks), whole)


def tokens_and_scores(rig, asked):
    requests = [rig.submit(prompt, 40, **options) for prompt, options in asked]
    rig.finish()
    return [
        (rig.tokens(each), [score for output in rig.outputs[each] for score in output.scores or ()])
        for each in requests
    ]


def test_tokens_and_logprobs_do_not_depend_on_drafts_the_batch_the_cache_or_preemption(model):
    target, drafter = checkpoint_of(model), checkpoint_of(blurred(model))
    seeded = {"sampling": Sampling(0.7, key=3)}
    asked = [(PROMPTS[2], {"logprobs": 3}), (PROMPTS[0], seeded | {"logprobs": 3})]
    asked += [(PROMPTS[2][:150], {"logprobs": 3}), (PROMPTS[1], seeded)]
    alone = Rig(base=dataclasses.replace(SETTINGS, enable_prefix_caching=False))
    alone.add("target", target)
    expected = [tokens_and_scores(alone, [each])[0] for each in asked]
    assert len(expected[0][1]) == 40

    remote, beside = Rig(base=SETTINGS), Rig(base=SETTINGS)
    crowded = remote.pair(target, drafter, pages=17, max_num_batched_tokens=23, lookup=True)
    assert tokens_and_scores(remote, asked) == expected
    assert crowded.stats.accepted_tokens and crowded.stats.preemptions

    # A request with logprobs has chains, and the last one gets trees.
    engine = beside.add("target", target, draft=drafter)
    follow_plan(engine, Plan(in_round_requests=9, in_round_depth=4, trees=True))
    for index in 0, 0, 3:
        assert tokens_and_scores(beside, [asked[index]]) == [expected[index]]
    assert engine.stats.accepted_tokens and engine.stats.cached_tokens
