"""Decides, for a model with recurrent state, how far each step moves each lane's matrix on."""

import numpy as np

from spectre.engine.device.batch import Room
from spectre.engine.sequence import Row
from spectre.engine.step import Spans
from spectre.kernels.layout import FOLD_EVERY, Shape, StateRows, States
from spectre.speculation.arrays import MAX_DRAFTS, Ints

# A ring also holds the settled tokens that wait, and the inputs that a convolution looks back at.
RING_OVERHEAD = FOLD_EVERY + 7
TARGET_RING = RING_OVERHEAD + 1 + MAX_DRAFTS  # has room for the deepest verification


def restore(states: States, rows: list[Row], folded: Ints) -> None:
    """Gives each sequence that is in its first step the state that it begins from."""
    for sequence, start, *_ in rows:
        if not sequence.uploaded:
            folded[sequence.lane] = start
            if sequence.begins_from is not None:
                states.all[sequence.lane] = states.all[sequence.begins_from]


def save(states: States, rows: list[Row]) -> None:
    for row in rows:
        if row.snapshot:
            states.all[row.snapshot.lane] = states.all[row.sequence.lane]


def describe(spans: list[Spans], rows: list[Row], shape: Shape, room: Room, folded: Ints) -> Ints:
    """The fields of `StateRows` as one array. `folded` has each lane's count, and is moved on."""
    fields = np.zeros((len(StateRows._fields), shape.tokens), np.int64)
    fields[0], fields[5, 0] = -1, room.rows
    if spans:
        lanes, sizes, settled = np.hstack(
            [(each.lanes, each.sizes, each.settled) for each in spans]
        )
        before = folded[lanes]
        folded[lanes] = np.where(settled - before >= FOLD_EVERY, settled, before)
        for row in rows:
            if row.snapshot:
                folded[row.sequence.lane] = row.snapshot.tokens
        first, end = room.rows + room.drafts, room.rows + len(lanes)
        fields[0, first : first + sizes.sum()] = np.arange(room.rows, end).repeat(sizes)
        fields[1:5, room.rows : end] = first + sizes.cumsum() - sizes, sizes, before, folded[lanes]
        fields[5, 0] = end
    return fields.ravel()
