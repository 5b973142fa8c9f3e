"""The plugin beside vLLM's own speculators, against stock vLLM with the same one.

The models are small and random. On a GPU, run it with a Python that has vLLM.
"""

import json
import random
import re
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

from benchmarks.rigs.servers import free_port, wait_until
from spectre.speculation.policy.auto import PROBE_DEPTH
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
from tests.support.models import VOCAB, blurred, byte_tokenizer, random_prompt, save

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

PROMPTS = [random_prompt(random.Random(n), 30 + n) for n in range(16 if GPU else 3)]
COUNT, DEPTH = (64 if GPU else 20), 3
TOLERANCES = {"float32": 0.02, "bfloat16": 0.15}
# On a CPU, vLLM has a delta net only in 16 bits, and Triton's interpreter is too slow for it.
NO_DELTA_NET = {"layer_types": ["full_attention"] * 2}
SPECIAL = {
    "mtp": {"linear_num_key_heads": 1, "linear_num_value_heads": 2} if GPU else NO_DELTA_NET,
    # All experts are used, because in bfloat16 a near-tie between two would move the logits.
    "mtp-experts": NO_DELTA_NET
    | {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 4},
    "assistant": {"global_head_dim": 256},
}
if GPU:
    SPECIAL["mtp"] |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
SPY = "--worker-extension-cls", "tests.support.engines.vllm_head_spy.Extension"


def saved(kind, folder):
    """A target, and vLLM's configuration for its speculator."""
    method = kind.partition("-")[0].replace("assistant", "mtp")
    if kind == "draft_model":
        model = tiny_model()
        target, head = save(model, folder / "target"), save(blurred(model), folder / "head")
    else:
        sizes = SIZES | {"num_attention_heads": 2, "num_key_value_heads": 2} | SPECIAL.get(kind, {})
        _, target, head = saved_pair(kind, folder, few_tokens=True, **sizes)
    return target, {"method": method, "num_speculative_tokens": DEPTH, "model": head}


@contextmanager
def pair(target, config, *flags, engine_flags=(), dtype="float32", stock_has_head=True):
    """Stock vLLM with the head, the same with the plugin, and a drafter that is not up yet."""
    engine_flags = *engine_flags, "--max-logprobs", VOCAB
    with_head = "--speculative-config", json.dumps(config), *SPY, *engine_flags
    env = {} if config["model"] else {"NEEDS_QWEN3_5": "1"}
    start = partial(serve, target, "--dtype", dtype, env=env)
    # For some types of model, transformers adds special tokens to a tokenizer as it loads it.
    drafter = ScriptedDrafter(AutoTokenizer.from_pretrained(target))
    with (
        start(engine_flags=with_head if stock_has_head else engine_flags) as stock,
        start(
            *("--drafter", drafter.link, "--breaker-misses", 1000, *flags), engine_flags=with_head
        ) as plugin,
    ):
        stock.tolerance = TOLERANCES[dtype]
        yield stock.ready(), plugin.ready(), drafter


def accepted(server, source):
    wait_until(lambda: not server.metric("borrowed_sessions"), "the last round is counted")
    return server.metric("source_accepted_tokens_total", source=source)


def compare(stock, plugin, drafter, prompts=PROMPTS, at_once=16, **options):
    # With few likely tokens, all the others tie, so the one that wins a near-tie may be any.
    expected = ask_all(stock, prompts, COUNT, logprobs=VOCAB, **options)
    drafter.scripts = {tuple(p): each.tokens for p, each in zip(prompts, expected, strict=True)}
    answers = ask_all(plugin, prompts, COUNT, at_once, **options)
    assert_same_but_for_near_ties(expected, answers, stock.tolerance)
    return answers


def assert_the_head_drafts_as_in_stock(stock, plugin):
    """After the same text, whoever's drafts were verified on the way there."""
    theirs, ours = head_drafts(stock), head_drafts(plugin)
    both = [text for text in ours if text in theirs and len(ours[text]) == DEPTH]
    assert len(both) > 2 * len(PROMPTS)
    assert len({ours[text] for text in both}) > 1
    # On a GPU, a near-tie can fall differently in a step of another shape.
    assert sum(ours[text] == theirs[text] for text in both) >= len(both) * (0.9 if GPU else 1)


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("eagle3-specforge", 2),
        *((kind, 1) for kind in ("eagle3-speculators", "dflash", "dspark", "draft_model")),
        *((kind, 1) for kind in ("mtp", "mtp-experts", "assistant")),
    ],
    ids=lambda value: {1: "one_rank", 2: "two_ranks"}.get(value, value),
)
def test_a_drafter_adds_to_a_head_and_changes_neither_its_drafts_nor_an_answer(
    kind, ranks, tmp_path
):
    if GPU and torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs")
    flags = "--policy", "parallel", "--num-speculative-tokens", 2 * DEPTH
    options = {"engine_flags": ("--tensor-parallel-size", ranks, "--gdn-prefill-backend", "triton")}
    # On a GPU, vLLM's norms for Qwen3.5 take only 16 bits.
    options["dtype"] = "bfloat16" if GPU and kind.startswith("mtp") else "float32"
    with pair(*saved(kind, tmp_path), *flags, **options) as servers:
        stock, plugin, drafter = servers
        answers = compare(*servers)
        assert "Step times from start-up, in ms by tokens: {1: " in plugin.log
        stocks = stock.metric("spec_decode_num_accepted_tokens_total", "vllm")
        # Stock vLLM also counts what was accepted past an answer's end.
        least = (stocks - len(PROMPTS) * DEPTH) * (0.9 if GPU else 1)
        wait_until(lambda: accepted(plugin, "head") >= least, "as many drafts are accepted", 10)
        with drafter:
            wait_until(plugin.remote_drafters_up, "the drafter is in use")
            # The next turn reads pages that were written beside other proposers' drafts.
            for prompts in PROMPTS[:1], [PROMPTS[0] + answers[0].tokens + [7]]:
                compare(*servers, prompts)
            grammar = {"structured_outputs": {"regex": "([a-c]{4}-){2}"}, "ignore_eos": False}
            compare(*servers, PROMPTS[1:], presence_penalty=0.5, **grammar)
            assert accepted(plugin, "drafter") > 0
        assert_the_head_drafts_as_in_stock(stock, plugin)


def test_with_no_depth_given_auto_drafts_and_a_seed_gives_the_plain_text(
    tmp_path,
):
    target, config = saved("dflash", tmp_path)
    del config["num_speculative_tokens"]
    # This holds the head's block for each request, but not the longest copy.
    budget = "--max-num-batched-tokens", 256
    with pair(target, config, engine_flags=budget, stock_has_head=False) as servers:
        stock, plugin, _ = servers
        assert "Overriding max_num_active_seqs" not in plugin.log
        [answer] = compare(*servers, PROMPTS[:1])
        options = {"temperature": 0.8, "seed": 5}
        ours, theirs = (ask_all(each, PROMPTS, COUNT, **options) for each in (plugin, stock))
        same = sum(a.tokens == b.tokens for a, b in zip(ours, theirs, strict=True))
        assert same >= len(PROMPTS) * (0.75 if GPU else 1)  # the others met a near-tie
        prediction = {"type": "content", "content": byte_tokenizer().decode(answer.tokens)}

        def copies():
            compare(*servers, PROMPTS[:1], prediction=prediction)
            return accepted(plugin, "prediction") + accepted(plugin, "lookup")

        wait_until(copies, "a copy is accepted", 120)
        assert plugin.metric("source_draft_tokens_total", source="head") > 0
        assert PROBE_DEPTH in map(len, head_drafts(plugin).values())


def test_a_copy_that_the_device_chooses_changes_no_answer_and_keeps_to_a_grammar(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("NO_STEP_IS_HELD", "1")
    with pair(*saved("eagle3-speculators", tmp_path)) as (stock, plugin, _):
        for pattern in "(abcdefg[a-c]-){14}", "(uvwxyz[0-9]{2}){15}":
            grammar = {"structured_outputs": {"regex": pattern}, "ignore_eos": False}
            before = accepted(plugin, "lookup")
            expected, answers = (ask_all(s, PROMPTS[:2], 130, **grammar) for s in (stock, plugin))
            assert_same_but_for_near_ties(expected, answers, stock.tolerance)
            for answer in answers:
                assert re.fullmatch(pattern, byte_tokenizer().decode(answer.tokens[:-1]))
            wait_until(
                lambda least=before + 40: accepted(plugin, "lookup") > least, "it copies", 10
            )


def test_a_head_that_samples_its_drafts_shares_the_targets_noise(tmp_path):
    """The target drafts for itself, so only other noise could make a draft wrong."""
    target, config = saved("draft_model", tmp_path)
    config |= {"model": target, "draft_sample_method": "probabilistic"}
    flags = "--drafter", f"tcp://127.0.0.1:{free_port()}", "--policy", "parallel"
    engine_flags = "--speculative-config", json.dumps(config)
    with serve(target, "--dtype", "float32", *flags, engine_flags=engine_flags) as plugin:
        ask_all(plugin.ready(), PROMPTS, COUNT, temperature=1)
        most = len(PROMPTS) * COUNT * DEPTH / (1 + DEPTH)
        wait_until(lambda: accepted(plugin, "head") > 0.8 * most, "nearly all are accepted", 10)


def test_a_pipelines_stages_agree_on_the_heads_drafts(tmp_path):
    if GPU and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    stages = "--pipeline-parallel-size", 2
    with pair(*saved("eagle3-speculators", tmp_path), engine_flags=stages) as servers:
        _, plugin, drafter = servers
        compare(*servers)
        assert plugin.metric("source_draft_tokens_total", source="head") > 0
        with drafter:
            wait_until(plugin.remote_drafters_up, "the drafter is in use")
            compare(*servers)
