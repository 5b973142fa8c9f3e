"""A token's logits depend only on the tokens before it, to the bit: on a GPU, or with C kernels."""

import dataclasses
import random

import pytest
import torch

from spectre.engine.device.loading import _wants_same_bits, load_runners
from spectre.errors import SetupError
from spectre.kernels.cpu.ops import instruction_sets
from spectre.kernels.devices import is_hopper
from spectre.models.checkpoint import open_checkpoint
from spectre.protocol.messages import Sampling
from spectre.speculation.policy.plan import Plan
from tests.support.decoders import DECODERS
from tests.support.fp8 import save_in_fp8
from tests.support.kinds import KINDS, logits_of
from tests.support.models import blurred, checkpoint_of, random_model, random_prompt
from tests.support.rig import BASE, Rig, follow_plan, tokens_and_scores
from tests.support.steps import DEVICE

GPU = DEVICE.type == "cuda"
pytestmark = pytest.mark.skipif(not (GPU or instruction_sets()), reason="for a CPU with AVX2")

SETTINGS = dataclasses.replace(
    BASE, device=DEVICE.type, dtype="bfloat16", same_bits="on", kv_cache_memory_bytes=1 << 27
)
# Sizes that the C kernels take, with as many experts as make a whole panel of the router's.
SIZES = {"vocab_size": 288, "hidden_size": 64, "intermediate_size": 64, "head_dim": 128}
SIZES |= {"initializer_range": 0.1}
DELTA = {"linear_num_key_heads": 8, "linear_num_value_heads": 16}
# Each has a family, changes to its config, and changes to the settings.
MODELS = {
    "dense": ("qwen3", {}, {}),
    "experts": ("qwen3_moe", {"num_experts": 32}, {}),
    "recurrent": ("qwen3_5_text", DELTA, {}),
    "sliding": (*KINDS["gemma3"], {}),
    "transformers' code": ("olmo2", DECODERS["olmo2"], {}),
}
if GPU:  # wide enough for the library's products, which need no graphs to be tried
    SIZES |= {"hidden_size": 1024, "intermediate_size": 2048, "initializer_range": 0.04}
    MODELS["gemma4"] = *KINDS["gemma4 experts"], {}
    MODELS["float16"] = "llama", {}, {"dtype": "float16"}
    MODELS["eager"] = "qwen2", {}, {"enforce_eager": True}
if is_hopper(DEVICE):
    MODELS["FP8 weights and KV"] = "qwen3", {}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}
    MODELS["FP8 by blocks"] = (
        "qwen3_moe",
        {"moe_intermediate_size": 128, "mlp_only_layers": [0]},
        {},
    )
LONG, COUNT = (400, 100) if GPU else (170, 40)
PROMPTS = [random_prompt(random.Random(length), length) for length in (1, 30, LONG)]


@pytest.mark.parametrize("name", MODELS)
def test_logits_tokens_and_logprobs_depend_on_nothing_but_the_text(name, tmp_path):
    family, changes, options = MODELS[name]
    model = random_model(family, **SIZES | changes).bfloat16()
    target, drafter = checkpoint_of(model), checkpoint_of(blurred(model))
    if name == "FP8 by blocks":
        save_in_fp8(model.float(), tmp_path, "blocks")
        target = open_checkpoint(str(tmp_path))
    base = dataclasses.replace(SETTINGS, max_num_batched_tokens=512, **options)

    alone = Rig(base=dataclasses.replace(base, enable_prefix_caching=False))
    runner = alone.add("target", target).runner
    whole = logits_of(runner, PROMPTS[2], [LONG])
    for chunks in [5] * (LONG // 5), [37, *[1] * 20, 5, 20, LONG - 82]:
        assert torch.equal(logits_of(runner, PROMPTS[2], chunks), whole)
    seeded = {"sampling": Sampling(0.7, top_p=0.9, key=3)}
    asked = [(PROMPTS[2], {"logprobs": 3}), (PROMPTS[0], seeded | {"logprobs": 3})]
    asked += [(PROMPTS[2][:-20], {"logprobs": 3, "logit_bias": {5: 1.0}}), (PROMPTS[1], seeded)]
    expected = [tokens_and_scores(alone, [each], COUNT)[0] for each in asked]
    assert len(expected[0][1]) == COUNT

    remote, beside = Rig(base=dataclasses.replace(base, max_num_batched_tokens=23)), Rig(base=base)
    crowded = remote.pair(target, drafter, pages=LONG // 16 + 7, lookup=True, policy="parallel")
    assert tokens_and_scores(remote, asked, COUNT) == expected
    assert crowded.stats.accepted_tokens and crowded.stats.preemptions

    # A request with logprobs has chains, and the last one gets trees.
    engine = beside.add("target", target, draft=drafter)
    trees = engine.runner.capacity.tree_depth > 0
    follow_plan(engine, Plan(in_round_requests=9, in_round_depth=4, trees=trees))
    for index in 0, 0, 3:
        assert tokens_and_scores(beside, [asked[index]], COUNT) == [expected[index]]
    assert engine.stats.accepted_tokens and engine.stats.cached_tokens


@pytest.mark.parametrize("changes", [{"dtype": "float32"}, {"kv_cache_dtype": "fp8"}], ids=str)
def test_a_cpu_refuses_to_promise_what_it_cannot_keep(changes):
    settings = dataclasses.replace(SETTINGS, device="cpu", **changes)
    with pytest.raises(SetupError, match="--same-bits on needs the C kernels"):
        load_runners(settings, checkpoint_of(random_model("qwen3", **SIZES)))


@pytest.mark.parametrize(
    ("family", "hidden", "changes", "expected"),
    [
        ("qwen3", 4096, {}, True),
        ("olmo2", 4096, {}, True),
        ("qwen3", 4096, {"same_bits": "off"}, False),
        ("qwen3", 4096, {"quantization": "fp8"}, True),
        ("qwen3", 2048, {"quantization": "fp8"}, False),
        ("qwen3", 4096, {"kv_cache_dtype": "fp8"}, False),
        ("qwen3", 1024, {}, False),
        ("qwen3", 1024, {"same_bits": "on"}, True),
        *((each, 2048, {}, True) for each in ("qwen3", "qwen3_moe", "gemma3_text", "gemma4_text")),
        *((each, 4096, {}, False) for each in ("mixtral", "qwen3_5_text", "gemma2")),
    ],
)
def test_which_models_get_it_on_hopper(family, hidden, changes, expected, monkeypatch):
    monkeypatch.setattr("spectre.kernels.devices.capability", lambda _: (9, 0))
    settings = dataclasses.replace(SETTINGS, **{"same_bits": "auto"} | changes)
    widths = {"head_dim": 16} | ({"global_head_dim": 512} if family == "gemma4_text" else {})
    checkpoint = checkpoint_of(random_model(family, hidden_size=hidden, **widths))
    assert _wants_same_bits(settings, checkpoint, DEVICE, torch.bfloat16) == expected
