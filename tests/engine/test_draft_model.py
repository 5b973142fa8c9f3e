"""A --draft-model that the round runs. As the target's twin, it is right unless its KV is wrong."""

import dataclasses
import random
import statistics
from unittest import mock

import pytest
import torch

from spectre.engine.commands import Penalties, SetPolicy
from spectre.engine.proposers.draft_model import DraftModel
from spectre.settings import Settings
from spectre.speculation.arrays import Origin
from spectre.speculation.policy.plan import Plan
from tests.support.models import blurred, checkpoint_of, greedy_answer, random_model, random_prompt
from tests.support.rig import BASE, Rig

PROMPTS = [random_prompt(random.Random(length), length) for length in (1, 20, 70)]


def twins(target, lagging, pages=None, **changes):
    rig = Rig(lagging=lagging)
    return rig, rig.add("target", target, pages, draft=target, **{"policy": "ordinary"} | changes)


@pytest.mark.parametrize("step_tokens", [12, 512])
@pytest.mark.parametrize("lagging", [False, True])
def test_it_is_never_wrong_through_chunks_pauses_and_preemption(
    model, target, lagging, step_tokens
):
    rig, engine = twins(target, lagging, pages=16, max_num_batched_tokens=step_tokens)
    requests = [rig.submit(prompt, 120) for prompt in PROMPTS]
    for policy in ("off", "ordinary"):
        rig.step(15)
        engine.handle(SetPolicy(policy, None))
    rig.finish()
    assert list(map(rig.tokens, requests)) == [greedy_answer(model, p, 120) for p in PROMPTS]
    assert engine.stats.accepted_tokens == engine.stats.draft_tokens > 150
    assert engine.stats.preemptions > 0
    assert (engine.private, engine.stats.drafters) == (None, {"private": True})
    rig.assert_nothing_leaked()


def test_its_rounds_are_queued_before_the_verdict_with_hooks_too(target):
    options = {"penalties": Penalties(1.2), "grammar": "start: /[a-z ]+/", "logprobs": 1}
    for own in ({}, options):
        (rig, engine), plain = twins(target, lagging=True), Rig()
        plain.add("target", target)
        assert rig.answers(PROMPTS, 80, **own) == plain.answers(PROMPTS, 80, **own)
        assert engine.runner.queued_drafts > engine.speculator.rounds.total() / 2


@pytest.mark.parametrize(
    ("device", "lagging", "fewest"),
    [("cpu", False, 1), ("cpu", True, 2), *[("cuda", False, 2)] * torch.cuda.is_available()],
)
def test_it_stops_when_its_drafts_are_unlikely_and_a_gpu_one_pass_later(device, lagging, fewest):
    model = random_model("qwen3", head_dim=32)
    base = dataclasses.replace(BASE, device=device, kv_cache_memory_bytes=1 << 26)
    rig = Rig(lagging=lagging, base=base)
    engine = rig.add("target", checkpoint_of(model), draft=checkpoint_of(blurred(model)))
    for least, depth in [(1.0, fewest), (1e-30, 8)]:
        plan = Plan(in_round_requests=1, in_round_depth=4, least_chance=least)
        engine.speculator.planning.set_policy(lambda *_, plan=plan: plan, Settings("target"))
        learn = engine.speculator._proposers[-1]._calibrate
        with mock.patch.object(DraftModel, "_calibrate", side_effect=learn) as judged:
            request = rig.submit(PROMPTS[2], 100)
            rig.finish()
        depths = [call.args[4].shape[1] for call in judged.call_args_list]
        assert rig.tokens(request) == greedy_answer(model, PROMPTS[2], 100)
        assert statistics.mode(depths) == depth


@pytest.mark.parametrize(("first_policy", "read"), [("ordinary", 70 % 16 + 1), ("off", 71)])
def test_it_reads_a_cached_prefix_only_if_it_was_not_there_for_it(target, first_policy, read):
    rig, engine = twins(target, lagging=False)
    engine.handle(SetPolicy(first_policy, None))
    rig.answers(PROMPTS[2:], 9)
    engine.handle(SetPolicy("ordinary", None))
    passes, sizes = engine.speculator._proposers[-1]._passes, []
    prepare = passes.prepare
    passes.prepare = lambda spans, *rest: sizes.append(spans[0].sizes[0]) or prepare(spans, *rest)
    rig.answers(PROMPTS[2:], 30)
    assert (sizes[0], engine.stats.cached_tokens) == (read, 64)
    assert engine.stats.accepted_tokens == engine.stats.draft_tokens > 0


@pytest.mark.parametrize("lagging", [False, True])
def test_it_catches_up_with_what_a_prediction_has_committed(model, target, lagging):
    rig = Rig(lagging=lagging, base=dataclasses.replace(BASE, lookup=True))
    stats = rig.add("target", target, draft=target, num_speculative_tokens=8).stats
    expected = greedy_answer(model, PROMPTS[1], 200)
    assert rig.answers(PROMPTS[1:2], 200, prediction=expected[:90]) == [expected]
    assert stats.accepted_by[Origin.PREDICTION] > 40
    assert stats.accepted_by[Origin.DRAFTER] == stats.drafted_by[Origin.DRAFTER] > 0


@pytest.mark.parametrize("policy", ["parallel", "auto"])
def test_it_works_beside_a_remote_drafter(model, target, drafter, policy):
    rig = Rig(lagging=True)
    engine = rig.pair(target, drafter, draft=target, policy=policy)
    assert rig.answers(PROMPTS, 90) == [greedy_answer(model, prompt, 90) for prompt in PROMPTS]
    assert engine.stats.accepted_tokens > 90
    rig.assert_nothing_leaked()


@pytest.mark.parametrize("sizes", [(320, 288), (288, 320)])
def test_embedding_tables_may_be_padded_to_different_sizes(sizes):
    target, draft = (checkpoint_of(random_model(vocab_size=size)) for size in sizes)
    rig, plain, bias = Rig(), Rig(), {sizes[0] - 1: 4.0}
    engine = rig.add("target", target, draft=draft, policy="ordinary")
    plain.add("target", target)
    answers = rig.answers(PROMPTS, 60, logit_bias=bias)
    assert answers == plain.answers(PROMPTS, 60, logit_bias=bias)
    assert any(sizes[0] - 1 in answer for answer in answers)
    assert engine.speculator._proposers[-1].sources() and engine.stats.draft_tokens > 100


@pytest.mark.parametrize("cause", ["short context", "--draft-context-keep"])
def test_one_that_sees_a_cut_text_gets_sessions_instead(cause):
    # With a short sliding window, a drafter that sees the last tokens is perfect.
    model, rig = random_model("mistral", sliding_window=4), Rig()
    target, prompt = checkpoint_of(model), random_prompt(rig.rng, 300)
    draft, changes = target, {"draft_context_keep": "0.1"}
    if cause == "short context":
        short = random_model("mistral", sliding_window=4, max_position_embeddings=64)
        short.load_state_dict(model.state_dict())
        draft, changes = checkpoint_of(short), {}
    engine = rig.add("target", target, draft=draft, policy="ordinary", **changes)
    assert rig.answers([prompt], 100) == [greedy_answer(model, prompt, 100)]
    assert engine.private and engine.stats.accepted_tokens > 60
