"""The C kernels against plain torch."""

import dataclasses

import pytest
import torch

from spectre.engine.device.states import TARGET_RING
from spectre.kernels import ops_for
from spectre.kernels.cpu import ops as cpu
from spectre.kernels.layout import BRANCHING_RING, NOT_FINITE
from spectre.kernels.reference.ops import TorchOps
from spectre.kernels.weights import DeltaHeads, Linear
from tests.support.delta import delta_outputs, random_net
from tests.support.nans import check_nan_key_is_not_hidden
from tests.support.steps import (
    DEVICE,
    STEPS,
    assert_close,
    check_attention,
    heads_of,
    make_step,
    size_of,
)

SIZE = size_of(hidden=96, inner=160, vocab=64)
CPU = torch.device("cpu")
BUILDS = cpu.instruction_sets()
pytestmark = pytest.mark.skipif(DEVICE != CPU or not BUILDS, reason="for a CPU with AVX2")


@pytest.fixture(autouse=True, params=BUILDS, ids="".join)
def _build(request, monkeypatch):
    monkeypatch.setattr(cpu, "instruction_sets", lambda: [request.param])


@pytest.fixture(autouse=True, params=[1, 5], ids=["one thread", "five threads"])
def _threads(request):
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize(("biased", "gelu"), [(False, True), (True, False)])
def test_products_match_torch_and_do_not_depend_on_the_batch(biased, gelu):
    torch.manual_seed(0)
    size = dataclasses.replace(SIZE, gelu=gelu)
    ops, plain = ops_for(size, CPU, torch.bfloat16), TorchOps(size)
    assert isinstance(ops, cpu.CompiledOps)
    # Several blocks of rows, and a last stretch of columns that is cut short.
    x, inner, norm = (
        torch.randn(110, 96).bfloat16(),
        torch.randn(110, 608).bfloat16(),
        torch.randn(96),
    )
    for name, other, shape in [
        ("norm_linear", norm, (64, 96)),
        ("gate", norm / 5, (320, 96)),  # where the two activations differ most
        ("gate", 30 * norm, (320, 96)),  # large enough to reach both tails of the gate
        ("add_linear", inner, (96, 608)),
    ]:
        weight, bias = torch.randn(shape).bfloat16(), torch.randn(shape[0]).bfloat16() * biased
        expected = getattr(plain, name)(
            x.float(), other.float(), Linear(weight.float(), bias.float())
        )
        linear = Linear(weight, bias if biased else None)
        ops.prepare(linear)
        whole = getattr(ops, name)(x.clone(), other, linear)
        assert ((whole - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.01
        for rows in (*range(1, 14), 47, 49):
            part = other[:rows] if other.ndim == 2 else other
            assert torch.equal(getattr(ops, name)(x[:rows].clone(), part, linear), whole[:rows])


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("heads", "normed"),
    [
        (heads_of(2, 2, 64), False),
        (heads_of(6, 2, 32, sliding_window=50), True),
        (heads_of(16, 2, 128), True),
        (heads_of(6, 1, 256, rotated=64, gated=True), True),
        (heads_of(8, 1, 512, scale=0.1, normed_values=True), True),
        (heads_of(2, 1, 32, sliding_window=20, stores=False), True),
        (heads_of(4, 2, 32, rotated=0, sliding_window=50, softcap=0.7), False),
    ],
)
def test_attention_matches_torch(step, heads, normed):
    torch.manual_seed(0)
    size = size_of(heads)
    check_attention(cpu.compiled_ops(size), size, STEPS[step], normed, torch.bfloat16)


def test_attention_does_not_hide_a_nan():
    for ops in (cpu.compiled_ops(SIZE), TorchOps(SIZE)):
        check_nan_key_is_not_hidden(ops, SIZE, STEPS["decode"], torch.bfloat16)


def test_the_sampler_reports_logits_that_are_not_finite():
    ops = cpu.compiled_ops(SIZE)
    batch, tables, _, picks = make_step([(9, 4, None)], ops)
    logits = torch.zeros(4, SIZE.vocab, dtype=torch.bfloat16)
    logits[0, 5], logits[1, 5], logits[2] = torch.nan, torch.inf, -torch.inf
    assert ops.sample(logits, picks, batch, tables)[0].tolist() == [NOT_FINITE] * 3 + [1]


@pytest.mark.parametrize("ring", [TARGET_RING, BRANCHING_RING])
def test_the_delta_net_matches_torch(ring):
    torch.manual_seed(0)
    net = random_net(heads := DeltaHeads(2, 4, 16, 32, 4))
    inputs = torch.randn(120, heads.convolved + heads.outputs + 2 * heads.values).bfloat16()
    expected = delta_outputs(ring, TorchOps(SIZE), net, inputs, torch.float32, 0)
    got = delta_outputs(ring, cpu.compiled_ops(SIZE), net, inputs, torch.bfloat16, 0)
    assert_close(got, expected)


def test_a_shape_that_the_kernels_cannot_take_is_left_to_torch():
    for size in (size_of(heads_of(34, 2, 32)), size_of(inner=168), size_of(heads_of(2, 2, 1024))):
        assert type(ops_for(size, CPU, torch.bfloat16)) is TorchOps


def test_with_no_compiler_torch_does_the_work(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cpu, "load_kernels", cpu.load_kernels.__wrapped__)
    assert type(ops_for(SIZE, CPU, torch.bfloat16)) is TorchOps
