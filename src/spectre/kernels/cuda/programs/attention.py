"""Paged attention for prefill, decoding and verification alike.

A program takes one KV head and one tile: a few queries of one row, with all the query heads
that share that KV head. So a verification reads its request's KV once. When there are too few
tiles to fill the GPU, each tile's KV is split, and the last part to finish merges them.
"""

import math

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from spectre.kernels.cuda.programs.overlap import wait_for_previous

LOG2_E = constexpr(math.log2(math.e))
_ON_A_GPU = constexpr(not triton.knobs.runtime.interpret)
_METADATA = ["lanes", "slots", "positions", "visibles", "strides", "ancestors"]
_METADATA += ["firsts", "sizes", "split_count"]


@triton.jit
def _write(target: tensor, mixed: tensor, gates: tensor, inside: tensor, GATED: constexpr) -> None:
    if GATED:
        mixed *= tl.sigmoid(tl.load(gates, inside, 0.0).to(tl.float32))
    tl.store(target, mixed, inside)


@triton.jit
def _converted_here(values: tensor) -> tensor:
    """Keeps Triton from putting off a conversion until after it has transposed the values.

    It would transpose FP8 a byte at a time. This does nothing, but Triton cannot see through it.
    """
    if _ON_A_GPU and values.dtype.is_fp16():
        values = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [values], tl.float16, False, 2
        )
    return values


@triton.jit
def merged(
    peak: tensor,
    total: tensor,
    mixed: tensor,
    part_peak: tensor,
    part_total: tensor,
    part_mixed: tensor,
) -> tuple[tensor, tensor, tensor]:
    """The sums of a softmax over two sets of keys. Each set's are scaled by its own peak."""
    new_peak = tl.maximum(peak, part_peak)
    rescale, part_rescale = tl.exp2(peak - new_peak), tl.exp2(part_peak - new_peak)
    total = total * rescale + part_total * part_rescale
    return new_peak, total, mixed * rescale[:, None] + part_mixed * part_rescale[:, None]


@triton.jit(do_not_specialize=["max_tiles"], do_not_specialize_on_alignment=_METADATA)
def paged_attention(
    out: tensor,
    qkv: tensor,
    cache: tensor,
    pages: tensor,
    lanes: tensor,
    slots: tensor,
    positions: tensor,
    visibles: tensor,
    strides: tensor,
    ancestors: tensor,
    firsts: tensor,
    sizes: tensor,
    split_count: tensor,
    partial: tensor,
    partial_sums: tensor,
    arrivals: tensor,
    far_keys: tensor,
    far_peaks: tensor,
    lane_stride: tensor,
    max_tiles: tensor,
    key_scale: tensor,
    value_scale: tensor,
    SLOT_STRIDE: constexpr,
    WINDOW: constexpr,
    SCORE_SCALE: constexpr,
    SOFTCAP: constexpr,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    HEAD: constexpr,
    INPUTS: constexpr,
    GATED: constexpr,
    PAGE: constexpr,
    SHARES: constexpr,
    BLOCK_M: constexpr,
    BLOCK_N: constexpr,
    BLOCK_D: constexpr,
    TWO_LOOPS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """A tile with more than BLOCK_M queries for a KV head is taken by SHARES programs.

    `ancestors` is None unless the rows are trees. `far_keys` is None unless a library has taken
    some tokens' first keys: then it says how many, and `out` has the result for those keys.
    """
    GROUP: constexpr = HEADS // KV_HEADS
    TEAMS: constexpr = KV_HEADS * SHARES
    FP8: constexpr = cache.dtype.element_ty.is_fp8()
    score_scale = SCORE_SCALE * key_scale if FP8 else SCORE_SCALE
    scale = LOG2_E * score_scale  # the softmax below uses exp2
    # A prompt's last tiles are its longest, so they start first.
    team, part = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    splits = tl.load(split_count).to(tl.int32)
    tile = part // splits
    size = tl.load(sizes + tile, tile < max_tiles, other=0).to(tl.int32)
    kv_head, first_query = team // SHARES, team % SHARES * BLOCK_M
    if first_query >= size * GROUP:
        return
    first = tl.load(firsts + tile)

    m, d = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    query = first_query + m
    real = query < size * GROUP
    token, head = first + query // GROUP, kv_head * GROUP + query % GROUP
    inside = real[:, None] & (d < HEAD)
    slot = tl.load(slots + token, real, other=0).to(tl.int32)
    visible = tl.load(visibles + token, real, other=0).to(tl.int32)
    # Unused rows get a far position, so that they do not move the start of a sliding window.
    position = tl.load(positions + token, real, other=1 << 20).to(tl.int32)
    stride = tl.load(strides + first).to(tl.int32)
    # A branch's token also sees every `stride`-th key behind it, as far back as `reach`.
    reach = tl.where(stride > 0, (position - visible) * stride, -1)
    inverse = tl.cdiv(1 << 16, tl.maximum(stride, 1))
    page_table = pages + tl.load(lanes + first) * lane_stride
    length = tl.load(slots + first + size - 1).to(tl.int32) + 1
    length = tl.maximum(length, tl.max(visible))  # a block of masks sees all of itself
    if ancestors is not None:
        own_bits = tl.load(ancestors + token, real, other=0)[:, None]
    seen_by_all = tl.min(tl.where(real, visible, length))
    begin = 0
    if WINDOW:
        oldest = position - WINDOW + 1
        begin = tl.maximum(tl.min(oldest), 0) // BLOCK_N * BLOCK_N
    if far_keys is not None:
        begin = tl.load(far_keys + first)
        has_far_sums = begin > 0 and part % splits == 0
    span = tl.cdiv(tl.cdiv(length - begin, splits), BLOCK_N) * BLOCK_N
    begin += part % splits * span
    end = tl.minimum(begin + span, length)
    wait_for_previous(OVERLAP)
    source = qkv + (token * INPUTS + head * (2 * HEAD if GATED else HEAD))[:, None] + d
    q = tl.load(source, inside, 0.0)
    if FP8 and q.dtype.is_bf16():
        q = q.to(tl.float16)  # a GPU converts FP8 to this type in one instruction

    # The softmax is taken a block at a time: `peak` is the highest score so far, and the sums are
    # scaled down whenever it rises. It starts finite, so that a block that a query cannot see at
    # all gives zeros and not NaN.
    peak = tl.full([BLOCK_M], -1e30, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    mixed = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    # With TWO_LOOPS, the first takes the whole blocks that every query sees, which need no masks.
    middle = begin + tl.maximum(tl.minimum(seen_by_all, end) - begin, 0) // BLOCK_N * BLOCK_N
    for MASKED in tl.static_range(not TWO_LOOPS, 2):
        start = middle if MASKED and TWO_LOOPS else begin
        stop = end if MASKED else middle
        for block in tl.range(start, stop, BLOCK_N, num_stages=1 if MASKED and TWO_LOOPS else None):
            n = block + tl.arange(0, BLOCK_N)
            stored = n < end if MASKED else tl.full([BLOCK_N], True, tl.int1)
            page = tl.load(page_table + n // PAGE, stored, other=0).to(tl.int64)
            place = cache + ((page * PAGE + n % PAGE) * SLOT_STRIDE + kv_head * HEAD)[:, None] + d
            present = stored[:, None] & (d < HEAD)
            k = tl.load(place, present, other=0.0).to(q.dtype)
            v = tl.load(place + KV_HEADS * HEAD, present, other=0.0).to(q.dtype)
            if FP8:
                v = _converted_here(v)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if SOFTCAP > 0:  # a tanh, written with a sigmoid, of scores that are not yet scaled
                squashed = 2 * tl.sigmoid(scores * (2 * score_scale / SOFTCAP)) - 1
                scores = squashed * (SOFTCAP / score_scale)
            if MASKED and block + BLOCK_N > seen_by_all:
                if ancestors is not None:
                    bit = tl.minimum(tl.maximum(n[None, :] - visible[:, None], 0), 63)
                    in_own_branch = own_bits >> bit & 1 == 1
                else:
                    back = slot[:, None] - n[None, :]
                    within_reach = (back >= 0) & (back <= reach[:, None])
                    # This is `back % stride == 0` in 16-bit fixed point, as a division is slow.
                    in_own_branch = within_reach & (back * inverse & 0xFFFF < inverse)
                seen = (n[None, :] < visible[:, None]) | in_own_branch
                scores = tl.where(seen, scores, -float("inf"))
            if WINDOW:
                scores = tl.where(n[None, :] >= oldest[:, None], scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
            weights, rescale = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * rescale + tl.sum(weights, axis=1)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * rescale[:, None], input_precision="ieee")
    if FP8:
        mixed *= value_scale

    target = out + ((token * HEADS + head) * HEAD)[:, None] + d
    if far_keys is not None and has_far_sums:
        far_peak = tl.load(far_peaks + token * HEADS + head, real, 0.0)
        far_mixed = tl.load(target, inside, 0.0).to(tl.float32)
        peak, total, mixed = merged(peak, total, mixed, far_peak, 1.0, far_mixed)
    if splits == 1:
        _write(target, mixed / tl.maximum(total, 1e-30)[:, None], source + HEAD, inside, GATED)
        return
    own = (part * TEAMS + team) * BLOCK_M + m
    tl.store(partial + own[:, None] * BLOCK_D + d, mixed, inside)
    tl.store(partial_sums + 2 * own, peak, real)
    tl.store(partial_sums + 2 * own + 1, total, real)
    tl.debug_barrier()  # every thread's stores must precede the arrival that announces them
    counter = arrivals + tile * TEAMS + team
    if tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1:
        tl.store(counter, 0)
        # The parts are merged in a fixed order, so the result is the same whichever came last.
        peak = tl.full([BLOCK_M], -1e30, tl.float32)
        total = tl.zeros([BLOCK_M], tl.float32)
        mixed = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
        for other in tl.range(tile * splits, (tile + 1) * splits, loop_unroll_factor=4):
            at = (other * TEAMS + team) * BLOCK_M + m
            part_peak = tl.load(partial_sums + 2 * at, real, 0.0, cache_modifier=".cg")
            part_total = tl.load(partial_sums + 2 * at + 1, real, 1.0, cache_modifier=".cg")
            part_mixed = tl.load(
                partial + at[:, None] * BLOCK_D + d, inside, 0.0, cache_modifier=".cg"
            )
            peak, total, mixed = merged(peak, total, mixed, part_peak, part_total, part_mixed)
        _write(target, mixed / total[:, None], source + HEAD, inside, GATED)
