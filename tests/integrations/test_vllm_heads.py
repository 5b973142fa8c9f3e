"""The plugin beside vLLM's own speculators, against stock vLLM with the same one.

The models are small and random. On a GPU, run it with a Python that has vLLM.
"""

import json
import random
from contextlib import contextmanager

import pytest
import torch

from benchmarks.rigs.servers import wait_until
from tests.support.engines.scripted import ScriptedDrafter
from tests.support.engines.tiny_vllm import (
    GPU,
    SIZES,
    ask_all,
    assert_same_but_for_near_ties,
    head_drafts,
    serve,
    tiny_model,
)
from tests.support.heads import saved_pair
from tests.support.models import blurred, byte_tokenizer, random_prompt, save

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

PROMPTS = [random_prompt(random.Random(n), 30 + n) for n in range(16 if GPU else 3)]
COUNT, DEPTH = (64 if GPU else 20), 3
TOLERANCE = 0.02
SPY = "--worker-extension-cls", "tests.support.engines.vllm_head_spy.Extension"
FLOAT32 = "--dtype", "float32"


def saved(kind, folder):
    """A target, and vLLM's configuration for its speculator."""
    if kind == "draft_model":
        model = tiny_model()
        target, head = save(model, folder / "target"), save(blurred(model), folder / "head")
    else:
        sizes = SIZES | {"num_attention_heads": 2, "num_key_value_heads": 2}
        _, target, head = saved_pair(kind, folder, few_tokens=True, **sizes)
    config = {"method": kind.partition("-")[0], "num_speculative_tokens": DEPTH, "model": head}
    return target, config


@contextmanager
def pair(target, config, *flags, engine_flags=()):
    """Stock vLLM with the head, the same with the plugin, and the plugin's drafter."""
    engine_flags = "--speculative-config", json.dumps(config), *SPY, *engine_flags
    with (
        ScriptedDrafter(byte_tokenizer()) as drafter,
        serve(target, *FLOAT32, engine_flags=engine_flags) as stock,
        serve(
            *(target, *FLOAT32, "--drafter", drafter.link, "--breaker-misses", 1000, *flags),
            engine_flags=engine_flags,
        ) as plugin,
    ):
        yield stock.ready(), plugin.connected(), drafter


def accepted(server, source):
    wait_until(lambda: not server.metric("borrowed_sessions"), "the last round is counted")
    return server.metric("source_accepted_tokens_total", source=source)


def compare(stock, plugin, drafter, prompts=PROMPTS, at_once=16, **options):
    expected = ask_all(stock, prompts, COUNT, **options)
    drafter.scripts = {tuple(p): each.tokens for p, each in zip(prompts, expected, strict=True)}
    answers = ask_all(plugin, prompts, COUNT, at_once, **options)
    assert_same_but_for_near_ties(expected, answers, TOLERANCE)
    return answers


def assert_the_head_drafts_as_in_stock(stock, plugin):
    """After the same text, whoever's drafts were verified on the way there."""
    theirs, ours = head_drafts(stock), head_drafts(plugin)
    both = [text for text in ours if text in theirs and len(ours[text]) == DEPTH]
    assert len(both) > 3 * len(PROMPTS)
    assert len({ours[text] for text in both}) > 1
    # On a GPU, a near-tie can fall differently in a step of another shape.
    assert sum(ours[text] == theirs[text] for text in both) >= len(both) * (0.9 if GPU else 1)


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [("eagle3-specforge", 2), ("dflash", 1), ("draft_model", 1)],
    ids=["eagle3-two-ranks", "dflash", "draft-model"],
)
def test_a_drafter_adds_to_a_head_and_changes_neither_its_drafts_nor_an_answer(
    kind, ranks, tmp_path
):
    if GPU and torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs")
    flags = "--policy", "parallel", "--num-speculative-tokens", 2 * DEPTH
    engine_flags = "--tensor-parallel-size", ranks
    with pair(*saved(kind, tmp_path), *flags, engine_flags=engine_flags) as servers:
        stock, plugin, _ = servers
        answers = compare(*servers, at_once=1)
        compare(*servers, [PROMPTS[0] + answers[0].tokens + [7], *PROMPTS[1:]])
        assert accepted(plugin, "drafter") > 0 and accepted(plugin, "head") > 0
        assert_the_head_drafts_as_in_stock(stock, plugin)
        compare(*servers, structured_outputs={"regex": "([a-c]{4}-){3}"}, ignore_eos=False)
        compare(*servers, presence_penalty=1, repetition_penalty=1.3)
