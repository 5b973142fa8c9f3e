"""How a step reaches the device: one array, with its tokens' places and changes to the tables."""

import struct
from typing import NamedTuple

import numpy as np
from torch import Tensor

from spectre.engine.device.transfer import upload
from spectre.engine.sequence import Row, Sequence
from spectre.engine.step import Kind, Spans
from spectre.kernels.layout import (
    FIELDS,
    FORKS,
    LENGTH,
    SPARE_PAGES,
    Batch,
    Rows,
    Shape,
    StateRows,
    Tables,
)
from spectre.protocol.messages import VLLM_NOISE
from spectre.speculation.arrays import NO_ROWS, Ints, TokenRows

GREEDY_BELOW = 1e-5  # a temperature
LONG_ROW = 48  # tokens, from which a row's attention is compute-bound


class Room(NamedTuple):
    """The start of a step, which the device fills with the decodes once it has selected drafts."""

    rows: int = 0
    drafts: int = 0
    context: int = 0  # the rows' lengths together
    trees: bool = False  # whether the step has trees, and then it has nothing else


class Changes(NamedTuple):
    """Flat places in the tables, and their new values."""

    places: Ints = NO_ROWS
    values: Ints = NO_ROWS

    def plus(self, places: Ints, values: Ints) -> "Changes":
        return Changes(np.append(self.places, places), np.append(self.values, values))


def changes_for(tables: Tables, rows: list[Row], folded: Ints) -> Changes:
    """What the device does not have yet. `folded` is as `states.describe` has left it."""
    places: list[int] = []
    values: list[int] = []

    def put(at: int, new: list[int]) -> None:
        places.extend(range(at, at + len(new)))
        values.extend(new)

    for sequence, start, size, sampled, *_ in rows:
        lane, have = sequence.lane * tables.width, sequence.uploaded
        if not have:
            put(lane, _settings(sequence))
        first = start if have else 0
        # A head pairs each token's state with the token after it.
        put(lane + tables.tokens_at + first, sequence.tokens[first : start + size + 1])
        if sampled:  # from here on, the device keeps the request's length
            put(lane + LENGTH, [start + size + 1, int(folded[sequence.lane])])
        for group, pages in enumerate([sequence.pages, *sequence.sliding]):
            if (known := have[group] if have else 0) < len(pages):
                put(lane + tables.pages_at[group] + known, pages[known:] + [0] * SPARE_PAGES)
        sequence.uploaded = sequence.page_counts
    return Changes(np.array(places, np.int64), np.array(values, np.int64))


def with_tokens(changes: Changes, tables: Tables, spans: list[Spans]) -> Changes:
    """Adds the tokens that the rows bring."""
    for each in spans:
        if each.tokens is not None:
            row, place = TokenRows(each.sizes, each.tokens).present.nonzero()
            firsts = each.lanes * tables.width + each.starts + tables.tokens_at
            changes = changes.plus(firsts[row] + place, each.tokens[row, place])
    return changes


def apply_changes(tables: Tables, changes: Changes) -> None:
    if len(changes.places):
        places, values = upload(np.array(changes, np.int64), tables.all.device)
        tables.all.view(-1).scatter_(0, places, values.int())


def _settings(sequence: Sequence) -> list[int]:
    """The columns that `layout.SETTINGS` lists."""
    sampling = sequence.sampling
    temperature = sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0
    top_p = max(sampling.top_p, 1e-30)  # less would round to 0, and keep no token at all
    filters = temperature, top_p, sampling.min_p, sampling.top_k
    noise = sequence.answer_start - sampling.first_index, sampling.key, sampling.noise == VLLM_NOISE
    return list(struct.unpack("<8i", struct.pack("<3f2iQi", *filters, *noise)))


def kind_of(spans: list[Spans], room: Room) -> Rows:
    largest = max((int(each.sizes.max()) for each in spans), default=1)
    if room.trees:
        return Rows.TREES
    if largest <= LONG_ROW:
        return Rows.SINGLE if largest == 1 and not room.drafts else Rows.SHORT
    # Each row has a say in proportion to the KV that it reads.
    excess = sum(
        int((each.sizes - LONG_ROW) @ np.maximum(each.starts + each.sizes, each.settled))
        for each in spans
    )
    return Rows.LONG if excess > LONG_ROW * room.context else Rows.SHORT


def described_size(shape: Shape) -> int:
    return (FIELDS + len(StateRows._fields) * shape.recurrent) * shape.tokens


def view(described: Tensor, shape: Shape, spans: list[tuple[int, int, int]]) -> Batch:
    fields = described.view(-1, shape.tokens).unbind()
    by_row = StateRows(*fields[FIELDS:]) if shape.recurrent else None
    return Batch._make([shape, spans, *fields[:FIELDS], by_row])


def describe(spans: list[Spans], shape: Shape, padding_lane: int, room: Room) -> tuple[Ints, Ints]:
    """The fields of a `Batch` before `rows` as one array, and which of its tokens need a sample."""
    fields = np.zeros((FIELDS, shape.tokens), np.int64)
    fields[0], fields[3], fields[5] = padding_lane, 1, 1
    at, tiles = room.rows + room.drafts, room.rows + room.drafts // shape.tile
    picks = [np.full(at, -1)]
    for each in spans:
        sizes = each.sizes
        left = sizes.cumsum().repeat(sizes)
        left -= np.arange(count := len(left))  # of its row's tokens, counting itself
        within = sizes.repeat(sizes) - left
        lane, slot, position, visible, stride, following, base = fields[:7, at : at + count]
        lane[:], slot[:] = each.lanes.repeat(sizes), each.starts.repeat(sizes) + within
        if each.kind is Kind.BRANCHES:
            position[:], visible[:], stride[:] = each.step, 0, each.width
            following[:], base[:] = slot + each.width, FORKS + within
        else:
            position[:], visible[:] = slot, slot + 1
            # A survey's samples must not replace the pending drafts, which the fork reads.
            following[:] = slot + left if each.kind is Kind.SURVEY else visible
            base[:] = LENGTH * (each.kind is Kind.RELATIVE)
        if each.ancestors is not None:
            ancestors = fields[9, at : at + count]
            ancestors[within > 0] = each.ancestors[TokenRows(sizes - 1, each.ancestors).present]
            visible[:] = slot - within + 1
            position[:] = visible - 1 + np.bitwise_count(ancestors)
        picks.append(at + np.flatnonzero(left <= each.sampled.repeat(sizes)))
        firsts = np.flatnonzero(within % shape.tile == 0)
        fields[7:9, tiles : tiles + len(firsts)] = at + firsts, np.minimum(left[firsts], shape.tile)
        at, tiles = at + count, tiles + len(firsts)
    return fields.ravel(), np.concatenate(picks)
