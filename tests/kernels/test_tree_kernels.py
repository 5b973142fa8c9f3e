"""The kernels that grow, attend over, scan and commit trees, against numpy and plain torch."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from spectre.engine.device import batch as batches
from spectre.engine.device import states
from spectre.engine.device.batch import Room
from spectre.engine.device.runner import rounds_for
from spectre.engine.step import Decodes, Kind, Spans
from spectre.kernels import Memory
from spectre.kernels.layout import (
    FOLDED,
    LENGTH,
    PAGE,
    Cache,
    HeadStates,
    Rows,
    Shape,
    States,
    Tables,
)
from spectre.kernels.reference.ops import TorchOps
from spectre.kernels.weights import Attention, DeltaHeads, DeltaNet
from spectre.speculation.arrays import MAX_NODES, Branches, Lattice, Offer, Origin, Proposal
from tests.support.steps import DEVICE, assert_close, heads_of, random_tensor, size_of

pytest.importorskip("triton")
from spectre.kernels.cuda.ops import TritonOps

GPU, CPU = DEVICE.type == "cuda", torch.device("cpu")
LANES, VOCAB, PAGES_EACH = 3, 5, 12


def memory_on(device, lengths, heads=None, delta=None, dtype=torch.float32):
    """The same random contents each time."""
    torch.manual_seed(0)
    tables, heads = Tables(LANES, 128, device), heads or heads_of(2, 1, 4)
    pages = 1 + torch.randperm(LANES * PAGES_EACH)
    tables.pages[0][:LANES, :PAGES_EACH] = pages.view(LANES, -1)
    tables.all[:LANES, LENGTH] = torch.tensor(lengths)
    tables.all[:LANES, FOLDED] = torch.tensor(lengths) - torch.tensor([3, 9, 12])
    cache = torch.randn((1 + len(pages)) * PAGE, 2, heads.kv, heads.width).to(device, dtype)
    own = States(delta or DeltaHeads(1, 2, 2, 2, 4), 2, LANES, 48, device, dtype)
    for part in (own.matrix, *own.rings):
        part.copy_(torch.randn(part.shape).bfloat16() / 4)
    own.decays.abs_().neg_()
    angles = torch.randn(256, heads.rotated // 2).to(device)
    head = HeadStates((), None, *(torch.randn(rows, 300).to(device) for rows in (200, LANES + 1)))
    return Memory(tables, [Cache(cache)], [torch.stack([angles.cos(), angles.sin()], 1)], own, head)


def random_offers(rng, rows, with_lattice):
    """Few tokens, so that sources often agree."""
    offers = []
    for origin in (Origin.LOOKUP, Origin.DRAFTER)[with_lattice * rng.integers(3) :]:
        places = np.flatnonzero(rng.random(rows) < 0.8) if rows > 1 else np.arange(1)
        places = places if len(places) else np.arange(1)
        shape = len(places), 1, rng.integers(1, 33)
        tokens, chances = rng.choice([0, 0, 0, 1, 2], shape), rng.uniform(0.8, 1, shape)
        branches = Branches(None, tokens, chances.astype(np.float32))
        offers.append(Offer(places, np.full(len(places), origin), branches, shape[2], None))
    if with_lattice:
        places = np.arange(rng.integers(rows), rows)
        shape = len(places), 9, 4
        chances = rng.dirichlet([0.6] * 4, shape[:2]) * (rng.random(shape) > 0.1)
        leads_to = np.arange(1, 10)[:, None] + rng.choice([0, 0, 0, 1, -99], shape)
        tokens = rng.choice([0, 0, 1, 2, 3, 4, VOCAB], shape)
        parts = tokens.astype(np.int32), chances.astype(np.float32), leads_to.clip(-1)
        lattice = Lattice(*parts[:2], parts[2].astype(np.int32))
        offers.append(Offer(places, np.full(len(places), Origin.HEAD), lattice, MAX_NODES, None))
    return offers


def on_device(offer):
    if isinstance(offer.branches, Branches):
        return offer
    return offer._replace(
        branches=Lattice(*(torch.tensor(a, device=DEVICE) for a in offer.branches))
    )


@pytest.mark.parametrize("seed", range(40 if GPU else 6))
def test_trees_grow_and_are_committed_as_in_numpy(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(20, 60, LANES)
    memories = [memory_on(device, lengths) for device in (CPU, DEVICE)]
    both = [rounds_for(own, VOCAB, kernels=own is memories[1]) for own in memories]
    for with_lattice in (True, False):
        lanes = rng.permutation(LANES)[: 1 + seed % LANES]
        lengths = memories[0].tables.all[lanes, LENGTH].numpy()
        most, limits = (
            rng.choice([5, 32, 32], len(lanes)),
            lengths + rng.choice([4, 99, 99], len(lanes)),
        )
        most[0], drafts = (MAX_NODES, 99) if seed % 2 else (32, 20)
        prices = np.zeros(1 + min(drafts, most.sum()))
        proposal = Proposal(random_offers(rng, len(lanes), with_lattice), most, limits, prices, 12)
        shape = Shape(len(lanes) + len(prices), 8, recurrent=True, trees=True)
        samples = np.vstack([rng.choice([0] * 30 + [-1], shape.tokens)] * 9).astype(np.int32)
        samples[1], found = rng.choice([0, 0, 0, 1, 2], shape.tokens), []
        for rounds, memory in zip(both, memories, strict=True):
            if memory is memories[1]:
                proposal = proposal._replace(offers=list(map(on_device, proposal.offers)))
            found.append(a_round(rounds, memory, Decodes(lanes, lengths, proposal), shape, samples))
        assert found[1] == found[0]
        memories[0].tables.all[:, FOLDED] = memories[1].tables.all[:, FOLDED].cpu()
        if most[0] < MAX_NODES:  # a ring has room for no more
            assert torch.equal(memories[1].states.all.cpu(), memories[0].states.all)
        assert torch.equal(memories[1].caches[0].kv.cpu(), memories[0].caches[0].kv)
        assert torch.equal(memories[1].head.last.cpu(), memories[0].head.last)


def a_round(rounds, memory, decodes, shape, samples):
    tables, chosen = memory.tables, rounds.select(decodes)
    room, folded = Room(chosen.rows, chosen.drafts), tables.all[:, FOLDED].cpu().numpy().copy()
    described, picks = batches.describe(chosen.spans, shape, LANES, room)
    described = np.append(described, states.describe(chosen.spans, [], shape, room, folded))
    described, picks = (torch.from_numpy(each).to(tables.all.device) for each in (described, picks))
    batch = batches.view(described, shape, [])
    rounds.lay_out(chosen, SimpleNamespace(described=described, picks=picks, batch=batch))
    real = batch.lane != LANES
    laid_out = [each[real].tolist() for each in (*batch[2:8], batch.ancestors)]
    laid_out += [tables.tokens[batch.lane, batch.slot][real].tolist()]
    laid_out += [each[: len(decodes.lanes)].tolist() for each in batch.rows[1:5]]
    verdicts = rounds.commit(chosen, torch.from_numpy(samples).to(described.device)).tolist()
    selection, lengths = chosen.read(), tables.all[:, LENGTH].tolist()
    paths = selection.drafts.lists(), selection.verified.tolist(), selection.origins.tolist()
    texts = [
        tables.tokens[lane, before : lengths[lane]].tolist()
        for lane, before in zip(decodes.lanes, decodes.lengths, strict=True)
    ]
    assert texts == [row[2 : 2 + row[0]] for row in verdicts]
    return paths, laid_out, [row[:2] for row in verdicts], texts


def random_trees(lengths, sizes, ops, padding):
    rng, ancestors = np.random.default_rng(0), np.zeros((LANES, MAX_NODES), np.int64)
    for row, node in np.ndindex(ancestors.shape):
        parent = node - 1 - rng.choice([0, 0, 1, 2, 5, 17])
        ancestors[row, node] = 1 << node | (ancestors[row, parent] if parent >= 0 else 0)
    lanes, starts, sizes = np.arange(LANES), np.array(lengths) - 1, 1 + np.array(sizes)
    spans = [Spans(lanes, starts, sizes, sizes, starts, Kind.TREE, ancestors=ancestors)]
    tokens = int(sizes.sum()) + padding
    shape = Shape(tokens, ops.tile(tokens, Rows.TREES), recurrent=True, trees=True)
    described, _ = batches.describe(spans, shape, LANES, Room())
    folded = np.array(lengths) - [3, 9, 12]
    described = np.append(described, states.describe(spans, [], shape, Room(), folded))
    places = list(zip(lanes.tolist(), starts.tolist(), sizes.tolist(), strict=True))
    return batches.view(torch.from_numpy(described).to(DEVICE), shape, places)


@pytest.mark.parametrize("window", [0, 40])
def test_attention_over_trees_matches_torch(window):
    heads = heads_of(*(32, 8, 128) if GPU else (4, 2, 16), sliding_window=window)
    dtype, lengths, sizes = torch.bfloat16 if GPU else torch.float32, [120, 16, 61], [63, 0, 9]
    qkv, found = random_tensor(80, heads.inputs, dtype=dtype), []
    for ops, kind, padding in [
        (TorchOps(size_of(heads)), torch.float32, 0),
        (TritonOps(size_of(heads), DEVICE, dtype), dtype, 5),
    ]:
        batch = random_trees(lengths, sizes, ops, padding)
        attend = ops.attention(batch, memory_on(DEVICE, lengths, heads, dtype=kind))
        found.append(attend(qkv[: 75 + padding].to(kind, copy=True), Attention(heads, None, 0, 0)))
    assert_close(found[1][:75], found[0])


def test_the_delta_net_over_trees_matches_torch():
    heads = DeltaHeads(16, 48, 128, 128, 4) if GPU else DeltaHeads(1, 2, 16, 32, 4)
    dtype, lengths, sizes = torch.bfloat16 if GPU else torch.float32, [70, 16, 61], [32, 0, 19]
    rates = random_tensor(heads.values).sub(4).exp(), random_tensor(heads.values)
    gain, width = random_tensor(heads.value_width), heads.convolved + heads.outputs
    net = DeltaNet(heads, random_tensor(4, heads.convolved), *rates, gain, 1)
    inputs, found = random_tensor(60, width + 2 * heads.values, dtype=dtype), []
    for ops, kind, padding in [
        (TorchOps(size_of()), torch.float32, 0),
        (TritonOps(size_of(), DEVICE, dtype), dtype, 3),
    ]:
        own = inputs[: 54 + padding].to(kind)
        memory = memory_on(DEVICE, lengths, delta=heads, dtype=kind)
        batch = random_trees(lengths, sizes, ops, padding)
        outputs = ops.delta_net(own[:, :width], own[:, width:], net, batch, memory.states)
        found.append((outputs[:54], memory.states.changes[1].flatten(0, 1)))
    for got, expected in zip(found[1], found[0], strict=True):
        assert_close(got, expected)
