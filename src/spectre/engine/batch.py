"""How a step reaches the device: one array, with its tokens' places and changes to the tables."""

import struct
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spectre.core.messages import MAX_BRANCHES, MAX_DEPTH
from spectre.engine.pages import PAGE, pages_for
from spectre.engine.sequence import Row, Sequence
from spectre.engine.transfer import upload

SETTINGS = 8
TAIL = (MAX_BRANCHES + 1) * (MAX_DEPTH + 1)  # room past the window for drafts and branches
GREEDY_BELOW = 1e-5
LONG_ROW = 48


class Changes(NamedTuple):
    """Flat places in the tables, and their new values."""

    places: list[int]
    values: list[int]


class Tables:
    """What stays on the device for each lane: sampling settings, page table and tokens.

    They are columns of one tensor, so that one scatter applies a step's changes. The last lane
    belongs to the padding.
    """

    def __init__(self, lanes: int, window: int, device: torch.device) -> None:
        self.padding_lane = lanes
        self._tokens_at = SETTINGS + pages_for(window + TAIL)
        self.width = self._tokens_at + window + TAIL
        shape = (lanes + 1, self.width)
        # numpy's zeros take no memory until they are written.
        self.all = (
            torch.from_numpy(np.zeros(shape, np.int32))
            if device.type == "cpu"
            else torch.zeros(shape, dtype=torch.int32, device=device)
        )
        self.settings = self.all[:, :SETTINGS]
        self.pages = self.all[:, SETTINGS : self._tokens_at]
        self.tokens = self.all[:, self._tokens_at :]

    def changes(self, rows: list[Row]) -> Changes:
        """What the device does not have yet."""
        places: list[int] = []
        values: list[int] = []

        def put(at: int, new: list[int]) -> None:
            places.extend(range(at, at + len(new)))
            values.extend(new)

        for sequence, start, size, _, drafts, _ in rows:
            base = sequence.lane * self.width
            if (have := sequence.uploaded_pages) < len(sequence.pages):
                if not have:
                    put(base, _settings(sequence))
                put(base + SETTINGS + have, sequence.pages[have:])
                sequence.uploaded_pages = len(sequence.pages)
            if (have := sequence.uploaded_tokens) < len(sequence.tokens):
                put(base + self._tokens_at + have, sequence.tokens[have:])
                sequence.uploaded_tokens = len(sequence.tokens)
            if drafts:
                end = base + self._tokens_at + start + size
                places += range(end - len(drafts), end)
                values += drafts
        return Changes(places, values)

    def apply(self, changes: Changes) -> None:
        if changes.places:
            places, values = upload(np.array(changes, np.int64), self.all.device)
            self.all.view(-1).scatter_(0, places, values.int())


def _settings(sequence: Sequence) -> list[int]:
    """temperature, top_p, min_p, top_k, answer_start, and the two halves of the noise key."""
    sampling = sequence.sampling
    temperature = sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0
    top_p = max(sampling.top_p, 1e-30)  # less would round to 0, and keep no token at all
    numbers = temperature, top_p, sampling.min_p, sampling.top_k, sequence.answer_start
    return list(struct.unpack("<7i", struct.pack("<3f2iQ", *numbers, sampling.key)))


class Rows(Enum):
    """What a step's rows are like, which decides how attention should take them."""

    SINGLE = auto()  # one token each
    SHORT = auto()
    LONG = auto()  # so that attention is bound by arithmetic, and not by reading KV

    @classmethod
    def of(cls, rows: list[Row], tokens: int) -> "Rows":
        if tokens == len(rows):
            return cls.SINGLE
        if max(row.size for row in rows) <= LONG_ROW:
            return cls.SHORT
        excess = sum((row.size - LONG_ROW) * (row.start + row.size) for row in rows)
        return cls.LONG if excess > 0 else cls.SHORT


class Shape(NamedTuple):
    """What a CUDA graph fixes about a step."""

    tokens: int
    tile: int  # most queries of one row that attention handles together


class Batch(NamedTuple):
    """A step's tokens, flat. Every tensor but `splits` has one entry for each."""

    shape: Shape
    spans: list[tuple[int, int, int]]  # lane, start and size of each row, for the host's use
    lane: Tensor
    slot: Tensor  # where the token and its KV are stored in its sequence
    position: Tensor
    visible: Tensor  # it sees this many of its sequence's first tokens
    stride: Tensor  # a branch's token also sees itself and its past, this many slots apart
    following: Tensor  # the slot that takes its sample
    tile_first: Tensor
    tile_size: Tensor
    splits: Tensor  # into how many parts attention cuts each tile's KV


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
