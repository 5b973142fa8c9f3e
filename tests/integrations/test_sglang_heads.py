"""The plugin beside SGLang's own EAGLE-3, with a small random model and head."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.rigs.servers import wait_until
from tests.support.engines.scripted import ScriptedDrafter
from tests.support.engines.servers import stock
from tests.support.heads import saved_pair
from tests.support.models import byte_tokenizer, greedy_answer, random_prompt

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

PROMPTS = [random_prompt(random.Random(n), 20 + n) for n in range(3)]
COUNT = 30
SEEDED = {"temperature": 0.8, "top_k": 20, "sampling_seed": 3}


def generate(server, prompts=PROMPTS, at_once=3, **options):
    """Each prompt's answer, and how many steps verified it."""

    def ask(prompt):
        params = {"max_new_tokens": COUNT, "temperature": 0, "ignore_eos": True} | options
        body = {"input_ids": prompt, "sampling_params": params}
        reply = server.http.post("/generate", json=body, timeout=240)
        assert reply.is_success, reply.text + server.log[-6000:]
        return reply.json()["output_ids"], reply.json()["meta_info"].get("spec_verify_ct")

    with ThreadPoolExecutor(at_once) as pool:
        return tuple(map(list, zip(*pool.map(ask, prompts), strict=True)))


def accepted(server, source):
    return server.metric("source_accepted_tokens_total", source=source)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return saved_pair("eagle3-specforge", tmp_path_factory.mktemp("pair"), few_tokens=True)


def eagle(pair, *more):
    head = "--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", pair.head
    chain = "--speculative-num-steps", 3, "--speculative-num-draft-tokens", 4
    return *head, *chain, "--speculative-eagle-topk", 1, *more


@pytest.mark.parametrize("ranks", [1, 2], ids=["tp1", "tp2"])
def test_sglangs_head_keeps_its_acceptance_and_a_drafter_adds_to_it(pair, ranks):
    expected = [greedy_answer(pair.model, prompt, COUNT) for prompt in PROMPTS]
    with stock("sglang", pair.target, engine_flags=eagle(pair)) as alone:
        answers, stock_steps = generate(alone.ready())
    assert answers == expected and sum(stock_steps) < len(PROMPTS) * (COUNT - 1)

    drafter = ScriptedDrafter(byte_tokenizer())
    flags = "--drafter", drafter.link, "--policy", "ordinary", "--breaker-misses", 1000
    with stock("sglang", pair.target, *flags, ranks=ranks, engine_flags=eagle(pair)) as plugin:
        assert generate(plugin.ready()) == (expected, stock_steps)
        wait_until(lambda: accepted(plugin, "head"), "the head's drafts are counted")
        with drafter:
            drafter.scripts = dict(zip(map(tuple, PROMPTS), expected, strict=True))
            answers, steps = generate(plugin.connected())
            assert answers == expected and sum(steps) < 0.7 * sum(stock_steps)
            wait_until(lambda: accepted(plugin, "drafter"), "the drafter's are counted")


def test_auto_chooses_the_depth_of_sglangs_head_and_a_seed_gives_the_plain_text(pair):
    with stock("sglang", pair.target) as plain:
        expected = generate(plain.ready())[0], generate(plain, **SEEDED)[0]
    flags = eagle(pair, "--speculative-adaptive")
    with stock("sglang", pair.target, "--lookup", engine_flags=flags) as plugin:
        assert (generate(plugin.ready())[0], generate(plugin, **SEEDED)[0]) == expected
        assert generate(plugin, at_once=1)[0] == expected[0]
        wait_until(lambda: accepted(plugin, "head"), "the head's drafts are counted")
        assert "Adaptive spec params updated" not in plugin.log  # which SGLang's own rule logs


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--speculative-eagle-topk", 2), "pass --speculative-eagle-topk 1"),
        (("--speculative-algorithm", "STANDALONE"), "cannot draft with STANDALONE"),
    ],
)
def test_what_sglangs_plugin_cannot_add_to_is_refused_by_name(pair, flags, cause):
    with stock("sglang", pair.target, "--lookup", engine_flags=eagle(pair, *flags)) as plugin:
        assert plugin.process.wait(200) != 0
        assert cause in plugin.log
