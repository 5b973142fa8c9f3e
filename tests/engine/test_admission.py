"""Calls take turns at admission, and a step's logits take memory only for what is sampled."""

import dataclasses
import random

import pytest

from spectre.engine.device import sizing
from spectre.engine.device.loading import load_runners
from tests.support.models import greedy_answer, random_prompt
from tests.support.rig import BASE, Rig

PROMPT = random_prompt(random.Random(0), 30)


@pytest.mark.parametrize(("pages", "head_start"), [(None, 0), (None, 20), (24, 20)])
def test_a_call_with_many_choices_keeps_no_other_call_waiting(model, target, pages, head_start):
    rig = Rig(base=dataclasses.replace(BASE, max_num_batched_tokens=32))
    rig.add("target", target, pages)
    choices = [rig.submit(PROMPT, 100, group=1) for _ in range(12)]
    rig.step(head_start)
    other = rig.submit(PROMPT[::-1] * 3, 1, group=2)
    rig.step(12)
    assert rig.tokens(other) == greedy_answer(model, PROMPT[::-1] * 3, 1)
    rig.finish()
    assert {tuple(rig.tokens(each)) for each in choices} == {
        tuple(greedy_answer(model, PROMPT, 100))
    }
    rig.assert_nothing_leaked()


def test_calls_of_equal_size_preempt_nothing(target):
    rig = Rig()
    engine = rig.add("target", target)
    for key in range(24):
        rig.submit(PROMPT, 10 + key, group=key // 2)
    rig.finish()
    assert engine.stats.preemptions == 0


def test_a_larger_step_reserves_no_more_logits(target, monkeypatch):
    needed = []
    monkeypatch.setattr(sizing, "_free_memory", lambda *args: needed.append(args[-1]) or 1 << 24)
    model = load_runners(BASE, target)[0].model
    model.size = dataclasses.replace(model.size, vocab=151_936)
    for tokens in (2048, 16_384):
        sizing.plan_capacity(dataclasses.replace(BASE, max_num_batched_tokens=tokens), model, None)
    assert needed[-1] < 1.02 * needed[-2]


def test_drafts_keep_within_the_samples_that_were_reserved(model, target, monkeypatch):
    monkeypatch.setattr(sizing, "STEP_SAMPLES", 10)
    rig = Rig()
    engine = rig.pair(target, target, policy="ordinary", num_speculative_tokens=8)
    requests, sampled = [rig.submit(PROMPT, 30) for _ in range(4)], []
    while not engine.idle:
        before = engine.stats.request_rounds + engine.stats.draft_tokens
        rig.step()
        sampled.append(engine.stats.request_rounds + engine.stats.draft_tokens - before)
    assert max(sampled) == 10
    assert all(rig.tokens(each) == greedy_answer(model, PROMPT, 30) for each in requests)


SMALL_STEPS = dataclasses.replace(BASE, max_num_batched_tokens=16)


def text(seed, length):
    return random_prompt(random.Random(seed), length)


def steps_to_first_token(rig, request):
    steps = 0
    while not rig.tokens(request):
        rig.step()
        steps += 1
    return steps


@pytest.mark.parametrize("long_prompts", [1, 3])
def test_a_short_prompt_waits_one_step_behind_long_ones(model, target, long_prompts):
    rig, prompts = Rig(base=SMALL_STEPS), [text(seed, 400) for seed in range(long_prompts)]
    rig.add("target", target)
    requests = [rig.submit(prompt, 3) for prompt in prompts]
    rig.step(2)
    requests.append(rig.submit(PROMPT[:5], 3))
    assert steps_to_first_token(rig, requests[-1]) == 1
    rig.finish()
    expected = [greedy_answer(model, prompt, 3) for prompt in (*prompts, PROMPT[:5])]
    assert [rig.tokens(request) for request in requests] == expected
    rig.assert_nothing_leaked()


def test_a_long_prompt_that_is_cached_passes_as_a_short_one_does(target):
    rig = Rig(base=SMALL_STEPS)
    rig.add("target", target)
    rig.answers([history := text(0, 385)], 1)
    rig.submit(text(1, 300), 1)
    rig.step(2)
    assert steps_to_first_token(rig, rig.submit([*history, 1, 2, 3], 1)) == 1


def test_short_prompts_leave_a_long_one_half_of_each_step(target):
    rig = Rig(base=SMALL_STEPS)
    rig.add("target", target)
    request = rig.submit(text(0, 400), 1)
    for seed in range(1, 200):
        rig.submit(text(seed, 7), 1)
    assert steps_to_first_token(rig, request) <= 400 / 8


def test_a_burst_with_one_long_prefix_computes_it_once(target):
    rig, prefix = Rig(base=SMALL_STEPS), text(0, 160)
    engine = rig.add("target", target)
    rig.answers([prefix + text(seed, 20) for seed in range(1, 6)], 1)
    assert engine.stats.cached_tokens == 4 * 160


def test_several_calls_with_many_choices_keep_no_small_call_waiting(target):
    rig = Rig(base=dataclasses.replace(BASE, max_num_seqs=9))
    rig.add("target", target)
    for key in range(18):
        rig.submit(PROMPT, 100, group=key // 6)
    rig.step(10)
    assert steps_to_first_token(rig, rig.submit(PROMPT[:3], 1, group=9)) <= 2


def test_a_lower_priority_is_admitted_first_and_passes_a_prefill_under_way(target):
    rig = Rig(base=SMALL_STEPS)
    rig.add("target", target)
    requests = {0: rig.submit(text(0, 100), 1)}
    rig.step()
    requests |= {own: rig.submit(text(own, 200), 1, priority=own) for own in (5, 2, -1)}
    order = []
    while len(order) < len(requests):
        rig.step()
        order += [own for own, each in requests.items() if rig.tokens(each) and own not in order]
    assert order == [-1, 0, 2, 5]


def test_the_highest_priority_is_preempted_first(model, target):
    rig = Rig()
    engine = rig.add("target", target, pages=9)
    last, first = (rig.submit(text(own, 30), 100, priority=own) for own in (1, 0))
    while len(rig.tokens(first)) < 100:
        rig.step()
    assert engine.stats.preemptions > 0
    assert len(rig.tokens(last)) < 60
    rig.finish()
    assert rig.tokens(last) == greedy_answer(model, text(1, 30), 100)
