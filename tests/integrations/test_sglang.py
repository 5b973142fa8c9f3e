"""The shape of SGLang's steps under the plugin. test_stock_targets.py has what both engines do."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from benchmarks.rigs.servers import Server, free_port, wait_until
from spectre.integrations.sglang.chains import Chains
from tests.support.engines.servers import ANSWER, PROMPTS, answers, stock, stream, text_of
from tests.support.models import MEDIUM, SMALL

WIDTH = 4
# Prompts take several chunks, and a request may bring a grammar.
ENGINE_FLAGS = "--chunked-prefill-size", 8, "--grammar-backend", "llguidance"
SHARED = PROMPTS[:3]
# Each truncates, since stock SGLang draws other noise for a step in which no request does.
SEEDED = [
    {"temperature": 0.8, "seed": 1, "top_k": 20},
    {"temperature": 0.8, "seed": 2, "top_k": 20},
    {"temperature": 0.5, "seed": 3, "top_p": 0.9, "frequency_penalty": 0.5},
    {"temperature": 0},
]


@pytest.mark.parametrize("width", [1, 2, 5])
@pytest.mark.parametrize("lengths", [[1], [7, 1, 12], [0, 0]], ids=str)
def test_a_token_attends_to_its_context_and_to_the_drafts_before_it(width, lengths):
    expected = [
        column <= length + row
        for length in lengths
        for row in range(width)
        for column in range(length + width)
    ]
    assert Chains(width, 8, "cpu").mask(torch.tensor(lengths), sum(lengths)).tolist() == expected


def test_each_draft_follows_the_one_before_it():
    chains = Chains(3, 8, "cpu")
    indices, children, siblings = chains.links(2)
    assert indices.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert children.tolist() == [[1, 2, -1]] * 2
    assert siblings.tolist() == [[-1] * 3] * 2
    assert chains.positions(torch.tensor([9, 4])).tolist() == [9, 10, 11, 4, 5, 6]


def special_answers(server):
    """Requests that end, or are steered, by what the overlap scheduler learns a step late."""

    def ask(prompt, **options):
        reply = server.client.completions.create(
            model=server.model, prompt=prompt, max_tokens=16, temperature=0, extra_body=options
        )
        return reply.choices[0].text, reply.choices[0].finish_reason

    turn = "<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n"
    return [
        ask(turn),
        ask(PROMPTS[0], stop=[" the"]),
        ask(PROMPTS[0], regex="( [a-m]+){6}"),
        ask(PROMPTS[1], frequency_penalty=1.5),
    ]


def seeded_answers(server):
    """They are asked at once, so that a step's requests differ in their settings."""

    def ask(options):
        reply = server.client.completions.create(
            model=server.model, prompt=PROMPTS[0], max_tokens=16, extra_body=options
        )
        return reply.choices[0].text

    with ThreadPoolExecutor() as pool:
        return list(pool.map(ask, SEEDED))


@pytest.fixture(scope="module")
def expected():
    with stock("sglang", SMALL, engine_flags=ENGINE_FLAGS) as server:
        return answers(server.ready(), SHARED), special_answers(server), seeded_answers(server)


@contextmanager
def steps_in(path):
    """Gives a list, which at the end has the decoding steps that reached the model meanwhile."""
    path.write_text("")
    yield (steps := [])
    steps += map(json.loads, path.read_text().splitlines())


def widths(steps):
    return {step["tokens"] / step["requests"] for step in steps}


@pytest.mark.engines
@pytest.mark.timeout(900)
@pytest.mark.parametrize("overlap", [True, False], ids=["overlap", "no-overlap"])
def test_sglang_overlaps_its_steps_and_widens_only_those_with_drafts(overlap, expected, tmp_path):
    (texts, special, seeded), path = expected, tmp_path / "steps"
    link = f"tcp://127.0.0.1:{free_port()}"
    borrow = "--drafter", link, "--policy", "ordinary", "--num-speculative-tokens", WIDTH - 1
    flags = ENGINE_FLAGS if overlap else (*ENGINE_FLAGS, "--disable-overlap-schedule")
    env = {"SGLANG_SHIMS_STEPS": str(path)}
    with stock("sglang", SMALL, *borrow, engine_flags=flags, env=env) as target:
        target.ready()
        with steps_in(path) as plain:
            assert answers(target, SHARED) == texts
        assert widths(plain) == {1}
        assert max(step["requests"] for step in plain) > 1
        assert special_answers(target) == special
        assert len(set(seeded)) == len(SEEDED)
        assert seeded_answers(target) == seeded

        small_cache = "--max-model-len", 256, "--kv-cache-memory-bytes", 1 << 28
        with Server(MEDIUM, "--lend", link, *small_cache) as lender:
            lender.ready()
            target.connected()
            with steps_in(path) as drafted:
                assert answers(target, SHARED) == texts
            assert WIDTH in widths(drafted) <= {1, WIDTH}
            assert sum(step["requests"] for step in drafted) < sum(s["requests"] for s in plain)
            assert special_answers(target) == special
            with steps_in(path) as sampled:
                assert seeded_answers(target) == seeded
            assert WIDTH in widths(sampled)
            assert sum(step["requests"] for step in sampled) < 13 * len(SEEDED)
            counts_each_token_once(target)

            with steps_in(path) as frozen:
                chunks = stream(target, SHARED[2])
                start = text_of(next(chunks) for _ in range(3))
                lender.signal(signal.SIGSTOP)
                assert start + text_of(chunks) == texts[2]
            assert widths(frozen) == {1, WIDTH}
            assert widths(frozen[-3:]) == {1}

        for steps in plain, drafted:
            share = sum(step["overlaps"] for step in steps) / len(steps)
            assert share > 0.8 if overlap else share == 0
        assert "Traceback" not in target.log.partition("Connected to drafter")[2]


def counts_each_token_once(target):
    """Also those of the step before an idle time, and none of a step past an answer's end."""

    def counted():
        return target.metric("generation_tokens_total")

    wait_until(lambda: not target.metric("borrowed_sessions"), "earlier requests are counted")
    before = counted()
    for tokens in ANSWER, 1:
        text_of(stream(target, PROMPTS[2], tokens))
    wait_until(lambda: counted() >= before + ANSWER + 1, "these are counted", 10)
    assert counted() == before + ANSWER + 1
