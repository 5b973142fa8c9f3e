"""The gated delta net a token at a time, for the same bits.

`delta.scan` takes a chunk of tokens in a few products, whose rounding depends on where the chunk
began. Here each token changes the matrix by the same steps, whether it was just computed or has
waited in the ring.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from spectre.kernels.cuda.programs.delta import METADATA
from spectre.kernels.cuda.programs.overlap import wait_for_previous


@triton.jit
def _updated(matrix: tensor, key: tensor, change: tensor, decay: tensor) -> tensor:
    return tl.fma(change.to(tl.float32), key.to(tl.float32), matrix * tl.exp(decay))


@triton.jit
def _read(matrix: tensor, probe: tensor) -> tensor:
    return tl.sum(matrix * probe.to(tl.float32), axis=1, keep_dims=True)


@triton.jit
def _load_token(
    places: tl.tuple, token: tensor, WIDTH: constexpr, KEYS: constexpr, HEADS: constexpr
) -> tuple[tensor, tensor, tensor, tensor, tensor]:
    """Its query, key, value, strength and decay."""
    queries, values, strengths = places
    return (
        tl.load(queries + token * WIDTH),
        tl.load(queries + KEYS + token * WIDTH),
        tl.load(values + token * WIDTH),
        tl.load(strengths + token * 2 * HEADS),
        tl.load(strengths + (token * 2 + 1) * HEADS),
    )


@triton.jit(do_not_specialize_on_alignment=METADATA)
def scan_by_token(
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
    strides: tensor,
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
    BLOCK_V: constexpr,
    OVERLAP: constexpr,
) -> None:
    """As `delta.scan`, but only for rows that are chains."""
    KEYS: constexpr = KEY_HEADS * KEY
    WIDTH: constexpr = 2 * KEYS + HEADS * VALUE
    PARTS: constexpr = VALUE // BLOCK_V
    d, items = tl.arange(0, KEY)[None, :], tl.load(row_count).to(tl.int32) * HEADS * PARTS
    wait_for_previous(OVERLAP)
    for turn in range(tl.program_id(0), items, tl.num_programs(0)):
        item = items - 1 - turn  # prompts are the last rows and take the longest, so they go first
        row, head = item // (HEADS * PARTS), item // PARTS % HEADS
        first, column = (
            tl.load(firsts + row),
            item % PARTS * BLOCK_V + tl.arange(0, BLOCK_V)[:, None],
        )
        if tl.load(strides + first) == 0:
            key_at, value_at = head // (HEADS // KEY_HEADS) * KEY + d, head * VALUE + column
            lane, start = tl.load(lanes + first), tl.load(slots + first)
            folded, fold_to = tl.load(foldeds + row), tl.load(fold_tos + row)
            stored = matrices + lane * FLOAT_LANE_STRIDE + (head * KEY + d) * VALUE + column
            matrix = tl.load(stored, column < tl.where(folded > 0, VALUE, 0), 0.0)
            for slot in range(folded, start):
                place = slot % RECENT
                matrix = _updated(
                    matrix,
                    tl.load(ring_keys + lane * LANE_STRIDE + place * KEYS + key_at),
                    tl.load(ring_changes + lane * LANE_STRIDE + place * HEADS * VALUE + value_at),
                    tl.load(ring_decays + lane * FLOAT_LANE_STRIDE + place * HEADS + head),
                )
                if slot + 1 == fold_to:
                    tl.store(stored, matrix)

            places = mixed + key_at, mixed + 2 * KEYS + value_at, gates + head
            last = first + tl.load(sizes + row) - 1
            following = _load_token(places, first, WIDTH, KEYS, HEADS)
            for token in range(first, last + 1):
                q, k, v, strength, decay = following
                following = _load_token(places, tl.minimum(token + 1, last), WIDTH, KEYS, HEADS)
                change = strength * tl.fma(_read(matrix, k), -tl.exp(decay), v.to(tl.float32))
                matrix = _updated(matrix, k, change.to(v.dtype), decay)
                tl.store(changes + token * HEADS * VALUE + value_at, change.to(v.dtype))
                tl.store(outputs + token * HEADS * VALUE + value_at, _read(matrix, q) * KEY**-0.5)
                if start + token - first + 1 == fold_to:
                    tl.store(stored, matrix)
