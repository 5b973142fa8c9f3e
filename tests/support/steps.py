"""Steps made by hand, for comparing kernels with plain torch."""

import random
from typing import NamedTuple

import numpy as np
import torch

from spectre.engine.device import batch as batches
from spectre.engine.device import states
from spectre.engine.device.batch import Room
from spectre.engine.device.runner import rounds_for
from spectre.engine.sequence import Row, Sequence
from spectre.engine.step import Kind, Spans
from spectre.kernels import Memory
from spectre.kernels.layout import FORKS, PAGE, Shape, Tables, pages_for
from spectre.kernels.reference.ops import TorchOps
from spectre.kernels.weights import Attention, Dimensions, Heads
from spectre.protocol.messages import Sampling

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WINDOW = 1200


def heads_of(queries, kv, width, **changes):
    return Heads(queries, kv, width, **{"rotated": width, "scale": width**-0.5} | changes)


def size_of(*heads, hidden=32, inner=32, vocab=32, gelu=False):
    heads = heads or (heads_of(2, 2, 32),)
    return Dimensions(hidden, inner, heads, vocab, WINDOW, 1e-6, gelu)


def assert_close(got, expected, limit=None):
    limit = limit or {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[got.dtype]
    errors = (got.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < limit


def random_tensor(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


class Tree(NamedTuple):
    """A row with one token for each branch."""

    visible: list  # how many of the sequence's first tokens each branch sees
    step: int  # how many tokens of its own it has before this one


def spans_of(row, tree, tables):
    """With a tree, the tables get the forks that a survey would have left."""
    if tree is None:
        return Spans.of([row])
    tables.all[row.sequence.lane, FORKS : FORKS + row.size] = torch.tensor(tree.visible)
    return Spans.of([row])._replace(kind=Kind.BRANCHES, width=row.size, step=tree.step)


def batch_of(rows, trees, shape, tables, workers=1, folded=None):
    spans = [spans_of(row, tree, tables) for row, tree in zip(rows, trees, strict=True)]
    described, picks = batches.describe(spans, shape, tables.padding_lane, workers, Room())
    if shape.recurrent:
        described = np.append(described, states.describe(spans, rows, shape, Room(), folded))
    described = torch.from_numpy(described).to(DEVICE)
    rounds_for(Memory(tables, [], []), 0, kernels=DEVICE.type == "cuda").rebase(
        described, shape.tokens
    )
    places = [(row.sequence.lane, row.start, row.size) for row in rows]
    return batches.view(described, shape, places), picks


def make_step(spans, ops, padding=0, samplings=None):
    """Rows of (start, size, tree) on shuffled pages."""
    tables, rng = Tables(len(spans), WINDOW, DEVICE), random.Random(0)
    total = sum(pages_for(start + size) for start, size, _ in spans)
    free, rows = rng.sample(range(1, total + 1), total), []
    for lane, (start, size, _) in enumerate(spans):
        sampling = samplings[lane] if samplings else Sampling()
        pages = [free.pop() for _ in range(pages_for(start + size))]
        sequence = Sequence([lane % 7] * (start + size), sampling, 3, b"", lane, pages)
        tables.tokens[lane, start + size] = lane % 7
        rows.append(Row(sequence, start, size, size))
    tokens = sum(row.size for row in rows) + padding
    shape = Shape(tokens, ops.tile(tokens, batches.kind_of([Spans.of(rows)], Room())))
    batches.apply_changes(tables, batches.changes_for(tables, rows, np.zeros(len(rows))))
    batch, picks = batch_of(rows, [tree for *_, tree in spans], shape, tables, ops.workers)
    return batch, tables, total + 1, torch.tensor(picks, device=DEVICE)


# Three branches, two tokens deep, that leave a trunk of 72 tokens at different points.
BRANCHES = Tree(visible=[70, 71, 72], step=1)
STEPS = {
    "decode": [(130, 1, None), (0, 1, None), (15, 1, None), (16, 1, None)],
    "wide tree": [(40 + 15 * 13, 13, Tree(list(range(28, 41)), 15))],
    "split": [(700, 4, None)],
    "ragged": [(63, 4, None), (0, 37, None), (200, 2, None), (75, 3, BRANCHES), (20, 11, None)],
}


def check_attention(ops, size, spans, normed, dtype, padding=0):
    """Compares the last layer's outputs and stored KV, and returns a call that repeats it."""
    batch, tables, pages, _ = make_step(spans, ops, padding)
    heads, real = size.heads[-1], batch.shape.tokens - padding
    angles = random_tensor(WINDOW, heads.rotated // 2)
    rotary = torch.stack([angles.cos(), angles.sin()], dim=1)
    cache = random_tensor(pages * PAGE, 2, heads.kv, heads.width, dtype=dtype)
    for lane, start, count in batch.spans:
        written = start if heads.stores else start + count
        # What was never written must never be read, nor what is far behind a sliding window.
        position = int(batch.position[batch.lane == lane].min())
        behind = position - heads.sliding_window - 128 if heads.sliding_window else 0
        for slot in (*range(behind), *range(written, pages_for(written) * PAGE)):
            cache[tables.pages[lane, slot // PAGE] * PAGE + slot % PAGE] = torch.nan
    qkv = random_tensor(batch.shape.tokens, heads.inputs, dtype=dtype)
    norm = 1 + random_tensor(heads.queries + heads.kv * heads.stores, heads.width) / 4
    layer = Attention(heads, norm if normed else None, 0, 0)

    plain_cache = cache.float().clone()
    plain_batch, *_ = make_step(spans, ops)
    attend = TorchOps(size).attention(plain_batch, Memory(tables, [plain_cache], [rotary]))
    expected = attend(qkv[:real].float().clone(), layer)

    attend = ops.attention(batch, Memory(tables, [cache], [rotary]))
    got = attend(qkv.clone(), layer)[:real]
    assert_close(got, expected)
    assert_close(cache[PAGE:].nan_to_num(1), plain_cache[PAGE:].nan_to_num(1))
    return lambda: attend(qkv.clone(), layer)[:real]
