"""Draft heads and trees in a whole engine. Their targets say few tokens, so drafts often pass."""

import dataclasses
import json
import random
import re

import numpy as np
import pytest
import torch

from benchmarks.rigs.servers import Server
from spectre.engine.commands import Penalties, ThinkingBudget
from spectre.protocol.messages import Sampling
from spectre.speculation.arrays import Origin
from spectre.speculation.policy.plan import Job, Plan
from tests.support.heads import KINDS, saved_pair
from tests.support.models import (
    blurred,
    byte_tokenizer,
    checkpoint_of,
    greedy_answer,
    random_model,
    random_prompt,
)
from tests.support.rig import Rig, drafts_by_length, follow_plan, next_drafts

PROMPTS = [random_prompt(random.Random(length), length) for length in (1, 20, 70)]
ONE_OF_EACH = "mtp", "eagle3-specforge", "dflash", "assistant"
TREES = Plan(in_round_requests=99, in_round_depth=5, trees=True)
CHAINS = TREES._replace(trees=False)
# A greedy random model soon repeats one token. With this its text varies, and drafts still pass.
SEEDED = {"sampling": Sampling(0.4, key=7)}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    return {kind: saved_pair(kind, folder, few_tokens=True) for kind in KINDS}


def serving(checkpoint, plan=TREES, lagging=False, **changes):
    rig = Rig(lagging=lagging)
    follow_plan(engine := rig.add("target", checkpoint, **changes), plan)
    return rig, engine


def plain(checkpoint, **changes):
    rig = Rig()
    rig.add("target", dataclasses.replace(checkpoint, head=None), **changes)
    return rig


@pytest.mark.parametrize("lagging", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_answers_stay_the_same_through_chunks_pauses_and_preemption(pairs, kind, lagging):
    checkpoint = pairs[kind].open()
    rig, engine = serving(checkpoint, lagging=lagging, pages=12, max_num_batched_tokens=60)
    asked = [(PROMPTS[0], {}), (PROMPTS[1], SEEDED), (PROMPTS[2], {})]
    requests = [rig.submit(prompt, 70, **options) for prompt, options in asked]
    for plan in (Plan(), CHAINS, TREES):
        rig.step(8)
        follow_plan(engine, plan)
    rig.finish()
    without = plain(checkpoint)
    expected = [without.answers([prompt], 70, **options)[0] for prompt, options in asked]
    assert list(map(rig.tokens, requests)) == expected
    assert engine.stats.accepted_by[Origin.HEAD] > 10 and engine.stats.preemptions
    rig.assert_nothing_leaked()


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_a_tree_has_more_accepted_than_a_chain_and_the_same_answer(pairs, kind):
    checkpoint, rounds = pairs[kind].open(), []
    expected = plain(checkpoint).answers(PROMPTS[1:2], 60, **SEEDED)
    for plan in (CHAINS, TREES):
        rig, engine = serving(checkpoint, plan)
        assert rig.answers(PROMPTS[1:2], 60, **SEEDED) == expected
        rounds.append(engine.speculator.rounds.total())
    assert rounds[1] < 0.8 * rounds[0]


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_a_heads_kv_is_right_whichever_drafts_were_verified(pairs, kind):
    """After trees, lookups and a pause, it drafts what it would have from the text alone."""
    checkpoint = pairs[kind].open()
    rig, engine = serving(checkpoint, TREES._replace(looks_up=True), lookup=True)
    request, drafts = rig.submit(PROMPTS[1], 200), drafts_by_length(engine)
    for plan in (Plan(), TREES, CHAINS):
        rig.step(5)
        follow_plan(engine, plan)
    rig.step(2)
    drafts.clear()
    rig.step(3)
    text, afresh = PROMPTS[1] + rig.tokens(request), {}
    for length in drafts:
        rig, engine = serving(checkpoint, CHAINS)
        found = drafts_by_length(engine)
        rig.answers([text[: length - 1]], 9)
        afresh[length] = found[length]
    assert drafts and drafts == afresh


@pytest.mark.parametrize("kind", ["mtp", "eagle3-specforge", "assistant"])
def test_each_path_of_a_beam_drafts_what_a_chain_along_it_would(pairs, kind):
    rig, engine = serving(pairs[kind].open(), Plan())
    rig.submit(PROMPTS[1], 9, **SEEDED)
    rig.step(3)
    head, lanes = engine.runner.model.draft_head, np.array(list(engine.scheduler.lanes.requests))
    with engine.runner.on_stream():
        beam = engine.runner.head_passes.draft(lanes, lanes, 3, beams=True)
    sample = head.sample
    for path in range(4):
        parent, second = divmod(int(beam.taken[0, 1, path]), 4)
        choices = iter([int(beam.taken[0, 0, parent]), second, 0])

        def choosing(*inputs, choices=choices):
            samples = sample(*inputs)
            samples[1] = samples[1 + next(choices)]
            return samples

        head.sample = choosing
        assert next_drafts(engine, beams=False)[1][2][0] == beam.samples[0, 2, path, 1:5].tolist()


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_grammars_penalties_and_logprobs_hold_with_a_head(pairs, kind):
    options = {"penalties": Penalties(1.1), "grammar": "start: /[a-d]+ [ab]+/", "logprobs": 1}
    options |= SEEDED
    rig, engine = serving(checkpoint := pairs[kind].open(), lagging=True)
    requests = [rig.submit(PROMPTS[0], 50, **SEEDED), rig.submit(PROMPTS[1], 30, **options)]
    rig.finish()
    without = plain(checkpoint)
    expected = without.answers(PROMPTS[:1], 50, **SEEDED)
    expected += without.answers(PROMPTS[1:2], 30, **options)
    assert list(map(rig.tokens, requests)) == expected
    assert engine.stats.accepted_tokens > 10


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_a_head_lowers_no_hits_of_the_prefix_cache_and_drafts_alike_after_one(pairs, kind):
    (rig, engine), without = serving(checkpoint := pairs[kind].open(), CHAINS), plain(checkpoint)
    drafts, rounds = drafts_by_length(engine), []
    for prompt in (PROMPTS[2], PROMPTS[2]):
        [answer] = rig.answers([prompt], 40)
        assert [answer] == without.answers([prompt], 40)
        rounds.append(drafts.copy())
        drafts.clear()
    next_turn = [PROMPTS[2] + answer + [1, 2, 3]]
    assert rig.answers(next_turn, 20) == without.answers(next_turn, 20)
    assert engine.stats.cached_tokens == without.engines["target"].stats.cached_tokens >= 96
    assert rounds[0] == rounds[1]


def test_a_seeded_head_draws_with_the_targets_noise(pairs):
    """At this temperature the noise decides each token, so a head that shares it is right."""
    for kind in ("mtp", "dflash", "assistant"):
        rig, engine = serving(pairs[kind].open(), CHAINS)
        rig.answers(PROMPTS[1:2], 60, sampling=Sampling(1e4, key=3))
        assert engine.stats.accepted_tokens > 0.9 * engine.stats.draft_tokens > 30


def test_a_head_that_fails_leaves_the_server_answering(pairs, caplog):
    rig, engine = serving(pairs["dflash"].open())
    engine.runner.model.draft_head.forward = lambda *_: 1 / 0
    assert rig.answers(PROMPTS[1:2], 20) == [greedy_answer(pairs["dflash"].model, PROMPTS[1], 20)]
    assert caplog.text.count("serving goes on without it") == 1


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gemma3_text"])
def test_a_draft_models_runners_up_make_a_tree(family):
    model, rounds = random_model(family), []
    for plan in (CHAINS, TREES):
        rig, engine = serving(checkpoint_of(model), plan, draft=checkpoint_of(blurred(model, 0.15)))
        assert rig.answers(PROMPTS, 60) == [greedy_answer(model, each, 60) for each in PROMPTS]
        rounds.append(engine.stats.accepted_tokens)
    assert rounds[1] > 1.1 * rounds[0]


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_in_16_bits_a_tree_leaves_the_same_kv_to_the_bit(family):
    model = random_model(family, hidden_size=64, intermediate_size=64, head_dim=32, vocab_size=288)
    target, found = checkpoint_of(model.bfloat16()), []
    for plan in (Plan(), TREES):
        draft = checkpoint_of(blurred(model, 0.1))
        rig, engine = serving(target, plan, draft=draft, dtype="bfloat16")
        if type(engine.runner.model.ops).__name__ != "CompiledOps":
            pytest.skip("needs the C kernels")
        request = rig.submit(PROMPTS[1], 200)
        while len(rig.tokens(request)) < 100:
            rig.step()
        [running] = engine.scheduler.running.values()
        pages = engine.runner.memory.caches[-1].kv.unflatten(0, (-1, 16))[
            running.sequence.pages[:7]
        ]
        found.append((pages.clone(), engine.stats.accepted_tokens))
    assert torch.equal(found[0][0], found[1][0]) and found[1][1] > 30


@pytest.mark.parametrize("trees", [False, True])
def test_a_request_that_rolls_back_takes_the_heads_drafts_and_no_round_waits(pairs, trees):
    pair, rig = pairs["eagle3-specforge"], Rig(lagging=True)
    engine = rig.pair(checkpoint := pair.open(), checkpoint_of(blurred(pair.model, 0.05)))
    plan = CHAINS._replace(sessions=9, ahead=Job(6, 2), in_round_depth=2, trees=trees)
    follow_plan(engine, plan)
    selections, started = [], engine.speculator.started
    engine.speculator.started = lambda own, now: selections.append(own) or started(own, now)
    expected = plain(checkpoint).answers(PROMPTS[1:], 80, **SEEDED)
    assert rig.answers(PROMPTS[1:], 80, **SEEDED) == expected
    accepted = engine.stats.accepted_by
    assert accepted[Origin.DRAFTER] > 20 and accepted[Origin.HEAD] > 3
    # Only the steps that end a prompt or an answer have a request with no drafts.
    assert sum(int((own.verified == 0).sum()) for own in selections) <= 8
    assert engine.runner.deliveries
    rig.assert_nothing_leaked()


def test_a_prediction_and_a_head_that_disagree_each_have_a_branch(pairs):
    checkpoint = pairs["dflash"].open()
    [answer] = plain(checkpoint).answers(PROMPTS[1:2], 90, **SEEDED)
    prediction = [7 if place % 6 == 5 else token for place, token in enumerate(answer)]
    rounds = []
    for in_round, given in [(0, prediction), (1, []), (1, prediction)]:
        plan = TREES._replace(looks_up=True, in_round_requests=in_round)
        rig, engine = serving(checkpoint, plan, lookup=True)
        assert rig.answers(PROMPTS[1:2], 90, prediction=given, **SEEDED) == [answer]
        rounds.append(engine.speculator.rounds.total())
    assert rounds[2] < min(rounds[:2])


def test_a_head_can_draft_from_only_the_likely_tokens(pairs):
    rig, engine = serving(checkpoint := pairs["mtp"].open(), CHAINS, draft_vocab=64)
    expected = plain(checkpoint).answers(PROMPTS[:1], 60, **SEEDED)
    assert rig.answers(PROMPTS[:1], 60, **SEEDED) == expected
    assert len(engine.runner.model.draft_head.ids) == 64 and engine.stats.accepted_tokens


def test_an_answer_goes_on_under_its_grammar_when_drafts_cross_the_end_of_a_thought(pairs):
    closing = byte_tokenizer().encode("</t>")
    budget = ThinkingBudget(6, "", "</t>", closing, dict(zip(closing, "</t>", strict=True)))
    options = {"thinking_budget": budget, "grammar": 'start: /[a-z]*/ "</t>" /[0-9]{30}/', **SEEDED}
    rig, engine = serving(checkpoint := pairs["mtp"].open(), lagging=True)
    [answer] = rig.answers(PROMPTS[1:2], 40, **options)
    assert [answer] == plain(checkpoint).answers(PROMPTS[1:2], 40, **options)
    assert re.fullmatch(r"[a-z]{6}</t>\d{30}", byte_tokenizer().decode(answer))
    assert engine.stats.draft_tokens > 40


@pytest.mark.parametrize("kind", ["mtp", "dflash-speculators"])
def test_a_server_drafts_with_a_head_and_needs_no_tuning(pairs, kind):
    model, target, head = pairs[kind]
    flags = ["--speculative-config", json.dumps({"method": "dflash", "model": head})] * bool(head)
    with Server(target, "--no-lookup", "--device", "cpu", "--dtype", "float32", *flags) as server:
        body = {"prompt": PROMPTS[1], "max_tokens": 40, "temperature": 0, "ignore_eos": True}
        [choice] = server.ready().http.post("/v1/completions", json=body).json()["choices"]
        assert choice["text"] == byte_tokenizer().decode(greedy_answer(model, PROMPTS[1], 40))
        metrics = server.http.get("/metrics").text
        assert re.search(r'source_draft_tokens_total{.*source="head".*} [1-9]', metrics)
        assert "Drafting with the" in server.log
