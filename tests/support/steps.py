"""Steps made by hand, for comparing kernels with plain torch."""

import random

import torch

from spectre.engine.device import batch as batches
from spectre.engine.sequence import Row, Sequence, Tree
from spectre.kernels import Memory
from spectre.kernels.layout import PAGE, pages_for
from spectre.kernels.reference.ops import TorchOps
from spectre.kernels.weights import Layer
from spectre.protocol.messages import Sampling

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WINDOW = 1200


def assert_close(got, expected):
    limit = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[got.dtype]
    errors = (got.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < limit


def random_tensor(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def make_step(spans, ops, padding=0, samplings=None):
    """Rows of (start, size, tree) on shuffled pages."""
    tables, rng = batches.Tables(len(spans), WINDOW, DEVICE), random.Random(0)
    total = sum(pages_for(start + size) for start, size, _ in spans)
    free, rows = rng.sample(range(1, total + 1), total), []
    for lane, (start, size, tree) in enumerate(spans):
        sampling = samplings[lane] if samplings else Sampling()
        pages = [free.pop() for _ in range(pages_for(start + size))]
        sequence = Sequence([lane % 7] * (start + size + 1), sampling, 3, b"", lane, pages)
        rows.append(Row(sequence, start, size, size, None, tree))
    tokens = sum(row.size for row in rows) + padding
    shape = batches.Shape(tokens, ops.tile(tokens, batches.kind_of(rows, tokens - padding)))
    described, picks = batches.describe(rows, shape, tables.padding_lane, ops.workers)
    batches.apply_changes(tables, batches.changes_for(tables, rows))
    batch = batches.view(torch.from_numpy(described).to(DEVICE), shape, rows)
    return batch, tables, total + 1, torch.tensor(picks, device=DEVICE)


# Three branches, two tokens deep, that leave a trunk of 72 tokens at different points.
BRANCHES = Tree(visible=[70, 71, 72], step=1)
STEPS = {
    "decode": [(130, 1, None), (0, 1, None), (15, 1, None), (16, 1, None)],
    "wide tree": [(40 + 15 * 13, 13, Tree(list(range(28, 41)), 15))],
    "split": [(700, 4, None)],
    "ragged": [(63, 4, None), (0, 37, None), (200, 2, None), (75, 3, BRANCHES), (20, 11, None)],
}


def check_attention(ops, size, spans, window, normed, dtype, padding=0):
    """Compares outputs and stored KV, and returns a function that runs the kernel again."""
    batch, tables, pages, _ = make_step(spans, ops, padding)
    heads, kv_heads, head, real = size.heads, size.kv_heads, size.head, batch.shape.tokens - padding
    angles = random_tensor(WINDOW, head // 2)
    rotary = torch.stack([angles.cos(), angles.sin()], dim=1)
    cache = random_tensor(pages * PAGE, 2, kv_heads, head, dtype=dtype)
    for lane, start, _ in batch.spans:  # what was never written must never be read
        for slot in range(start, pages_for(start) * PAGE):
            cache[tables.pages[lane, slot // PAGE] * PAGE + slot % PAGE] = torch.nan
    qkv = random_tensor(batch.shape.tokens, (heads + 2 * kv_heads) * head, dtype=dtype)
    norm = 1 + random_tensor(heads + kv_heads, head, dtype=dtype) / 4 if normed else None
    layer = Layer(None, None, norm, None, None, None, None, window)

    plain_cache = cache.float().clone()
    plain_batch, *_ = make_step(spans, ops)
    attend = TorchOps(size).attention(plain_batch, Memory(tables, [plain_cache], rotary))
    expected = attend(qkv[:real].float().clone(), layer, plain_cache)

    attend = ops.attention(batch, Memory(tables, [cache], rotary))
    got = attend(qkv.clone(), layer, cache)[:real]
    assert_close(got, expected)
    assert_close(cache[PAGE:].nan_to_num(1), plain_cache[PAGE:].nan_to_num(1))
    return lambda: attend(qkv.clone(), layer, cache)[:real]
