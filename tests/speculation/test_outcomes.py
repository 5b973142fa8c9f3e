"""Which outcomes of a verification a drafter prepares for."""

import numpy as np

from spectre.protocol.packing import ABSENT
from spectre.speculation.arrays import TokenRows
from spectre.speculation.drafter.outcomes import likeliest_outcomes

CANDIDATES = [[5, 9, 1, 2], [7, 6, 3, 4], [8, 2, 1, 0]]
SHARES = [[0.9, 0.07, 0, 0], [0.5, 0.4, 0.06, 0], [0.7, 0.2, 0, 0]]


def outcomes(pending, width):
    bits = np.array(SHARES, np.float32).view(np.int32)
    samples = np.column_stack([[0] * 3, CANDIDATES, bits]).T.astype(np.int32)
    [passed], [tokens], _ = likeliest_outcomes(
        TokenRows.of([pending]), np.array([0]), samples, width
    )
    return list(zip(passed.tolist(), tokens.tolist(), strict=True))


def test_the_likeliest_outcomes_come_first_and_none_repeats_a_draft():
    assert outcomes([5, 6], 5) == [(1, 7), (2, 8), (2, 2), (0, 9), (1, 3)]
    assert not {(0, 5), (1, 6)} & set(outcomes([5, 6], 16))


def test_a_lone_branch_assumes_that_every_draft_passes():
    assert outcomes([5, 6], 1) == [(2, 8)]


def test_branches_past_the_last_outcome_are_absent():
    assert [passed for passed, _ in outcomes([], 6)] == [0, 0, 0, 0, ABSENT, ABSENT]
