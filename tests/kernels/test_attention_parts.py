"""The plan of a step's attention, which is too large to run in the interpreter."""

import itertools
from collections import defaultdict

import numpy as np
import pytest
import torch

from spectre.engine.device import batch as batches
from spectre.engine.step import Spans
from spectre.kernels.layout import Shape
from tests.support.steps import DEVICE

pytest.importorskip("triton")
from spectre.kernels.cuda.attention.parts import PART_FIELDS, PARTS_A_WORKER, plan_parts

BLOCK, WORKERS, TILE = 64, 33, 8
SEGMENTS = [index * index // 4 * BLOCK for index in range(1, 200)]


def parts_by_tile(starts, sizes, room, window, by_segments, shared=False):
    spans, shape = (
        Spans(np.arange(len(sizes)), starts, sizes, sizes, starts),
        Shape(sizes.sum(), TILE),
    )
    described, _ = batches.describe([spans], shape, len(sizes), batches.Room())
    batch, tiles = (
        batches.view(torch.from_numpy(described).to(DEVICE), shape, []),
        int(shape.tokens),
    )
    rows = 1 + tiles + PARTS_A_WORKER.value * WORKERS
    parts = torch.zeros(rows, PART_FIELDS.value, dtype=torch.int32, device=DEVICE)
    plan_parts[(3,)](
        parts, batch.lane, batch.slot, batch.position, batch.visible, batch.tile_first,
        batch.tile_size, tiles, WORKERS, room, window, BLOCK, by_segments, shared,
    )  # fmt: skip
    found = defaultdict(list)
    for lane, first, size, begin, end, *sums in parts[1 : 1 + parts[0, 0]].tolist():
        if begin < end:
            found[int(starts[lane] + first - sizes[:lane].sum()), first, size].append(
                (begin, end, *sums)
            )
    assert shared or sum(size for *_, size in found) == shape.tokens
    return {tile: sorted(own) for tile, own in found.items()}


@pytest.mark.parametrize("by_segments", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_parts_cover_each_tile_once_and_their_sums_have_places_of_their_own(seed, by_segments):
    rng = np.random.default_rng(seed)
    rows, room, window = (
        rng.choice([1, 3, 20, 70]),
        int(rng.choice([50, 8192])),
        1000 * (seed % 3 == 0),
    )
    starts, sizes = (2 ** rng.uniform(0, 17, rows)).astype(np.int64), rng.integers(1, 20, rows)
    edges, taken = range(0, 1 << 18, 3 * BLOCK) if window else SEGMENTS, []
    for (position, _, size), parts in parts_by_tile(
        starts, sizes, room, window, by_segments
    ).items():
        assert parts[0][0] == (max(position - window + 1, 0) // BLOCK * BLOCK if window else 0)
        assert parts[-1][1] == position + size
        assert all(one[1] == other[0] for one, other in itertools.pairwise(parts))
        expected = 0
        for begin, end, first_set, sets, place in parts:
            assert first_set == expected and (sets, place) == parts[0][3:]
            assert not (by_segments and first_set) or begin in edges
            expected += sum(begin <= at < end for at in edges) if by_segments and first_set else 1
        assert sets == (expected if len(parts) > 1 else 0)
        taken += range(place, place + sets * size)
    assert len(set(taken)) == len(taken) and max(taken, default=0) < room


@pytest.mark.parametrize("room", [40, 8192])
def test_the_parts_of_trees_store_the_whole_segments_that_every_node_sees(room):
    starts = np.array([3, 63, 600, 9000, 20])
    found, taken = parts_by_tile(starts, np.full(5, TILE), room, 0, True, shared=True), []
    assert {tile[0]: own[-1][1] for tile, own in found.items()} == {63: 64, 600: 576, 9000: 8448}
    for (*_, sets, place), *_ in found.values():
        assert sets > 0
        taken += range(place, place + sets * TILE)
    assert len(set(taken)) == len(taken) and max(taken) < room


def test_a_long_context_among_short_ones_is_spread_over_the_workers():
    starts = np.array([500] * 20 + [30_000])
    parts = parts_by_tile(starts, np.ones(21, np.int64), 8192, 0, by_segments=True)
    longest = max(end - begin for own in parts.values() for begin, end, *_ in own)
    assert longest < 2 * starts.sum() / WORKERS
