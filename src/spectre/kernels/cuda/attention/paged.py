"""Paged attention for prefill, decoding and verification alike.

A program takes one KV head and one part of a tile's keys at a time. A tile is a few queries of one
row, with all the query heads that share that KV head, so a verification reads its request's KV
once.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from spectre.kernels.cuda.attention.parts import (
    ON_A_GPU,
    merged_sets,
    read_part,
    segment_end,
    store_sums,
    write_queries,
)
from spectre.kernels.cuda.attention.softmax import LOG2_E, merged, no_sums, sees, weighed
from spectre.kernels.cuda.programs.overlap import let_next_start, only_wait

PLACES = ["slots", "positions", "visibles", "strides"]


@triton.jit
def _converted_here(values: tensor) -> tensor:
    """Keeps Triton from putting off a conversion until after it has transposed the values.

    It would transpose FP8 a byte at a time, and add a key's products in another order. This does
    nothing, but Triton cannot see through it.
    """
    if ON_A_GPU and values.dtype.is_fp16():
        values = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [values], tl.float16, False, 2
        )
    return values


@triton.jit
def read_queries(
    qkv: tensor,
    cache: tensor,
    token: tensor,
    head: tensor,
    real: tensor,
    HEAD: constexpr,
    INPUTS: constexpr,
    GATED: constexpr,
    BLOCK_D: constexpr,
) -> tensor:
    d = tl.arange(0, BLOCK_D)[None, :]
    source = qkv + (token.to(tl.int64) * INPUTS + head * (2 * HEAD if GATED else HEAD))[:, None]
    q = tl.load(source + d, real[:, None] & (d < HEAD), 0.0)
    if cache.dtype.element_ty.is_fp8() and q.dtype.is_bf16():
        q = q.to(tl.float16)  # a GPU converts FP8 to this type in one instruction
    return q


@triton.jit
def sums_over(
    begin: tensor,
    end: tensor,
    q: tensor,
    tile: tl.tuple,
    cache: tensor,
    page_table: tensor,
    ancestors: tensor,
    path: tensor,
    earlier: tl.tuple,
    room: tensor,
    sets_at: tl.tuple,
    score_scale: tensor,
    SLOT_STRIDE: constexpr,
    WINDOW: constexpr,
    SOFTCAP: constexpr,
    KV_HEADS: constexpr,
    HEAD: constexpr,
    PAGE: constexpr,
    BLOCK_N: constexpr,
    BY_SEGMENTS: constexpr,
    TWO_LOOPS: constexpr,
) -> tl.tuple:
    """The sums of a part's last segment, or of all if it is its tile's first. Those of the other
    segments are stored, and it also returns how many those are.

    `cache` begins with the KV head's own keys. A first part's segments are merged onto `earlier`.
    With a `path`, the queries are one node's, and it lists where the keys after `seen_by_all` are.
    """
    BLOCK_M: constexpr = q.shape[0]
    BLOCK_D: constexpr = q.shape[1]
    token, slot, position, visible, stride, seen_by_all = tile
    is_first, row, set_rows, real = sets_at
    d, each, stored_sets = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_N), 0
    if ancestors is not None:
        own_bits = tl.load(ancestors + token)[:, None]
    peak, total, mixed = no_sums(BLOCK_M, BLOCK_D)
    boundary = segment_end(begin, WINDOW, BLOCK_N)
    # With TWO_LOOPS, the first takes the whole blocks that every query sees, with no masks.
    middle = begin + tl.maximum(tl.minimum(seen_by_all, end) - begin, 0) // BLOCK_N * BLOCK_N
    for MASKED in tl.static_range(not TWO_LOOPS, 2):
        start = middle if MASKED and TWO_LOOPS else begin
        stop = end if MASKED else middle
        blocks = tl.cdiv(tl.maximum(stop - start, 0), BLOCK_N)
        for step in tl.range(blocks, num_stages=1 if MASKED and TWO_LOOPS else None):
            block = start + step * BLOCK_N
            n, page_at, slot_at = block + each, block // PAGE + each // PAGE, each % PAGE
            stored = n < end if MASKED else tl.full([BLOCK_N], True, tl.int1)
            if MASKED and path is not None:
                depth = n - seen_by_all
                bit = tl.load(path + depth, stored & (depth >= 0), 0).to(tl.int32)
                at = tl.where(depth < 0, n, seen_by_all + bit)
                page_at, slot_at = at // PAGE, at % PAGE
            page = tl.load(page_table + page_at, stored, other=0).to(tl.int64)
            keys = (cache + slot_at * SLOT_STRIDE + page * (PAGE * SLOT_STRIDE))[:, None]
            present = stored[:, None] & (d < HEAD)
            k = tl.load(keys + d, present, other=0.0).to(q.dtype)
            v = tl.load(keys + KV_HEADS * HEAD + d, present, other=0.0).to(q.dtype)
            if cache.dtype.element_ty.is_fp8():
                v = _converted_here(v)
                if BY_SEGMENTS:
                    k = _converted_here(k)
            if BY_SEGMENTS and block == boundary:
                if is_first:
                    earlier = merged(earlier, (peak, total, mixed))
                else:
                    sums = peak, total, mixed
                    store_sums(room, row + stored_sets * set_rows, d, sums, real, BLOCK_D, True)
                    stored_sets += 1
                peak, total, mixed = no_sums(BLOCK_M, BLOCK_D)
                boundary = segment_end(block, WINDOW, BLOCK_N)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if SOFTCAP > 0:  # a tanh, written with a sigmoid, of scores that are not yet scaled
                squashed = 2 * tl.sigmoid(scores * (2 * score_scale / SOFTCAP)) - 1
                scores = squashed * (SOFTCAP / score_scale)
            if MASKED and block + BLOCK_N > seen_by_all:
                if path is not None:
                    seen = stored[None, :]
                elif ancestors is not None:
                    bits = tl.minimum(tl.maximum(n[None, :] - visible[:, None], 0), 63)
                    seen = (n[None, :] < visible[:, None]) | (own_bits >> bits & 1 == 1)
                else:
                    seen = sees(n[None, :], slot, position, visible, stride)
                scores = tl.where(seen, scores, -float("inf"))
            if WINDOW:
                in_window = n[None, :] > position[:, None] - WINDOW
                scores = tl.where(in_window, scores, -float("inf"))
            weights, rescale, peak, total = weighed(
                scores, LOG2_E * score_scale, peak, total, BY_SEGMENTS
            )
            mixed *= rescale[:, None]
            mixed = tl.dot(weights.to(v.dtype), v, mixed, input_precision="ieee")
    last = merged(earlier, (peak, total, mixed)) if BY_SEGMENTS else (peak, total, mixed)
    return last, stored_sets


@triton.jit(do_not_specialize_on_alignment=[*PLACES, "ancestors"])
def paged_attention(
    out: tensor,
    qkv: tensor,
    cache: tensor,
    pages: tensor,
    parts: tensor,
    room: tensor,
    slots: tensor,
    positions: tensor,
    visibles: tensor,
    strides: tensor,
    lane_stride: tensor,
    key_scale: tensor,
    value_scale: tensor,
    SLOT_STRIDE: constexpr,
    WINDOW: constexpr,
    SCORE_SCALE: constexpr,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    HEAD: constexpr,
    INPUTS: constexpr,
    GATED: constexpr,
    PAGE: constexpr,
    BLOCK_N: constexpr,
    BY_SEGMENTS: constexpr,
    ancestors: tensor,
    arrivals: tensor,
    SOFTCAP: constexpr,
    QUERIES: constexpr,
    BLOCK_M: constexpr,
    BLOCK_D: constexpr,
    TWO_LOOPS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """A tile with more than BLOCK_M queries for a KV head is shared by several programs. Only
    the first QUERIES of a block can be real.

    With `arrivals`, the last of a tile's parts to end merges their sums. Without, a kernel of
    `finish.py` must follow.

    Trees come with `ancestors`, as in `Batch`, unless `finish_trees` takes their nodes' keys.
    """
    GROUP: constexpr = HEADS // KV_HEADS
    kv_head, first_query = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS * BLOCK_M
    query, d = first_query + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    let_next_start(OVERLAP)
    for index in range(tl.program_id(1), tl.load(parts), tl.num_programs(1)):
        part = read_part(parts, index)
        lane, first, size, begin, end, first_set, sets, place = part
        real, token = query < size * GROUP, first + tl.minimum(query // GROUP, size - 1)
        slot, visible = tl.load(slots + token).to(tl.int32), tl.load(visibles + token).to(tl.int32)
        position, stride = tl.load(positions + token), tl.load(strides + first).to(tl.int32)
        tile = token, slot, position.to(tl.int32), visible, stride, tl.min(visible)
        head = kv_head * GROUP + query % GROUP
        only_wait(OVERLAP)
        q = read_queries(qkv, cache, token, head, real, HEAD, INPUTS, GATED, BLOCK_D)
        if (begin < end) & (first_query < size * GROUP):
            rows, set_rows = place * HEADS + kv_head * size * GROUP, size * HEADS
            row = rows + first_set * set_rows + query
            sums, stored = sums_over(
                begin, end, q, tile, cache + kv_head * HEAD, pages + lane * lane_stride,
                ancestors, None, no_sums(BLOCK_M, BLOCK_D),
                room, (first_set == 0, row, set_rows, real), SCORE_SCALE * key_scale,
                SLOT_STRIDE, WINDOW, SOFTCAP, KV_HEADS, HEAD, PAGE, BLOCK_N, BY_SEGMENTS, TWO_LOOPS,
            )  # fmt: skip
            if sets == 0:
                write_queries(
                    out, qkv, sums, first, kv_head, query, real, value_scale,
                    HEADS, KV_HEADS, HEAD, INPUTS, GATED,
                )  # fmt: skip
            else:
                store_sums(room, row + stored * set_rows, d, sums, real, BLOCK_D)
            if arrivals is not None and sets > 0:
                tl.debug_barrier()  # every thread's stores must precede their announcement
                counter = arrivals + rows + first_query
                if tl.atomic_add(counter, stored + 1, sem="acq_rel") + stored + 1 == sets:
                    tl.store(counter, 0)
                    few = first_query + tl.arange(0, QUERIES)
                    wanted = few < size * GROUP
                    write_queries(
                        out, qkv,
                        merged_sets(room, part, kv_head, few, wanted, HEADS, KV_HEADS, BLOCK_D),
                        first, kv_head, few, wanted, value_scale,
                        HEADS, KV_HEADS, HEAD, INPUTS, GATED,
                    )  # fmt: skip
