"""The kernels that select, commit and fork, against numpy, on random rounds."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from spectre.engine.device import batch as batches
from spectre.engine.device import cuda_rounds, states
from spectre.engine.device.batch import Room
from spectre.engine.device.runner import rounds_for
from spectre.engine.step import Decodes, Kind, Spans
from spectre.kernels import Memory
from spectre.kernels.layout import FOLDED, FORKS, LENGTH, Shape, Tables
from spectre.speculation.arrays import MAX_DRAFTS, NO_BRANCH, Awaited, Branches, Offer, Proposal
from tests.support.steps import DEVICE

pytest.importorskip("triton")
LANES, WINDOW, VOCAB = 7, 200, 5


def both(rng):
    """Each implementation, with its own copy of the same tables."""
    tables = [Tables(LANES, WINDOW, device) for device in (torch.device("cpu"), DEVICE)]
    tables[0].tokens[:] = torch.from_numpy(rng.integers(3, size=tables[0].tokens.shape))
    lengths = rng.integers(20, 60, LANES + 1)
    tables[0].all[:, LENGTH] = torch.from_numpy(lengths)
    tables[0].all[:, FOLDED] = torch.from_numpy(lengths - rng.integers(1, 16, LANES + 1))
    tables[1].all.copy_(tables[0].all)
    return tables, [
        rounds_for(Memory(own, [], []), VOCAB, kernels=own is tables[1]) for own in tables
    ]


def random_offer(rng, origin, lanes, tables):
    places = np.flatnonzero(rng.random(len(lanes)) < 0.8)
    places = places if len(places) else np.array([0])
    size, width = rng.integers(2, 19), rng.integers(5)
    shape = len(places), max(width, 1), size if width else rng.integers(1, MAX_DRAFTS + 1)
    tokens = rng.choice(
        [0, 0, 0, 0, 1, 2, VOCAB, -1], shape, p=[0.23] * 4 + [0.03] * 2 + [0.01] * 2
    )
    starts = None
    if width:
        starts = tables.all[lanes[places], LENGTH].numpy()[:, None] - rng.integers(-1, 5, shape[:2])
        for at in np.ndindex(shape[:2]):
            if rng.random() < 0.6:
                tokens[at][:3] = tables.tokens[lanes[places[at[0]]], starts[at] :][: min(size, 3)]
        starts[rng.random(shape[:2]) < 0.1] = NO_BRANCH
    chances = (rng.uniform(0.5, 1, shape) * (rng.random(shape) > 0.03)).astype(np.float32)
    branches = Branches(starts, tokens, chances)
    return Offer(places, np.full(len(places), origin), branches, shape[2], None)


def real_tokens(batch):
    """What the forward pass reads of each token and tile, wherever the padding is."""
    real, tiled, rows = batch.lane != LANES, batch.tile_size > 0, batch.rows
    fields = [each[real].tolist() for each in (*batch[2:8], rows.row)]
    fields += [each[tiled].tolist() for each in (batch.tile_first, batch.tile_size)]
    return fields + [each[: rows.total[0]].tolist() for each in rows[1:5]]


@pytest.mark.parametrize("seed", range(25))
def test_rounds_select_lay_out_and_commit_as_numpy_does(seed):
    rng = np.random.default_rng(seed)
    tables, (host, device) = both(rng)
    for offers in (seed % 4, 1):
        tables[0].all[:, FOLDED] = tables[1].all[:, FOLDED].cpu()
        check_a_round(rng, offers, tables, host, device)


@pytest.mark.parametrize("rows", [1, LANES])
@pytest.mark.parametrize("in_time", [False, True])
def test_a_round_waits_at_the_mailbox_but_not_for_ever(rows, in_time, monkeypatch):
    (own, _), (_, device) = both(rng := np.random.default_rng(0))
    lanes, lengths = np.arange(rows), own.all[:rows, LENGTH].numpy()
    starts, tokens = np.full((rows, 16), NO_BRANCH), rng.integers(VOCAB, size=(rows, 16, 18))
    blanks = Branches(starts.copy(), 0 * tokens, np.ones(tokens.shape))
    starts[:, -1], tokens[:, -1, 0] = lengths - 1, own.tokens[lanes, lengths - 1]
    branches, most = Branches(starts, tokens, blanks.chances), np.full(rows, 17)
    if in_time and DEVICE.type == "cpu":  # the interpreter runs a kernel in the call
        words = np.concatenate([[1], *cuda_rounds._flat(branches)]).astype(np.int32)
        monkeypatch.setattr(torch, "zeros", lambda *_, **__: torch.from_numpy(words))
    # The first round loads the kernels, for which the host would have to wait for the stream.
    for seconds in (0, 5 if in_time else 1e-4):
        offer = Offer(lanes, 0 * lanes, blanks, 17, None, awaited=Awaited(None, seconds))
        proposal = Proposal([offer], most, lengths + 99, np.zeros(most.sum() + 1))
        chosen = device.select(Decodes(lanes, lengths, proposal))
    if in_time:
        time.sleep(0.05)
        chosen.deliver(branches)
    found = device._chosen[:rows, 3 : 3 + 17].tolist()
    assert found == (tokens[:, -1, 1:] * in_time).tolist()


def check_a_round(rng, offers, tables, host, device):
    lanes = rng.permutation(LANES)[: rng.integers(1, LANES + 1)]
    lengths, most = tables[0].all[lanes, LENGTH].numpy(), rng.choice([0, 3, 32, 32], len(lanes))
    offers = [random_offer(rng, origin, lanes, tables[0]) for origin in range(offers)]
    drafts = min(int(rng.choice([0, 5, 40, 300], p=[0.1, 0.3, 0.3, 0.3])), int(most.sum())) * bool(
        offers
    )
    limits = lengths + rng.choice([0, 4, 99, 99], len(lanes))
    decodes = Decodes(lanes, lengths, Proposal(offers, most, limits, np.zeros(drafts + 1)))
    shape, found = Shape(len(lanes) + drafts + 2, 8, recurrent=True), []
    samples = torch.from_numpy(
        rng.choice([1, 1, 1, 1, 1, 0, -1], (9, shape.tokens)).astype(np.int32)
    )
    samples[1] = torch.arange(shape.tokens)
    for rounds, own in zip((host, device), tables, strict=True):
        chosen, folded = rounds.select(decodes), own.all[:, FOLDED].cpu().numpy().copy()
        room = Room(chosen.rows, chosen.drafts)
        described, picks = batches.describe(chosen.spans, shape, LANES, room)
        described = np.append(described, states.describe(chosen.spans, [], shape, room, folded))
        described, picks = (
            torch.from_numpy(each).to(own.all.device) for each in (described, picks)
        )
        batch = batches.view(described, shape, [])
        rounds.lay_out(chosen, SimpleNamespace(described=described, picks=picks, batch=batch))
        verdicts = rounds.commit(chosen, samples.to(own.all.device)).cpu().tolist()
        selection = (chosen.read().drafts.lists(), chosen.read().origins.tolist()) if offers else ()
        verdicts = [row[: 2 + row[0]] for row in verdicts]
        left = own.tokens.tolist(), own.all[:, LENGTH].tolist()
        found.append((selection, real_tokens(batch), picks[picks >= 0].tolist(), verdicts, left))
    assert found[1] == found[0]


@pytest.mark.parametrize("width", [1, 2, 5, 16])
def test_a_fork_begins_the_same_branches_as_numpy(width):
    rng = np.random.default_rng(width)
    tables, implementations = both(rng)
    lanes, sampled = rng.permutation(LANES)[:5], np.array([1, 2, 4, 17, 32])
    survey = Spans(lanes, 10 + lanes, sampled + 2, sampled, lanes, Kind.SURVEY, width)
    tokens = np.array([rng.permutation(5)[:4] for _ in range(60)]).T
    shares = -np.sort(-rng.dirichlet([0.5] * 5, 60).astype(np.float32))[:, :4].T
    samples = np.vstack([np.zeros(60), tokens, shares.copy().view(np.int32)]).astype(np.int32)
    found = []
    for rounds, own in zip(implementations, tables, strict=True):
        ranked = rounds.fork(survey, 3, torch.from_numpy(samples).to(own.all.device)).cpu().numpy()
        real = ranked[0] >= 0
        shape = Shape(6 * width, 8)
        spans = [
            survey.following().following(),
            Spans(*np.array([[6], [-1], [1], [1], [0]]), Kind.RELATIVE),
        ]
        described, _ = batches.describe(spans, shape, LANES, Room())
        rounds.rebase(described := torch.from_numpy(described).to(own.all.device), shape.tokens)
        stored = own.tokens.cpu().numpy()[
            lanes[:, None], (12 + lanes + sampled)[:, None] + np.arange(width)
        ]
        assert (stored == ranked[1])[real].all()
        forks = own.all[:, FORKS : FORKS + width].tolist()
        found.append((real.tolist(), ranked[:, real].tolist(), forks, described.tolist()))
    assert found[1] == found[0]
