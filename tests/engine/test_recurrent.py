"""Recurrent state under rollback, branches, the prefix cache, preemption and scarce memory."""

import dataclasses
import random

import numpy as np
import pytest

from spectre.engine.commands import Abort, SetPolicy
from spectre.engine.device.loading import load_runners
from spectre.engine.device.states import TARGET_RING
from spectre.engine.device.warmup import warm_up
from spectre.engine.schedule.pages import PagePool
from spectre.engine.sequence import Row, Sequence
from spectre.engine.step import Decodes, Step
from spectre.errors import SetupError
from spectre.protocol.messages import Sampling
from spectre.speculation.arrays import Branches, Offer, Proposal
from tests.support.kinds import errors_of, expected_logits, model_of, step_logits
from tests.support.models import blurred, checkpoint_of, greedy_answer, random_prompt
from tests.support.rig import BASE, Rig
from tests.support.steps import Tree, spans_of

MODEL = model_of("qwen3.5")
TARGET, DRAFTER = checkpoint_of(MODEL), checkpoint_of(blurred(MODEL), "drafter")


def text(seed, length):
    return random_prompt(random.Random(seed), length)


def test_each_branch_has_the_logits_of_its_own_text():
    runner, _ = load_runners(dataclasses.replace(BASE, lend="memory"), TARGET)
    trunk, visible, branches = text(0, 60), [41, 50, 60], [text(seed, 8) for seed in (1, 2, 3)]
    stored = trunk + [token for step in zip(*branches, strict=True) for token in step]
    sequence = Sequence(stored, Sampling(), 0, b"", settled=40)
    assert PagePool(runner.capacity, caching=False).admit(sequence)
    step_logits(runner, Step(rows=[Row(sequence, 0, 60, 1)]))
    steps = []
    for n, start in enumerate(range(60, 84, 3)):
        spans = spans_of(Row(sequence, start, 3, 3), Tree(visible, n), runner.memory.tables)
        spans = spans._replace(tokens=np.array([stored[start : start + 3]]))
        steps.append(step_logits(runner, Step(spans=[spans])))
    for index, (seen, branch) in enumerate(zip(visible, branches, strict=True)):
        expected = expected_logits(MODEL, trunk[:seen] + branch)[seen:]
        for logits, row in zip(steps, expected, strict=True):
            assert errors_of(logits[index, None], row[None]) < 2e-4


@pytest.mark.parametrize("accepted", [0, 5, 32])
def test_the_deepest_drafts_roll_back_wherever_the_ring_stands(accepted):
    runner, _ = load_runners(BASE, TARGET)
    prompt, one = text(0, 3), np.ones(1, np.int64)
    tokens = prompt + greedy_answer(MODEL, prompt, 10 * (accepted + 1) + 1)
    expected, sequence = expected_logits(MODEL, tokens), Sequence(prompt, Sampling(), 0, b"")
    pool = PagePool(runner.capacity, caching=False)
    assert pool.admit(sequence) and pool.reserve(sequence, 400)
    step_logits(runner, Step(rows=[Row(sequence, 0, 3, 1)]))
    for start in range(3, len(tokens) - 1, accepted + 1):
        right = tokens[start + 1 : start + 1 + accepted]
        drafts = [*right, tokens[start + 1 + accepted] ^ 1, *text(start, 32)][:32]
        branches = Branches(None, np.array([[drafts]]), np.ones((1, 1, 32)))
        offer = Offer(0 * one, one, branches, 32, np.ones((1, 32)))
        decodes = Decodes(0 * one, one, Proposal([offer], 32 * one, 999 * one, np.zeros(33)))
        got = step_logits(runner, Step(decodes))
        assert len(got) == 33
        assert errors_of(got[: accepted + 1], expected[start : start + accepted + 1]).max() < 2e-4


def cached_tokens(rig, prompt):
    request = rig.submit(prompt, 6)
    rig.finish()
    assert rig.tokens(request) == greedy_answer(MODEL, prompt, 6)
    return rig.outputs[request][0].start.cached


@pytest.mark.parametrize("step_tokens", [23, 512])
def test_later_turns_and_a_shared_system_prompt_hit_the_prefix_cache(step_tokens):
    rig = Rig()
    rig.pair(TARGET, DRAFTER, max_num_batched_tokens=step_tokens)
    first = text(0, 150)
    assert cached_tokens(rig, first) == 0
    assert cached_tokens(rig, first) == 128
    # A template rewrites how the last answer opened.
    assert cached_tokens(rig, second := first[:-4] + text(1, 60)) == 128
    assert cached_tokens(rig, second + text(2, 9)) == 192
    # The first to part from a cached prompt shows where a snapshot is worth having.
    assert [cached_tokens(rig, first[:70] + text(seed, 70)) for seed in (3, 4)] == [0, 64]
    rig.assert_nothing_leaked()


def memory_for(lanes):
    return 2 * lanes * load_runners(BASE, TARGET)[0].model.state_bytes(TARGET_RING)


@pytest.mark.parametrize("seed", range(4))
def test_scarce_lanes_and_pages_change_no_answer(seed, caplog):
    rng, rig = random.Random(seed), Rig(seed, lagging=bool(seed % 2))
    lanes = 1 + seed
    options = {"kv_cache_memory_bytes": memory_for(lanes), "max_num_batched_tokens": 40}
    engine = rig.pair(TARGET, DRAFTER, pages=9, policy=("auto", "hybrid")[seed // 2], **options)
    assert f"recurrent state of only {lanes} sequences" in caplog.text
    prompts = [text(0, rng.choice([0, 35, 60])) + text(rng.randrange(3), 14) for _ in range(9)]
    requests = []
    for prompt in prompts:
        requests.append(rig.submit(prompt, 40))
        rig.step(rng.randrange(3))
        _, doomed = rig.submit(prompt[:-1], 40)
        rig.step(rng.randrange(3))
        engine.handle(Abort(doomed))
        engine.audit()
    rig.finish()
    answers = {tuple(p): greedy_answer(MODEL, list(p), 40) for p in set(map(tuple, prompts))}
    assert [rig.tokens(request) for request in requests] == [answers[tuple(p)] for p in prompts]
    assert engine.stats.accepted_tokens > 0
    # A snapshot needs a lane of its own.
    assert [cached_tokens(rig, text(9, 50)) for _ in range(2)] == [0, 32 * (lanes > 1)]
    assert engine.stats.preemptions > 0 or lanes < 3
    rig.assert_nothing_leaked()


def test_a_drafter_with_few_lanes_still_serves_its_own_users():
    rig, prompts = Rig(), [text(seed, 50) for seed in range(4)]
    rig.add(
        "drafter", TARGET, lend="memory", kv_cache_memory_bytes=memory_for(6), max_model_len=128
    )
    assert rig.engines["drafter"].runner.capacity.lanes == 2
    engine = rig.add("target", TARGET, drafter=("drafter",), policy="ordinary")
    rig.step(5)
    borrowed = [rig.submit(prompt, 30) for prompt in prompts]
    rig.step(6)
    own = [rig.submit(prompt, 30, on="drafter") for prompt in prompts]
    rig.finish()
    expected = [greedy_answer(MODEL, prompt, 30) for prompt in prompts]
    assert [rig.tokens(request) for request in borrowed + own] == 2 * expected
    assert engine.stats.accepted_tokens > 0
    rig.assert_nothing_leaked()


def test_memory_does_not_grow_with_the_depth_of_drafts():
    sizes = set()
    for depth in (1, 16):
        settings = dataclasses.replace(BASE, drafter=("drafter",), num_speculative_tokens=depth)
        sizes.add(load_runners(settings, TARGET)[0].memory.states.all.nbytes)
    assert len(sizes) == 1


def test_a_cache_too_small_for_one_state_is_refused_with_the_cause():
    with pytest.raises(SetupError, match=r"recurrent state takes \d+ bytes"):
        load_runners(dataclasses.replace(BASE, kv_cache_memory_bytes=memory_for(1) - 2), TARGET)


@pytest.mark.parametrize("lanes", [1, 9])
def test_it_warms_up_with_few_states(lanes):
    settings = dataclasses.replace(BASE, max_num_seqs=lanes, enable_prefix_caching=False)
    assert 64 in warm_up(load_runners(settings, TARGET)[0], graphs=False).measured


@pytest.mark.parametrize("lagging", [False, True])
def test_a_recurrent_draft_model_keeps_its_state_through_rollbacks_and_pauses(lagging):
    rig, prompts = Rig(lagging=lagging), [text(seed, 20 + 30 * seed) for seed in range(3)]
    engine = rig.add("target", TARGET, draft=TARGET, policy="ordinary")
    # A bias that the draft model does not know of makes some of its drafts wrong.
    options = {"logit_bias": dict.fromkeys(range(0, 256, 6), -100.0)}
    requests = [rig.submit(prompts[0], 150, **options), *(rig.submit(p, 150) for p in prompts[1:])]
    for policy in ("off", "ordinary") * 2:
        rig.step(12)
        engine.handle(SetPolicy(policy, None))
    rig.finish()
    for prompt, request in zip(prompts[1:], requests[1:], strict=True):
        assert rig.tokens(request) == greedy_answer(MODEL, prompt, 150)
        outputs = rig.outputs[request]
        assert sum(each.accepted for each in outputs) == sum(each.drafted for each in outputs) > 70
    first = rig.outputs[requests[0]]
    assert 30 < sum(each.accepted for each in first) < sum(each.drafted for each in first)
