"""The Triton kernels against plain torch: on the GPU if there is one, else in the interpreter."""

import copy

import numpy as np
import pytest
import torch

from spectre.kernels.layout import NOT_FINITE
from spectre.kernels.reference.ops import TorchOps
from spectre.kernels.weights import Linear, Mlp
from spectre.protocol import noise
from spectre.protocol.messages import Sampling
from spectre.speculation.drafter.outcomes import CANDIDATES
from tests.support.nans import check_nan_key_is_not_hidden
from tests.support.steps import (
    BRANCHES,
    DEVICE,
    HALF,
    STEPS,
    assert_close,
    check_attention,
    heads_of,
    make_step,
    random_tensor,
    size_of,
)

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from spectre.kernels.cuda.ops import FUSED_TOKENS, SAMPLE_BLOCK, TritonOps  # noqa: E402
from spectre.kernels.cuda.programs.sampling import uniform, vllm_uniform  # noqa: E402

GPU = DEVICE.type == "cuda"

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.usefixtures("_exact_fp8_in_the_interpreter"),
]


if GPU:
    STEPS["long prefill"] = [(100, 1000, None), (511, 1, None)]
    STEPS["crowd of decodes"] = [(5 * row, 1, None) for row in range(150)]
    STEPS["crowd"] = [(5 * row, 1 + row % 4, None) for row in range(150)]
    STEPS["prompts and decodes"] = [(9000, 1, None), (14_400, 1000, None), (20_000, 5, None)]
    STEPS["short chunk far in"] = [(20_000, 200, None), (75, 3, BRANCHES)]


def check_layer(step, layers, normed, dtype, fp8_scales=None, same_bits=False):
    torch.manual_seed(0)
    size = size_of(*layers)
    ops = TritonOps(size, DEVICE, dtype, fp8_kv=bool(fp8_scales), same_bits=same_bits)
    again = check_attention(ops, size, STEPS[step], normed, dtype, 3, fp8_scales)
    first = again()
    for _ in range(20 if GPU else 1):  # a race between splits would show as a changing result
        assert torch.equal(again(), first)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("heads", "normed", "dtype"),
    [
        (heads_of(16, 2, 128), True, HALF),
        (heads_of(6, 2, 24, sliding_window=50), False, torch.float32),
        (heads_of(2, 2, 64, softcap=0.7), False, HALF),
    ],
)
def test_attention_matches_torch(step, heads, normed, dtype):
    check_layer(step, [heads], normed, dtype)


@pytest.mark.parametrize("step", STEPS if GPU else ["ragged", "split"])
@pytest.mark.parametrize("room", [40, 8192])
def test_attention_by_segments_matches_torch_however_little_room_it_has(step, room, monkeypatch):
    monkeypatch.setattr("spectre.kernels.cuda.attention.launch.ROOM_TOKENS", room)
    check_layer(step, [heads_of(16, 2, 128)], True, HALF, same_bits=True)


GEMMA = heads_of(8, 4, 256, scale=0.1, sliding_window=64, normed_values=True)
WIDE_HEADS = {
    "gated and rotated in part": [heads_of(6, 1, 256, rotated=64, gated=True)],
    "wider than the other layers": [GEMMA, GEMMA, heads_of(8, 1, 512, normed_values=True)],
    "with the KV of another layer": [heads_of(2, 1, 256, sliding_window=64, stores=False)],
}


@pytest.mark.parametrize("step", STEPS if GPU else ["ragged", "split"])
@pytest.mark.parametrize("layers", WIDE_HEADS)
def test_attention_with_wide_heads_matches_torch(step, layers):
    check_layer(step, WIDE_HEADS[layers], True, HALF)


@pytest.mark.parametrize("step", STEPS if GPU else ["ragged", "split"])
@pytest.mark.parametrize(
    "heads",
    [heads_of(8, 2, 128), heads_of(2, 1, 256, sliding_window=64, softcap=0.7, gated=True)],
    ids=["plain", "wide"],
)
def test_attention_to_fp8_kv_matches_torch(step, heads):
    check_layer(step, [heads], True, HALF, fp8_scales=(0.6, 0.02))


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize("tokens", [1, 5, 16, 70])
@pytest.mark.parametrize(("biased", "gelu"), [(False, True), (True, False)])
def test_norms_gates_and_residuals_match_torch(tokens, dtype, biased, gelu):
    torch.manual_seed(0)
    size = size_of(hidden=192, inner=1088, gelu=gelu)
    ops, plain = TritonOps(size, DEVICE, dtype), TorchOps(size)
    ops.fused_tokens = FUSED_TOKENS * (dtype is HALF)
    x, norm = random_tensor(tokens, 192, dtype=dtype), random_tensor(192)
    inner, update = (
        random_tensor(tokens, 1088, dtype=dtype),
        random_tensor(tokens, 192, dtype=dtype),
    )

    def both(rows, columns):
        weight = random_tensor(rows, columns, dtype=dtype) / 8
        bias = random_tensor(rows, dtype=dtype) if biased else None
        return Linear(weight, bias), Linear(weight.float(), bias.float() if biased else None)

    up, plain_up = both(2 * 1088, 192)
    down, plain_down = both(192, 1088)
    for name, ours, theirs in [
        ("norm_linear", (norm, up), (norm, plain_up)),
        ("add_mlp" if biased else "mlp", (norm, Mlp(up, down)), (norm, Mlp(plain_up, plain_down))),
        ("add_linear", (inner, down), (inner.float(), plain_down)),
        ("add_norm", (update, norm, 0.7), (update.float(), norm, 0.7)),
    ]:
        expected = getattr(plain, name)(x.float().clone(), *theirs)
        assert_close(getattr(ops, name)(x.clone(), *ours), expected)


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_sampling_matches_the_host(dtype):
    torch.manual_seed(0)
    vocab = 151_936 if GPU else 700
    filters = [(0, 1, 0), (0, 0.9, 0), (0, 0.2, 0), (1, 1, 0), (20, 0.7, 0), (400, 1, 0.1)]
    samplings = [Sampling()] + [
        Sampling(temperature, top_k, top_p, min_p, noise.noise_key(top_k))
        for temperature in (0.6, 1.5)
        for top_k, top_p, min_p in filters
    ]
    size = size_of(vocab=vocab)
    ops, each = TritonOps(size, DEVICE, dtype), 12 if GPU else 2
    batch, tables, _, picks = make_step([(9, each, None)] * len(samplings), ops, 0, samplings)
    logits = (3 * random_tensor(len(picks), vocab)).to(dtype)
    logits[::2] -= 30  # all negative
    logits[:, 10:50] = -torch.inf
    logits[0, 0] = 99  # the draft in this place is token 0

    plain_tables = copy.deepcopy(tables)
    expected = TorchOps(size).sample(logits, picks, batch, plain_tables).cpu()
    got = ops.sample(logits, picks, batch, tables).cpu()
    assert torch.equal(got[:2], expected[:2])
    assert got[0, 0] == 1
    assert not got[0].all()
    assert torch.equal(tables.tokens, plain_tables.tokens)
    shares, expected_shares = (
        each[1 + CANDIDATES :].view(torch.float32) for each in (got, expected)
    )
    assert torch.allclose(shares[0], expected_shares[0], atol=1e-3)
    # A runner-up is lost when one thread saw a better one too.
    assert torch.isclose(shares, expected_shares, atol=1e-3).float().mean() > 0.98
    assert (got[2] == expected[2])[expected_shares[1] > 1e-3].float().mean() > 0.95


@pytest.mark.parametrize("crowded", [0, 3, 9])
def test_top_k_is_exact_when_the_best_tokens_share_a_place_in_their_blocks(crowded, monkeypatch):
    monkeypatch.setattr("spectre.kernels.cuda.ops.SAMPLE_BLOCK", 64)
    size, draws = size_of(vocab=640), 24 if GPU else 6
    ops = TritonOps(size, DEVICE, HALF)
    batch, tables, _, picks = make_step([(9, draws, None)], ops, 0, [Sampling(100.0, 12, key=3)])
    logits = torch.randperm(640, generator=torch.manual_seed(0)).to(DEVICE, HALF).repeat(draws, 1)
    logits[:, 5 : 64 * crowded : 64] = 1000 + 8 * torch.arange(crowded, device=DEVICE)
    logits[0, 7:] = -torch.inf  # fewer tokens are left than it may keep
    logits /= 16
    expected = TorchOps(size).sample(logits, picks, batch, copy.deepcopy(tables))
    got = ops.sample(logits, picks, batch, tables)
    assert torch.equal(got[1], expected[1])
    # Each share depends on every token that was kept.
    assert torch.allclose(*(each[1 + CANDIDATES].view(torch.float32) for each in (got, expected)))


def test_logits_for_only_some_tokens_are_sampled_with_those_tokens_noise():
    torch.manual_seed(0)
    size = size_of(vocab=5000)
    ops, ids = TritonOps(size, DEVICE, HALF), torch.randperm(5000, device=DEVICE)[:192]
    samplings = [Sampling(), Sampling(1.0, 20, 0.9, key=3)]
    batch, tables, _, picks = make_step([(9, 4, None)] * 2, ops, 0, samplings)
    some = random_tensor(8, 192)
    whole = torch.full((8, 5000), -torch.inf, device=DEVICE).index_copy_(1, ids, some)
    expected = TorchOps(size).sample(whole, picks, batch, copy.deepcopy(tables))[1 : 1 + CANDIDATES]
    for each in (ops, TorchOps(size)):
        got = each.sample(some, picks, batch, tables, ids)
        assert torch.equal(got[1 : 1 + CANDIDATES], expected)
        assert torch.equal(tables.tokens[batch.lane, batch.following], expected[0])


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(1.0, 0, 0.5, 0.1)], ids=["greedy", "sampled"]
)
def test_logits_that_are_not_finite_are_reported(dtype, sampling):
    torch.manual_seed(0)
    vocab, largest = 151_936 if GPU else 4200, torch.finfo(dtype).max
    logits = random_tensor(10, vocab, dtype=dtype)
    logits[0], logits[1], logits[2] = torch.nan, torch.inf, -torch.inf
    logits[3, 5], logits[3, 5 + SAMPLE_BLOCK] = torch.nan, 50  # a better one takes its place
    logits[4, -1] = torch.nan
    logits[5, 77] = torch.inf
    # The rest are sound, however extreme, and token 9 is the only one that can be drawn.
    logits[6], logits[6, 9] = -torch.inf, -3
    logits[7, 9], logits[7, 10] = largest, -largest
    logits[8], logits[8, 9] = -largest, -largest / 2
    logits[9, 9] = 50

    size = size_of(vocab=vocab)
    for ops in (TritonOps(size, DEVICE, dtype), TorchOps(size)):
        batch, tables, _, picks = make_step([(9, 10, None)], ops, 0, [sampling])
        tables.tokens[0, batch.following[9]] = 9
        result = ops.sample(logits, picks, batch, tables).cpu()
        tokens, shares = result[1 : 1 + CANDIDATES], result[1 + CANDIDATES :].view(torch.float32)
        assert result[0].tolist() == [NOT_FINITE] * 6 + [0, 0, 0, 1]
        assert tokens[0, 6:].tolist() == [9] * 4
        assert ((tokens >= 0) & (tokens < vocab)).all()
        assert torch.equal(tables.tokens[0, batch.following].cpu(), tokens[0])
        assert shares[0].tolist() == pytest.approx([0] * 6 + [1] * 4, abs=1e-4)
        assert shares[1:].abs().max() < 1e-4


@pytest.mark.parametrize("step", ["decode", "split"])
def test_attention_does_not_hide_a_nan(step):
    size = size_of(heads_of(2, 2, 64))
    ops = TritonOps(size, DEVICE, HALF)
    check_nan_key_is_not_hidden(ops, size, STEPS[step], HALF)


@triton.jit
def _write_uniform(out, numbers):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    low, high, index = tl.load(numbers), tl.load(numbers + 1), tl.load(numbers + 2)
    tl.store(out + at, uniform(low, high, index, at))
    tl.store(out + 8192 + at, vllm_uniform(low, high, index, at))


@pytest.mark.parametrize(("seed", "index"), [(0, 0), (1, 77), (2**63, 1_000_000), (5, -3)])
def test_noise_has_the_same_bits_on_the_device(seed, index):
    key, out = noise.noise_key(seed), torch.empty(2, 8192, device=DEVICE)
    numbers = np.append(np.array([key], np.uint64).view(np.int32), np.int32(index))
    _write_uniform[(8,)](out, torch.from_numpy(numbers).to(DEVICE))
    expected = [each(key, index, np.arange(8192)) for each in (noise.uniform, noise.vllm_uniform)]
    assert np.array_equal(out.cpu().numpy(), expected)
