"""vLLM's features with drafts, against stock vLLM's answers. The models are small and random.

On a GPU, run it with a Python that has vLLM. On a CPU, Triton's interpreter is too slow for some.
"""

import base64
import hashlib
import io
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from scipy import stats

from benchmarks.rigs.servers import Server, free_port, wait_until
from tests.support.engines.scripted import ScriptedDrafter
from tests.support.engines.tiny_vllm import (
    GPU,
    ask_all,
    assert_same_but_for_near_ties,
    late_steps,
    save_seeing_model,
    serve,
    tiny_model,
)
from tests.support.models import blurred, byte_tokenizer, random_prompt, save

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]
needs_gpu = pytest.mark.skipif(not GPU, reason="needs vLLM on a GPU")

PROMPTS = [random_prompt(random.Random(n), 30 + n) for n in range(16 if GPU else 4)]
COUNT = 64 if GPU else 20
# How far a logprob may move with the shape of its step.
TOLERANCES = {"float32": 0.02, "bfloat16": 0.15, "fp8": 0.6}
# A reply that takes this many seconds usually comes after the next step is scheduled.
LATE = 0.008 if GPU else 0.15
SHARED_NUMA_NODE = {"VLLM_CPU_SIM_MULTI_NUMA": "1", "VLLM_CPU_OMP_THREADS_BIND": "auto"}
SHARED_NUMA_NODE |= {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string", "maxLength": 8} for name in ("name", "town", "trade")},
    "required": ["name", "town", "trade"],
    "additionalProperties": False,
}


def counts(server):
    wait_until(lambda: not server.metric("borrowed_sessions"), "the last round is counted")
    names = "spec_decode_num_accepted_tokens_total", "spec_decode_num_draft_tokens_total"
    return [server.metric(name) for name in names]


@contextmanager
def some_drafts_pass_and_some_fail(server):
    accepted, verified = counts(server)
    yield
    wait_until(lambda: counts(server)[0] > accepted, "drafts are accepted", 10)
    assert counts(server)[0] - accepted < counts(server)[1] - verified


@contextmanager
def scripted_pair(folder, policy, *flags, tokenizer=None, delay=0, **options):
    with (
        ScriptedDrafter(tokenizer or byte_tokenizer()) as drafter,
        serve(folder, *flags, **options) as stock,
        serve(
            *(folder, *flags, "--drafter", drafter.link, "--policy", policy),
            *("--breaker-misses", 1000),
            **options,
        ) as target,
    ):
        drafter.delay = delay
        yield stock.ready(), target.connected(), drafter


def compare(stock, target, drafter, tolerance, prompts=PROMPTS, at_once=4, **options):
    expected = ask_all(stock, prompts, COUNT, **options)
    drafter.scripts = {tuple(p): each.tokens for p, each in zip(prompts, expected, strict=True)}
    answers = ask_all(target, prompts, COUNT, at_once, **options)
    assert_same_but_for_near_ties(expected, answers, tolerance)
    return answers


def check(stock, target, drafter, *args, **options):
    late = late_steps(target)
    with some_drafts_pass_and_some_fail(target):
        answers = compare(stock, target, drafter, *args, **options)
    if drafter.delay and late_steps(target) == late:  # this host is slower than the drafter
        assert drafter.delay < 10 * LATE
        drafter.delay *= 2
        return check(stock, target, drafter, *args, **options)
    return answers


@pytest.mark.parametrize(
    ("policy", "delay", "executor"),
    [("parallel", LATE, "uni"), ("parallel", 0, "mp"), ("ordinary", 0, "uni")],
    ids=["queued", "worker-apart", "held"],
)
def test_penalties_grammars_prefixes_and_preemption_change_no_answer(
    policy, delay, executor, tmp_path
):
    folder, tolerance = save(tiny_model(), tmp_path), TOLERANCES["float32"]
    # There is room for a few requests at once, but not for all.
    small_cache = "--num-gpu-blocks-override", 24 if GPU else 9
    flags = *small_cache, "--distributed-executor-backend", executor
    with scripted_pair(
        folder, policy, "--dtype", "float32", delay=delay, engine_flags=flags
    ) as pair:
        stock, target, _ = pair
        answers = check(*pair, tolerance, at_once=1)
        # The next turn reads pages that were written beside rejected drafts.
        hits = target.metric("prefix_cache_hits_total", "vllm")
        check(*pair, tolerance, [PROMPTS[-1] + answers[-1].tokens + [7]])
        assert target.metric("prefix_cache_hits_total", "vllm") >= hits + len(PROMPTS[-1]) - 1
        crowd = [random_prompt(random.Random(n), 55) for n in range(50, 50 + len(PROMPTS))]

        def preempts():  # on a GPU, a request may be over before the next has come
            check(*pair, tolerance, crowd, at_once=len(crowd))
            return target.metric("num_preemptions_total", "vllm")

        wait_until(preempts, "a request is preempted", 20)
        penalties = {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3}
        check(*pair, tolerance, **penalties)
        grammar = {"structured_outputs": {"json": SCHEMA}, "ignore_eos": False}
        with ThreadPoolExecutor() as pool:  # beside requests that have none
            others = pool.submit(ask_all, target, crowd, COUNT)
            check(*pair, tolerance, **grammar)
            assert_same_but_for_near_ties(ask_all(stock, crowd, COUNT), others.result(), tolerance)
        pattern = {"structured_outputs": {"regex": "[a-m]{6}-[0-9]{9}"}, "ignore_eos": False}
        for answer in check(*pair, tolerance, **pattern):
            assert byte_tokenizer().decode(answer.tokens[:-1]).partition("-")[2].isdigit()


def test_auto_with_asynchronous_scheduling_drafts_ahead_and_changes_no_answer(tmp_path):
    folder, tolerance = save(tiny_model(), tmp_path), TOLERANCES["float32"]
    with scripted_pair(folder, "auto", "--dtype", "float32") as pair:
        stock, target, drafter = pair

        def drafts_ahead():
            compare(*pair, tolerance, PROMPTS[: len(PROMPTS) // 2], at_once=1, cache_salt="ours")
            return target.metric("rounds_total", mode="parallel")

        # `auto` may verify so few drafts in one part that all of those happen to be right.
        with some_drafts_pass_and_some_fail(target):
            wait_until(drafts_ahead, "a step verifies drafts that were made during the last", 200)
            assert drafter.salts == {hashlib.sha256(b"ours").digest()}
            compare(*pair, tolerance, at_once=len(PROMPTS))
            expected, drafter.scripts = ask_all(stock, PROMPTS, COUNT), {}  # now it is useless
            assert_same_but_for_near_ties(expected, ask_all(target, PROMPTS, COUNT), tolerance)


@pytest.mark.parametrize(
    ("family", "precision", "engine_flags"),
    [
        pytest.param("llama", "fp8", "--quantization fp8", marks=needs_gpu, id="fp8"),
        pytest.param("qwen3_moe", "float32", "", id="experts"),
        pytest.param(
            "qwen3_next",
            "bfloat16",
            "--gdn-prefill-backend triton",
            marks=needs_gpu,
            id="recurrent",
        ),
    ],
)
def test_other_kinds_of_model_give_the_same_answers(family, precision, engine_flags, tmp_path):
    folder = save(tiny_model(family), tmp_path)
    dtype = "--dtype", precision.replace("fp8", "bfloat16")
    options = {"delay": LATE, "engine_flags": engine_flags.split()}
    with scripted_pair(folder, "parallel", *dtype, **options) as pair:
        # Alone, a request has steps with no drafts after steps that accepted some.
        check(*pair, TOLERANCES[precision], at_once=1)
        check(*pair, TOLERANCES[precision], at_once=len(PROMPTS))
        pair[2].delay = 3600  # no step waits for ever for a drafter that has frozen
        compare(*pair, TOLERANCES[precision], at_once=len(PROMPTS))


@needs_gpu
def test_recurrent_state_is_kept_for_only_three_drafts_by_default(tmp_path):
    flags = "--drafter", f"tcp://127.0.0.1:{free_port()}", "--enforce-eager"
    folder, backend = save(tiny_model("qwen3_next"), tmp_path), ("--gdn-prefill-backend", "triton")
    with serve(folder, *flags, "--dtype", "bfloat16", engine_flags=backend) as target:
        assert "num_spec_tokens=3)" in target.ready().log


@needs_gpu  # vLLM's LLaVA needs torchvision, which the CPU's environment lacks
def test_a_request_with_an_image_is_kept_from_the_drafter_and_gets_the_same_answer(tmp_path):
    image = pytest.importorskip("PIL.Image").effect_noise((8, 8), 60).convert("RGB")
    image.save(saved := io.BytesIO(), "png")
    url = "data:image/png;base64," + base64.b64encode(saved.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": COUNT}
    body |= {"temperature": 0, "ignore_eos": True, "return_token_ids": True}

    def look(server):
        reply = server.http.post("/v1/chat/completions", json=body, timeout=280)
        assert reply.is_success, reply.text
        return reply.json()["choices"][0]["token_ids"]

    folder, tokenizer = save_seeing_model(tmp_path)
    options = {"tokenizer": tokenizer, "engine_flags": ("--mm-encoder-attn-backend", "TORCH_SDPA")}
    with scripted_pair(folder, "parallel", "--dtype", "float32", delay=LATE, **options) as pair:
        stock, target, drafter = pair
        with ThreadPoolExecutor() as pool:
            seen = pool.map(look, [target] * 4)
            check(*pair, TOLERANCES["float32"])
            assert list(seen) == [look(stock)] * 4
        assert drafter.prompts == set(map(tuple, PROMPTS))


def test_a_pipeline_of_two_stages_gives_the_same_answers(tmp_path):
    if GPU and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    folder, stages = save(tiny_model(), tmp_path), ("--pipeline-parallel-size", 2)
    with scripted_pair(folder, "hybrid", "--dtype", "float32", engine_flags=stages) as pair:
        check(*pair, TOLERANCES["float32"], at_once=1)
        check(*pair, TOLERANCES["float32"], at_once=len(PROMPTS))


def test_replicas_that_step_together_never_wait_for_a_drafter(tmp_path):
    if GPU and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    folder, replicas = save(tiny_model("qwen3_moe"), tmp_path), ("--data-parallel-size", 2)
    # A CPU's step blocks its thread, so the scheduler needs another to see replies in time.
    replicas += "--distributed-executor-backend", "mp"
    # On one replica, this policy waits for drafts before every step.
    options = {"engine_flags": replicas, "env": {} if GPU else SHARED_NUMA_NODE}
    with scripted_pair(folder, "ordinary", "--dtype", "float32", **options) as pair:
        _, target, drafter = pair
        check(*pair, TOLERANCES["float32"])
        assert target.metric("rounds_total", mode="ordinary") == 0
        # It answers pings and opens sessions, and its drafts come after every answer has ended.
        drafter.delay, before = 3600, counts(target)
        assert all(len(each.tokens) == COUNT for each in ask_all(target, PROMPTS, COUNT))
        assert counts(target) == before
        assert target.metric("rounds_total", mode="ordinary") == 0


def test_sampled_answers_keep_their_seed_and_their_distribution(tmp_path):
    model, link = tiny_model(), f"tcp://127.0.0.1:{free_port()}"
    folder, blurry = save(model, tmp_path / "target"), save(blurred(model), tmp_path / "drafter")
    borrow = "--drafter", link, "--policy", "hybrid", "--breaker-misses", 1000
    small = "--kv-cache-memory-bytes", 1 << 28, "--dtype", "float32", "--enforce-eager"
    with (
        Server(blurry, "--lend", link, *small),
        serve(folder, "--dtype", "float32") as stock,
        serve(folder, "--dtype", "float32", *borrow) as target,
    ):
        stock.ready()
        target.connected()
        ask_all(target, PROMPTS, COUNT, temperature=1)  # the drafter's kernels compile
        shares = {}
        # A drafter cannot be told a seed below zero, so its drafts are then greedy.
        for seed in (5, -5):
            before, options = counts(target), {"temperature": 0.8, "seed": seed}
            if GPU:  # Triton's interpreter fails on vLLM's kernel for top-p
                options["top_p"] = 0.9
            with some_drafts_pass_and_some_fail(target):
                ours, theirs = (ask_all(s, PROMPTS, COUNT, **options) for s in (target, stock))
            same = sum(a.tokens == b.tokens for a, b in zip(ours, theirs, strict=True))
            assert same >= len(PROMPTS) * 3 / 4  # the others met a near-tie
            accepted, verified = (a - b for a, b in zip(counts(target), before, strict=True))
            shares[seed] = accepted / verified
        print(f"Accepted with shared noise: {shares[5]:.2f}; greedy drafts: {shares[-5]:.2f}")
        assert shares[5] > 2 * shares[-5]
        if GPU:
            with some_drafts_pass_and_some_fail(target):
                assert_has_the_models_distribution(target, model)


@torch.no_grad()
def assert_has_the_models_distribution(server, model, length=6, answers=2000):
    chances = {(): 1.0}
    for _ in range(length):
        rows = model(torch.tensor([[*PROMPTS[0], *start] for start in chances])).logits[:, -1]
        chances = {
            (*start, token): chance * share
            for (start, chance), top in zip(chances.items(), (r.topk(2) for r in rows), strict=True)
            for token, share in zip(
                top.indices.tolist(), top.values.softmax(0).tolist(), strict=True
            )
        }
    got = ask_all(server, [PROMPTS[0]] * answers, length, 16, temperature=1, top_k=2)
    seen = Counter(tuple(answer.tokens) for answer in got)
    # A near-tie for second place would let in an answer that is not in the list.
    inside = sum(seen[answer] for answer in chances)
    assert inside > 0.97 * answers
    expected = [inside * chance / sum(chances.values()) for chance in chances.values()]
    assert stats.chisquare([seen[answer] for answer in chances], expected).pvalue > 1e-4
