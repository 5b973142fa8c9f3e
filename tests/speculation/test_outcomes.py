"""Which outcomes of a verification a drafter prepares for."""

import numpy as np
import pytest

from spectre.speculation.arrays import TokenRows
from spectre.speculation.drafter.outcomes import likeliest


def outcomes(pending, candidates, shares, most=16, room=99):
    rows = TokenRows.of(pending)
    firsts = (rows.counts + 1).cumsum() - rows.counts - 1
    arrays = np.array(candidates), np.array(shares, np.float32), np.full(len(pending), most)
    accepted, tokens = (each.lists() for each in likeliest(rows, firsts, *arrays, room))
    return [list(zip(*own, strict=True)) for own in zip(accepted, tokens, strict=True)]


def test_the_likeliest_outcomes_come_first_and_none_repeats_a_draft():
    candidates = [[5, 9, 1, 2], [7, 6, 3, 4], [8, 2, 1, 0]]
    shares = [[0.9, 0.07, 0, 0], [0.5, 0.4, 0.06, 0], [0.7, 0.2, 0, 0]]
    [found] = outcomes([[5, 6]], candidates, shares)
    assert found == [(1, 7), (2, 8), (2, 2), (0, 9), (1, 3)]
    assert outcomes([[5, 6]], candidates, shares, most=2) == [found[:2]]


@pytest.mark.parametrize(("room", "kept"), [(0, [1, 1]), (4, [1, 3]), (5, [2, 3]), (9, [3, 3])])
def test_scarce_branches_go_to_the_sessions_in_most_doubt(room, kept):
    shares = [[0.9, 0.05, 0.01, 0], [0.4, 0.3, 0.2, 0]]
    found = outcomes([[], []], [[1, 2, 3, 4]] * 2, shares, room=room)
    assert found == [[(0, 1), (0, 2), (0, 3)][:count] for count in kept]
