"""How a step reaches the device: one array, with its tokens' places and changes to the tables."""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from spectre.engine.device.transfer import upload
from spectre.engine.sequence import Row, Sequence
from spectre.kernels.layout import PAGE, SETTINGS, Batch, Rows, Shape, Tables

GREEDY_BELOW = 1e-5
LONG_ROW = 48


class Changes(NamedTuple):
    """Flat places in the tables, and their new values."""

    places: list[int]
    values: list[int]


def changes_for(tables: Tables, rows: list[Row]) -> Changes:
    """What the device does not have yet."""
    places: list[int] = []
    values: list[int] = []

    def put(at: int, new: list[int]) -> None:
        places.extend(range(at, at + len(new)))
        values.extend(new)

    for sequence, start, size, _, drafts, _ in rows:
        base = sequence.lane * tables.width
        if (have := sequence.uploaded_pages) < len(sequence.pages):
            if not have:
                put(base, _settings(sequence))
            put(base + SETTINGS + have, sequence.pages[have:])
            sequence.uploaded_pages = len(sequence.pages)
        if (have := sequence.uploaded_tokens) < len(sequence.tokens):
            put(base + tables.tokens_at + have, sequence.tokens[have:])
            sequence.uploaded_tokens = len(sequence.tokens)
        if drafts:
            end = base + tables.tokens_at + start + size
            places += range(end - len(drafts), end)
            values += drafts
    return Changes(places, values)


def apply_changes(tables: Tables, changes: Changes) -> None:
    if changes.places:
        places, values = upload(np.array(changes, np.int64), tables.all.device)
        tables.all.view(-1).scatter_(0, places, values.int())


def kind_of(rows: list[Row], tokens: int) -> Rows:
    if tokens == len(rows):
        return Rows.SINGLE
    if max(row.size for row in rows) <= LONG_ROW:
        return Rows.SHORT
    excess = sum((row.size - LONG_ROW) * (row.start + row.size) for row in rows)
    return Rows.LONG if excess > 0 else Rows.SHORT


def _settings(sequence: Sequence) -> list[int]:
    """temperature, top_p, min_p, top_k, answer_start, and the two halves of the noise key."""
    sampling = sequence.sampling
    temperature = sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0
    top_p = max(sampling.top_p, 1e-30)  # less would round to 0, and keep no token at all
    numbers = temperature, top_p, sampling.min_p, sampling.top_k, sequence.answer_start
    return list(struct.unpack("<7i", struct.pack("<3f2iQ", *numbers, sampling.key)))


FIELDS = 8


def described_size(shape: Shape) -> int:
    return FIELDS * shape.tokens + 1


def view(described: Tensor, shape: Shape, rows: list[Row], step: int = 0) -> Batch:
    fields = described[: FIELDS * shape.tokens].view(FIELDS, shape.tokens).unbind()
    spans = [(row.sequence.lane, row.start + step * row.size, row.size) for row in rows]
    return Batch(shape, spans, *fields, described[FIELDS * shape.tokens :])  # type: ignore[call-arg]


def describe(
    rows: list[Row], shape: Shape, padding_lane: int, workers: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The fields of a `Batch` as one array, and which of its tokens need a sample.

    Attention would like at least `workers` parts to work on at once.
    """
    # A round waits for this, and a call into numpy costs as much as ten rows of a loop.
    columns: list[int] = []
    firsts: list[int] = []
    picks: list[int] = []
    visible_to_branches: list[int] = []
    end = longest = 0
    for sequence, start, size, sampled, _, tree in rows:
        first, end = end, end + size
        columns += size, sequence.lane, start - first, tree.step if tree else -1
        firsts += range(first, end, shape.tile)
        picks += range(end - sampled, end)
        if tree:
            visible_to_branches += tree.visible
        if start + size > longest:
            longest = start + size
    table = np.array(columns, np.int64).reshape(-1, 4)
    sizes, lanes, offsets, steps = table.repeat(table[:, 0], axis=0).T
    described = np.zeros(described_size(shape), np.int64)
    fields = described[:-1].reshape(FIELDS, shape.tokens)
    lane, slot, position, visible, stride, following, tile_first, tile_size = fields
    lane[:end], lane[end:] = lanes, padding_lane
    slot[:end] = position[:end] = offsets + np.arange(end)
    visible[:] = following[:] = slot + 1
    if visible_to_branches:
        at = np.flatnonzero(steps >= 0)
        visible[at], stride[at] = visible_to_branches, sizes[at]
        position[at], following[at] = visible[at] + steps[at], slot[at] + stride[at]
    edges = np.array([*firsts, end])
    tile_first[: len(firsts)], tile_size[: len(firsts)] = edges[:-1], edges[1:] - edges[:-1]
    described[-1] = max(1, min(workers // max(len(firsts), 1), longest // (4 * PAGE)))
    return described, np.array(picks, np.int64)


def advance(described: NDArray[np.int64], tokens: int) -> NDArray[np.int64]:
    """The step that feeds each of the first `tokens` tokens' samples back in."""
    later = described.copy()
    _, slot, position, visible, stride, following, _, _ = later[:-1].reshape(FIELDS, -1)[:, :tokens]
    slot[:] = following
    following += np.maximum(stride, 1)
    position += 1
    visible += stride == 0
    return later
