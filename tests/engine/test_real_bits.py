"""SmolLM2-135M gives the same tokens and logprobs, to the bit, however its answers are made."""

import dataclasses
import itertools
from typing import get_args

import pytest
import torch
from transformers import AutoModelForCausalLM

from spectre.engine.commands import SetPolicy
from spectre.kernels.cpu.ops import instruction_sets
from spectre.models.checkpoint import open_checkpoint
from spectre.protocol.messages import Sampling
from spectre.settings import PolicyName
from spectre.speculation.policy.plan import Plan
from tests.support.heads import Pair, save_head
from tests.support.models import SMALL, blurred, checkpoint_of
from tests.support.rig import BASE, Rig, follow_plan, tokens_and_scores
from tests.support.steps import DEVICE

GPU = DEVICE.type == "cuda"
pytestmark = pytest.mark.skipif(not (GPU or instruction_sets()), reason="for a CPU with AVX2")

ANSWERS, TOKENS = (40, 200) if GPU else (2, 10)
SETTINGS = dataclasses.replace(
    BASE, device=DEVICE.type, dtype="bfloat16", same_bits="on", max_model_len=512,
    max_num_seqs=ANSWERS, lend_max_sessions=ANSWERS, max_num_batched_tokens=256,
    kv_cache_memory_bytes=1 << 30,
)  # fmt: skip
TASKS = "Explain {}.", "Write a story about {}.", "List ten facts on {}.", "Quiz me about {}."
TOPICS = "tides", "chess", "sorting in Python", "bread", "Rome", "bees", "jazz", "taxes", "ice", "π"


@pytest.fixture(scope="module")
def smol():
    return open_checkpoint(SMALL)


@pytest.fixture(scope="module")
def exact():
    return AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)


@pytest.fixture(scope="module")
def asked(smol):
    """Every other answer is sampled."""
    found = []
    for index, (task, topic) in enumerate(itertools.product(TASKS, TOPICS)):
        chat = [{"role": "user", "content": task.format(topic)}]
        prompt = smol.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        sampling = Sampling(0.8, 0, 0.95, key=index) if index % 2 else Sampling()
        found.append((prompt, {"sampling": sampling, "logprobs": 2}))
    return found[:ANSWERS]


@pytest.fixture(scope="module")
def expected(smol, asked):
    """One at a time, with no drafts and no cache."""
    rig = Rig(base=dataclasses.replace(SETTINGS, enable_prefix_caching=False))
    rig.add("target", smol, policy="off")
    return [tokens_and_scores(rig, [each], TOKENS)[0] for each in asked]


@pytest.mark.parametrize("source", ["lookups", "drafter", "draft model", "head"])
def test_under_each_policy_alone_and_in_a_batch(source, smol, exact, asked, expected, tmp_path):
    rig = Rig(base=SETTINGS)
    drafter = checkpoint_of(blurred(exact), eos=smol.eos, tokenizer=smol.tokenizer)
    if source == "drafter":
        engine = rig.pair(smol, drafter)
    elif source == "head":  # a random one, so nearly all of its drafts are rejected
        head = save_head("dflash", smol.config, tmp_path / "head")
        engine = rig.add("target", Pair(exact, SMALL, head).open())
    else:
        engine = rig.add(
            "target",
            smol,
            draft=drafter if source == "draft model" else None,
            lookup=source == "lookups",
        )
    for index, policy in enumerate(get_args(PolicyName)):
        engine.handle(SetPolicy(policy, None))
        assert tokens_and_scores(rig, asked, TOKENS) == expected, policy
        one = slice(index % ANSWERS, index % ANSWERS + 1)
        assert tokens_and_scores(rig, asked[one], TOKENS) == expected[one], policy
    if source in ("draft model", "head"):  # only a request with no logprobs gets trees
        follow_plan(engine, Plan(in_round_requests=9, in_round_depth=4, trees=True))
        plain = [(prompt, {"sampling": options["sampling"]}) for prompt, options in asked[:8]]
        found = tokens_and_scores(rig, plain, TOKENS)
        assert [tokens for tokens, _ in found] == [tokens for tokens, _ in expected[:8]]
    if GPU or source != "lookups":  # a short answer has nothing to copy
        assert engine.stats.draft_tokens if source == "head" else engine.stats.accepted_tokens


@torch.no_grad()
def test_logprobs_are_as_near_to_float32_as_those_of_transformers(asked, expected):
    def logprobs(dtype):
        model, found = AutoModelForCausalLM.from_pretrained(SMALL, dtype=dtype).to(DEVICE), []
        for (prompt, _), (tokens, _) in zip(asked, expected, strict=True):
            logits = model(torch.tensor([prompt + tokens[:-1]], device=DEVICE)).logits[0, -TOKENS:]
            found.append(logits.float().log_softmax(1)[range(TOKENS), tokens].cpu())
        return torch.stack(found)

    true = logprobs(torch.float32)
    ours = torch.tensor([[score.logprob for score in scores] for _, scores in expected])
    errors = [float((each - true).abs().mean()) for each in (ours, logprobs(torch.bfloat16))]
    print(f"Mean errors of Spectre and of transformers: {errors}")
    # A mean of few tokens varies.
    assert errors[0] <= errors[1] * (1 if GPU else 1.5)
