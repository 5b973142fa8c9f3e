"""Penalties, minimum lengths, stops, bad words and logprobs, against a loop over transformers."""

import dataclasses
import random
from collections import Counter

import pytest
import torch

from spectre.engine.commands import Abort, Penalties
from spectre.engine.logits import logprobs, penalties
from spectre.errors import GRAMMAR_ERROR
from spectre.protocol.messages import Sampling
from tests.support.models import EOS, greedy_answer, random_prompt
from tests.support.rig import BASE, Rig

PROMPTS = [random_prompt(random.Random(length), length) for length in (1, 20, 45, 33)]
OPTIONS = {
    "repetition": {"penalties": Penalties(repetition=1.6)},
    "frequency": {"penalties": Penalties(frequency=-0.4)},
    "presence": {"penalties": Penalties(presence=1.5)},
    "all penalties": {"penalties": Penalties(0.8, 0.7, -1.0), "logit_bias": {9: 3.0}},
    "min_tokens": {"min_tokens": 9, "logit_bias": {EOS: 30.0}, "ignore_eos": False},
    "stop_tokens": {"min_tokens": 6, "stop_tokens": [7, 8], "logit_bias": {7: 4.0}},
}
SMALL_STEPS = dataclasses.replace(BASE, max_num_batched_tokens=24)
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@torch.no_grad()
def reference(model, prompt, count, **options):
    answer, by = [], options.get("penalties", Penalties())
    stops = set(options.get("stop_tokens", ()))
    while len(answer) < count:
        logits = model(torch.tensor([prompt + answer])).logits[0, -1]
        for token, amount in options.get("logit_bias", {}).items():
            logits[token] += amount
        for token in set(prompt + answer):
            logits[token] *= 1 / by.repetition if logits[token] > 0 else by.repetition
        for token, times in Counter(answer).items():
            logits[token] -= times * by.frequency + by.presence
        if len(answer) < options.get("min_tokens", 0):
            logits[[EOS, *stops]] = -torch.inf
        for *begun, last in options.get("bad_words", ()):
            if not begun or answer[-len(begun) :] == begun:
                logits[last] = -torch.inf
        answer.append(int(logits.argmax()))
        if answer[-1] in stops or (answer[-1] == EOS and not options.get("ignore_eos", True)):
            break
    return answer


def rigs(target, drafter, device="cpu"):
    """Plain, with steps queued as on a GPU, and speculating. All preempt, and chunk prompts."""
    for lagging, policy in [(False, "off"), (True, "off"), (False, "ordinary"), (True, "hybrid")]:
        if lagging and device == "cuda":
            continue
        base = dataclasses.replace(SMALL_STEPS, device=device, kv_cache_memory_bytes=1 << 22)
        rig = Rig(lagging=lagging, base=base)
        engine = rig.pair(target, drafter, pages=9, policy=policy)
        yield rig, engine
        assert (engine.stats.accepted_tokens > 0) == (policy != "off")
        rig.assert_nothing_leaked()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_does_what_it_says_with_drafts_or_none(
    model, target, drafter, name, device, monkeypatch
):
    monkeypatch.setattr(penalties, "SLICE", 200)
    expected = [reference(model, prompt, 30, **OPTIONS[name]) for prompt in PROMPTS]
    untouched = greedy_answer(model, PROMPTS[1], 30)
    assert expected[1] != untouched
    for rig, _ in rigs(target, drafter, device):
        bystander = rig.submit(PROMPTS[1], 30)
        requests = [rig.submit(prompt, 30, **OPTIONS[name]) for prompt in PROMPTS]
        rig.finish()
        assert [rig.tokens(request) for request in requests] == expected
        assert rig.tokens(bystander) == untouched


def test_bad_words_are_kept_out_with_drafts_or_none(model, target, drafter):
    usual = [greedy_answer(model, prompt, 30) for prompt in PROMPTS]
    # The last begins in the prompt, so it forbids nothing.
    words = [usual[0][20:21], usual[1][3:5], usual[2][9:13], [PROMPTS[3][-1], usual[3][0]]]
    expected = [reference(model, prompt, 60, bad_words=words) for prompt in PROMPTS]
    assert all(ours[:30] != theirs for ours, theirs in zip(expected[:3], usual, strict=False))
    assert expected[3][0] == usual[3][0]
    for rig, engine in rigs(target, drafter):
        bystander = rig.submit(PROMPTS[1], 30)
        assert rig.answers(PROMPTS, 60, bad_words=words) == expected
        assert rig.tokens(bystander) == usual[1]
        assert engine.stats.preemptions > 0


def test_bad_words_narrow_a_grammar_and_fail_only_the_request_that_has_nothing_left(target):
    encode, rig = target.tokenizer.encode, Rig()
    rig.add("target", target, draft=target, policy="ordinary")
    options = {"grammar": "start: /x[ab]{12}/", "ignore_eos": False}
    narrowed = rig.submit([1], 20, bad_words=list(map(encode, ["xb", "aa", "bb"])), **options)
    stuck = rig.submit([1], 20, bad_words=list(map(encode, ["xb", "aa", "ab"])), **options)
    rig.finish()
    assert rig.tokens(narrowed) == [*encode("x" + "ab" * 6), EOS]
    error = rig.outputs[stuck][-1].error
    assert error.startswith(GRAMMAR_ERROR) and "bad_words" in error
    rig.assert_nothing_leaked()


def test_a_prompt_is_ranked_even_if_it_is_cached_or_preempted_half_way(model, target, drafter):
    prompt = PROMPTS[2]
    every = model(torch.tensor([prompt])).logits[0, :-1].detach().log_softmax(1)
    own = every.gather(1, torch.tensor(prompt[1:])[:, None])
    for rig, engine in rigs(target, drafter):
        [plain] = rig.answers([prompt], 20)
        scored = rig.submit(prompt, 20, prompt_logprobs=2, rank_prompt=True)
        while not (running := engine.scheduler.running.get(scored[1])):
            rig.step()
        while not running.constraint.prompt_scorer.scores:
            rig.step()
        assert running.constraint.prompt_scorer.unfinished
        engine.scheduler._preempt(running)
        rig.finish()
        first, scores = rig.outputs[scored][0], rig.outputs[scored][0].start.scores
        assert (rig.tokens(scored), first.scores, first.start.cached) == (plain, None, 0)
        assert [score.logprob for score in scores] == pytest.approx(own[:, 0].tolist(), abs=1e-3)
        assert [score.rank for score in scores] == (every >= own).sum(1).tolist()
        assert [score.top_tokens for score in scores] == every.topk(2).indices.tolist()


def test_sampling_with_every_option_is_the_same_with_drafts(target, drafter):
    options = OPTIONS["all penalties"] | {"min_tokens": 9, "stop_tokens": [9]}
    options["sampling"] = Sampling(0.8, 40, 0.95, 0.01, key=3)
    first, *others = (rig.answers(PROMPTS, 40, **options) for rig, _ in rigs(target, drafter))
    assert others == [first] * 3


@pytest.mark.parametrize("device", DEVICES)
def test_logprobs_of_prompt_and_answer_are_the_models_own(
    model, target, drafter, device, monkeypatch
):
    monkeypatch.setattr(logprobs, "SLICE", 7)
    options = {"logprobs": 3, "prompt_logprobs": 3} | OPTIONS["all penalties"]
    for rig, engine in rigs(target, drafter, device):
        for _ in range(2):  # the second time, the prompts are in the prefix cache
            rig.submit(PROMPTS[0], 70)
            requests = [rig.submit(prompt, 60, **options) for prompt in PROMPTS]
            rig.finish()
        assert engine.stats.preemptions > 0
        for prompt, request in zip(PROMPTS, requests, strict=True):
            outputs, tokens = rig.outputs[request], torch.tensor(prompt + rig.tokens(request))
            scores = outputs[0].start.scores + [s for output in outputs for s in output.scores]
            every = model(tokens[None]).logits[0, :-1].detach().log_softmax(1)
            own, top = every.gather(1, tokens[1:, None])[:, 0], every.topk(3)
            assert [score.logprob for score in scores] == pytest.approx(own.tolist(), abs=1e-3)
            assert [score.top_tokens for score in scores] == top.indices.tolist()
            found = torch.tensor([score.top_logprobs for score in scores])
            assert torch.allclose(found, top.values, atol=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_steps_with_grammars_queue_and_change_no_answer_as_others_are_preempted(target, seed):
    rng = random.Random(seed)
    prompts = [random_prompt(rng, rng.randint(5, 30)) for _ in range(7)]
    grammars = ["start: /[a-h]{9}-[0-9]{30}/", "start: /(ab|cd){5,20}!/", ""]
    options = [
        {"penalties": Penalties(1.3, 0.4), "logprobs": 1, "ignore_eos": False}
        | ({"grammar": grammar} if (grammar := grammars[index % 3]) else {})
        for index in range(len(prompts))
    ]

    def answers(rig, **changes):
        engine = rig.add("target", target, policy="off", **changes)
        requests = [rig.submit(p, 45, **own) for p, own in zip(prompts, options, strict=True)]
        rig.step(rng.randint(5, 25))
        engine.handle(Abort(requests[0][1]))
        rig.finish()
        rig.assert_nothing_leaked()
        return engine, [rig.tokens(request) for request in requests[1:]]

    _, expected = answers(Rig())
    engine, found = answers(Rig(seed, lagging=True), pages=8)
    assert found == expected
    assert engine.runner.late_samples > 40 and engine.stats.preemptions > 0


def test_hooks_leave_out_a_request_that_has_gone_while_its_step_was_queued(target):
    options, rig = {"penalties": Penalties(2.0, 1.0), "logprobs": 1}, Rig(lagging=True)
    engine = rig.add("target", target)
    kept, gone = rig.submit([3, 4], 30, **options), rig.submit([5, 6], 30, **options)
    while not (len(rig.tokens(gone)) > 3 and len(engine._flights) == 2):
        rig.step()
    engine.handle(Abort(gone[1]))
    newcomer = rig.submit([3, 4], 30, **options)  # which takes the other's lane
    rig.finish()
    alone = Rig()
    alone.add("target", target)
    assert [rig.tokens(kept), rig.tokens(newcomer)] == 2 * alone.answers([[3, 4]], 30, **options)
