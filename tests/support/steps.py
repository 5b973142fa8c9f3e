"""Steps made by hand, for comparing kernels with plain torch."""

import random
from dataclasses import replace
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
from spectre.kernels.layout import FORKS, KEPT_PAST_WINDOW, PAGE, Cache, Shape, Tables, pages_for
from spectre.kernels.reference.ops import TorchOps
from spectre.kernels.weights import FP8, Attention, Dimensions, Heads
from spectre.protocol.messages import Sampling

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # the interpreter has no bfloat16
WINDOW = 1200
FP8_STEP = 1 / 8  # between two neighbouring values, as a share of the smaller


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


def batch_of(rows, trees, shape, tables, folded=None):
    spans = [spans_of(row, tree, tables) for row, tree in zip(rows, trees, strict=True)]
    described, picks = batches.describe(spans, shape, tables.padding_lane, Room())
    if shape.recurrent:
        described = np.append(described, states.describe(spans, rows, shape, Room(), folded))
    described = torch.from_numpy(described).to(DEVICE)
    rounds_for(Memory(tables, [], []), 0, kernels=DEVICE.type == "cuda").rebase(
        described, shape.tokens
    )
    places = [(row.sequence.lane, row.start, row.size) for row in rows]
    return batches.view(described, shape, places), picks


def make_step(spans, ops, padding=0, samplings=None, window=WINDOW):
    """Rows of (start, size, tree) on shuffled pages."""
    tables, rng = Tables(len(spans), window, DEVICE), random.Random(0)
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
    batch, picks = batch_of(rows, [tree for *_, tree in spans], shape, tables)
    return batch, tables, total + 1, torch.tensor(picks, device=DEVICE)


# Three branches, two tokens deep, that leave a trunk of 72 tokens at different points.
BRANCHES = Tree(visible=[70, 71, 72], step=1)
STEPS = {
    "decode": [(130, 1, None), (0, 1, None), (15, 1, None), (16, 1, None)],
    "wide tree": [(40 + 15 * 13, 13, Tree(list(range(28, 41)), 15))],
    "split": [(700, 4, None)],
    "ragged": [(63, 4, None), (0, 37, None), (200, 2, None), (75, 3, BRANCHES), (20, 11, None)],
}


def check_attention(ops, size, spans, normed, dtype, padding=0, fp8_scales=None):
    """Compares the last layer's outputs and stored KV, and returns a call that repeats it."""
    window = max(WINDOW, *(start + count for start, count, _ in spans))
    batch, tables, pages, _ = make_step(spans, ops, padding, window=window)
    heads, real = size.heads[-1], batch.shape.tokens - padding
    angles = random_tensor(window, heads.rotated // 2)
    rotary = torch.stack([angles.cos(), angles.sin()], dim=1)
    # Another layer's KV lies between one slot and the next.
    both = random_tensor(pages * PAGE, 2, 2, heads.kv, heads.width, dtype=dtype)
    for lane, start, count in batch.spans:
        written = start if heads.stores else start + count
        # What was never written must never be read, nor what is far behind a sliding window.
        position = int(batch.position[batch.lane == lane].min())
        behind = position - heads.sliding_window - KEPT_PAST_WINDOW if heads.sliding_window else 0
        for slot in (*range(behind), *range(written, pages_for(written) * PAGE)):
            both[tables.pages[0][lane, slot // PAGE] * PAGE + slot % PAGE] = torch.nan
    cache = Cache(both.to(FP8)[:, 1], 0, fp8_scales) if fp8_scales else Cache(both[:, 1])
    scales = torch.tensor(cache.scales, device=DEVICE)[:, None, None]
    qkv = random_tensor(batch.shape.tokens, heads.inputs, dtype=dtype)
    norm = 1 + random_tensor(heads.queries + heads.kv * heads.stores, heads.width) / 4
    layer = Attention(heads, norm if normed else None, 0, 0)
    plain_batch, *_ = make_step(spans, ops, window=window)

    def plain(kv, inputs, layer):
        return TorchOps(size).attention(plain_batch, Memory(tables, [Cache(kv)], [rotary]))(
            inputs[:real].float().clone(), layer
        )

    expected = plain(expected_kv := cache.kv.float() * scales, qkv, layer)
    attend = ops.attention(batch, Memory(tables, [cache], [rotary]))
    got, got_kv = attend(qkv.clone(), layer)[:real], cache.kv.float() * scales
    stored = (kv[PAGE:].nan_to_num(1) for kv in (got_kv.to(dtype), expected_kv))
    assert_close(*stored, limit=FP8_STEP if fp8_scales else None)
    if fp8_scales:  # then attention must be as exact as ever, to the KV that was stored
        reading = replace(heads, stores=False)
        layer_that_reads = Attention(reading, norm[: heads.queries] if normed else None, 0, 0)
        expected = plain(got_kv, qkv[:, : reading.inputs], layer_that_reads)
    assert_close(got, expected)
    return lambda: attend(qkv.clone(), layer)[:real]
