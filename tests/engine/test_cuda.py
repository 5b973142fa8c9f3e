"""Whole engines on a GPU."""

import copy
import dataclasses
import json
import random

import numpy as np
import pytest
import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from spectre.engine.commands import SetPolicy, Submit
from spectre.engine.device.graphs import cuda_recorder
from spectre.engine.device.loading import load_runners
from spectre.engine.logits.constraints import Constraint
from spectre.engine.logits.hooks import Placed, StepHooks
from spectre.engine.logits.penalties import Penalizer
from spectre.engine.schedule.pages import PagePool
from spectre.engine.sequence import Row, Sequence
from spectre.engine.step import Decodes, Kind, Spans, Step
from spectre.kernels.devices import is_hopper
from spectre.kernels.weights import Fp8Linear
from spectre.models.checkpoint import open_checkpoint
from spectre.protocol.messages import Sampling
from spectre.speculation.arrays import Proposal
from spectre.speculation.policy.plan import Plan
from tests.support import heads
from tests.support.decoders import DECODERS, decoder_of
from tests.support.fp8 import NarrowingOps, fp8_model, save_in_fp8
from tests.support.kinds import KINDS, PROMPT, errors_of, expected_logits, logits_of, model_of
from tests.support.models import (
    VOCAB,
    blurred,
    checkpoint_of,
    greedy_answer,
    random_model,
    random_prompt,
)
from tests.support.network import Weather
from tests.support.rig import BASE, Rig, drafts_by_length, follow_plan

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = dataclasses.replace(BASE, device="cuda", kv_cache_memory_bytes=1 << 26)


def capture(runner):
    with runner.on_stream():
        runner.passes.capture(cuda_recorder())


def test_graphs_eager_runs_and_transformers_agree():
    model, rng = random_model("qwen3", head_dim=32), random.Random(0)
    target, draft = checkpoint_of(model), checkpoint_of(blurred(model))
    prompts = [random_prompt(rng, length) for length in (1, 17, 70, 33, 400, 250, 5)]
    sampling = Sampling(0.8, 50, 0.9, 0.01, key=7)
    on_cpu = Rig()
    on_cpu.add("target", target)
    sampled = on_cpu.answers(prompts, 60, sampling=sampling, logit_bias={5: 2.0})
    greedy = [greedy_answer(model, prompt, 60) for prompt in prompts]
    for eager, policy in [(True, "hybrid"), (False, "off"), (False, "ordinary"), (False, "auto")]:
        rig = Rig(base=CUDA)
        engine = rig.add("target", target, draft=draft, policy=policy, enforce_eager=eager)
        assert rig.answers(prompts, 60) == greedy
        assert rig.answers(prompts, 60, sampling=sampling, logit_bias={5: 2.0}) == sampled
        assert (engine.stats.accepted_tokens > 0) == (policy != "off")
        rig.assert_nothing_leaked()


def test_a_long_prompt_is_as_near_to_transformers_at_its_end_as_earlier():
    sizes = {"head_dim": 128, "max_position_embeddings": 8192, "initializer_range": 0.1}
    model, prompt = random_model("qwen3", **sizes), random_prompt(random.Random(0), 7000)
    rig, exact = (
        Rig(base=dataclasses.replace(CUDA, dtype="bfloat16")),
        expected_logits(model, prompt),
    )
    runner = rig.add("target", checkpoint_of(model), draft=checkpoint_of(model)).runner
    errors = errors_of(logits_of(runner, prompt, (2040, 2040, 20, 2000, 900)), exact)
    assert errors[4100:].mean() < 1.3 * errors[2000:4100].mean() < 0.05
    # Now it follows another request's decoding in each step, whose rows only the device knows.
    rig.submit(prompt[::-1][:50], 200)
    request = rig.submit(prompt, 1)
    rig.finish()
    assert rig.tokens(request)[0] in exact[-1].topk(2).indices


def test_a_busy_stream_reads_each_steps_own_inputs():
    """The host stages many steps, masks included, before the device has copied the first."""
    target, rng = checkpoint_of(random_model("qwen3", head_dim=32)), random.Random(0)
    prompts = [random_prompt(rng, length) for length in (3, 40, 90)]
    runner, _ = load_runners(CUDA, target)

    def steps(stalled):
        pool, tickets = PagePool(runner.capacity, caching=False), []
        with runner.on_stream():
            torch.cuda._sleep(int(stalled * 2e9))  # about a second
        for index, prompt in enumerate(prompts):
            sequence = Sequence(list(prompt), Sampling(), len(prompt), b"")
            assert pool.admit(sequence)
            assert pool.reserve(sequence, len(prompt) + 16)
            matcher = LLMatcher(words, LLMatcher.grammar_from_regex("abc"[index]))
            mask = Constraint(Submit(0, prompt, 9, grammar="given"), [], Penalizer(), matcher)
            row, one = Row(sequence, 0, len(prompt), 1), np.ones(1, np.int64)
            tickets.append(runner.launch(Step(rows=[row], hooked=True)))
            runner.resume(tickets[-1], StepHooks([Placed(mask, row, 0, 0)]))
            decodes = Decodes(sequence.lane * one, len(prompt) * one, Proposal.nothing(1))
            tickets += (runner.launch(Step(decodes)) for _ in range(4))
        queued = not tickets[0].done()
        return [runner.collect(ticket).committed.lists()[0] for ticket in tickets], queued

    words = from_tokenizer(target.tokenizer, VOCAB)
    for graphs in (False, True):
        if graphs:
            capture(runner)
        expected, _ = steps(stalled=False)
        assert [target.tokenizer.decode(tokens) for tokens in expected[::5]] == ["a", "b", "c"]
        got, queued = steps(stalled=True)
        assert got == expected
        assert queued or not graphs  # eager steps can fill the driver's queue, and then wait


@pytest.mark.parametrize(
    ("policy", "drafter_on"), [("ordinary", "cuda"), ("auto", "cuda"), ("parallel", "cpu")]
)
def test_grammars_preemption_and_a_remote_drafter_change_nothing(policy, drafter_on, monkeypatch):
    # A drafter on another device delivers to the mailbox, far later than the rig's clock says.
    monkeypatch.setattr("spectre.engine.device.cuda_rounds.POLL_SECONDS", 5e-8)
    model, rng = random_model("qwen3", head_dim=32), random.Random(0)
    target, prompts = checkpoint_of(model), [random_prompt(rng, 30) for _ in range(4)]
    grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": "^[a-z ]{40}$"})
    options = {"grammar": grammar, "ignore_eos": False}
    on_cpu, rig = Rig(), Rig(weather=Weather(delay=0.002), base=CUDA)
    on_cpu.add("target", target)
    rig.add("drafter", checkpoint_of(blurred(model)), lend="memory", device=drafter_on)
    engine = rig.add("target", target, pages=12, drafter=("drafter",), policy=policy)
    rig.step(5)
    assert rig.answers(prompts, 60) == on_cpu.answers(prompts, 60)
    answers = rig.answers(prompts, 60, **options)
    assert answers == on_cpu.answers(prompts, 60, **options)
    assert all(len(json.loads(target.tokenizer.decode(each[:-1]))) == 40 for each in answers)
    assert engine.stats.preemptions > 0
    assert engine.stats.accepted_tokens > 0
    rig.assert_nothing_leaked()


@pytest.mark.parametrize("fused_tokens", [16, 0], ids=["fused", "tiled"])
def test_overlapping_kernels_match_the_library_products(fused_tokens):
    """In a graph and in a chain, where a kernel that read too early would show."""
    shape = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
    model = random_model(
        "qwen3", head_dim=128, initializer_range=0.02, num_hidden_layers=4, **shape
    )
    settings = dataclasses.replace(
        CUDA, dtype="bfloat16", max_num_seqs=16, max_num_batched_tokens=16
    )
    runners = [load_runners(settings, checkpoint_of(model))[0] for _ in range(2)]
    runners[0].model.ops.fused_tokens = fused_tokens
    runners[1].model.ops.fused_tokens = runners[1].model.ops.products.own_tokens = 0
    capture(runners[0])
    for batch in (1, 3, 8, 16):
        results = []
        for runner in [runners[0]] * 10 + [runners[1]]:
            pool, rows = PagePool(runner.capacity, caching=False), []
            for index in range(batch):
                sequence = Sequence([index], Sampling(), 0, b"")
                assert pool.admit(sequence)
                rows.append(Row(sequence, 0, 1, 0))
            runner.launch(Step(rows=rows))
            survey = Spans.of(rows)._replace(sampled=np.ones(batch, np.int64), kind=Kind.SURVEY)
            tickets = [runner.launch(Step(spans=[survey]))]
            tickets.append(runner.launch(Step(spans=[survey.following()], repeats=11)))
            results.append([runner.collect(ticket).sampled[0] for ticket in tickets])
        *own, library = results
        for _, chain in own:
            assert (chain.tokens == own[0][1].tokens).all()
            assert (chain.confidences == own[0][1].confidences).all()
        assert own[0][0].confidences == pytest.approx(library[0].confidences, rel=0.05)


SMALL = dataclasses.replace(CUDA, max_num_batched_tokens=32)


@pytest.mark.parametrize("kind", ["smollm3", "gpt2", "phi", "mixtral", "gemma2"])
def test_transformers_code_in_bfloat16_is_near_its_own_and_in_graphs_where_it_can_be(kind):
    model, rig = decoder_of(kind), Rig(base=dataclasses.replace(SMALL, dtype="bfloat16"))
    runner = rig.add("target", checkpoint_of(model)).runner
    # torch's grouped matrix multiplication reads its sizes on the host, except on these GPUs.
    has_graphs = kind != "mixtral" or is_hopper(runner.model.device)
    assert bool(runner.passes.padded_to) == has_graphs
    exact, theirs = expected_logits(model), expected_logits(copy.deepcopy(model).bfloat16())
    assert errors_of(logits_of(runner), exact).median() < 2 * errors_of(theirs, exact).median()


@pytest.mark.parametrize("kind", [*KINDS, *DECODERS])
def test_each_family_has_the_logits_and_answers_of_transformers_through_graphs(kind):
    model, rng = model_of(kind) if kind in KINDS else decoder_of(kind), random.Random(0)
    target, rig = checkpoint_of(model), Rig(base=SMALL)
    prompts = [random_prompt(rng, length) for length in (1, 17, 70)]
    rig.add("drafter", checkpoint_of(blurred(model)), lend="memory", draft_vocab=192)
    engine = rig.add("target", target, drafter=("drafter",), policy="ordinary", lookup=True)
    assert errors_of(logits_of(engine.runner), expected_logits(model)).max() < 1e-3
    expected = [greedy_answer(model, prompt, 60) for prompt in prompts]
    rig.step(5)
    for policy in ("ordinary", "auto", "off"):
        engine.handle(SetPolicy(policy, None))
        assert rig.answers(prompts, 60) == expected
    assert 0 < engine.stats.accepted_tokens < engine.stats.draft_tokens
    assert engine.stats.cached_tokens > 0
    rig.assert_nothing_leaked()


@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("qwen3", "compressed-tensors by channel"),
        ("qwen3_moe", None),
        ("qwen3_5_moe_text", "blocks"),
    ],
)
def test_fp8_through_graphs_is_as_near_to_transformers_as_its_rounding_allows(
    family, form, tmp_path, monkeypatch
):
    true = save_in_fp8(fp8_model(family), tmp_path, form) if form else fp8_model(family)
    checkpoint = open_checkpoint(str(tmp_path)) if form else checkpoint_of(true)
    rig = Rig(base=dataclasses.replace(SMALL, dtype="bfloat16", quantization="fp8"))
    engine = rig.add("target", checkpoint, draft=checkpoint, policy="ordinary", draft_weights="fp8")
    got, [answer] = logits_of(engine.runner), rig.answers([PROMPT], 60)
    assert engine.stats.accepted_tokens > 0
    # Each token of the answer is the best, or as near to it as the logits' error.
    scores = expected_logits(true, PROMPT + answer)[len(PROMPT) - 1 : -1]
    worst = (got - expected_logits(true)).abs().max()
    assert (scores.max(1).values - scores[range(60), answer]).max() < 2 * worst
    monkeypatch.setattr("spectre.models.decoder.ops_for", lambda size, *_: NarrowingOps(size))
    rounded = logits_of(load_runners(dataclasses.replace(BASE, quantization="fp8"), checkpoint)[0])
    ours, least = (errors_of(each, expected_logits(true)).median() for each in (got, rounded))
    assert least / 1.5 < ours < 1.5 * least


@pytest.mark.parametrize(("hidden", "narrowed"), [(1024, False), (2048, True)])
def test_a_private_drafter_is_in_fp8_only_if_it_is_large(hidden, narrowed):
    checkpoint = checkpoint_of(random_model("qwen3", head_dim=32, hidden_size=hidden))
    runners = load_runners(dataclasses.replace(CUDA, dtype="bfloat16"), checkpoint, checkpoint)
    assert [isinstance(each.model.head, Fp8Linear) for each in runners] == [False, narrowed]


def test_lookups_change_no_answer():
    model = random_model("qwen3", head_dim=32)
    prompts = [random_prompt(random.Random(seed), 30) for seed in range(3)]
    rig = Rig(base=SMALL)
    engine = rig.add("target", checkpoint_of(model), lookup=True)
    for prompt in prompts:
        expected = greedy_answer(model, prompt, 60)
        predicted = [*expected[:25], 7, *expected[30:]]
        assert rig.answers([prompt], 60, prediction=predicted) == [expected]
    assert engine.stats.accepted_tokens > 60


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_a_step_with_a_grammar_is_sampled_after_the_verdict_that_it_queued_behind(eager):
    target, rng = checkpoint_of(random_model("qwen3", head_dim=32)), random.Random(0)
    prompts = [random_prompt(rng, 30) for _ in range(4)]
    options = {"grammar": "start: /([a-h]{3}[0-9]{2}-){6}/", "ignore_eos": False}
    on_cpu, rig = Rig(), Rig(base=CUDA)
    on_cpu.add("target", target)
    rig.add("target", target, policy="off", enforce_eager=eager)
    assert rig.answers(prompts, 60, **options) == on_cpu.answers(prompts, 60, **options)


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_bad_words_and_a_prompts_ranks_are_as_on_a_cpu(eager):
    model, rng = random_model("qwen3", head_dim=32), random.Random(0)
    target, prompts = checkpoint_of(model), [random_prompt(rng, size) for size in (1, 30, 70)]
    usual = [greedy_answer(model, prompt, 60) for prompt in prompts]
    words, found = [usual[0][20:21], usual[1][3:5], usual[2][9:13]], []
    for base in (BASE, SMALL):
        rig, draft = Rig(base=base), checkpoint_of(blurred(model))
        engine = rig.add("target", target, 9, draft, policy="ordinary", enforce_eager=eager)
        answers = rig.answers(prompts, 60, bad_words=words)
        assert all(ours != theirs for ours, theirs in zip(answers, usual, strict=True))
        scored = [rig.submit(prompt, 60, prompt_logprobs=2, rank_prompt=True) for prompt in prompts]
        rig.finish()
        assert list(map(rig.tokens, scored)) == usual
        assert engine.stats.accepted_tokens > 0 and engine.stats.preemptions > 0
        scores = [score for each in scored for score in rig.outputs[each][0].start.scores]
        found.append((answers, np.array([[s.logprob, s.rank, *s.top_logprobs] for s in scores])))
        rig.assert_nothing_leaked()
    (expected, on_cpu), (answers, on_gpu) = found
    assert answers == expected and on_gpu.shape == (29 + 69, 4)
    # A near-tie may move a rank by one.
    assert (abs(on_gpu - on_cpu) <= [1e-3, 1, 1e-3, 1e-3]).all()


@pytest.mark.parametrize("kind", heads.KINDS)
def test_a_head_drafts_on_a_gpu_as_on_a_cpu_and_trees_change_no_answer(kind, tmp_path):
    checkpoint = heads.saved_pair(kind, tmp_path, few_tokens=True).open()
    prompts = [random_prompt(random.Random(length), length) for length in (1, 20, 70)]
    seeded, found = {"sampling": Sampling(1.0, key=7)}, []
    for base in (BASE, dataclasses.replace(CUDA, max_num_batched_tokens=256)):
        rig = Rig(base=base)
        engine = rig.add("target", checkpoint)
        follow_plan(engine, chains := Plan(in_round_requests=9, in_round_depth=4))
        drafts = drafts_by_length(engine)
        answers = rig.answers(prompts[1:2], 60, **seeded)
        del engine.speculator.started
        follow_plan(engine, chains._replace(trees=True))
        answers += rig.answers(prompts, 60, **seeded) + rig.answers(prompts[:1], 60)
        found.append((answers, {length: own for length, own in drafts.items() if length < 70}))
        assert engine.stats.accepted_tokens > 40 and engine.speculator._proposers[-1].sources()
        rig.assert_nothing_leaked()
    assert found[1] == found[0]
