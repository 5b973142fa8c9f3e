"""The plugin under vLLM's batch-invariant mode, with real weights. That mode needs a GPU."""

import pytest
from transformers import AutoTokenizer

from benchmarks.rigs.servers import wait_until
from tests.support.engines.scripted import ScriptedDrafter
from tests.support.engines.tiny_vllm import GPU, ask_all, serve
from tests.support.models import SMALL

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]


@pytest.mark.skipif(not GPU, reason="needs vLLM on a GPU")
def test_tokens_and_logprobs_are_those_of_stock_vllm_to_the_bit():
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    prompts = [tokenizer.encode(f"Here are {count} facts about the sea:") for count in range(2, 18)]
    drafter, mode = ScriptedDrafter(tokenizer), {"env": {"VLLM_BATCH_INVARIANT": "1"}}
    flags = "--drafter", drafter.link, "--breaker-misses", 1000, "--policy", "parallel"
    with serve(SMALL, **mode) as stock, serve(SMALL, *flags, **mode) as plugin, drafter:
        expected = ask_all(stock.ready(), prompts, 100)
        drafter.scripts = {tuple(p): each.tokens for p, each in zip(prompts, expected, strict=True)}
        wait_until(plugin.ready().remote_drafters_up, "the drafter is in use")
        answers = ask_all(plugin, prompts, 100, at_once=16)
        assert plugin.metric("source_accepted_tokens_total", source="drafter") > 100
    assert [each.tokens for each in answers] == [each.tokens for each in expected]
    for ours, theirs in zip(answers, expected, strict=True):
        # vLLM may list tied runners-up in any order, and so leave out another one.
        assert [sorted(each.values()) for each in ours.logprobs] == [
            sorted(each.values()) for each in theirs.logprobs
        ]
