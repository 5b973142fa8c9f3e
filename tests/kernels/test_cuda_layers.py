"""The Triton kernels of delta nets, experts and FP8 against plain torch. A GPU gets real sizes."""

import pytest
import torch
import torch.nn.functional as F

from spectre.engine.device.states import TARGET_RING
from spectre.kernels.layout import BRANCHING_RING
from spectre.kernels.reference.ops import TorchOps
from spectre.kernels.weights import DeltaHeads, Experts, Linear, Mlp
from tests.support.delta import delta_outputs, random_net
from tests.support.fp8 import NarrowingOps, random_linear
from tests.support.kinds import errors_of
from tests.support.steps import DEVICE, HALF, assert_close, random_tensor, size_of

pytest.importorskip("triton")
from spectre.kernels.cuda.ops import TritonOps

GPU = DEVICE.type == "cuda"
pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.usefixtures("_exact_fp8_in_the_interpreter"),
]


@pytest.mark.parametrize(("dtype", "keys"), [(torch.float32, "differ"), (HALF, "repeat")])
@pytest.mark.parametrize("ring", [TARGET_RING, BRANCHING_RING])
@pytest.mark.parametrize("same_bits", [False, True])
def test_the_delta_net_matches_torch(dtype, keys, ring, same_bits):
    torch.manual_seed(0)
    heads = (
        DeltaHeads(16, 48, 128, 128, 4) if GPU and dtype is HALF else DeltaHeads(1, 2, 16, 32, 4)
    )
    net = random_net(heads)
    inputs = random_tensor(800, heads.convolved + heads.outputs + 2 * heads.values, dtype=dtype)
    if keys == "repeat":  # then a chunk's tokens depend on each other the most
        width = 2 * heads.keys * heads.key_width
        inputs[:, :width] = inputs[0, :width].abs()
    expected = delta_outputs(ring, TorchOps(size_of()), net, inputs, torch.float32, 0)
    ops = TritonOps(size_of(), DEVICE, dtype, same_bits=same_bits)
    assert_close(got := delta_outputs(ring, ops, net, inputs, dtype, 3), expected)
    for _ in range(10 * GPU):  # a race would show as a changing result
        assert torch.equal(delta_outputs(ring, ops, net, inputs, dtype, 3), got)


@pytest.mark.parametrize("tokens", [1, 7, 16, 32, 64, 128, 130, 512] if GPU else [3])
@pytest.mark.parametrize("storage", ["rows", "blocks"])
def test_fp8_products_match_torch(storage, tokens):
    torch.manual_seed(0)
    hidden, inner = (2560, 9728) if GPU else (128, 2112)
    size = size_of(hidden=hidden, inner=inner)
    ops, plain = TritonOps(size, DEVICE, HALF), NarrowingOps(size)
    x, norm = random_tensor(tokens, hidden, dtype=HALF), random_tensor(hidden)
    x[0] *= 30
    update = random_tensor(tokens, inner, dtype=HALF)
    up = random_linear(2 * inner if GPU else 96, hidden, storage, biased=True)
    down = random_linear(hidden, inner, storage)
    assert_close(ops.norm_linear(x, norm, up), plain.norm_linear(x.float(), norm, up), 0.01)
    got = ops.add_linear(x.clone(), update, down)
    assert_close(got, plain.add_linear(x.float(), update.float(), down), 0.01)
    assert torch.equal(ops.add_linear(x.clone(), update, down), got)
    mlp = Mlp(up, down if GPU else random_linear(hidden, 48, storage))
    assert_close(ops.mlp(x, norm, mlp), plain.mlp(x.float(), norm, mlp), 0.04)


@pytest.mark.skipif(not GPU, reason="Gluon has no interpreter")
@pytest.mark.parametrize("tokens", [1, 19, 64, 203])
@pytest.mark.parametrize("storage", ["rows", "blocks"])
def test_an_unsplit_fp8_product_may_end_inside_a_tile(storage, tokens):
    torch.manual_seed(0)
    size, linear = size_of(hidden=4200), random_linear(4200, 1360, storage, biased=True)
    x, update = random_tensor(tokens, 4200, dtype=HALF), random_tensor(tokens, 1360, dtype=HALF)
    got = TritonOps(size, DEVICE, HALF).add_linear(x.clone(), update, linear)
    assert_close(got, NarrowingOps(size).add_linear(x.float(), update.float(), linear), 0.01)


@pytest.mark.parametrize(
    ("rows", "columns"), [(5120, 8192), (151_936, 2048), (136, 2112)] if GPU else [(72, 1096)]
)
def test_a_token_in_16_bits_gets_the_same_product_alone_as_in_a_verification(rows, columns):
    torch.manual_seed(0)
    ops = TritonOps(size_of(hidden=2048), DEVICE, HALF)
    ops.products.own_tokens = 16
    linear = random_linear(rows, columns, "16 bits", biased=True)
    x, update = random_tensor(13, rows, dtype=HALF), random_tensor(13, columns, dtype=HALF)
    got = ops.add_linear(x.clone(), update, linear)
    assert_close(got, x + F.linear(update.float(), linear.weight.float(), linear.bias.float()))
    assert torch.equal(ops.add_linear(x[:1].clone(), update[:1], linear), got[:1])


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_small_drafter_multiplies_fp8_weights_by_16_bit_tokens(tokens):
    torch.manual_seed(0)
    hidden, inner = (1024, 3072) if GPU else (128, 64)
    size = size_of(hidden=hidden, inner=inner)
    ops = TritonOps(size, DEVICE, HALF, drafts=True)
    ops.fused_tokens = 16
    x, norm = random_tensor(tokens, hidden, dtype=HALF), random_tensor(hidden)
    mlp = Mlp(random_linear(2 * inner, hidden, "rows"), random_linear(hidden, inner, "rows"))
    wide = Mlp(Linear(mlp.gate_up.widened()), Linear(mlp.down.widened()))
    assert_close(ops.mlp(x, norm, mlp), TorchOps(size).mlp(x.float(), norm, wide))


@pytest.mark.parametrize("tokens", [1, 40, 400, 2048] if GPU else [21])
@pytest.mark.parametrize("storage", ["16 bits", "rows", "blocks"])
def test_experts_match_torch(storage, tokens):
    torch.manual_seed(0)
    hidden, inner, count, chosen = (2048, 768, 128, 8) if GPU else (128, 128, 3, 2)
    size = size_of(hidden=hidden, inner=inner)
    ops, plain = TritonOps(size, DEVICE, HALF), NarrowingOps(size)
    gate_up = random_linear(count * 2 * inner, hidden, storage)
    down = random_linear(count * hidden, inner, storage)
    gains = random_tensor(count) if storage == "rows" else None
    experts = Experts(count, chosen, storage != "rows", gate_up, down, gains)
    x, inputs = random_tensor(2, tokens + 2, hidden, dtype=HALF).mul(
        torch.tensor([0.01, 1], device=DEVICE, dtype=HALF)[:, None, None]
    )
    scores = random_tensor(tokens + 2, count + 8, dtype=HALF)[:, :count]
    scores[:, 1] += 4  # one expert has more tokens than a block holds
    # One token is padding, and one has overflowed. Neither may disturb the others.
    scores[-2:] = inputs[-2:] = torch.nan
    real = torch.arange(tokens + 2, device=DEVICE) != tokens
    own = x[:tokens].float(), inputs[:tokens].float(), scores[:tokens]
    got = ops.add_experts(x.clone(), inputs, scores, experts, real)
    expected = plain.add_experts(*own, experts, real)
    # The kernel rounds an expert's gates to 16 bits. That can tip a large value to its neighbour in
    # FP8, an eighth away, but for only a few tokens. A wrong expert or scale would be far worse.
    assert_close(got[:tokens], expected, 0.125 * (storage != "16 bits"))
    assert errors_of(got[:tokens].float(), expected).median() < 0.03
    assert got[-1].isnan().all() or storage != "16 bits"
    again = ops.add_experts(x.clone(), inputs, scores, experts, real)
    assert torch.equal(again[:tokens], got[:tokens])
