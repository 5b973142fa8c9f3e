"""Gumbel-max sampling and acceptance on the GPU, one program for each sampled token.

It follows `draw` step for step, and its noise has the bits of `spectre.protocol.noise`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def _mix(x: tensor) -> tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def uniform(low: tensor, high: tensor, index: tensor, tokens: tensor) -> tensor:
    first = _mix(low.to(tl.uint32) + index.to(tl.uint32) * 0x9E3779B9)
    second = _mix(first ^ high.to(tl.uint32))
    bits = _mix(_mix(tokens.to(tl.uint32) ^ first) + second)
    return ((bits >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)


@triton.jit
def _block(row: tensor, start: tensor, VOCAB: constexpr, BLOCK: constexpr) -> tensor:
    at = start + tl.arange(0, BLOCK)
    return tl.load(row + at, at < VOCAB, other=-float("inf")).to(tl.float32)


@triton.jit
def _race(
    row: tensor,
    best: tensor,
    temperature: tensor,
    floor: tensor,
    above: tensor,
    low: tensor,
    high: tensor,
    index: tensor,
    NOISY: constexpr,
    VOCAB: constexpr,
    BLOCK: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """Each thread's best score and its token, and the softmax denominator beside the very best."""
    top = tl.full([BLOCK], -1e30, tl.float32)
    where = tl.zeros([BLOCK], tl.int32)
    total = tl.zeros([BLOCK], tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=4):
        at = start + tl.arange(0, BLOCK)
        scores = _block(row, start, VOCAB, BLOCK)
        if NOISY:
            scaled = (scores - best) / temperature
            noise = -tl.log(-tl.log(uniform(low, high, index, at)))
            scores = tl.where((scaled >= floor) & (scores > above), scaled + noise, -float("inf"))
        better = scores > top
        ratio = tl.exp(-tl.abs(scores - top))
        total = tl.where(better, total * ratio + 1, total + ratio)
        top, where = tl.where(better, scores, top), tl.where(better, at, where)
    return top, where, tl.maximum(tl.sum(total * tl.exp(top - tl.max(top))), 1.0)


@triton.jit
def _winner(top: tensor, where: tensor, VOCAB: constexpr) -> tuple[tensor, tensor]:
    score = tl.max(top)
    return tl.min(tl.where(top == score, where, VOCAB - 1)), score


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
    total = tl.zeros([BLOCK], tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=4):
        logits = _block(row, start, VOCAB, BLOCK)
        scaled = (logits - best) / temperature
        total += tl.where((scaled >= floor) & (logits > above), tl.exp(scaled), 0.0)
    return tl.sum(total)


@triton.jit
def _kth_largest(row: tensor, k: tensor, VOCAB: constexpr, BLOCK: constexpr) -> tensor:
    """Settles the bits of the answer from the top, in an order-preserving encoding."""
    BITS: constexpr = 16 if row.dtype.element_ty == tl.bfloat16 else 32
    found = tl.zeros([], tl.uint32)
    for bit in range(BITS):
        trial = found | (tl.full([], 0x80000000, tl.uint32) >> bit).to(tl.uint32)
        count = tl.zeros([BLOCK], tl.int32)
        for start in tl.range(0, VOCAB, BLOCK, num_stages=4):
            raw = _block(row, start, VOCAB, BLOCK).to(tl.uint32, bitcast=True)
            count += (tl.where(raw >> 31 == 1, raw ^ 0xFFFFFFFF, raw | 0x80000000) >= trial).to(
                tl.int32
            )
        found = tl.where(tl.sum(count) >= k, trial, found)
    found = tl.where(found >> 31 == 1, found ^ 0x80000000, found ^ 0xFFFFFFFF)
    return (found >> (32 - BITS) << (32 - BITS)).to(tl.float32, bitcast=True)


@triton.jit(
    do_not_specialize=["count"],
    do_not_specialize_on_alignment=["picks", "lanes", "positions", "following"],
)
def sample(
    result: tensor,
    logits: tensor,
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
    own = settings + lane
    temperature = tl.load(own).to(tl.float32, bitcast=True)
    top, where, total = _race(row, 0.0, 1.0, 0.0, 0.0, 0, 0, 0, False, VOCAB, BLOCK)
    token, best = _winner(top, where, VOCAB)
    score = best
    if (temperature > 0) & (tl.abs(best) < 1e30):
        top_p = tl.load(own + 1).to(tl.float32, bitcast=True)
        min_p = tl.load(own + 2).to(tl.float32, bitcast=True)
        top_k, low, high = tl.load(own + 3), tl.load(own + 5), tl.load(own + 6)
        index = tl.load(positions + pick).to(tl.int32) + 1 - tl.load(own + 4)
        floor = tl.full([], -float("inf"), tl.float32)
        above = floor
        if (top_k > 0) & (top_k < VOCAB):
            floor = (_kth_largest(row, top_k, VOCAB, BLOCK) - best) / temperature
        budget = tl.full([], 0.0, tl.float32)
        if top_p < 1:
            budget = top_p * _mass(row, best, temperature, floor, above, VOCAB, BLOCK)
        if min_p > 0:
            floor = tl.maximum(floor, tl.log(min_p))
        searching = tl.full([], 1, tl.int32)
        while searching == 1:
            top, where, total = _race(
                row, best, temperature, floor, above, low, high, index, True, VOCAB, BLOCK
            )
            token, score = _winner(top, where, VOCAB)
            above = tl.maximum(above, tl.load(row + token).to(tl.float32))
            searching = tl.full([], 0, tl.int32)
            if top_p < 1:
                likelier = _mass(row, best, temperature, floor, above, VOCAB, BLOCK)
                searching = ((likelier >= budget) & (likelier > 0)).to(tl.int32)

    place = tokens + lane + tl.load(following + pick)
    # One thread swaps, so the draft is read before it is overwritten.
    draft = tl.atomic_xchg(place, token)
    tl.store(result + program, (draft == token).to(tl.int32))
    # Of two candidates that one thread saw, the worse is lost. That is rare, and they are hints.
    share = 1 / total
    for rank in tl.static_range(CANDIDATES):
        if rank:
            top = tl.where(where == token, -1e30, top)
            token, lower = _winner(top, where, VOCAB)
            share = tl.exp(lower - score) / total
        tl.store(result + (1 + rank) * count + program, token)
        tl.store(
            result + (1 + CANDIDATES + rank) * count + program, share.to(tl.int32, bitcast=True)
        )
