"""Attention for a step that is mostly prompts, on Hopper. It has the bits of `paged_attention`.

There the tensor cores wait while a program works out a softmax. This kernel is in Gluon, Triton's
lower-level language, so that it can do as FlashAttention 3 does. One group of warps only copies
keys and values into a ring of buffers. Two more each take half of a tile's queries, and work out a
block's softmax while the tensor cores multiply the block before it. What bounds it is that softmax:
without it, the products run a third faster.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier
from triton.language import constexpr, tensor

from spectre.kernels.cuda.attention.paged import PLACES
from spectre.kernels.cuda.attention.parts import read_part, segment_end, store_sums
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
RING_VALUES = constexpr(96 * 1024)  # the most that fit in shared memory beside the queries
# Triton has renamed it.
_async_load = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)


@gluon.jit
def _job(turn: tensor) -> tensor:
    """Jobs get shorter down the list, so programs take them forwards and backwards in turn."""
    own, programs = gl.program_id(0), gl.num_programs(0)
    return turn * programs + gl.where(turn % 2 == 0, own, programs - 1 - own)


@gluon.jit
def _place(ring: tl.tuple, count: tensor) -> tuple[tensor, tensor]:
    """The slot of the matrix that is copied after so many others, and its barriers' phase."""
    laps = (count.to(gl.uint32) // ring[0].shape[0]).to(gl.int32)
    return count - laps * ring[0].shape[0], laps & 1


@gluon.jit
def _matrix(ring: tl.tuple, count: tensor) -> gl.shared_memory_descriptor:
    return ring[0].index(_place(ring, count)[0])


@gluon.jit
def _wait_for(ring: tl.tuple, count: tensor, wanted: tensor) -> None:
    slot, phase = _place(ring, count)
    mbarrier.wait(ring[1].index(slot), phase, wanted)


@gluon.jit
def _release(ring: tl.tuple, count: tensor) -> None:
    mbarrier.arrive(ring[2].index(_place(ring, count)[0]))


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
    """Fills the ring with each block's keys and then its values. FP8 is widened on the way."""
    BLOCK_N: constexpr = ring[0].shape[1]
    HEAD: constexpr = ring[0].shape[2]
    FP8: constexpr = cache.dtype.element_ty.is_fp8()
    RUN: constexpr = 16 if FP8 else 8  # the values in 16 bytes
    ACROSS: constexpr = HEAD // RUN
    # Each warp takes whole pages.
    LAYOUT: constexpr = gl.BlockedLayout([ACROSS // 2, RUN], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
    BY_PAGE: constexpr = gl.BlockedLayout([1, PAGE], [1, 32], [4, 1], [1, 0])
    page = gl.arange(0, BLOCK_N // PAGE, gl.SliceLayout(1, BY_PAGE))
    n = gl.arange(0, BLOCK_N, gl.SliceLayout(1, LAYOUT))[:, None]
    d = gl.arange(0, HEAD, gl.SliceLayout(0, LAYOUT))[None, :]
    turn, count, jobs = gl.to_tensor(0), 0, gl.load(parts) * KV_HEADS
    while _job(turn) < jobs:
        lane, _, _, begin, end, _, _, _ = read_part(parts, _job(turn) // KV_HEADS)
        table, own = pages + lane * lane_stride + page, cache + _job(turn) % KV_HEADS * HEAD
        # Pages are looked up a block ahead, so that no copy waits for them.
        following = gl.load(table + begin // PAGE, begin + page * PAGE < end, 0)
        for block in range(begin, end, BLOCK_N):
            by_key = following[:, None].broadcast_to(BLOCK_N // PAGE, PAGE).reshape(BLOCK_N)
            by_key = gl.convert_layout(by_key, gl.SliceLayout(1, LAYOUT)).to(gl.int64)[:, None]
            source = own + by_key * (PAGE * SLOT_STRIDE) + ((n & PAGE - 1) * SLOT_STRIDE + d)
            stored, later = n < end - block, block + BLOCK_N
            following = gl.load(table + later // PAGE, later + page * PAGE < end, 0)
            sources = source, source + KV_HEADS * HEAD
            if FP8:
                narrow = gl.load(sources[0], stored, 0.0), gl.load(sources[1], stored, 0.0)
            for which in gl.static_range(2):
                slot, phase = _place(ring, count)
                mbarrier.wait(ring[2].index(slot), phase ^ 1)
                if FP8:
                    _matrix(ring, count).store(narrow[which].to(gl.float16))
                    hopper.fence_async_shared()
                else:
                    _async_load(_matrix(ring, count), sources[which], stored)
                async_copy.mbarrier_arrive(ring[1].index(slot), increment_count=False)
                count += 1
        turn += 1


@gluon.jit
def _masked(
    scores: tensor, block: tensor, places: tl.tuple, tile: tl.tuple, WINDOW: constexpr
) -> tensor:
    """The tokens' places are loaded only when they are needed, to leave the registers free."""
    slots, positions, visibles, strides = places
    first, tokens, seen_by_all, latest = tile
    BLOCK_N: constexpr = scores.shape[1]
    tokens = gl.convert_layout(tokens, gl.SliceLayout(1, scores.type.layout))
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


@triton.constexpr_function
def _rescaling(count: int) -> tuple[str, str]:
    """Assembly, and its constraints, for a thread's mixed values and then their factors.

    A thread has values of two queries: the first two are of one, and the next two of the other.
    """
    factors = range(2 * count, 3 * count)
    test = f"setp.neu.f32 own, ${factors[0]}, 1.0; setp.neu.or.f32 own, ${factors[2]}, 1.0, own;"
    skip = "vote.sync.any.pred any, own, 0xffffffff; @!any bra.uni DONE;"
    products = "".join(f"mul.rn.f32 ${at}, ${at}, ${factor};" for at, factor in enumerate(factors))
    constraints = ["=f"] * count + [str(at) for at in range(count)] + ["f"] * count
    return f"{{.reg .pred own, any; {test} {skip} {products} DONE: }}", ",".join(constraints)


@gluon.jit
def _rescaled(mixed: tensor, rescale: tensor) -> tensor:
    """Peaks seldom rise, so a warp mostly skips this. Gluon cannot branch for one warp alone."""
    COUNT: constexpr = mixed.numel // GROUP_THREADS
    factors = gl.convert_layout(rescale, gl.SliceLayout(1, mixed.type.layout))[:, None]
    return gl.inline_asm_elementwise(
        _rescaling(COUNT)[0], _rescaling(COUNT)[1], [mixed, factors], gl.float32, False, COUNT
    )


@gluon.jit
def _sums_over(
    begin: tensor,
    end: tensor,
    q: gl.shared_memory_descriptor,
    ring: tl.tuple,
    count: tensor,
    places: tl.tuple,
    tile: tl.tuple,
    scale: tensor,
    mixed: tensor,
    WINDOW: constexpr,
    BY_SEGMENTS: constexpr,
) -> tl.tuple:
    """Its first keys are the ring's matrix at `count`, and `mixed` begins as zeros."""
    BLOCK_N: constexpr = ring[0].shape[1]
    BY_MIXED: constexpr = gl.SliceLayout(1, mixed.type.layout)
    WEIGHTS: constexpr = gl.DotOperandLayout(0, mixed.type.layout, 2)
    SCORES: constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    unused = gl.zeros([HALF, BLOCK_N], gl.float32, SCORES)
    total = gl.zeros([HALF], gl.float32, gl.SliceLayout(1, SCORES))
    _wait_for(ring, count, True)
    scores = hopper.warpgroup_mma(q, _matrix(ring, count).permute((1, 0)), unused, use_acc=False)
    _release(ring, count)
    scores = _masked(scores, begin, places, tile, WINDOW)
    wide, rescale, peak, total = weighed(scores, scale, total + NO_PEAK, total, BY_SEGMENTS)
    weights = gl.convert_layout(wide.to(q.dtype), WEIGHTS)
    _wait_for(ring, count + 2, begin + BLOCK_N < end)
    for block in range(begin + BLOCK_N, end, BLOCK_N):
        keys = _matrix(ring, count + 2).permute((1, 0))
        scoring = hopper.warpgroup_mma(q, keys, unused, use_acc=False, is_async=True)
        _wait_for(ring, count + 1, True)
        mixing = hopper.warpgroup_mma(weights, _matrix(ring, count + 1), mixed, is_async=True)
        scores = hopper.warpgroup_mma_wait(1, [scoring])
        _release(ring, count + 2)
        scores = _masked(scores, block, places, tile, WINDOW)
        wide, rescale, peak, total = weighed(scores, scale, peak, total, BY_SEGMENTS)
        # The assembler would wait for the product before the softmax, but moves nothing past this.
        _wait_for(ring, count + 4, block + BLOCK_N < end)
        mixed, weights = hopper.warpgroup_mma_wait(0, [mixing, weights])
        _release(ring, count + 1)
        mixed, count = _rescaled(mixed, rescale), count + 2
        weights = gl.convert_layout(wide.to(q.dtype), WEIGHTS)
    _wait_for(ring, count + 1, True)
    mixed = hopper.warpgroup_mma(weights, _matrix(ring, count + 1), mixed)
    _release(ring, count + 1)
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
    MIXED: constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD, 16])
    zeros = gl.zeros([HALF], gl.float32, gl.SliceLayout(1, MIXED))
    nothing = zeros + NO_PEAK, zeros, gl.zeros([HALF, HEAD], gl.float32, MIXED)
    query = first_query + gl.arange(0, HALF, gl.SliceLayout(1, MIXED))
    d = gl.arange(0, HEAD, gl.SliceLayout(0, MIXED))[None, :]
    q = gl.allocate_shared_memory(ring[0].dtype, [HALF, HEAD], ring[0].layout)
    turn, count, jobs = gl.to_tensor(0), 0, gl.load(parts) * KV_HEADS
    while _job(turn) < jobs:
        _, first, size, begin, end, own_set, sets, place = read_part(parts, _job(turn) // KV_HEADS)
        kv_head, turn = _job(turn) % KV_HEADS, turn + 1
        real, token = query < size * GROUP, first + gl.minimum(query // GROUP, size - 1)
        head, rows = kv_head * GROUP + query % GROUP, place * HEADS + kv_head * size * GROUP
        source = qkv + (token.to(gl.int64) * INPUTS + head * (2 * HEAD if GATED else HEAD))[:, None]
        q.store(gl.load(source + d).to(q.dtype))
        hopper.fence_async_shared()
        seen_by_all = gl.min(gl.load(places[2] + token).to(gl.int32))
        latest = gl.max(gl.load(places[1] + token).to(gl.int32)) if WINDOW else end
        tile, sums = (first, token, seen_by_all, latest), nothing
        while begin < end:
            stop = gl.minimum(segment_end(begin, WINDOW, BLOCK_N), end) if BY_SEGMENTS else end
            own = _sums_over(
                begin, stop, q, ring, count, places, tile, scale, nothing[2], WINDOW, BY_SEGMENTS
            )
            begin, count = stop, count + 2 * gl.cdiv(stop - begin, BLOCK_N)
            sums = merged(sums, own) if BY_SEGMENTS else own
            if (begin == end) & (sets == 0):
                target = out + ((token.to(gl.int64) * HEADS + head) * HEAD)[:, None] + d
                write_result(target, sums, value_scale, source + HEAD + d, real[:, None], GATED)
            elif (begin == end) | (own_set > 0):
                store_sums(room, rows + own_set * size * HEADS + query, d, sums, real, HEAD)
                own_set, sums = own_set + 1, nothing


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
    SLOTS: constexpr = min(RING_VALUES // (BLOCK_N * HEAD), 4 if HEAD > 128 else 8)
    # The buffers, and the barriers that say when each has been filled, and when emptied.
    ring = (
        gl.allocate_shared_memory(KIND, [SLOTS, BLOCK_N, HEAD], gl.NVMMASharedLayout(128, 16, 2)),
        gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout()),
    )
    for slot in gl.static_range(SLOTS):
        mbarrier.init(ring[1].index(slot), GROUP_THREADS)
        mbarrier.init(ring[2].index(slot), 2)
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
        worker_num_regs=[224, 56] if BY_SEGMENTS or HEAD > 128 else [216, 72],
    )  # fmt: skip
