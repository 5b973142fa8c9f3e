"""A small random model of each family and form that came after Llama, and ways to compare them."""

import itertools
import random
from functools import cache

import torch

from spectre.engine.device.loading import load_runners
from spectre.engine.device.warmup import seconds_for
from spectre.engine.schedule.pages import PagePool
from spectre.engine.sequence import Row, Sequence
from spectre.engine.step import Step
from spectre.models.checkpoint import open_checkpoint
from spectre.protocol.messages import Sampling
from tests.support.models import random_model, random_prompt
from tests.support.rig import BASE

KINDS = {
    "qwen3 experts": ("qwen3_moe", {}),
    "qwen3 experts in some layers": (
        "qwen3_moe",
        {"mlp_only_layers": [0], "norm_topk_prob": False},
    ),
    "qwen3.5": ("qwen3_5_text", {"tie_word_embeddings": True}),
    "qwen3.5 experts": ("qwen3_5_moe_text", {}),
    "gemma3": ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma4 with embeddings for each layer and shared KV": (
        "gemma4_text",
        {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 16,
        },
    ),
    "gemma4 experts": (
        "gemma4_text",
        {
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 3,
            "moe_intermediate_size": 32,
        },
    ),
    "gemma4 with keys as values": (
        "gemma4_unified_text",
        {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
}
PROMPT = random_prompt(random.Random(5), 75)


@cache
def model_of(kind):
    family, changes = KINDS[kind]
    return random_model(family, **changes)


class _KeepsLogits:
    def adjust(self, logits):
        self.logits = logits.float().clone()
        return logits

    def observe(self, *_):
        pass


def step_logits(runner, step):
    seconds_for(runner, step, kept := _KeepsLogits())
    return kept.logits.cpu()


def logits_of(runner, prompt=PROMPT, chunks=(37, 1, 1, 5, 20, 1, 10)):
    """At each of the prompt's positions, from steps of these sizes."""
    sequence = Sequence(list(prompt), Sampling(), 0, b"")
    assert PagePool(runner.capacity, caching=False).admit(sequence)
    rows = zip(itertools.accumulate(chunks, initial=0), chunks, strict=False)
    return torch.cat([step_logits(runner, Step(rows=[Row(sequence, at, n, n)])) for at, n in rows])


@torch.no_grad()
def expected_logits(model, prompt=PROMPT):
    return model(torch.tensor([prompt]), use_cache=False).logits[0].float()


def errors_of(logits, expected):
    return (logits - expected).norm(dim=1) / expected.norm(dim=1)


def assert_has_the_logits_of(model, folder):
    runner, _ = load_runners(BASE, open_checkpoint(str(folder)))
    assert errors_of(logits_of(runner), expected_logits(model)).max() < 2e-4
    return runner.model
