"""Attention for a step that is mostly prompts, on Hopper. It has the bits of `paged_attention`.

There the tensor cores wait while a program works out a softmax. This kernel is in Gluon, Triton's
lower-level language, so that it can do as FlashAttention 3 does. One group of warps only copies
keys and values into a ring of buffers. Two more each take half of a tile's queries. In one stage,
such a group works out a block's softmax, while the tensor cores score the next block's keys and mix
the last block's values. So a part has two more stages than blocks.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier
from triton.language import constexpr, tensor

from spectre.kernels.cuda.attention.paged import PLACES
from spectre.kernels.cuda.attention.parts import finish_queries, read_part, segment_end, store_sums
from spectre.kernels.cuda.attention.softmax import (
    LOG2_E,
    NO_PEAK,
    merged,
    sees,
    weighed,
    write_result,
)

HALF = constexpr(64)  # of a tile's queries, which is what one group of warps multiplies
GROUP_THREADS = constexpr(128)
# Triton has renamed it.
_async_load = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)


@gluon.jit
def _job(turn: tensor) -> tensor:
    """Jobs get shorter down the list, so programs take them forwards and backwards in turn."""
    own, programs = gl.program_id(0), gl.num_programs(0)
    return turn * programs + gl.where(turn % 2 == 0, own, programs - 1 - own)


@gluon.jit
def _buffers(ring: tl.tuple, stage: tensor) -> tl.tuple:
    """For its keys and its values. Stages are counted through all of a program's jobs."""
    slot = stage & ring[0].shape[0] - 1
    return ring[0].index(slot), ring[1].index(slot)


@gluon.jit
def _wait_for(ring: tl.tuple, stage: tensor) -> None:
    SLOTS: constexpr = ring[0].shape[0]
    mbarrier.wait(ring[2].index(stage & SLOTS - 1), stage // SLOTS & 1)


@gluon.jit
def _release(ring: tl.tuple, stage: tensor) -> None:
    mbarrier.arrive(ring[3].index(stage & ring[0].shape[0] - 1))


@gluon.jit
def _block_at(cache: tensor, pages: tensor, offsets: tensor, PAGE_STRIDE: constexpr) -> tensor:
    """Pointers to a block's values, from its pages and each value's offset in its page."""
    KEYS: constexpr = offsets.shape[0]
    by_key = pages[:, None].broadcast_to(pages.shape[0], KEYS // pages.shape[0]).reshape(KEYS)
    by_key = gl.convert_layout(by_key, gl.SliceLayout(1, offsets.type.layout))
    return cache + by_key.to(gl.int64)[:, None] * PAGE_STRIDE + offsets


@gluon.jit
def _copy(
    ring: tl.tuple,
    cache: tensor,
    pages: tensor,
    parts: tensor,
    lane_stride: tensor,
    SLOT_STRIDE: constexpr,
    KV_HEADS: constexpr,
    PAGE: constexpr,
) -> None:
    """Fills the ring. What is outside a part becomes zeros, and FP8 is widened on the way."""
    SLOTS: constexpr = ring[0].shape[0]
    BLOCK_N: constexpr = ring[0].shape[1]
    HEAD: constexpr = ring[0].shape[2]
    FP8: constexpr = cache.dtype.element_ty.is_fp8()
    RUN: constexpr = 16 if FP8 else 8  # the values in 16 bytes
    ACROSS: constexpr = HEAD // RUN
    # Each warp takes a page of the block.
    LAYOUT: constexpr = gl.BlockedLayout([ACROSS // 2, RUN], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
    BY_PAGE: constexpr = gl.BlockedLayout([1, PAGE], [1, 32], [4, 1], [1, 0])
    page = gl.arange(0, BLOCK_N // PAGE, gl.SliceLayout(1, BY_PAGE))
    n = gl.arange(0, BLOCK_N, gl.SliceLayout(1, LAYOUT))[:, None]
    d = gl.arange(0, HEAD, gl.SliceLayout(0, LAYOUT))[None, :]
    offsets = (n & PAGE - 1) * SLOT_STRIDE + d
    turn, stage, jobs = gl.to_tensor(0), 0, gl.load(parts) * KV_HEADS
    while _job(turn) < jobs:
        lane, _, _, begin, end, _, _, _ = read_part(parts, _job(turn) // KV_HEADS)
        table, own = pages + lane * lane_stride + page, cache + _job(turn) % KV_HEADS * HEAD
        # Pages are looked up a block ahead, so that no copy waits for them.
        current = gl.load(table + begin // PAGE, begin + page * PAGE < end, 0)
        previous, before_that = current, current
        for block in range(begin, gl.where(begin < end, end + 2 * BLOCK_N, end), BLOCK_N):
            sources = (
                _block_at(own, current, offsets, PAGE * SLOT_STRIDE),
                _block_at(own + KV_HEADS * HEAD, before_that, offsets, PAGE * SLOT_STRIDE),
            )
            mixed_from, later = block - 2 * BLOCK_N, block + BLOCK_N
            stored = n < end - block, n < gl.where(mixed_from < begin, 0, end - mixed_from)
            before_that, previous = previous, current
            current = gl.load(table + later // PAGE, later + page * PAGE < end, 0)
            if FP8:
                narrow = gl.load(sources[0], stored[0], 0.0), gl.load(sources[1], stored[1], 0.0)
            mbarrier.wait(ring[3].index(stage & SLOTS - 1), stage // SLOTS & 1 ^ 1)
            for which in gl.static_range(2):
                if FP8:
                    _buffers(ring, stage)[which].store(narrow[which].to(gl.float16))
                    hopper.fence_async_shared()
                else:
                    _async_load(_buffers(ring, stage)[which], sources[which], stored[which])
            async_copy.mbarrier_arrive(ring[2].index(stage & SLOTS - 1), increment_count=False)
            stage += 1
        turn += 1


@gluon.jit
def _masked(
    scores: tensor, block: tensor, places: tl.tuple, tile: tl.tuple, WINDOW: constexpr
) -> tensor:
    """The tokens' places are loaded only when they are needed, to leave the registers free."""
    slots, positions, visibles, strides = places
    first, tokens, seen_by_all, latest = tile
    BLOCK_N: constexpr = scores.shape[1]
    keys = block + gl.arange(0, BLOCK_N, gl.SliceLayout(0, scores.type.layout))[None, :]
    if block + BLOCK_N > seen_by_all:
        seen = sees(
            keys, gl.load(slots + tokens).to(gl.int32), gl.load(positions + tokens).to(gl.int32),
            gl.load(visibles + tokens).to(gl.int32), gl.load(strides + first).to(gl.int32),
        )  # fmt: skip
        scores = gl.where(seen, scores, -float("inf"))
    if WINDOW and block <= latest - WINDOW:
        position = gl.load(positions + tokens).to(gl.int32)
        scores = gl.where(keys > position[:, None] - WINDOW, scores, -float("inf"))
    return scores


@gluon.jit
def _as_sums(peak: tensor, total: tensor, mixed: tensor) -> tl.tuple:
    BY_MIXED: constexpr = gl.SliceLayout(1, mixed.type.layout)
    return gl.convert_layout(peak, BY_MIXED), gl.convert_layout(total, BY_MIXED), mixed


@gluon.jit
def _attend(
    first_query: tensor,
    ring: tl.tuple,
    tensors: tl.tuple,
    places: tl.tuple,
    scale: tensor,
    value_scale: tensor,
    WINDOW: constexpr,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    INPUTS: constexpr,
    GATED: constexpr,
    BY_SEGMENTS: constexpr,
) -> None:
    out, qkv, parts, room = tensors
    BLOCK_N: constexpr = ring[0].shape[1]
    HEAD: constexpr = ring[0].shape[2]
    GROUP: constexpr = HEADS // KV_HEADS
    KIND: constexpr = ring[0].dtype
    SCORES: constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    MIXED: constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD, 16])
    BY_SCORES: constexpr = gl.SliceLayout(1, SCORES)
    BY_MIXED: constexpr = gl.SliceLayout(1, MIXED)
    WEIGHTS: constexpr = gl.DotOperandLayout(0, MIXED, 2)
    no_scores = gl.zeros([HALF, BLOCK_N], gl.float32, SCORES)
    zeros = gl.zeros([HALF], gl.float32, BY_MIXED)
    nothing = zeros + NO_PEAK, zeros, gl.zeros([HALF, HEAD], gl.float32, MIXED)
    query = first_query + gl.arange(0, HALF, BY_MIXED)
    d = gl.arange(0, HEAD, gl.SliceLayout(0, MIXED))[None, :]
    # Shared memory is too slow to supply the queries too, but wide ones would fill the registers.
    if HEAD > 128:
        q = gl.allocate_shared_memory(KIND, [HALF, HEAD], ring[0].layout)
    turn, stage, jobs = gl.to_tensor(0), 0, gl.load(parts) * KV_HEADS
    while _job(turn) < jobs:
        _, first, size, begin, end, own_set, sets, place = read_part(parts, _job(turn) // KV_HEADS)
        kv_head, turn = _job(turn) % KV_HEADS, turn + 1
        if begin < end:
            real, token = query < size * GROUP, first + gl.minimum(query // GROUP, size - 1)
            head, rows = kv_head * GROUP + query % GROUP, place * HEADS + kv_head * size * GROUP
            source = (
                qkv + (token.to(gl.int64) * INPUTS + head * (2 if GATED else 1) * HEAD)[:, None]
            )
            if HEAD > 128:
                q.store(gl.load(source + d).to(KIND))
                hopper.fence_async_shared()
            else:
                q = gl.convert_layout(
                    gl.load(source + d).to(KIND), gl.DotOperandLayout(0, SCORES, 2)
                )
            seen_by_all = gl.min(gl.load(places[2] + token).to(gl.int32))
            latest = gl.max(gl.load(places[1] + token).to(gl.int32)) if WINDOW else end
            tile = first, gl.convert_layout(token, BY_SCORES), seen_by_all, latest

            earlier, mixed, boundary = nothing, nothing[2], segment_end(begin, WINDOW, BLOCK_N)
            total = gl.zeros([HALF], gl.float32, BY_SCORES)
            peak, weights = total + NO_PEAK, gl.zeros([HALF, BLOCK_N], KIND, WEIGHTS)
            _wait_for(ring, stage)
            keys = _buffers(ring, stage)[0].permute((1, 0))
            scores = hopper.warpgroup_mma(q, keys, no_scores, use_acc=False)
            _release(ring, stage)
            stage += 1
            _wait_for(ring, stage)
            for block in range(begin, end, BLOCK_N):
                buffers = _buffers(ring, stage)
                keys = buffers[0].permute((1, 0))
                scoring = hopper.warpgroup_mma(q, keys, no_scores, use_acc=False, is_async=True)
                mixing = hopper.warpgroup_mma(weights, buffers[1], mixed, is_async=True)
                last_peak, last_total = peak, total
                if BY_SEGMENTS and block == boundary:
                    peak, total = gl.full_like(peak, NO_PEAK), gl.zeros_like(total)
                scores = _masked(scores, block, places, tile, WINDOW)
                wide, rescale, peak, total = weighed(scores, scale, peak, total)
                # The assembler would wait for the products first, but moves nothing past this.
                _wait_for(ring, stage + 1)
                scores, mixed, weights = hopper.warpgroup_mma_wait(0, [scoring, mixing, weights])
                _release(ring, stage)
                if BY_SEGMENTS and block == boundary:
                    sums = _as_sums(last_peak, last_total, mixed)
                    if own_set == 0:
                        earlier = merged(earlier, sums)
                    else:
                        store_sums(room, rows + own_set * size * HEADS + query, d, sums, real, HEAD)
                        own_set += 1
                    # The values that were mixed so far are now multiplied by zero.
                    rescale, boundary = gl.zeros_like(rescale), segment_end(block, WINDOW, BLOCK_N)
                mixed *= gl.convert_layout(rescale, BY_MIXED)[:, None]
                weights, stage = gl.convert_layout(wide.to(KIND), WEIGHTS), stage + 1
            mixed = hopper.warpgroup_mma(weights, _buffers(ring, stage)[1], mixed)
            _release(ring, stage)
            stage += 1

            sums = _as_sums(peak, total, mixed)
            sums = merged(earlier, sums) if BY_SEGMENTS else sums
            if sets == 1:
                target = out + ((token.to(gl.int64) * HEADS + head) * HEAD)[:, None] + d
                write_result(target, sums, value_scale, source + HEAD + d, real[:, None], GATED)
            else:
                store_sums(room, rows + own_set * size * HEADS + query, d, sums, real, HEAD)


@gluon.jit(do_not_specialize_on_alignment=PLACES)
def prompt_attention(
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
) -> None:
    """There is a program for each multiprocessor. `finish_tiles` must follow it."""
    FP8: constexpr = cache.dtype.element_ty.is_fp8()
    KIND: constexpr = gl.float16 if FP8 else cache.dtype.element_ty
    SLOTS: constexpr = 2 if HEAD > 128 else 4
    # Buffers for keys and for values, and barriers that say when they are filled, and emptied.
    ring = (
        gl.allocate_shared_memory(KIND, [SLOTS, BLOCK_N, HEAD], gl.NVMMASharedLayout(128, 16, 2)),
        gl.allocate_shared_memory(KIND, [SLOTS, BLOCK_N, HEAD], gl.NVMMASharedLayout(128, 16, 2)),
        gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout()),
    )
    for slot in gl.static_range(SLOTS):
        mbarrier.init(ring[2].index(slot), GROUP_THREADS)
        mbarrier.init(ring[3].index(slot), 2)
    tensors, places = (out, qkv, parts, room), (slots, positions, visibles, strides)
    scale = LOG2_E * (SCORE_SCALE * key_scale)
    gl.warp_specialize(
        [
            (_attend, (
                gl.to_tensor(0), ring, tensors, places, scale, value_scale,
                WINDOW, HEADS, KV_HEADS, INPUTS, GATED, BY_SEGMENTS,
            )),
            (_attend, (
                gl.to_tensor(HALF), ring, tensors, places, scale, value_scale,
                WINDOW, HEADS, KV_HEADS, INPUTS, GATED, BY_SEGMENTS,
            )),
            (_copy, (ring, cache, pages, parts, lane_stride, SLOT_STRIDE, KV_HEADS, PAGE)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[216, 72] if FP8 else [224, 56],
    )  # fmt: skip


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
) -> None:
    """Merges the sums of the tiles that have several sets."""
    kv_head, first_query = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS * BLOCK_M
    firsts_at = tl.load(parts + 1)
    if firsts_at == 0:
        return
    for index in range(firsts_at + tl.program_id(1), tl.load(parts), tl.num_programs(1)):
        part = read_part(parts, index)
        _, _, size, _, _, _, sets, _ = part
        if (sets > 1) & (first_query < size * HEADS // KV_HEADS):
            finish_queries(
                (out, qkv, room), part, kv_head, first_query, value_scale,
                HEADS, KV_HEADS, HEAD, INPUTS, GATED, BLOCK_M, HEAD,
            )  # fmt: skip
