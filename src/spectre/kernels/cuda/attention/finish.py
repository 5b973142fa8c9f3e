"""Finishes the queries whose sums were stored in sets. A program takes only a few of a tile's."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from spectre.kernels.cuda.attention.paged import PLACES, read_queries, sums_over
from spectre.kernels.cuda.attention.parts import merged_sets, read_part, shared_end, write_queries
from spectre.kernels.cuda.programs.overlap import let_next_start, only_wait


@triton.jit
def finish_tiles(
    out: tensor,
    qkv: tensor,
    parts: tensor,
    room: tensor,
    value_scale: tensor,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    HEAD: constexpr,
    INPUTS: constexpr,
    GATED: constexpr,
    BLOCK_M: constexpr,
    BLOCK_D: constexpr,
    OVERLAP: constexpr,
) -> None:
    kv_head, first_query = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS * BLOCK_M
    query = first_query + tl.arange(0, BLOCK_M)
    total, firsts_at = tl.load(parts), tl.load(parts + 1)
    let_next_start(OVERLAP)
    # If the first parts lead the list, no tile was cut.
    for index in range(firsts_at + tl.program_id(1), total * (firsts_at > 0), tl.num_programs(1)):
        part = read_part(parts, index)
        _, first, size, _, _, _, sets, _ = part
        if (sets > 0) & (first_query < size * HEADS // KV_HEADS):
            real = query < size * HEADS // KV_HEADS
            only_wait(OVERLAP)
            sums = merged_sets(room, part, kv_head, query, real, HEADS, KV_HEADS, BLOCK_D)
            write_queries(
                out, qkv, sums, first, kv_head, query, real, value_scale,
                HEADS, KV_HEADS, HEAD, INPUTS, GATED,
            )  # fmt: skip
    only_wait(OVERLAP)  # the next kernel waits for this one alone


@triton.jit(do_not_specialize_on_alignment=PLACES)
def finish_trees(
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
    paths: tensor,
    SOFTCAP: constexpr,
    BLOCK_M: constexpr,
    BLOCK_D: constexpr,
    OVERLAP: constexpr,
) -> None:
    """For the same bits, a node takes its ancestors' keys in the places that a chain would have
    them in. So a tile's parts stop at `shared_end`, and here each node goes on alone from there.

    `paths` list each node's ancestors in order.
    """
    GROUP: constexpr = HEADS // KV_HEADS
    BLOCKS: constexpr = (GROUP + BLOCK_M - 1) // BLOCK_M  # of one node's queries
    kv_head, block = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    node, in_group = block // BLOCKS, block % BLOCKS * BLOCK_M + tl.arange(0, BLOCK_M)
    query, real = node * GROUP + in_group, in_group < GROUP
    let_next_start(OVERLAP)
    for index in range(tl.load(parts + 1) + tl.program_id(1), tl.load(parts), tl.num_programs(1)):
        part = read_part(parts, index)
        lane, first, size, begin, _, _, _, _ = part
        if node < size:
            token = tl.zeros_like(query) + first + node
            position = tl.load(positions + first + node).to(tl.int32)
            visible = tl.load(visibles + first + node).to(tl.int32)
            begin = shared_end(begin, tl.load(visibles + first), WINDOW, BLOCK_N)
            only_wait(OVERLAP)
            q = read_queries(
                qkv, cache, token, kv_head * GROUP + in_group, real, HEAD, INPUTS, GATED, BLOCK_D
            )
            tile = token, None, tl.zeros_like(query) + position, None, None, visible
            sums, _ = sums_over(
                begin, position + 1, q, tile, cache + kv_head * HEAD, pages + lane * lane_stride,
                None, paths + (first + node) * 64,
                merged_sets(room, part, kv_head, query, real, HEADS, KV_HEADS, BLOCK_D),
                room, (True, query, 0, real), SCORE_SCALE * key_scale,
                SLOT_STRIDE, WINDOW, SOFTCAP, KV_HEADS, HEAD, PAGE, BLOCK_N, BY_SEGMENTS, False,
            )  # fmt: skip
            write_queries(
                out, qkv, sums, first, kv_head, query, real, value_scale,
                HEADS, KV_HEADS, HEAD, INPUTS, GATED,
            )  # fmt: skip
    only_wait(OVERLAP)  # the next kernel waits for this one alone
