"""The stages of a round that follow a verdict, so that the host need not see it first.

Each program takes one request. `speculation/selection.py` and `engine/device/rounds.py` do the same
in numpy. No argument is specialised, or a new size would be compiled for in the middle of serving.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from spectre.kernels import layout
from spectre.protocol import messages, packing
from spectre.speculation import arrays
from spectre.speculation.drafter import outcomes

# A kernel can read a global only if it is a constexpr.
LENGTH, FOLDED, FORKS = constexpr(layout.LENGTH), constexpr(layout.FOLDED), constexpr(layout.FORKS)
FOLD_EVERY, ABSENT = constexpr(layout.FOLD_EVERY), constexpr(packing.ABSENT)
DRAFTS, BRANCHES = constexpr(arrays.MAX_DRAFTS), constexpr(messages.MAX_BRANCHES)
CANDIDATES, UNLISTED = constexpr(outcomes.CANDIDATES), constexpr(outcomes.UNLISTED)
# A request's record in `chosen` is its first token's place in the step, its number of drafts, one
# more than their origin, and then its candidates. In `verdicts` it is the number of tokens that it
# commits, what the sampler reported of the last, and then those tokens. Its last word is the place
# in the step of the token that the bonus token follows.
NODES = constexpr(1 + arrays.MAX_NODES)
RECORD = constexpr(3 + NODES.value)
BLOCK = constexpr(256)


def unspecialised(function: Callable[..., None]) -> Any:
    parameters = inspect.signature(function).parameters
    names = [name for name, each in parameters.items() if each.annotation is not constexpr]
    return triton.jit(do_not_specialize=names, do_not_specialize_on_alignment=names)(function)


@unspecialised
def receive(mailbox: tensor, requests: tensor, at: tensor, size: tensor, polls: tensor) -> None:
    """Waits until the host has set the mailbox's first word, and copies the rest to `requests`.

    It gives up after so many polls. One program does it all.
    """
    is_full = tl.load(mailbox, volatile=True)
    while (is_full == 0) & (polls > 0):
        is_full = tl.load(mailbox, volatile=True)
        polls -= 1
    for block in range(0, size * is_full, BLOCK):
        t = block + tl.arange(0, BLOCK)
        tl.store(requests + at + t, tl.load(mailbox + 1 + t, t < size, volatile=True), t < size)


@unspecialised
def match(
    chosen: tensor,
    chances: tensor,
    products: tensor,
    requests: tensor,
    offer_at: tensor,
    branches: tensor,
    branches_at: tensor,
    tables: tensor,
    lane_stride: tensor,
    tokens_at: tensor,
    vocab: tensor,
    width: tensor,
    size: tensor,
) -> None:
    """Makes the first valid branch a request's candidates, if it beats those that it has.

    Each has `width` branches of `size` tokens, or with a `width` of 0 one that is all drafts. From
    `offer_at`, `requests` has the offer's places, origins and starts. From `branches_at`,
    `branches` has its tokens and then the bits of their chances.
    """
    own, count = tl.program_id(0), tl.num_programs(0)
    places, branch_tokens = requests + offer_at, branches + branches_at
    origins, starts = places + count, places + 2 * count
    branch_chances = branch_tokens + count * tl.maximum(width, 1) * size
    row = tl.load(places + own)
    lane = tables + tl.load(requests + 3 * row).to(tl.int64) * lane_stride
    length = tl.load(lane + LENGTH)
    room = tl.minimum(tl.load(requests + 3 * row + 1), tl.load(requests + 3 * row + 2) - length - 1)

    b, d = tl.arange(0, BRANCHES), tl.arange(0, DRAFTS)
    start = tl.load(starts + own * width + b, b < width, other=-1)
    used = length - start
    possible = (start >= 0) & (used > 0) & (used < size)
    known = possible[:, None] & (d[None, :] < used[:, None])
    committed = tl.load(lane + tokens_at + start[:, None] + d[None, :], known, other=0)
    assumed = tl.load(
        branch_tokens + (own * width + b[:, None]) * size + d[None, :], known, other=0
    )
    valid = possible & (tl.sum((committed != assumed).to(tl.int32), axis=1) == 0)
    branch = tl.min(tl.where(valid, b, BRANCHES))
    skipped = tl.sum(tl.where(b == branch, used, 0))
    first = tl.where(width == 0, own, own * width + branch) * size + skipped
    present = d < tl.where((branch < BRANCHES) | (width == 0), tl.minimum(size - skipped, room), 0)
    tokens = tl.load(branch_tokens + first + d, present, other=0)
    bits = tl.load(branch_chances + first + d, present & (tokens >= 0) & (tokens < vocab), other=0)
    new = bits.to(tl.float32, bitcast=True)

    # As far as the two chains agree, a draft has the higher of their chances.
    record = chosen + row * RECORD
    old_tokens, old = tl.load(record + 3 + d), tl.load(chances + row * DRAFTS + d)
    old_origin = tl.load(record + 2)
    differs = (old_tokens != tokens) | (old == 0) | (new == 0)
    shared = tl.where(tl.cumsum(differs.to(tl.int32), 0) == 0, tl.maximum(old, new), 0.0)
    old, new = tl.maximum(old, shared), tl.maximum(new, shared)
    wins = tl.sum(tl.cumprod(new, 0)) > tl.sum(tl.cumprod(old, 0))
    best = tl.where(wins, new, old)
    tl.store(record + 2, tl.where(wins, tl.load(origins + own) + 1, old_origin))
    tl.store(record + 3 + d, tl.where(wins, tokens, old_tokens))
    tl.store(chances + row * DRAFTS + d, best)
    tl.store(products + row * DRAFTS + d, tl.cumprod(best, 0))


@unspecialised
def lay_out(
    chosen: tensor,
    ancestors: tensor,
    requests: tensor,
    top_places: tensor,
    top_chances: tensor,
    described: tensor,
    picks: tensor,
    tables: tensor,
    lane_stride: tensor,
    tokens_at: tensor,
    drafts: tensor,
    step_tokens: tensor,
    tile: tensor,
    state_rows_at: tensor,
) -> None:
    """Gives a request its share of the `drafts` candidates that won, and describes its row.

    `described` has the fields of a `Batch`, and from `state_rows_at`, unless that is 0, those of
    its `StateRows`. Whatever no row writes there is padding. Only trees have `ancestors`.
    """
    WIDTH: constexpr = DRAFTS if ancestors is None else NODES
    row = tl.program_id(0)
    owns, befores = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for block in range(0, drafts, BLOCK):
        at = block + tl.arange(0, BLOCK)
        real = tl.load(top_chances + at, at < drafts, other=0.0) > 0
        owner = tl.load(top_places + at, at < drafts, other=0) // WIDTH
        owns += (real & (owner == row)).to(tl.int32)
        befores += (real & (owner < row)).to(tl.int32)
    count, before = tl.sum(owns), tl.sum(befores)
    first, record = row + before, chosen + row * RECORD
    tl.store(record, first)
    tl.store(record + 1, count)

    number = tl.load(requests + 3 * row).to(tl.int64)
    lane = tables + number * lane_stride
    length, t = tl.load(lane + LENGTH), tl.arange(0, NODES)
    tl.store(lane + tokens_at + length + t, tl.load(record + 3 + t, t < count), t < count)
    field, inside, slot = described + first + t, t <= count, length - 1 + t
    position, visible, settled = slot, slot + 1, length
    if ancestors is not None:
        bits = tl.load(ancestors + row * NODES + t - 1, inside & (t > 0), other=0)
        depth = tl.sum((bits[:, None] >> t[None, :] & 1).to(tl.int32), axis=1)
        position, visible, settled = length - 1 + depth, length + 0 * t, length - 1
        tl.store(field + 9 * step_tokens, bits, inside)
    tl.store(field, number + 0 * t, inside)
    tl.store(field + step_tokens, slot, inside)
    tl.store(field + 2 * step_tokens, position, inside)
    tl.store(field + 3 * step_tokens, visible, inside)
    tl.store(field + 5 * step_tokens, slot + 1, inside)
    tl.store(picks + first + t, first + t, inside)
    # The rows before this one have at most this many tiles. Any that are left over stay empty.
    field, needed = described + row + before // tile + t, t * tile <= count
    tl.store(field + 7 * step_tokens, first + t * tile, needed)
    tl.store(field + 8 * step_tokens, tl.minimum(count + 1 - t * tile, tile), needed)

    if state_rows_at > 0:
        states, folded = described + state_rows_at, tl.load(lane + FOLDED)
        fold_to = tl.where(settled - folded >= FOLD_EVERY, settled, folded)
        tl.store(states + first + t, row + 0 * t, inside)
        tl.store(states + step_tokens + row, first)
        tl.store(states + 2 * step_tokens + row, count + 1)
        tl.store(states + 3 * step_tokens + row, folded)
        tl.store(states + 4 * step_tokens + row, fold_to)
        tl.store(lane + FOLDED, fold_to)


@unspecialised
def commit(
    verdicts: tensor,
    chosen: tensor,
    chances: tensor,
    products: tensor,
    requests: tensor,
    samples: tensor,
    tables: tensor,
    lane_stride: tensor,
    sample_count: tensor,
) -> None:
    """A request commits its samples up to the first that differs from the draft in its place.

    Rolling back takes no work: the KV of rejected drafts lies past the new length.
    """
    row, t = tl.program_id(0), tl.arange(0, 2 * DRAFTS)
    first, count = tl.load(chosen + row * RECORD), tl.load(chosen + row * RECORD + 1)
    agreed = tl.load(samples + first + t, t < count, other=0) == 1
    accepted = tl.min(tl.where(agreed, 2 * DRAFTS, t))
    record = verdicts + row * RECORD
    tl.store(record, accepted + 1)
    tl.store(record + 1, tl.load(samples + first + accepted))
    tokens = tl.load(samples + sample_count + first + tl.minimum(t, accepted))
    tl.store(record + 2 + t, tokens, t <= DRAFTS)
    tl.store(record + RECORD - 1, first + accepted)
    length = tables + tl.load(requests + 3 * row).to(tl.int64) * lane_stride + LENGTH
    tl.store(length, tl.load(length) + accepted + 1)
    # The next round begins with no candidates.
    tl.store(chosen + row * RECORD + 2, 0)
    tl.store(chances + row * DRAFTS + t, tl.zeros([2 * DRAFTS], tl.float32), t < DRAFTS)
    tl.store(products + row * DRAFTS + t, tl.zeros([2 * DRAFTS], tl.float32), t < DRAFTS)


@unspecialised
def keep_state(
    last: tensor, of_step: tensor, verdicts: tensor, requests: tensor, size: tensor
) -> None:
    """Keeps the state that a head drafts from next. Each program takes a block of one request's."""
    row, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    state = tl.load(of_step + tl.load(verdicts + (row + 1) * RECORD - 1) * size + at, at < size)
    tl.store(last + tl.load(requests + 3 * row) * size + at, state, at < size)


@unspecialised
def fork(
    ranked: tensor,
    surveys: tensor,
    samples: tensor,
    tables: tensor,
    lane_stride: tensor,
    tokens_at: tensor,
    sample_count: tensor,
    width: tensor,
) -> None:
    """Ranks a session's outcomes as `likeliest_outcomes` does, and begins a branch for each."""
    row, sessions = tl.program_id(0), tl.num_programs(0)
    lane = tables + tl.load(surveys + 4 * row).to(tl.int64) * lane_stride
    first, pending = tl.load(surveys + 4 * row + 1), tl.load(surveys + 4 * row + 2)
    end = tl.load(surveys + 4 * row + 3)
    p, c = tl.arange(0, DRAFTS), tl.arange(0, CANDIDATES)
    at = samples + (1 + c[None, :]) * sample_count + first + tl.minimum(p, pending)[:, None]
    tokens, bits = tl.load(at), tl.load(at + CANDIDATES * sample_count)
    shares = bits.to(tl.float32, bitcast=True)
    drafts = tl.load(lane + tokens_at + end - pending + p, p < pending, other=-1)
    is_draft = tokens == drafts[:, None]
    passes = tl.maximum(tl.max(tl.where(is_draft, shares, 0.0), axis=1), UNLISTED)
    chances = shares * (tl.cumprod(passes, 0) / passes)[:, None]
    impossible = (p > pending) | (p < tl.where(width == 1, pending, 0))
    chances = tl.where(is_draft | impossible[:, None], -1.0, chances)
    index = p[:, None] * CANDIDATES + c[None, :]
    for branch in range(width):
        best = tl.max(chances)
        place = tl.min(tl.where(chances == best, index, DRAFTS * CANDIDATES - 1))
        token, passed = tl.sum(tl.where(index == place, tokens, 0)), place // CANDIDATES
        out = ranked + row * width + branch
        tl.store(out, tl.where(best >= 0, passed, ABSENT))
        tl.store(out + sessions * width, token)
        tl.store(out + 2 * sessions * width, tl.sum(tl.where(index == place, bits, 0)))
        tl.store(lane + tokens_at + end + branch, token)
        tl.store(lane + FORKS + branch, end - pending + tl.where(best >= 0, passed, 0))
        chances = tl.where(index == place, -1.0, chances)


@unspecialised
def rebase(described: tensor, tables: tensor, lane_stride: tensor, step_tokens: tensor) -> None:
    """Adds to each token's place what its `base` column holds. Each program takes a block."""
    t = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    field, inside = described + t, t < step_tokens
    base = tl.load(field + 6 * step_tokens, inside, other=0)
    moved = base > 0
    shift = tl.load(tables + tl.load(field, inside, other=0) * lane_stride + base, moved, other=0)
    for index in tl.static_range(1, 6):
        if index != 4:
            # A branch is stored at a known slot, and only its place in the text is not known.
            where = moved if index == 2 or index == 3 else base == LENGTH
            own = field + index * step_tokens
            tl.store(own, tl.load(own, where) + shift, where)
