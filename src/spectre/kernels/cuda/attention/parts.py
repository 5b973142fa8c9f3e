"""Cuts a step's attention into parts that fill the GPU evenly, and merges their sums.

For the same bits, a sequence's keys lie in segments at fixed positions. Each segment is summed on
its own, and their sums are merged from left to right. A tile's first part merges its segments as it
goes, and a later part stores the sums of each. So a query's result is the same wherever its tile
was cut. Without BY_SEGMENTS, each part has one set of sums.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from spectre.kernels.cuda.attention.softmax import NO_PEAK, merged, no_sums, write_result

ON_A_GPU = constexpr(not triton.knobs.runtime.interpret)
PART_FIELDS = constexpr(8)  # as `read_part` gives them
TILES_AT_ONCE = constexpr(256)
LENGTHS_TRIED = constexpr(16)
PART_COST = constexpr(384)  # a part takes as long to start and end as so many keys
PARTS_A_WORKER = constexpr(4)  # the most, beside one for each tile


@triton.jit
def segment_of(key: tensor, WINDOW: constexpr, BLOCK: constexpr) -> tensor:
    """Segments have 1, 1, 2, 2, 3, 3, ... blocks, so a long context has many, but not too many.

    A sliding window has about four, wherever it is.
    """
    if WINDOW:
        return key // (max(WINDOW // (4 * BLOCK), 1) * BLOCK)
    else:  # noqa: RET505 - Triton would compile both returns
        return tl.sqrt((key // BLOCK * 4 + 3).to(tl.float32)).to(tl.int32) - 1


@triton.jit
def segment_start(segment: tensor, WINDOW: constexpr, BLOCK: constexpr) -> tensor:
    if WINDOW:
        return segment * (max(WINDOW // (4 * BLOCK), 1) * BLOCK)
    else:  # noqa: RET505
        return (segment + 1) * (segment + 1) // 4 * BLOCK


@triton.jit
def segment_end(key: tensor, WINDOW: constexpr, BLOCK: constexpr) -> tensor:
    return segment_start(segment_of(key, WINDOW, BLOCK) + 1, WINDOW, BLOCK)


@triton.jit
def shared_end(begin: tensor, visible: tensor, WINDOW: constexpr, BLOCK: constexpr) -> tensor:
    """The end of the whole segments that all nodes of a tree see."""
    segment = segment_of(visible.to(tl.int32), WINDOW, BLOCK)
    return tl.maximum(segment_start(segment, WINDOW, BLOCK), begin)


@triton.jit
def _read_tiles(
    fields: tl.tuple, tile: tensor, WINDOW: constexpr, BLOCK: constexpr, SHARED: constexpr
) -> tuple[tensor, tensor, tensor, tensor]:
    """Each one's first token and size, and where its keys begin and end."""
    slots, positions, visibles, firsts, sizes = fields
    size = tl.load(sizes + tile, tile >= 0, 0).to(tl.int32)
    first = tl.load(firsts + tile, size > 0, 0).to(tl.int32)
    last = first + size - 1
    # A draft head's block of masks sees all of itself.
    end = tl.maximum(tl.load(slots + last, size > 0, -1) + 1, tl.load(visibles + last, size > 0, 0))
    begin = tl.zeros_like(size)
    if WINDOW:
        earliest = end
        for token in range(tl.max(size)):
            earliest = tl.minimum(earliest, tl.load(positions + first + token, token < size, end))
        begin = tl.maximum(earliest.to(tl.int32) - WINDOW + 1, 0) // BLOCK * BLOCK
    if SHARED:
        end = shared_end(begin, tl.load(visibles + first, size > 0, 0), WINDOW, BLOCK)
    return first, size, begin, end.to(tl.int32)


@triton.jit
def _write_part(parts: tensor, index: tensor, fields: tl.tuple, wanted: tensor) -> None:
    for field in tl.static_range(PART_FIELDS):
        tl.store(parts + (1 + index) * PART_FIELDS + field, fields[field], wanted)


@triton.jit
def read_part(parts: tensor, index: tensor) -> tuple[tensor, ...]:
    """Its lane, its tile's first token and size, and where its keys begin and end. Then, of the
    tile's stored sets of sums: its own first one, how many there are, and their place in the room.
    """
    at = parts + (1 + index) * PART_FIELDS
    return (
        tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3),
        tl.load(at + 4), tl.load(at + 5), tl.load(at + 6), tl.load(at + 7),
    )  # fmt: skip


@triton.jit
def _cut(
    part: tensor, tile: tl.tuple, WINDOW: constexpr, BLOCK: constexpr, BY_SEGMENTS: constexpr
) -> tensor:
    """Where a part that is not its tile's first begins. Some may be left with no keys."""
    begin, end, count = tile
    at = begin + tl.cdiv(end - begin, BLOCK) * part // tl.maximum(count, 1) * BLOCK
    if BY_SEGMENTS:
        before = segment_start(segment_of(at, WINDOW, BLOCK), WINDOW, BLOCK)
        after = segment_end(at, WINDOW, BLOCK)
        at = tl.where((at - before <= after - at) & (before > begin), before, after)
    return tl.where(part < count, tl.minimum(at, end), end)


@triton.jit
def _sets(
    tile: tl.tuple, WINDOW: constexpr, BLOCK: constexpr, BY_SEGMENTS: constexpr, SHARED: constexpr
) -> tensor:
    """How many sets of sums its parts store. A part that has all the keys needs to store none."""
    begin, end, sets = tile
    if BY_SEGMENTS:
        cut = _cut(1, tile, WINDOW, BLOCK, BY_SEGMENTS)
        last = segment_of(tl.maximum(end - 1, 0), WINDOW, BLOCK)
        sets = tl.where(cut < end, 2 + last - segment_of(cut, WINDOW, BLOCK), 1)
    return tl.where(begin < end if SHARED else sets > 1, sets, 0)


@triton.jit
def _best_length(
    fields: tl.tuple,
    tiles: tensor,
    workers: tensor,
    room: tensor,
    WINDOW: constexpr,
    BLOCK: constexpr,
    BY_SEGMENTS: constexpr,
    SHARED: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """The most keys for a part, how many parts that makes, and how many tiles are in use.

    Workers take parts in waves, and a wave takes as long half empty as full.
    """
    each, keys, used, longest = tl.arange(0, TILES_AT_ONCE), 0, 0, 0
    for done in range(0, tiles, TILES_AT_ONCE):
        _, size, begin, end = _read_tiles(fields, tiles - 1 - done - each, WINDOW, BLOCK, SHARED)
        keys += tl.sum(end - begin)
        used += tl.sum((size > 0).to(tl.int32))
        longest = tl.maximum(longest, tl.max(end - begin))
    # The first length cuts nothing. The others go down from about twice a worker's share.
    tried = tl.arange(0, LENGTHS_TRIED)
    lengths = (keys / workers * tl.exp2(1.3 - tried / 4)).to(tl.int32)
    lengths = tl.minimum(tl.where(tried == 0, longest, lengths), longest)
    lengths = tl.maximum(tl.cdiv(lengths, BLOCK), 1) * BLOCK
    counts, needed = tl.zeros_like(tried), tl.zeros_like(tried)
    for done in range(0, tiles, TILES_AT_ONCE):
        _, size, begin, end = _read_tiles(fields, tiles - 1 - done - each, WINDOW, BLOCK, SHARED)
        count = tl.maximum(tl.cdiv((end - begin)[None, :], lengths[:, None]), size[None, :] > 0)
        sets = _sets((begin[None, :], end[None, :], count), WINDOW, BLOCK, BY_SEGMENTS, SHARED)
        counts += tl.sum(count, axis=1)
        needed += tl.sum(sets * size[None, :], axis=1)
    mean = keys // tl.maximum(counts, 1)
    times = tl.maximum(tl.cdiv(counts, workers) * mean, lengths) + (lengths - mean) // 4
    times += PART_COST * counts // workers
    fits = (counts <= used + PARTS_A_WORKER * workers) & (needed <= room)
    best = tried == tl.argmin(tl.where(fits, times, 1 << 30), 0)
    return tl.sum(tl.where(best, lengths, 0)), tl.sum(tl.where(best, counts, 0)), used


@triton.jit(
    do_not_specialize=["tiles", "workers", "room"],
    do_not_specialize_on_alignment=["lanes", "slots", "positions", "visibles", "firsts", "sizes"],
)
def plan_parts(
    parts: tensor,
    lanes: tensor,
    slots: tensor,
    positions: tensor,
    visibles: tensor,
    firsts: tensor,
    sizes: tensor,
    tiles: tensor,
    workers: tensor,
    room: tensor,
    WINDOW: constexpr,
    BLOCK: constexpr,
    BY_SEGMENTS: constexpr,
    SHARED: constexpr,
) -> None:
    """Lists the parts, after a row that has their count and the index of the first first part.

    Long parts should start first. So tiles' later parts lead the list, and it takes tiles from the
    last, as prompts end a step. There is `room` for so many tokens' sums.
    Every program makes the same plan, and they share the writing of the later parts.
    With SHARED the tiles are of trees, and their parts stop at `shared_end`.
    """
    fields, each = (slots, positions, visibles, firsts, sizes), tl.arange(0, TILES_AT_ONCE)
    length, total, used = _best_length(
        fields, tiles, workers, room, WINDOW, BLOCK, BY_SEGMENTS, SHARED
    )
    tl.store(parts, total)
    tl.store(parts + 1, total - used)
    firsts_at, laters_at, taken = total - used, 0, 0
    for done in range(0, tiles, TILES_AT_ONCE):
        first, size, begin, end = _read_tiles(
            fields, tiles - 1 - done - each, WINDOW, BLOCK, SHARED
        )
        lane, real = tl.load(lanes + first).to(tl.int32), (size > 0).to(tl.int32)
        count = tl.maximum(tl.cdiv(end - begin, length), 1)
        sets = _sets((begin, end, count), WINDOW, BLOCK, BY_SEGMENTS, SHARED)
        stop = _cut(1, (begin, end, count), WINDOW, BLOCK, BY_SEGMENTS)
        second, needed = segment_of(stop, WINDOW, BLOCK), sets * size
        place = taken + tl.cumsum(needed) - needed

        index, is_written = firsts_at + tl.cumsum(real) - 1, real > tl.program_id(0)
        _write_part(parts, index, (lane, first, size, begin, stop, 0, sets, place), is_written)
        index = laters_at + tl.cumsum(count - 1) - count
        for part in range(1 + tl.program_id(0), tl.max(count), tl.num_programs(0)):
            start = _cut(part, (begin, end, count), WINDOW, BLOCK, BY_SEGMENTS)
            stop = _cut(part + 1, (begin, end, count), WINDOW, BLOCK, BY_SEGMENTS)
            own = 1 + segment_of(start, WINDOW, BLOCK) - second if BY_SEGMENTS else part
            _write_part(
                parts,
                index + part,
                (lane, first, size, start, stop, own, sets, place),
                part < count,
            )
        firsts_at += tl.sum(real)
        laters_at += tl.sum(count - 1)
        taken += tl.sum(needed)


@triton.jit
def _store(at: tensor, values: tensor, wanted: tensor, FROM_REGISTERS: constexpr) -> None:
    """`tl.store` first reorders the values in shared memory. Inside attention's loop, that would
    leave no room for a second program on a multiprocessor, so there each thread stores its own.
    """
    if FROM_REGISTERS and ON_A_GPU:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.f32 [$1], $2; }", "=r,l,f,r",
            [at.to(tl.int64), values, wanted.to(tl.int32)], tl.int32, False, 1,
        )  # fmt: skip
    else:
        tl.store(at, values, wanted)


@triton.jit
def store_sums(
    room: tensor,
    row: tensor,
    d: tensor,
    sums: tl.tuple,
    real: tensor,
    BLOCK_D: constexpr,
    FROM_REGISTERS: constexpr = False,
) -> None:
    """A row of the room has the mixed values, the peak, the total, and padding to align them."""
    at = room + row * (BLOCK_D + 4)
    _store(at[:, None] + d, sums[2], real[:, None], FROM_REGISTERS)
    _store(at + BLOCK_D, sums[0], real, FROM_REGISTERS)
    _store(at + BLOCK_D + 1, sums[1], real, FROM_REGISTERS)


@triton.jit
def merged_sets(
    room: tensor,
    part: tl.tuple,
    kv_head: tensor,
    query: tensor,
    real: tensor,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    BLOCK_D: constexpr,
) -> tl.tuple:
    """The sums of some of a tile's queries, over all of its stored sets."""
    BLOCK_M: constexpr = query.shape[0]
    AT_ONCE: constexpr = max(min(12288 // (BLOCK_M * BLOCK_D), 12), 1)  # as the registers allow
    _, _, size, _, _, _, sets, place = part
    d, sums = tl.arange(0, BLOCK_D)[None, :], no_sums(BLOCK_M, BLOCK_D)
    for done in range(0, sets, AT_ONCE):
        for offset in tl.static_range(AT_ONCE):
            own = tl.full([1], done + offset, tl.int32)
            row = (place + own * size) * HEADS + kv_head * size * (HEADS // KV_HEADS) + query
            at, stored = room + row * (BLOCK_D + 4), real & (own < sets)
            peak = tl.load(at + BLOCK_D, stored, NO_PEAK, cache_modifier=".cg")
            total = tl.load(at + BLOCK_D + 1, stored, 0.0, cache_modifier=".cg")
            mixed = tl.load(at[:, None] + d, stored[:, None], 0.0, cache_modifier=".cg")
            sums = merged(sums, (peak, total, mixed))
    return sums


@triton.jit
def write_queries(
    out: tensor,
    qkv: tensor,
    sums: tl.tuple,
    first: tensor,
    kv_head: tensor,
    query: tensor,
    real: tensor,
    value_scale: tensor,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    HEAD: constexpr,
    INPUTS: constexpr,
    GATED: constexpr,
) -> None:
    """Writes the results of some queries of the tile that begins at the token `first`."""
    GROUP: constexpr = HEADS // KV_HEADS
    d = tl.arange(0, sums[2].shape[1])[None, :]
    token, head = (first + query // GROUP).to(tl.int64), kv_head * GROUP + query % GROUP
    gates = qkv + (token * INPUTS + (2 * head + 1) * HEAD)[:, None] + d
    target = out + ((token * HEADS + head) * HEAD)[:, None] + d
    write_result(target, sums, value_scale, gates, real[:, None] & (d < HEAD), GATED)
