"""Sliding layers free their pages, and the KV cache may be in FP8. On a GPU if there is one."""

import dataclasses
import random

import pytest
import torch
from transformers import DynamicCache

from spectre.engine.device.interface import Capacity
from spectre.engine.device.loading import load_runners
from spectre.engine.schedule.pages import PagePool
from spectre.engine.sequence import Sequence
from spectre.errors import SetupError
from spectre.kernels.layout import PAGE
from spectre.kernels.weights import FP8, FP8_LARGEST
from spectre.models.caches import CacheLayout
from spectre.protocol.messages import Sampling
from spectre.speculation.policy.plan import Plan
from tests.support.decoders import decoder_of
from tests.support.heads import saved_pair
from tests.support.kinds import PROMPT, errors_of, expected_logits, logits_of
from tests.support.models import blurred, checkpoint_of, greedy_answer, random_model, random_prompt
from tests.support.rig import BASE, Rig, follow_plan
from tests.support.steps import DEVICE, heads_of

GPU = DEVICE.type == "cuda"
SETTINGS = dataclasses.replace(
    BASE, device=DEVICE.type, max_num_batched_tokens=48, kv_cache_memory_bytes=1 << 24
)
LAYERS = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "max_position_embeddings": 1024,
}
LONG = random_prompt(random.Random(0), 700)


@pytest.mark.parametrize(
    ("full", "sliding", "groups", "layers_a_page"),
    [(10, 52, 7, 10), (5, 29, 7, 5), (13, 13, 2, 13), (0, 32, 8, 4), (30, 2, 1, 32), (4, 0, 1, 4)],
)
def test_layers_are_cut_into_groups_with_little_padding(full, sliding, groups, layers_a_page):
    layers = [heads_of(2, 1, 8, sliding_window=64)] * sliding + [heads_of(2, 1, 8)] * full
    layout = CacheLayout(layers, torch.float16, longest=4096)
    assert (layout.groups, layout.page_bytes) == (groups, layers_a_page * PAGE * 32)
    assert CacheLayout(layers, torch.float16, longest=300).groups == 1


def test_no_two_layers_of_a_group_or_pages_of_the_pool_overlap():
    wide, narrow = heads_of(4, 4, 8, sliding_window=64), heads_of(4, 1, 16)
    layers = ([wide] * 5 + [narrow]) * 4 + [heads_of(1, 1, 8)]
    layout = CacheLayout(layers, torch.float32, longest=4096)
    caches = layout.allocate(layout.groups, torch.device("cpu"))
    assert layout.groups > 1
    assert all(c.group == 0 for c, heads in zip(caches, layers, strict=True) if heads is not wide)
    pages = [cache.kv.split(PAGE)[cache.group] for cache in caches]
    for index, page in enumerate(pages):
        page.fill_(index)
    assert all((page == index).all() for index, page in enumerate(pages))


@pytest.mark.parametrize("seed", range(20))
def test_prompts_that_share_pages_all_get_read_in_a_small_pool(seed):
    """Each page stands for what was last written to it, which every later read must find."""
    rng, capacity = random.Random(seed), Capacity(700, 110, 4, 32, 32, groups=3, kept=100)
    pool, holds, running, cached = PagePool(capacity, caching=True), {}, [], 0
    texts = (LONG[: rng.randrange(500)] + random_prompt(rng, rng.randrange(1, 99)) for _ in LONG)
    waiting = [Sequence(next(texts), Sampling(), 0, b"") for _ in range(25)]

    def pages_of(sequence, start, end):
        for group, pages in enumerate([sequence.pages, *sequence.sliding]):
            for index in range(max(start - capacity.kept, 0) // PAGE * bool(group), end // PAGE):
                yield index, pages[index], (group, tuple(sequence.tokens[: (index + 1) * PAGE]))

    while waiting or running:
        while waiting and pool.admit(waiting[0]):
            running.append(waiting.pop(0))
            cached += running[-1].computed
        sequence = rng.choice([each for each in running if pool.reserve_next_chunk(each)])
        row = pool.next_chunk(sequence, rng.randint(1, capacity.step_tokens))
        for index, page, content in pages_of(sequence, row.start, row.start + row.size):
            if index >= row.start // PAGE:
                holds[page] = content
            assert holds[page] == content
        pool.publish(sequence, len(sequence.tokens))
        if not sequence.behind:
            pool.release(sequence)
            running.remove(sequence)
        pool.audit(running)
    assert cached and pool.free == pool.size


@pytest.fixture(scope="module", params=["gemma3_text", "mistral"])
def sliding_model(request):
    all_slide = {"sliding_window": 20, "max_position_embeddings": 1024}
    return random_model(request.param, **all_slide if request.param == "mistral" else LAYERS)


def test_a_long_request_holds_only_a_window_and_later_ones_find_its_pages(sliding_model):
    rig = Rig(base=SETTINGS)
    engine = rig.add("target", checkpoint_of(sliding_model))
    capacity, request = engine.runner.capacity, rig.submit(LONG, 40)
    while len(rig.tokens(request)) < 20:
        rig.step()
    assert capacity.groups == sliding_model.config.num_hidden_layers
    assert engine.pool.size - engine.pool.free <= capacity.pages_to_hold(len(LONG) + 40, 2 * PAGE)
    rig.finish()
    answer = rig.tokens(request)
    assert answer == greedy_answer(sliding_model, LONG, 40)
    for prompt, shared in ([*LONG, *answer, 7], 736), ([*LONG[:330], 9, 9], 320):
        before = engine.stats.cached_tokens
        assert rig.answers([prompt], 5) == [greedy_answer(sliding_model, prompt, 5)]
        assert engine.stats.cached_tokens - before == shared
    rig.assert_nothing_leaked()


@pytest.mark.parametrize("drafts", ["remote", "draft model"])
def test_answers_stay_the_same_with_drafts_and_little_memory(drafts):
    model = random_model("gemma3_text", **LAYERS)
    target, small = checkpoint_of(model), checkpoint_of(blurred(model))
    prompts = [LONG[:500], LONG[:130], [*LONG[:400], 3], LONG[::-1][:280]]
    rig, page_bytes = Rig(base=SETTINGS, lagging=not GPU), PAGE * 2 * 2 * 16 * 4
    if drafts == "remote":
        rig.add("drafter", small, lend="memory", kv_cache_memory_bytes=400 * page_bytes)
        options = {"drafter": ("drafter",)}
    else:
        options = {"draft": small}
    # One request of the whole window would take 108 pages if no layer slid.
    engine = rig.add("target", target, pages=33, policy="ordinary", max_model_len=576, **options)
    rig.step(5)
    assert rig.answers(prompts, 24) == [greedy_answer(model, prompt, 24) for prompt in prompts]
    assert engine.stats.accepted_tokens > 20
    rig.assert_nothing_leaked()


def test_a_tree_moves_each_groups_kv_and_a_head_reads_its_targets_window(tmp_path):
    pair = saved_pair("assistant", tmp_path, few_tokens=True)
    found, seeded = [], Sampling(0.4, key=7)
    for settings in SETTINGS, dataclasses.replace(SETTINGS, max_model_len=290):
        rig = Rig(base=settings)
        engine = rig.add("target", pair.open())
        follow_plan(engine, Plan(in_round_requests=9, in_round_depth=4, trees=True))
        [answer] = rig.answers([LONG[:230]], 50, sampling=seeded)
        found.append((engine.runner.capacity.groups > 1, answer, engine.stats.accepted_tokens))
    assert [slides for slides, *_ in found] == [True, False]
    assert found[0][1] == found[1][1] and min(accepted for *_, accepted in found) > 10


def test_a_window_that_fits_only_by_sliding_is_served_and_a_longer_one_is_refused():
    target = checkpoint_of(random_model("gemma3_text", **LAYERS))
    settings = dataclasses.replace(SETTINGS, kv_cache_memory_bytes=140 * PAGE * 256)
    capacity = load_runners(dataclasses.replace(settings, max_model_len=900), target)[0].capacity
    assert capacity.tokens < capacity.window == 900
    with pytest.raises(SetupError, match=r"holds 9\d\d tokens, and one request may need 1024"):
        load_runners(dataclasses.replace(settings, max_model_len=1024), target)


class RoundingCache(DynamicCache):
    """transformers' own, but it keeps what FP8 would."""

    def __init__(self, scales):
        super().__init__()
        self._scales = scales

    def update(self, keys, values, layer, *rest, **named):
        rounded = (
            (each / scale).clamp(-FP8_LARGEST, FP8_LARGEST).to(FP8).float() * scale
            for each, scale in zip((keys, values), self._scales[layer], strict=True)
        )
        return super().update(*rounded, layer, *rest, **named)


def with_tensors(model, tensors):
    named = {f"model.layers.{name}": torch.tensor(value) for name, value in tensors.items()}
    return dataclasses.replace(checkpoint_of(model), tensors=(model.state_dict() | named).items)


FP8_KV = dataclasses.replace(SETTINGS, kv_cache_dtype="fp8")
# The small ones cut values off, so logits show whether they were used.
SCALES = {
    "none": ({}, [(1, 1), (1, 1)]),
    "compressed-tensors": (
        {"1.self_attn.k_scale": [0.003], "1.self_attn.v_scale": [[0.001], [0.002]]},
        [(1, 1), (0.003, 0.002)],
    ),
    "modelopt": (
        {"0.self_attn.k_proj.k_scale": 0.03, "0.self_attn.v_proj.v_scale": 0.002},
        [(0.03, 0.002), (1, 1)],
    ),
    "older": (
        {"0.self_attn.kv_scale": 0.003, "1.self_attn.v_proj.output_scale": 0.004},
        [(0.003, 0.003), (0.004, 0.004)],
    ),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")  # transformers is renaming the argument
@pytest.mark.parametrize("maker", SCALES)
def test_fp8_kv_takes_the_checkpoints_scales(model, maker):
    tensors, scales = SCALES[maker]
    runner, _ = load_runners(FP8_KV, with_tensors(model, tensors))
    with torch.no_grad():
        [expected] = model(torch.tensor([PROMPT]), past_key_values=RoundingCache(scales)).logits
    # A value on the edge between two of FP8's may be rounded the other way, and be read ever after.
    assert errors_of(logits_of(runner), expected).median() < 2e-3
    assert errors_of(expected_logits(model), expected).median() > 2e-2
    exact, _ = load_runners(SETTINGS, with_tensors(model, tensors))
    assert errors_of(logits_of(exact), expected_logits(model)).max() < 1e-3


def test_scales_are_found_under_any_name_for_the_layers_but_not_in_an_encoder():
    model = decoder_of("gpt2")
    extra = {"transformer.h.1.attn.k_scale": 0.5, "vision_tower.layers.0.attn.k_scale": 0.25}
    tensors = model.state_dict() | {name: torch.tensor(each) for name, each in extra.items()}
    checkpoint = dataclasses.replace(checkpoint_of(model), tensors=tensors.items)
    runner, _ = load_runners(FP8_KV, checkpoint)
    assert [cache.scales for cache in runner.memory.caches] == [(1, 1), (0.5, 0.5)]


@pytest.mark.parametrize("scale", [0.0, -1.0, float("nan")])
def test_a_scale_that_cannot_be_one_is_refused(model, scale):
    with pytest.raises(SetupError, match=r"layers.1.self_attn.k_scale is .* positive"):
        load_runners(FP8_KV, with_tensors(model, {"1.self_attn.k_scale": scale}))


def test_fp8_kv_holds_more_and_drafts_change_no_answer(target, drafter):
    few_bytes, prompts = {"kv_cache_memory_bytes": 1 << 19}, [LONG[:70], LONG[::-1][:20]]
    plain, drafted = Rig(base=FP8_KV), Rig(base=FP8_KV)
    pages = plain.add("target", target, **few_bytes).runner.capacity.pages
    exact = load_runners(dataclasses.replace(SETTINGS, **few_bytes), target)[0]
    assert pages == 4 * exact.capacity.pages  # of float32
    engine = drafted.add("target", target, draft=drafter, policy="ordinary")
    assert drafted.answers(prompts, 30) == plain.answers(prompts, 30)
    assert engine.stats.accepted_tokens > 10
