"""The gated delta net, for prefill, decoding, verification and a drafter's branches alike.

`reference/delta.py` gives the arithmetic, and `layout.States` what is kept between steps. Only
the last of the three kernels writes to the rings, so the others read them as they were. Their
`ancestors` are None unless the rows are trees.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from spectre.kernels.cuda.programs.overlap import wait_for_previous

METADATA = ["lanes", "slots", "positions", "visibles", "strides", "ancestors"]
METADATA += ["rows", "firsts", "sizes", "foldeds", "fold_tos", "row_count"]
# Tokens of a ring that are read at a time: the fewest that `tl.dot` takes.
RING_BLOCK = constexpr(16)


@triton.jit(do_not_specialize_on_alignment=METADATA)
def convolve(
    mixed: tensor,
    gates: tensor,
    inputs: tensor,
    rates: tensor,
    ring_inputs: tensor,
    taps: tensor,
    decay_rate: tensor,
    decay_bias: tensor,
    lanes: tensor,
    slots: tensor,
    positions: tensor,
    visibles: tensor,
    strides: tensor,
    ancestors: tensor,
    rows: tensor,
    firsts: tensor,
    INPUT_STRIDE: constexpr,
    RATE_STRIDE: constexpr,
    LANE_STRIDE: constexpr,
    RECENT: constexpr,
    TAPS: constexpr,
    KEY_HEADS: constexpr,
    HEADS: constexpr,
    KEY: constexpr,
    VALUE: constexpr,
    BLOCK_HEADS: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Gives a token its queries, keys and values, and in `gates` its strengths and decays."""
    WIDTH: constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + token)
    start = tl.load(slots + tl.load(firsts + tl.maximum(row, 0)))
    slot, position = tl.load(slots + token), tl.load(positions + token)
    stride, visible = tl.load(strides + token), tl.load(visibles + token)
    if ancestors is not None:
        # The slots of a node's ancestors, by how far back in its text each is.
        bit = tl.arange(0, 64)
        seen = (tl.load(ancestors + token) >> bit & 1).to(tl.int32)
        backs = tl.where(seen == 1, tl.sum(seen) - tl.cumsum(seen, 0), -1)
    ring = ring_inputs + tl.load(lanes + token) * LANE_STRIDE
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK // KEY)[:, None] * KEY
    at += tl.arange(0, KEY)[None, :]
    wait_for_previous(OVERLAP)
    if row < 0:
        return
    total = tl.zeros([BLOCK // KEY, KEY], tl.float32)
    for back in tl.static_range(TAPS):
        in_own_branch = slot - back * stride
        if ancestors is not None:
            in_own_branch = visible + tl.sum(tl.where(backs == back, bit, 0))
        source = tl.where(back <= position - visible, in_own_branch, position - back)
        in_ring, in_row = (source >= 0) & (source < start), source >= start
        earlier = tl.load(
            ring + source % RECENT * WIDTH + at, at < tl.where(in_ring, WIDTH, 0), 0.0
        )
        place = inputs + (token + source - slot) * INPUT_STRIDE + at
        value = earlier + tl.load(place, at < tl.where(in_row, WIDTH, 0), 0.0)
        total += value * tl.load(taps + (TAPS - 1 - back) * WIDTH + at, at < WIDTH, 0.0)
    total *= tl.sigmoid(total)
    unit = total * tl.rsqrt(tl.sum(total * total, axis=1) + 1e-6)[:, None]
    tl.store(
        mixed + token * WIDTH + at, tl.where(at < 2 * KEY_HEADS * KEY, unit, total), at < WIDTH
    )

    if tl.program_id(1) == 0:
        head = tl.arange(0, BLOCK_HEADS)
        own, real = rates + token * RATE_STRIDE + head, head < HEADS
        strength = tl.sigmoid(tl.load(own, real).to(tl.float32))
        x = tl.load(own + HEADS, real).to(tl.float32) + tl.load(decay_bias + head, real)
        # Far below zero, 1 + exp(x) would round away the digits that a slow decay consists of.
        softplus = tl.where(x < -8, tl.exp(x), tl.maximum(x, 0) + tl.log(1 + tl.exp(-tl.abs(x))))
        tl.store(gates + token * 2 * HEADS + head, strength, real)
        decay = -tl.load(decay_rate + head, real) * softplus
        tl.store(gates + (token * 2 + 1) * HEADS + head, decay, real)


@triton.jit
def _dot(a: tensor, b: tensor, KIND: constexpr) -> tensor:
    return tl.dot(a.to(KIND), b.to(KIND), input_precision="ieee")


@triton.jit
def _apply(matrix: tensor, keys: tensor, changes: tensor, decays: tensor) -> tensor:
    """The matrix after these tokens, in order."""
    total = tl.sum(decays)
    kept = (changes * tl.exp(total - tl.cumsum(decays))[None, :]).to(keys.dtype)
    return tl.dot(kept, keys, matrix * tl.exp(total), input_precision="ieee")


@triton.jit
def _pass_through(
    recalled: tensor,
    answered: tensor,
    k: tensor,
    q: tensor,
    keys: tensor,
    changes: tensor,
    decays: tensor,
    seen: tensor,
) -> tuple[tensor, tensor]:
    """What keys and queries read from the matrix, after those of some tokens that each has seen."""
    KIND: constexpr = k.dtype
    passed = tl.where(seen, decays[None, :], 0.0)
    total = tl.sum(passed, axis=1)
    kept = tl.where(seen, tl.exp(total[:, None] - tl.cumsum(passed, axis=1)), 0.0)
    recalled *= tl.exp(total)[None, :]
    recalled += _dot(changes, tl.trans(_dot(k, tl.trans(keys), KIND) * kept), KIND)
    answered *= tl.exp(total)[None, :]
    answered += _dot(changes, tl.trans(_dot(q, tl.trans(keys), KIND) * kept), KIND)
    return recalled, answered


@triton.jit
def _inverse(lower: tensor, LEVELS: constexpr, PRECISION: constexpr) -> tensor:
    """The inverse of 1 + a strictly lower triangle, from diagonal blocks that double in size.

    A sum of powers would take fewer products, but it cancels badly when keys repeat.
    """
    i = tl.arange(0, 1 << LEVELS)
    differing = i[:, None] ^ i[None, :]
    inverse = tl.where(differing == 0, 1.0, tl.where(differing == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where(differing >> level == 1, lower, 0.0)
        half = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(half, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _chunk_end(at: tensor, end: tensor, fold_to: tensor, MOST: constexpr) -> tensor:
    """A chunk also ends where the matrix is to be stored."""
    return tl.minimum(at + MOST, tl.where((at < fold_to) & (fold_to < end), fold_to, end))


@triton.jit
def _load_chunk(
    queries: tensor,
    values: tensor,
    strengths: tensor,
    token: tensor,
    real: tensor,
    WIDTH: constexpr,
    KEYS: constexpr,
    HEADS: constexpr,
) -> tuple[tensor, tensor, tensor, tensor, tensor]:
    """Its queries, keys, values, strengths and decays."""
    row = token[:, None] * WIDTH
    return (
        tl.load(queries + row, real[:, None], 0.0),
        tl.load(queries + KEYS + row, real[:, None], 0.0),
        tl.load(values + token[None, :] * WIDTH, real[None, :], 0.0),
        tl.load(strengths + token * 2 * HEADS, real, 0.0),
        tl.load(strengths + (token * 2 + 1) * HEADS, real, 0.0),
    )


@triton.jit(do_not_specialize_on_alignment=METADATA)
def scan(
    outputs: tensor,
    changes: tensor,
    mixed: tensor,
    gates: tensor,
    matrices: tensor,
    ring_keys: tensor,
    ring_changes: tensor,
    ring_decays: tensor,
    lanes: tensor,
    slots: tensor,
    positions: tensor,
    visibles: tensor,
    strides: tensor,
    ancestors: tensor,
    firsts: tensor,
    sizes: tensor,
    foldeds: tensor,
    fold_tos: tensor,
    row_count: tensor,
    LANE_STRIDE: constexpr,
    FLOAT_LANE_STRIDE: constexpr,
    RECENT: constexpr,
    KEY_HEADS: constexpr,
    HEADS: constexpr,
    KEY: constexpr,
    VALUE: constexpr,
    BRANCHES: constexpr,
    CHAINS: constexpr,
    LEVELS: constexpr,
    BLOCK_V: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Takes each row through some columns of one head's matrix, 2**LEVELS tokens at a time.

    A graph cannot know how many rows it will have, so its programs share out whatever there is.
    Only a drafter has BRANCHES, and the code for them takes many registers. A tree is never folded
    past its start. Without CHAINS, it leaves the other rows to `scan_by_token`.

    The matrix and all values are transposed here. The matrix is then the left side of each
    product, which the tensor cores take straight from the registers that hold it.
    """
    KIND: constexpr = mixed.dtype.element_ty
    WIDTH: constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    CHUNK: constexpr = 1 << LEVELS
    PARTS: constexpr = VALUE // BLOCK_V
    i, j, d = tl.arange(0, CHUNK), tl.arange(0, RING_BLOCK), tl.arange(0, KEY)
    items = tl.load(row_count).to(tl.int32) * HEADS * PARTS
    wait_for_previous(OVERLAP)
    for turn in range(tl.program_id(0), items, tl.num_programs(0)):
        item = items - 1 - turn  # prompts are the last rows and take the longest, so they go first
        row, head = item // (HEADS * PARTS), item // PARTS % HEADS
        column = (item % PARTS * BLOCK_V + tl.arange(0, BLOCK_V))[:, None]
        key_at, value_at = head // (HEADS // KEY_HEADS) * KEY + d[None, :], head * VALUE + column
        first, size = tl.load(firsts + row), tl.load(sizes + row).to(tl.int32)
        done, fold_to = tl.load(foldeds + row).to(tl.int32), tl.load(fold_tos + row).to(tl.int32)
        lane, start = tl.load(lanes + first), tl.load(slots + first).to(tl.int32)
        stride, end = 0, start + size
        if BRANCHES:
            stride = tl.load(strides + first).to(tl.int32)
        if not CHAINS and stride == 0:
            done, end = start, start
        old_keys = ring_keys + lane * LANE_STRIDE + key_at
        old_changes = ring_changes + lane * LANE_STRIDE + value_at
        old_decays = ring_decays + lane * FLOAT_LANE_STRIDE + head
        stored = matrices + lane * FLOAT_LANE_STRIDE + (head * KEY + d[None, :]) * VALUE + column
        matrix = tl.load(stored, column < tl.where(done > 0, VALUE, 0), 0.0)  # it begins as zeros

        # All of a plain row's tokens follow all of the ring. Branches share only what is settled.
        shared = fold_to if stride > 0 else start
        # A program has few others beside it to hide its waits, so it loads a chunk ahead.
        own_keys, own_values = mixed + key_at, mixed + 2 * KEY_HEADS * KEY + value_at
        stop = _chunk_end(start, end, fold_to, CHUNK)
        q_next, k_next, v_next, strength_next, decay_next = _load_chunk(
            own_keys, own_values, gates + head, first + i, start + i < stop,
            WIDTH, KEY_HEADS * KEY, HEADS,
        )  # fmt: skip
        while done < shared:
            stop = _chunk_end(done, shared, fold_to, RING_BLOCK)
            place, used = (done + j) % RECENT, done + j < stop
            matrix = _apply(
                matrix,
                tl.load(old_keys + place[:, None] * (KEY_HEADS * KEY), used[:, None], 0.0),
                tl.load(old_changes + place[None, :] * (HEADS * VALUE), used[None, :], 0.0),
                tl.load(old_decays + place * HEADS, used, 0.0),
            )
            if stop == fold_to:
                tl.store(stored, matrix)
            done = stop

        at = start
        while at < end:
            stop = _chunk_end(at, end, fold_to, CHUNK)
            token, real = first + (at - start) + i, at + i < stop
            q, k, v, strength, decay = q_next, k_next, v_next, strength_next, decay_next
            if stop < end:
                q_next, k_next, v_next, strength_next, decay_next = _load_chunk(
                    own_keys, own_values, gates + head, token + (stop - at),
                    stop + i < _chunk_end(stop, end, fold_to, CHUNK), WIDTH, KEY_HEADS * KEY, HEADS,
                )  # fmt: skip
            recalled, answered = _dot(matrix, tl.trans(k), KIND), _dot(matrix, tl.trans(q), KIND)

            if BRANCHES and stride > 0:
                # Each branch goes on through the entries of the ring that it can see.
                visible = tl.load(visibles + token, real, 0).to(tl.int32)[:, None]
                reach = (
                    tl.load(positions + token, real, 0).to(tl.int32)[:, None] - visible
                ) * stride
                for block in range(shared, start, RING_BLOCK):
                    place, used = (block + j) % RECENT, block + j < start
                    back = (at + i)[:, None] - (block + j)[None, :]
                    in_own_branch = (back <= reach) & (back % stride == 0)
                    seen = (((block + j)[None, :] < visible) | in_own_branch) & used[None, :]
                    keys = tl.load(
                        old_keys + place[:, None] * (KEY_HEADS * KEY), used[:, None], 0.0
                    )
                    old = tl.load(
                        old_changes + place[None, :] * (HEADS * VALUE), used[None, :], 0.0
                    )
                    decays = tl.load(old_decays + place * HEADS, used, 0.0)
                    recalled, answered = _pass_through(
                        recalled, answered, k, q, keys, old, decays, seen
                    )

            in_order = (stride == 0) & (stop - at > 1)
            if ancestors is not None:
                # Each node goes on through its ancestors in earlier chunks. Bit 0 is now the root.
                own_bits = (tl.load(ancestors + token, real, 0) << 1 | 1)[:, None]
                tl.debug_barrier()  # other threads have stored those chunks' changes
                for block in range(0, at - start, CHUNK):
                    earlier = first + block + i
                    recalled, answered = _pass_through(
                        recalled, answered, k, q,
                        tl.load(own_keys + KEY_HEADS * KEY + earlier[:, None] * WIDTH),
                        tl.load(changes + earlier[None, :] * (HEADS * VALUE) + value_at),
                        tl.load(gates + head + (earlier * 2 + 1) * HEADS),
                        own_bits >> (block + i)[None, :] & 1 == 1,
                    )  # fmt: skip
                follows = own_bits >> (at - start + i)[None, :] & 1 == 1
                so_far = tl.sum(tl.where(follows, decay[None, :], 0.0), axis=1)
            else:
                follows = i[:, None] >= i[None, :]
                so_far = tl.cumsum(decay) if in_order else decay
            change = strength[None, :] * (v - recalled * tl.exp(so_far)[None, :])
            answered *= tl.exp(so_far)[None, :]
            if in_order:
                between = tl.where(follows, tl.exp(so_far[:, None] - so_far[None, :]), 0.0)
                lower = strength[:, None] * between * _dot(k, tl.trans(k), KIND)
                inverse = _inverse(lower, LEVELS, "ieee" if tl.float32 == KIND else "tf32")
                change = _dot(change, tl.trans(inverse), KIND)
                answered += _dot(change, tl.trans(_dot(q, tl.trans(k), KIND) * between), KIND)
            else:
                answered += tl.sum(q.to(tl.float32) * k.to(tl.float32), axis=1)[None, :] * change
            result_at = token[None, :] * (HEADS * VALUE) + value_at
            tl.store(outputs + result_at, answered * KEY**-0.5, real[None, :])
            tl.store(changes + result_at, change, real[None, :])
            if ancestors is None:  # noqa: SIM102 - this one is decided as the kernel compiles
                if (stop < end) | (stop == fold_to):
                    matrix = _apply(matrix, k, change, decay)
                    if stop == fold_to:
                        tl.store(stored, matrix)
            at = stop


@triton.jit(do_not_specialize_on_alignment=METADATA)
def finish(
    outputs: tensor,
    changes: tensor,
    mixed: tensor,
    gates: tensor,
    inputs: tensor,
    gain: tensor,
    ring_inputs: tensor,
    ring_keys: tensor,
    ring_changes: tensor,
    ring_decays: tensor,
    lanes: tensor,
    slots: tensor,
    rows: tensor,
    firsts: tensor,
    sizes: tensor,
    EPSILON: constexpr,
    INPUT_STRIDE: constexpr,
    LANE_STRIDE: constexpr,
    FLOAT_LANE_STRIDE: constexpr,
    RECENT: constexpr,
    KEY_HEADS: constexpr,
    HEADS: constexpr,
    KEY: constexpr,
    VALUE: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Norms and gates a token's outputs in place, and leaves its entries in the rings."""
    KEYS: constexpr = KEY_HEADS * KEY
    VALUES: constexpr = HEADS * VALUE
    WIDTH: constexpr = 2 * KEYS + VALUES
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, VALUE)[None, :]
    row, lane = tl.load(rows + token), tl.load(lanes + token)
    row_end = tl.load(firsts + tl.maximum(row, 0)) + tl.load(sizes + tl.maximum(row, 0))
    place = tl.load(slots + token) % RECENT
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK // VALUE)[:, None] * VALUE + d
    wait_for_previous(OVERLAP)
    if row < 0:
        return
    own = tl.load(outputs + token * VALUES + at, at < VALUES, 0.0).to(tl.float32)
    gate = tl.load(inputs + token * INPUT_STRIDE + WIDTH + at, at < VALUES, 0.0).to(tl.float32)
    own *= tl.rsqrt(tl.sum(own * own, axis=1) / VALUE + EPSILON)[:, None] * tl.load(gain + d)
    tl.store(outputs + token * VALUES + at, own * gate * tl.sigmoid(gate), at < VALUES)
    if row_end - token <= RECENT:
        raw = tl.load(inputs + token * INPUT_STRIDE + at, at < WIDTH)
        key = tl.load(mixed + token * WIDTH + KEYS + at, at < KEYS)
        change = tl.load(changes + token * VALUES + at, at < VALUES)
        decay = tl.load(gates + (token * 2 + 1) * HEADS + at, at < HEADS)
        tl.store(ring_inputs + lane * LANE_STRIDE + place * WIDTH + at, raw, at < WIDTH)
        tl.store(ring_keys + lane * LANE_STRIDE + place * KEYS + at, key, at < KEYS)
        tl.store(ring_changes + lane * LANE_STRIDE + place * VALUES + at, change, at < VALUES)
        tl.store(ring_decays + lane * FLOAT_LANE_STRIDE + place * HEADS + at, decay, at < HEADS)
