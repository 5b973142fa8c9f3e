from itertools import chain

import numpy as np
import pytest
import torch

from spectre.integrations.adapter import Proposed
from spectre.integrations.vllm import choosing
from spectre.integrations.vllm.branches import PADDING, BranchTable
from spectre.protocol.messages import MAX_BRANCHES
from spectre.speculation.arrays import (
    LONGEST_BRANCH,
    MAX_DRAFTS,
    NO_BRANCH,
    Branches,
    Offer,
    Proposal,
)
from spectre.speculation.selection import follow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    ("branches", "length", "slots"),
    [(1, 3, 1), (4, 5, 7), (16, 18, 16), (2, LONGEST_BRANCH, MAX_DRAFTS)],
)
def test_the_device_follows_the_branch_that_the_host_makes_masks_for(branches, length, slots):
    rng, count = np.random.default_rng(branches), 60
    # So few tokens that some requests have no valid branch, and others several.
    texts, lengths = rng.integers(1, 4, (count + 5, 64), np.int32), rng.integers(4, 40, count + 5)
    rows = rng.permutation(count + 5)[:count]
    starts = lengths[rows, None] - rng.integers(0, 5, (count, branches))
    starts[rng.random(starts.shape) < 0.1] = NO_BRANCH
    tokens = rng.integers(1, 4, (count, branches, length), np.int32)
    table = BranchTable([*map(str, range(count))], starts, tokens)
    heads = rng.integers(5, 9, (count + 5, slots))
    drafts = torch.tensor(heads, device=DEVICE)
    arrays = choosing.flattened(table, rows), texts, lengths.astype(np.int32)
    lines, *states = (torch.tensor(each, device=DEVICE) for each in arrays)
    choosing.follow(lines, branches, *states, drafts)

    chosen = drafts[rows].tolist()
    own_texts = [texts[row, : lengths[row]].tolist() for row in rows]
    on_the_host = zip(table.names, own_texts, heads[rows].tolist(), strict=True)
    assert chosen == [table.follow(*each, slots) for each in on_the_host]
    kept = (drafts.cpu().numpy() == heads).all(axis=1)
    assert 0 < kept[rows].sum() < count and np.delete(kept, rows).all()
    # The speculator, which tells the drafter what is being verified, comes to the same drafts.
    offered = Branches(starts, tokens, np.ones(tokens.shape))
    _, rest, chances = follow(offered, texts, rows, lengths[rows])
    width = min(slots, length - 1)
    expected = np.where(chances[:, 0, :width] > 0, rest[:, 0, :width], heads[rows, :width])
    assert [each[:width] for each in chosen] == expected.tolist()


def test_drafts_are_accepted_up_to_the_first_that_differs_from_the_drawn_token():
    # Each request's inputs are its last token and its drafts, and a token is drawn after each.
    inputs = [[9], [9, 1, 2], [9, 1, 7, 3], [9, 7], [9, -1], [9, *range(1, 17)]]
    drawn = [[9], [1, 2, 9], [1, 2, 3, 4], [1, 2], [0, 2], [*range(1, 18)]]
    starts = torch.tensor([0, *map(len, inputs)], device=DEVICE).cumsum(0, dtype=torch.int32)
    flat = (torch.tensor([*chain(*each)], device=DEVICE) for each in (drawn, inputs))
    tokens, counts = choosing.accept(*flat, starts, width=17)
    assert counts.tolist() == [1, 3, 2, 1, 1, 17]
    assert [row[: len(own)] for row, own in zip(tokens.tolist(), drawn, strict=True)] == drawn


def test_a_copy_stands_before_a_drafters_branches_and_the_device_gets_no_more_than_it_reads():
    def offer(places, branches, length, token):
        shape = len(places), branches, length
        found = Branches(np.full(shape[:2], token), np.full(shape, token), None)
        return Offer(np.array(places), np.zeros(len(places)), found, 2, np.ones((len(places), 2)))

    offers = [offer([1, 2], 1, 4, token=7), offer([2], MAX_BRANCHES, 3, token=8)]
    proposal = Proposal.nothing(3)._replace(offers=offers)
    table = BranchTable.of(Proposed(["a", "b", "c"], np.arange(3), proposal, None), vocab_size=9)
    others = MAX_BRANCHES - 1
    assert table.names == ["b", "c"]
    assert table.starts.tolist() == [[7] + [NO_BRANCH] * others, [7] + [8] * others]
    assert table.tokens[1, :2].tolist() == [[7, 7, 7, 7], [8, 8, 8, PADDING]]


def test_an_id_that_the_model_lacks_never_reaches_the_device():
    branches = Branches(np.array([[0]]), np.array([[[5, -1, 99, 100]]], np.int32), None)
    offer = Offer(np.array([1]), np.array([0]), branches, 2, np.ones((1, 2)))
    proposal = Proposal.nothing(2)._replace(offers=[offer])
    table = BranchTable.of(Proposed(["a", "b"], np.arange(2), proposal, None), vocab_size=100)
    assert (table.names, table.tokens.tolist()) == (["b"], [[[5, PADDING, 99, PADDING]]])
