"""Whole engines on the GPU's path, against the CPU's.

With no GPU, Triton interprets the kernels and a graph's replay is emulated.
"""

import dataclasses
import random

import pytest

from spectre.engine.device.graphs import cuda_recorder
from spectre.engine.device.loading import beside, load_runners
from spectre.engine.device.runner import Runner
from spectre.protocol.messages import Sampling
from spectre.speculation.policy.plan import Plan
from tests.support.decoders import decoder_of
from tests.support.heads import saved_pair
from tests.support.models import blurred, checkpoint_of, greedy_answer, random_model, random_prompt
from tests.support.rig import BASE, Rig, follow_plan, next_drafts
from tests.support.steps import DEVICE

pytest.importorskip("triton")
from spectre.kernels.cuda.ops import TritonOps

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
MODEL = random_model(num_hidden_layers=1)
TARGET, DRAFTER = checkpoint_of(MODEL), checkpoint_of(blurred(MODEL))
SMALL = dataclasses.replace(
    BASE, max_num_seqs=2, lend_max_sessions=2, max_num_batched_tokens=8, max_model_len=96
)


def emulated(work):
    output = work()
    return lambda: output.copy_(work()), output


def recorder():
    return cuda_recorder() if DEVICE.type == "cuda" else emulated


def in_graphs(settings, checkpoint, draft=None):
    settings = dataclasses.replace(settings, device=DEVICE.type, kv_cache_memory_bytes=1 << 22)
    loaded, drafter = load_runners(settings, checkpoint, draft)
    runner = Runner(loaded.model, loaded.capacity, kernels=True)
    drafter = drafter and beside(runner, drafter.model, 0)
    for passes in filter(None, (runner.passes, drafter)):
        model = passes.model
        if DEVICE.type == "cpu":
            model.ops = TritonOps(model.size, DEVICE, model.dtype)
        if DEVICE.type == "cpu" and (head := model.draft_head):
            head.ops = TritonOps(head.ops._size, DEVICE, model.dtype)
        with runner.on_stream():
            passes.capture(recorder())
    if runner.head_passes:
        with runner.on_stream():
            runner.head_passes.capture(recorder(), trees=True)
    return runner, drafter


@pytest.mark.parametrize("drafts", ["in the round", "ahead"])
def test_queued_rounds_in_padded_graphs_give_the_answers_of_plain_steps(drafts, monkeypatch):
    rng, plain, rig = random.Random(0), Rig(), Rig(base=SMALL)
    monkeypatch.setattr("tests.support.rig.load_runners", in_graphs)
    options = {"policy": "parallel", "num_speculative_tokens": 2}
    if drafts == "ahead":
        engine = rig.pair(TARGET, DRAFTER, **options)
    else:
        engine = rig.add("target", TARGET, draft=DRAFTER, **options)
    monkeypatch.undo()
    plain.add("target", TARGET)
    asked = [
        (random_prompt(rng, 11), {}),
        (random_prompt(rng, 2), {"sampling": Sampling(0.8, key=7), "logit_bias": {5: 2.0}}),
    ]
    found = []
    for each in (plain, rig):
        requests = [each.submit(prompt, 14, **own) for prompt, own in asked]
        each.finish()
        found.append([each.tokens(request) for request in requests])
    assert found[1] == found[0]
    assert engine.stats.accepted_tokens > 4


@pytest.mark.parametrize(("kind", "has_graphs"), [("gemma2", True), ("gpt2", False)])
def test_transformers_code_runs_in_graphs_if_it_can_and_else_eagerly(kind, has_graphs, monkeypatch):
    model, rig = decoder_of(kind), Rig(base=SMALL)
    if not has_graphs:
        monkeypatch.setattr("spectre.models.families.generic.Generic._waits_for", lambda *_: True)
    monkeypatch.setattr("tests.support.rig.load_runners", in_graphs)
    target = checkpoint_of(model)
    engine = rig.add("target", target, draft=target, policy="ordinary", num_speculative_tokens=2)
    assert bool(engine.runner.passes.padded_to) == has_graphs
    prompts = [random_prompt(random.Random(length), length) for length in (11, 2)]
    assert rig.answers(prompts, 7) == [greedy_answer(model, prompt, 7) for prompt in prompts]
    assert engine.stats.accepted_tokens > 4


@pytest.mark.parametrize("kind", ["mtp", "dflash"])
def test_a_head_in_padded_graphs_drafts_as_it_does_in_plain_steps(kind, tmp_path, monkeypatch):
    checkpoint = saved_pair(kind, tmp_path, few_tokens=True, num_hidden_layers=2).open()
    prompt, seeded = random_prompt(random.Random(0), 9), {"sampling": Sampling(1.0, key=7)}
    with monkeypatch.context() as patched:
        patched.setattr("tests.support.rig.load_runners", in_graphs)
        engine = (rig := Rig(base=SMALL)).add("target", checkpoint)
    follow_plan(engine, Plan(in_round_requests=1, in_round_depth=2, trees=True))
    request = rig.submit(prompt, 40, **seeded)
    while len(rig.tokens(request)) < 6:
        rig.step()
    length, in_a_graph = next_drafts(engine, beams=True)
    assert engine.stats.accepted_tokens

    plain = Rig(base=SMALL)
    follow_plan(engine := plain.add("target", checkpoint), Plan())
    answer = plain.submit(prompt, 40, **seeded)
    while len(prompt + plain.tokens(answer)) < length:
        plain.step()
    assert plain.tokens(answer)[:6] == rig.tokens(request)[:6]
    assert next_drafts(engine, beams=True) == (length, in_a_graph)
