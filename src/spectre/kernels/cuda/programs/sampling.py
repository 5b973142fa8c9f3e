"""Gumbel-max sampling and acceptance on the GPU, one program for each sampled token.

It follows `draw` step for step, and its noise has the bits of `spectre.protocol.noise`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from spectre.kernels import layout

# A kernel can read a global only if it is a constexpr.
NOT_FINITE = constexpr(layout.NOT_FINITE)
# The lowest finite float32. Searches start here, because -inf minus -inf would be NaN.
LOWEST = constexpr(-3.4028234663852886e38)
# Passes that may raise a guess at the k-th largest logit, before 16 or 32 passes search for it.
KTH_TRIES = constexpr(6)


@triton.jit
def _mix(x: tensor) -> tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def uniform(key_low: tensor, key_high: tensor, index: tensor, tokens: tensor) -> tensor:
    first = _mix(key_low.to(tl.uint32) + index.to(tl.uint32) * 0x9E3779B9)
    second = _mix(first ^ key_high.to(tl.uint32))
    bits = _mix(_mix(tokens.to(tl.uint32) ^ first) + second)
    return ((bits >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)


@triton.jit
def _absorb(state: tensor, word: tensor) -> tensor:
    """One round of MurmurHash3."""
    word = word.to(tl.uint32) * 0xCC9E2D51
    state = state ^ ((word << 15) | (word >> 17)) * 0x1B873593
    return ((state << 13) | (state >> 19)) * 5 + 0xE6546B64


@triton.jit
def vllm_uniform(key_low: tensor, key_high: tensor, index: tensor, tokens: tensor) -> tensor:
    state = _absorb(_absorb(_absorb(tl.zeros([], tl.uint32), key_low), key_high), index)
    bits = _mix(_absorb(state, tokens) ^ 16) ^ 0xFFFFFFFF
    return ((bits >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)


@triton.jit
def _load_block(row: tensor, start: tensor, VOCAB: constexpr, BLOCK: constexpr) -> tensor:
    at = start + tl.arange(0, BLOCK)
    return tl.load(row + at, at < VOCAB, other=-float("inf")).to(tl.float32)


@triton.jit
def _token_at(ids: tensor, column: tensor, VOCAB: constexpr) -> tensor:
    """Everything else here calls a column of the logits a token."""
    if ids is not None:
        column = tl.load(ids + tl.minimum(column, VOCAB - 1)).to(tl.int32)
    return column


@triton.jit
def _scan(
    row: tensor,
    ids: tensor,
    best: tensor,
    temperature: tensor,
    floor: tensor,
    above: tensor,
    key_low: tensor,
    key_high: tensor,
    index: tensor,
    vllm_noise: tensor,
    NOISY: constexpr,
    VOCAB: constexpr,
    BLOCK: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """Reads a row of logits once, a block at a time.

    Returns the best score seen at each place in the block, the tokens that had those scores, and
    the sum of exp(score - the best score of all). With NOISY, a score is the scaled logit plus
    noise, and a token counts only if that scaled logit reaches `floor` and its logit is over
    `above`. Without, a score is the logit.
    """
    top = tl.full([BLOCK], LOWEST, tl.float32)
    top_token = tl.zeros([BLOCK], tl.int32)
    total = tl.zeros([BLOCK], tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=4):
        at = start + tl.arange(0, BLOCK)
        scores = _load_block(row, start, VOCAB, BLOCK)
        if NOISY:
            scaled = (scores - best) / temperature
            tokens = _token_at(ids, at, VOCAB)
            if vllm_noise == 1:
                drawn = vllm_uniform(key_low, key_high, index, tokens)
            else:
                drawn = uniform(key_low, key_high, index, tokens)
            noise = -tl.log(-tl.log(drawn))
            allowed = (scaled >= floor) & (scores > above)
            scores = tl.where(allowed, scaled + noise, -float("inf"))
        better = scores > top
        ratio = tl.exp(-tl.abs(scores - top))
        total = tl.where(better, total * ratio + 1, total + ratio)
        top, top_token = tl.where(better, scores, top), tl.where(better, at, top_token)
    return top, top_token, tl.sum(total * tl.exp(top - tl.max(top)))


@triton.jit
def _winner(top: tensor, top_token: tensor, VOCAB: constexpr) -> tuple[tensor, tensor]:
    """The token with the best score, and that score. A tie goes to the lowest id."""
    score = tl.max(top)
    return tl.min(tl.where(top == score, top_token, VOCAB - 1)), score


@triton.jit
def _mass(
    row: tensor,
    best: tensor,
    temperature: tensor,
    floor: tensor,
    above: tensor,
    VOCAB: constexpr,
    BLOCK: constexpr,
) -> tensor:
    """The sum of exp(scaled logit) over the tokens that `_scan` would count."""
    total = tl.zeros([BLOCK], tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=4):
        logits = _load_block(row, start, VOCAB, BLOCK)
        scaled = (logits - best) / temperature
        total += tl.where((scaled >= floor) & (logits > above), tl.exp(scaled), 0.0)
    # Integers add up the same in any order, and the order here depends on the logits' type.
    return tl.sum((total * 2.0**40).to(tl.int64)).to(tl.float32) * 2.0**-40


@triton.jit
def _ordered(values: tensor) -> tensor:
    """Integers in the floats' order: a negative one has its bits flipped, any other its sign."""
    raw = values.to(tl.uint32, bitcast=True)
    return tl.where(raw >> 31 == 1, raw ^ 0xFFFFFFFF, raw | 0x80000000)


@triton.jit
def _bisect(row: tensor, top: tensor, k: tensor, VOCAB: constexpr, BLOCK: constexpr) -> tensor:
    """The k-th largest of `top`, or of the row if that is None, one bit at a time."""
    BITS: constexpr = 16 if row.dtype.element_ty == tl.bfloat16 else 32
    found = tl.zeros([], tl.uint32)
    for bit in range(BITS):
        trial = found | (tl.full([], 0x80000000, tl.uint32) >> bit).to(tl.uint32)
        if top is None:
            count = tl.zeros([BLOCK], tl.int32)
            for start in tl.range(0, VOCAB, BLOCK, num_stages=4):
                count += (_ordered(_load_block(row, start, VOCAB, BLOCK)) >= trial).to(tl.int32)
        else:
            count = (_ordered(top) >= trial).to(tl.int32)
        found = tl.where(tl.sum(count) >= k, trial, found)
    found = tl.where(found >> 31 == 1, found ^ 0x80000000, found ^ 0xFFFFFFFF)
    return (found >> (32 - BITS) << (32 - BITS)).to(tl.float32, bitcast=True)


@triton.jit
def _kth_largest(row: tensor, top: tensor, k: tensor, VOCAB: constexpr, BLOCK: constexpr) -> tensor:
    """`top` has the best logit at each place in a block. Its k-th largest is seldom too low."""
    kth, tries = _bisect(row, top, tl.minimum(k, BLOCK), VOCAB, BLOCK), 0
    too_low = tl.full([], 1, tl.int32)
    # With few tokens allowed, as under a grammar, the guess is below every number.
    kth = tl.where(kth > LOWEST, kth, -float("inf"))
    while (too_low == 1) & (tries < KTH_TRIES) & (k <= BLOCK):
        count, least = tl.zeros([BLOCK], tl.int32), tl.full([BLOCK], float("inf"), tl.float32)
        for start in tl.range(0, VOCAB, BLOCK, num_stages=4):
            logits = _load_block(row, start, VOCAB, BLOCK)
            count += (logits > kth).to(tl.int32)
            least = tl.where(logits > kth, tl.minimum(least, logits), least)
        too_low = (tl.sum(count) >= k).to(tl.int32)
        kth = tl.where(too_low == 1, tl.min(least), kth)
        tries += 1
    if too_low == 1:
        kth = _bisect(row, None, k, VOCAB, BLOCK)
    return kth


@triton.jit(
    do_not_specialize=["count"],
    do_not_specialize_on_alignment=["picks", "lanes", "positions", "following"],
)
def sample(
    result: tensor,
    logits: tensor,
    ids: tensor,
    picks: tensor,
    lanes: tensor,
    positions: tensor,
    following: tensor,
    settings: tensor,
    tokens: tensor,
    lane_stride: tensor,
    count: tensor,
    CANDIDATES: constexpr,
    VOCAB: constexpr,
    BLOCK: constexpr,
) -> None:
    program = tl.program_id(0)
    row = logits + program.to(tl.int64) * VOCAB
    pick = tl.load(picks + program)
    if pick < 0:  # a graph's padding
        return
    lane = tl.load(lanes + pick) * lane_stride
    own = settings + lane  # `layout.SETTINGS` lists its columns
    temperature = tl.load(own).to(tl.float32, bitcast=True)
    top, top_token, total = _scan(row, ids, 0.0, 1.0, 0.0, 0.0, 0, 0, 0, 0, False, VOCAB, BLOCK)
    token, best = _winner(top, top_token, VOCAB)
    score = best
    # A NaN or a +inf makes the sum NaN, and with nothing above -inf it is 0. So the check is free.
    finite = total > 0
    if (temperature > 0) & finite:
        top_p = tl.load(own + 1).to(tl.float32, bitcast=True)
        min_p = tl.load(own + 2).to(tl.float32, bitcast=True)
        top_k, key_low, key_high = tl.load(own + 3), tl.load(own + 5), tl.load(own + 6)
        index = tl.load(positions + pick).to(tl.int32) + 1 - tl.load(own + 4)
        vllm_noise = tl.load(own + 7)
        floor = tl.full([], -float("inf"), tl.float32)
        above = floor
        if (top_k > 0) & (top_k < VOCAB):
            floor = (_kth_largest(row, top, top_k, VOCAB, BLOCK) - best) / temperature
        nucleus_mass = tl.full([], 0.0, tl.float32)
        if top_p < 1:
            nucleus_mass = top_p * _mass(row, best, temperature, floor, above, VOCAB, BLOCK)
        if min_p > 0:
            floor = tl.maximum(floor, tl.log(min_p))
        # As in `draw`, a winner outside the nucleus sends the search on to the likelier tokens.
        searching = tl.full([], 1, tl.int32)
        while searching == 1:
            top, top_token, total = _scan(
                row, ids, best, temperature, floor, above, key_low, key_high, index, vllm_noise,
                True, VOCAB, BLOCK,
            )  # fmt: skip
            token, score = _winner(top, top_token, VOCAB)
            above = tl.maximum(above, tl.load(row + token).to(tl.float32))
            searching = tl.full([], 0, tl.int32)
            if top_p < 1:
                likelier = _mass(row, best, temperature, floor, above, VOCAB, BLOCK)
                searching = ((likelier >= nucleus_mass) & (likelier > 0)).to(tl.int32)

    place = tokens + lane + tl.load(following + pick)
    # With a load and a store, one warp could overwrite the draft before another had read it.
    chosen = _token_at(ids, token, VOCAB)
    draft = tl.atomic_xchg(place, chosen)
    tl.store(result + program, tl.where(finite, (draft == chosen).to(tl.int32), NOT_FINITE))
    total = tl.maximum(total, 1.0)  # rounding must not make a confidence more than 1
    # A runner-up is missed if a better candidate had the same place in its block. That is rare,
    # and it can only cost speed, because runners-up are used for nothing but drafts.
    share = 1 / total
    for rank in tl.static_range(CANDIDATES):
        if rank:
            top = tl.where(top_token == token, LOWEST, top)
            token, lower = _winner(top, top_token, VOCAB)
            share = tl.exp(lower - score) / total
        tl.store(result + (1 + rank) * count + program, _token_at(ids, token, VOCAB))
        share_bits = tl.where(finite, share, 0.0).to(tl.int32, bitcast=True)
        tl.store(result + (1 + CANDIDATES + rank) * count + program, share_bits)
