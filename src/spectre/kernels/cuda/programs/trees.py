"""The stages of a round that differ when it verifies trees. `speculation/trees.py` is the CPU's.

Each program takes one request. A node's `ancestors` have a bit for each node on its path.
"""

import triton.language as tl
from triton.language import constexpr, tensor

from spectre.kernels import layout
from spectre.kernels.cuda.programs.rounds import (
    BLOCK,
    CANDIDATES,
    DRAFTS,
    LENGTH,
    NODES,
    RECORD,
    unspecialised,
)
from spectre.speculation import arrays

PAGE = constexpr(layout.PAGE)
NOT_FINITE, CHAINS = constexpr(layout.NOT_FINITE), constexpr(arrays.MAX_CHAINS)
# A node has a place for a child from each of the lattice's candidates, and from each chain.
CHILDREN = constexpr(8)


@unspecialised
def grow(
    chosen: tensor,
    ancestors: tensor,
    products: tensor,
    chains: tensor,
    chain_chances: tensor,
    lattices: tensor,
    requests: tensor,
    tables: tensor,
    lane_stride: tensor,
    lanes: tensor,
    places_at: tensor,
    lattice_count: tensor,
    states: tensor,
    lattice_origin: tensor,
    vocab: tensor,
    deepest: tensor,
) -> None:
    """Adds the likeliest node to a request's tree, as many times as it has room for.

    `chains` and `chain_chances` are [chain, lane, ...], as `match` has left them. `lattices` is
    [tokens, chances' bits or following states, lattice, state, candidate]. From `places_at`,
    `requests` has each request's lattice, or -1.
    """
    row, c, n = tl.program_id(0), tl.arange(0, CHILDREN), tl.arange(0, NODES)
    length = tl.load(tables + tl.load(requests + 3 * row).to(tl.int64) * lane_stride + LENGTH)
    deepest = tl.minimum(deepest, tl.load(requests + 3 * row + 2) - length - 1)
    size, own = tl.load(requests + 3 * row + 1), tl.load(requests + places_at + row)
    lattice, part = lattices + own * states * CANDIDATES + c, lattice_count * states * CANDIDATES
    chain = tl.maximum(c - CANDIDATES, 0)
    is_chain, chain_row = (c >= CANDIDATES) & (chain < CHAINS), chain * lanes + row
    origins = tl.load(chains + chain_row * RECORD + 2, is_chain, other=lattice_origin + 1)

    # The frontier is [parent, child], with the root first. Each entry packs a token, one more than
    # its state in the lattice, the chains that it is on, and one more than its origin.
    index = n[:, None] * CHILDREN + c[None, :]
    chances = tl.zeros([NODES, CHILDREN], tl.float32)
    entries = tl.zeros([NODES, CHILDREN], tl.int64)
    paths, depths = tl.zeros([NODES], tl.int64), tl.zeros([NODES], tl.int32)
    tokens, found = tl.zeros([NODES], tl.int32), tl.zeros([NODES], tl.float32)
    chance, state, on_chains = tl.full([], 1.0, tl.float32), tl.where(own >= 0, 0, -1), 15
    count, depth, reached, origin = 0, 0, 0, 0
    while (count < size) & (chance > 0):
        in_lattice = c < tl.where(
            (state >= 0) & (state < states) & (depth < deepest), CANDIDATES, 0
        )
        in_chain = is_chain & (tl.where(depth < deepest, on_chains, 0) >> chain & 1 == 1)
        at = lattice + state * CANDIDATES
        token = tl.load(at, in_lattice, other=0)
        token += tl.load(chains + chain_row * RECORD + 3 + depth, in_chain, other=0)
        offered = tl.load(at + part, in_lattice, other=0).to(tl.float32, bitcast=True)
        offered += tl.load(chain_chances + chain_row * DRAFTS + depth, in_chain, other=0.0)
        leads_to = tl.load(at + 2 * part, in_lattice, other=-1)

        # Those that offer one token become one child, in the place of the first.
        usable = (offered > 0) & (token >= 0) & (token < vocab)
        same = (token[:, None] == token[None, :]) & usable[:, None] & usable[None, :]
        highest = tl.max(tl.where(same, offered[None, :], 0.0), axis=1)
        surest = tl.min(tl.where(same & (offered[None, :] == highest[:, None]), c, CHILDREN), 1)
        entry = tl.sum(tl.where(c[None, :] == surest[:, None], origins[None, :], 0), axis=1) << 4
        entry |= tl.sum(tl.where(same & is_chain[None, :], 1 << chain[None, :], 0), axis=1)
        entry = entry << 16 | tl.max(tl.where(same, leads_to[None, :] + 1, 0), axis=1)
        is_first = tl.min(tl.where(same, c[None, :], CHILDREN), axis=1) == c
        is_new = n[:, None] == count
        chances = tl.where(is_new, tl.where(is_first, highest * chance, 0.0)[None, :], chances)
        entries = tl.where(is_new, (entry.to(tl.int64) << 32 | token * usable)[None, :], entries)

        # One maximum finds the likeliest, and of those that are level, the first.
        key = tl.max(chances.to(tl.int32, bitcast=True).to(tl.int64) << 16 | 0xFFFF - index)
        place = 0xFFFF - (key & 0xFFFF).to(tl.int32)
        chance = (key >> 16).to(tl.int32).to(tl.float32, bitcast=True)
        taken = tl.sum(tl.where(index == place, entries, 0))
        chances = tl.where(index == place, 0.0, chances)
        is_parent, is_own = n == place // CHILDREN - 1, n == tl.where(chance > 0, count, -1)
        path = tl.sum(tl.where(is_parent, paths, 0)) | tl.full([], 1, tl.int64) << count
        depth = tl.sum(tl.where(is_parent, depths, 0)) + 1
        paths, depths = tl.where(is_own, path, paths), tl.where(is_own, depth, depths)
        tokens = tl.where(is_own, (taken & 0x7FFFFFFF).to(tl.int32), tokens)
        found = tl.where(is_own, chance, found)
        rest = (taken >> 32).to(tl.int32)
        state, on_chains = (rest & 0xFFFF) - 1, rest >> 16 & 15
        if (depth > reached) & (chance > 0):  # the source of the deepest node gets the credit
            reached, origin = depth, rest >> 20
        count += 1

    tl.store(chosen + row * RECORD + 2, origin)
    tl.store(chosen + row * RECORD + 3 + n, tokens)
    tl.store(ancestors + row * NODES + n, paths)
    tl.store(products + row * NODES + n, found)
    tl.debug_barrier()  # the next round begins with no chains, but they must have been read
    d = tl.arange(0, DRAFTS)[None, :]
    tl.store(chain_chances + chain_row[:, None] * DRAFTS + d, 0.0, is_chain[:, None])


@unspecialised
def commit(
    verdicts: tensor,
    paths: tensor,
    chosen: tensor,
    ancestors: tensor,
    requests: tensor,
    samples: tensor,
    tables: tensor,
    lane_stride: tensor,
    tokens_at: tensor,
    sample_count: tensor,
) -> None:
    """A request commits the path on which each node is what was sampled after its parent.

    `paths` gets the nodes of that path, for `move`.
    """
    row, n = tl.program_id(0), tl.arange(0, NODES)
    first, count = tl.load(chosen + row * RECORD), tl.load(chosen + row * RECORD + 1)
    real, own_bit = n < count, tl.full([NODES], 1, tl.int64) << n
    tokens = tl.load(chosen + row * RECORD + 3 + n, real, other=-1)
    bits = tl.load(ancestors + row * NODES + n, real, other=0)
    is_above = (bits ^ own_bit)[:, None] >> n[None, :] & 1 == 1
    after_parent = samples + first + 1 + tl.max(tl.where(is_above, n[None, :], -1), axis=1)
    agrees = real & (tl.load(after_parent + sample_count, real, other=0) == tokens)
    agrees &= tl.load(after_parent, real, other=0) != NOT_FINITE
    accepted = real & (bits & ~tl.sum(tl.where(agrees, own_bit, 0)) == 0)
    leaf = tl.max(tl.where(accepted, n, -1))
    on_path = (tl.sum(tl.where(n == leaf, bits, 0)) >> n & 1).to(tl.int32)
    rank, depth = tl.cumsum(on_path, 0) - 1, tl.sum(on_path)

    record, bonus = verdicts + row * RECORD, tl.load(samples + sample_count + first + 1 + leaf)
    lane = tables + tl.load(requests + 3 * row).to(tl.int64) * lane_stride
    length = tl.load(lane + LENGTH)
    tl.debug_barrier()  # every thread reads the length before one writes it
    tl.store(record, depth + 1)
    tl.store(record + 1, tl.load(samples + first + 1 + leaf))
    tl.store(record + 2 + rank, tokens, on_path == 1)
    tl.store(record + 2 + n, bonus, n >= depth)
    tl.store(record + RECORD - 1, first + 1 + leaf)
    tl.store(paths + row * NODES + rank, n, on_path == 1)
    tl.store(lane + tokens_at + length + rank, tokens, on_path == 1)
    tl.store(lane + tokens_at + length + depth, bonus)
    tl.store(lane + LENGTH, length + depth + 1)
    tl.store(chosen + row * RECORD + 2, 0)


@unspecialised
def move(
    stores: tensor,
    verdicts: tensor,
    paths: tensor,
    requests: tensor,
    tables: tensor,
    lane_stride: tensor,
) -> None:
    """Moves what the accepted nodes have stored to the slots that they would have had in a chain.

    Each program takes a block of one store. That is five numbers: the address of its first entry,
    the words in an entry, the words from one slot of a cache or one lane of a ring to the next,
    a ring's places, and the column of a cache's page table.
    """
    row, store = tl.program_id(0), stores + 5 * tl.program_id(1)
    words, apart, ring = tl.load(store + 1), tl.load(store + 2), tl.load(store + 3)
    at = tl.program_id(2) * 4 * BLOCK + tl.arange(0, 4 * BLOCK)
    number = tl.load(requests + 3 * row).to(tl.int64)
    lane, committed = tables + number * lane_stride, tl.load(verdicts + row * RECORD)
    length = tl.load(lane + LENGTH) - committed
    entries = tl.load(store).to(tl.pointer_type(tl.int32)) + at
    pages = lane + tl.load(store + 4)
    # No node moves to a later slot, so in this order none is overwritten before it has moved.
    for rank in range(committed - 1):
        source, to = length + tl.load(paths + row * NODES + rank), length + rank
        if source != to:
            if ring > 0:
                old = number * apart + source % ring * words
                new = number * apart + to % ring * words
            else:
                old = (tl.load(pages + source // PAGE) * PAGE + source % PAGE) * apart
                new = (tl.load(pages + to // PAGE) * PAGE + to % PAGE) * apart
            tl.store(entries + new, tl.load(entries + old, at < words), at < words)
