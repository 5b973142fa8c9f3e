"""With the same bits, each Triton kernel gives a token one result, whatever is in its step."""

import contextlib

import numpy as np
import pytest
import torch

from spectre.engine.device import batch as batches
from spectre.engine.device.batch import Room
from spectre.engine.device.states import TARGET_RING
from spectre.engine.logits.logprobs import tabulate
from spectre.engine.sequence import Row, Sequence
from spectre.engine.step import Kind, Spans
from spectre.kernels import Memory
from spectre.kernels.devices import is_hopper
from spectre.kernels.layout import PAGE, Cache, Rows, Shape, States, Tables, pages_for
from spectre.kernels.weights import FP8, Attention, DeltaHeads, Experts, Mlp
from spectre.protocol.messages import Sampling
from tests.support.delta import random_net
from tests.support.fp8 import random_linear
from tests.support.steps import DEVICE, HALF, batch_of, heads_of, random_tensor, size_of

pytest.importorskip("triton")
from triton.runtime import interpreter

from spectre.kernels.cuda import products
from spectre.kernels.cuda.ops import TritonOps

GPU = DEVICE.type == "cuda"
# The interpreter takes few tokens, so it needs a type that shows the smallest difference.
DTYPE = torch.bfloat16 if GPU else torch.float32

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def _products_in_any_order(monkeypatch):
    """numpy adds in an order that depends on the shapes. With 64 bits, that does not show."""

    def dot(_, a, b, sums, *__):
        product = a.data.astype(np.float64) @ b.data.astype(np.float64) + sums.data
        return interpreter.TensorHandle(product.astype(sums.data.dtype), sums.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
    torch.manual_seed(0)


def tree_around(path, decoys):
    """The ancestors of a tree in which so many decoys come before each node of a path."""
    ancestors, on_path, parent = [], [0], 0
    for _ in range(path):
        for _ in range(decoys + 1):
            ancestors.append(parent | 1 << len(ancestors))
        parent = ancestors[-1]
        on_path.append(len(ancestors))
    return np.array([ancestors]), on_path


class Text:
    """One layer of attention to a text in lane 0. The other lanes share a text of their own."""

    def __init__(self, heads, length, kv_dtype, same_bits=True):
        self.ops = TritonOps(
            size_of(heads), DEVICE, DTYPE, fp8_kv=kv_dtype is FP8, same_bits=same_bits
        )
        room, self.layer = length + 128, Attention(heads, None, 0, 0)
        tables, count = Tables(200, room, DEVICE), pages_for(room)
        pages = 1 + torch.randperm(2 * count).view(2, count)
        tables.pages[0][0, :count], tables.pages[0][1:-1, :count] = pages
        kv = random_tensor((2 * count + 1) * PAGE, 2, heads.kv, heads.width, dtype=kv_dtype)
        cache = Cache(kv, 0, (0.6, 0.3)) if kv_dtype is FP8 else Cache(kv)
        self.memory = Memory(tables, [cache], [random_tensor(room, 2, heads.rotated // 2)])

    def attend(self, start, inputs, kind, others=(), ancestors=None):
        """`others` are the starts of rows of one token, which come first."""
        starts, sizes = np.array([*others, start]), np.array([1] * len(others) + [len(inputs)])
        spans = Spans(np.arange(len(sizes))[::-1], starts, sizes, sizes, starts)
        if ancestors is not None:
            spans = spans._replace(kind=Kind.TREE, ancestors=ancestors)
        tokens = int(sizes.sum())
        shape = Shape(tokens, self.ops.tile(tokens, kind), trees=ancestors is not None)
        described, _ = batches.describe([spans], shape, 200, Room())
        batch = batches.view(torch.from_numpy(described).to(DEVICE), shape, [])
        qkv = torch.cat([random_tensor(len(others), inputs.shape[1], dtype=DTYPE), inputs])
        return self.ops.attention(batch, self.memory)(qkv, self.layer)[len(others) :]


def ways_that_differ(heads, start, kv_dtype=DTYPE, same_bits=True):
    """The ways to take some of a prompt's tokens that do not give the bits of one whole chunk."""
    size, far = (2048, 9000) if GPU else (24, 900)
    text = Text(heads, max(start + size, far), kv_dtype, same_bits)
    inputs = random_tensor(size, heads.inputs, dtype=DTYPE)
    whole = text.attend(start, inputs, Rows.LONG)
    ways = {
        "decoding": (1, Rows.SINGLE, []),
        "verification": (5, Rows.SHORT, []),
        "beside a long text": (12, Rows.SHORT, [far] * 3),
        "in a crowd": (1, Rows.SINGLE, [3, 70] * (60 if GPU else 3)),
    }
    if GPU:
        ways["short chunk"] = 200, Rows.LONG, [far, 5]
        ways["decoding beside a prompt"] = 1, Rows.LONG, [far] * 195
    differ = set()
    for at in range(0, 200, 7) if GPU else [0, 9]:
        for name, (count, kind, others) in ways.items():
            got = text.attend(start + at, inputs[at : at + count], kind, others)
            differ |= set() if torch.equal(got, whole[at : at + count]) else {name}
        ancestors, on_path = tree_around(12 if GPU else 4, 3 if GPU else 2)
        nodes = random_tensor(on_path[-1] + 1, heads.inputs, dtype=DTYPE)
        nodes[on_path] = inputs[at : at + len(on_path)]
        got = text.attend(start + at, nodes, Rows.TREES, ancestors=ancestors)[on_path]
        differ |= set() if torch.equal(got, whole[at : at + len(on_path)]) else {"tree"}
        text.attend(start + at, inputs[at : at + 64], Rows.SHORT)  # in place of the tree's KV
    return differ


FORMS = {
    "plain": heads_of(32, 8, 128) if GPU else heads_of(4, 1, 16),
    "sliding": heads_of(16, 8, 128, sliding_window=1024)
    if GPU
    else heads_of(2, 1, 16, sliding_window=150, softcap=2.0, gated=True),
}
if GPU:
    FORMS["large groups"] = heads_of(64, 8, 128)
    FORMS["one group"] = heads_of(24, 1, 128)
    FORMS["narrow"] = heads_of(9, 3, 64)
    FORMS["wide"] = heads_of(16, 2, 256, rotated=64, gated=True)
    FORMS["capped"] = heads_of(4, 4, 96, softcap=5.0)


@pytest.mark.parametrize("start", [0, 500, 8000] if GPU else [565])
@pytest.mark.parametrize("form", FORMS)
def test_attention(form, start):
    assert not ways_that_differ(FORMS[form], start)


@pytest.mark.skipif(not GPU, reason="the interpreter takes the same path as for any other type")
def test_attention_to_fp8_kv():
    assert not ways_that_differ(FORMS["plain"], 3000, FP8)


def test_attention_without_the_same_bits_does_differ():
    assert {"decoding", "tree"} & ways_that_differ(FORMS["plain"], 565, same_bits=False)


COUNTS = [1, 5, 16, 24, 64, 72, 128, 130, 256, 512] if GPU else [1, 17]


def assert_tokens_are_independent(work, *inputs):
    """Each count of the last tokens gets what it got among them all."""
    whole = work(*(each.clone() for each in inputs))
    for count in COUNTS:
        assert torch.equal(work(*(each[-count:].clone() for each in inputs)), whole[-count:]), count


@pytest.mark.usefixtures("_exact_fp8_in_the_interpreter")
@pytest.mark.parametrize("storage", ["16 bits", "rows", "blocks"])
@pytest.mark.parametrize(
    ("hidden", "inner"), [(5120, 12800), (1024, 3072)] if GPU else [(128, 128)]
)
def test_norms_gates_and_products(hidden, inner, storage):
    ops = TritonOps(size_of(hidden=hidden, inner=inner), DEVICE, HALF, same_bits=True)
    x, norm = random_tensor(2048 if GPU else 20, hidden, dtype=HALF), random_tensor(hidden)
    up = random_linear(2 * inner, hidden, storage, biased=True)
    mlp, router = (
        Mlp(up, random_linear(hidden, inner, storage)),
        random_linear(72, hidden, "16 bits"),
    )
    assert_tokens_are_independent(lambda x: ops.add_mlp(x, norm, mlp), x)
    assert_tokens_are_independent(lambda x: ops.norm_linear(x, norm, router), x)
    if is_hopper(DEVICE) and storage != "blocks":  # or large steps would be slow
        assert products._library_product in ops.products._chosen.values()


@pytest.mark.skipif(not is_hopper(DEVICE), reason="the library splits this shape on Hopper")
def test_a_library_that_adds_in_another_order_is_not_used(monkeypatch):
    monkeypatch.setattr(products, "_no_split", contextlib.nullcontext)
    ops, linear = (
        TritonOps(size_of(), DEVICE, HALF, same_bits=True),
        random_linear(4096, 12288, "16 bits"),
    )
    assert_tokens_are_independent(
        lambda x: ops.linear(x, linear), random_tensor(2048, 12288, dtype=HALF)
    )
    assert set(ops.products._chosen.values()) == {
        products._library_product,
        ops.products._own.multiply,
    }


@pytest.mark.usefixtures("_exact_fp8_in_the_interpreter")
@pytest.mark.parametrize("storage", ["16 bits", "rows", "blocks"] if GPU else ["16 bits"])
def test_experts(storage):
    tokens, hidden, inner, count, chosen = (1024, 2048, 768, 32, 4) if GPU else (20, 128, 128, 3, 2)
    ops = TritonOps(size_of(hidden=hidden, inner=inner), DEVICE, HALF, same_bits=True)
    gate_up = random_linear(count * 2 * inner, hidden, storage)
    experts = Experts(count, chosen, True, gate_up, random_linear(count * hidden, inner, storage))
    x, scores = random_tensor(tokens, hidden, dtype=HALF), random_tensor(tokens, count, dtype=HALF)
    assert_tokens_are_independent(
        lambda x, scores: ops.add_experts(x / 64, x, scores, experts, scores[:, 0].isfinite()),
        x, scores,
    )  # fmt: skip


def test_the_delta_net():
    heads = DeltaHeads(16, 48, 128, 128, 4) if GPU else DeltaHeads(1, 2, 16, 16, 4)
    ops, net = TritonOps(size_of(), DEVICE, DTYPE, same_bits=True), random_net(heads)
    width = heads.convolved + heads.outputs
    inputs = random_tensor(40, width + 2 * heads.values, dtype=DTYPE)

    def outputs(chunks):
        states, tables = States(heads, 2, 1, TARGET_RING, DEVICE, DTYPE), Tables(1, 1, DEVICE)
        sequence, folded, found = Sequence([], Sampling(), 0, b"", 0), np.zeros(1, np.int64), []
        for own in inputs.split(chunks):
            row, shape = Row(sequence, sum(map(len, found)), len(own), 0), Shape(len(own), 8, True)
            batch, _ = batch_of([row], [None], shape, tables, folded)
            found.append(ops.delta_net(own[:, :width], own[:, width:], net, batch, states))
        return torch.cat(found)

    assert torch.equal(outputs([3, *[1] * 11, 5, 21]), outputs([40]))


def test_logprobs_and_the_order_of_ties():
    logits = random_tensor(100, 50_257).mul(4).round().bfloat16()
    tokens = torch.arange(100, device=DEVICE)
    whole, alone = (tabulate(logits.__getitem__, rows, rows) for rows in (tokens, tokens[99:]))
    if GPU:
        torch.cuda.synchronize()
    assert whole.read(99, 1, 20) == alone.read(0, 1, 20)
    assert torch.equal(
        whole.top[:, :20], logits.argsort(descending=True, stable=True)[:, :20].cpu()
    )
