"""Triton kernels for the small operations between matrix products."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from spectre.kernels import weights
from spectre.kernels.cuda.programs.overlap import wait_for_previous

# A kernel can read a global only if it is a constexpr.
FP8_LARGEST = constexpr(weights.FP8_LARGEST)


@triton.jit
def activate(x: tensor, GELU: constexpr) -> tensor:
    """SiLU, or GELU's usual approximation with a tanh, written with a sigmoid."""
    return x * tl.sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x) if GELU else x)


@triton.jit
def rms_norm(
    out: tensor,
    x: tensor,
    weight: tensor,
    factor: tensor,
    EPSILON: constexpr,
    SIZE: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    """With a `factor`, the result is added to `out`, and the sum is multiplied by that."""
    row = tl.program_id(0).to(tl.int64) * SIZE
    at = tl.arange(0, BLOCK)
    gain = tl.load(weight + at, at < SIZE)
    wait_for_previous(OVERLAP)
    values = tl.load(x + row + at, at < SIZE, other=0.0).to(tl.float32)
    values = values * tl.rsqrt(tl.sum(values * values) / SIZE + EPSILON) * gain
    if factor is not None:
        values = (values + tl.load(out + row + at, at < SIZE)) * factor
    tl.store(out + row + at, values, at < SIZE)


@triton.jit
def gate(
    out: tensor,
    gate_up: tensor,
    SIZE: constexpr,
    GELU: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * SIZE
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_previous(OVERLAP)
    gates = tl.load(gate_up + 2 * row + at, at < SIZE).to(tl.float32)
    up = tl.load(gate_up + 2 * row + SIZE + at, at < SIZE).to(tl.float32)
    tl.store(out + row + at, activate(gates, GELU) * up, at < SIZE)


@triton.jit
def narrow(
    out: tensor,
    scales: tensor,
    x: tensor,
    gain: tensor,
    EPSILON: constexpr,
    SIZE: constexpr,
    GATED: constexpr,
    GELU: constexpr,
    GROUP: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Turns a token into FP8, with a scale for each GROUP of values: `scales` is [group, token].

    It is first normed if there is a `gain`, or gated as by `gate`.
    """
    token = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
    at = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    if gain is not None:
        gains = tl.load(gain + at, at < SIZE, 0.0)
    wait_for_previous(OVERLAP)
    source = x + token * (2 * SIZE if GATED else SIZE) + at
    values = tl.load(source, at < SIZE, 0.0).to(tl.float32)
    if GATED:
        values = activate(values, GELU) * tl.load(source + SIZE, at < SIZE, 0.0).to(tl.float32)
    if gain is not None:
        values *= tl.rsqrt(tl.sum(values * values) / SIZE + EPSILON) * gains
    scale = tl.maximum(tl.max(tl.abs(values), axis=1), 1e-12) / FP8_LARGEST
    tl.store(scales + group * tl.num_programs(0) + token, scale, group * GROUP < SIZE)
    tl.store(out + token * SIZE + at, values * (1 / scale)[:, None], at < SIZE)


@triton.jit(do_not_specialize_on_alignment=["lanes", "slots", "positions"])
def rotate_and_store(
    qkv: tensor,
    cache: tensor,
    qk_norm: tensor,
    rotary: tensor,
    pages: tensor,
    lanes: tensor,
    slots: tensor,
    positions: tensor,
    lane_stride: tensor,
    key_scale: tensor,
    value_scale: tensor,
    SLOT_STRIDE: constexpr,
    EPSILON: constexpr,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    HEAD: constexpr,
    ROTATED: constexpr,
    QUERY_STRIDE: constexpr,
    NORMED_VALUES: constexpr,
    PAGE: constexpr,
    BLOCK_HEADS: constexpr,
    BLOCK_HALF: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Norms and rotates a token's queries in place, and writes its keys and values to a page."""
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (pair < HEAD // 2) & (head < HEADS + 2 * KV_HEADS)
    rotates = head < HEADS + KV_HEADS  # queries and keys do, and values do not
    # Values turn in pairs. Those past the rotated part are paired too, and turn by no angle.
    low_at, high_at, turns = pair, pair + HEAD // 2, pair < ROTATED // 2
    if ROTATED < HEAD:
        low_at = tl.where(turns, pair, pair + ROTATED // 2)
        high_at = tl.where(turns, pair + ROTATED // 2, high_at)
    angle = rotary + tl.load(positions + token) * ROTATED + pair
    cos, sin = tl.load(angle, turns, 1.0), tl.load(angle + ROTATED // 2, turns, 0.0)
    slot = tl.load(slots + token)
    page = tl.load(pages + tl.load(lanes + token) * lane_stride + slot // PAGE)
    if qk_norm is not None:
        low_gain = tl.load(qk_norm + head * HEAD + low_at, inside & rotates)
        high_gain = tl.load(qk_norm + head * HEAD + high_at, inside & rotates)
    wait_for_previous(OVERLAP)

    source = qkv + token * (HEADS * QUERY_STRIDE + 2 * KV_HEADS * HEAD)
    source += head * HEAD + tl.minimum(head, HEADS) * (QUERY_STRIDE - HEAD)
    low = tl.load(source + low_at, inside, other=0.0).to(tl.float32)
    high = tl.load(source + high_at, inside, other=0.0).to(tl.float32)
    a, b = low, high
    if qk_norm is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, axis=1) / HEAD + EPSILON)[:, None]
        a, b = a * scale * low_gain, b * scale * high_gain
        if NORMED_VALUES:
            low, high = low * scale, high * scale
    low = tl.where(rotates, a * cos - b * sin, low)
    high = tl.where(rotates, b * cos + a * sin, high)

    tl.store(source + low_at, low, inside & (head < HEADS))
    tl.store(source + high_at, high, inside & (head < HEADS))
    if cache.dtype.element_ty.is_fp8():
        divisor = tl.where(rotates, key_scale, value_scale)
        low = tl.clamp(low / divisor, -FP8_LARGEST, FP8_LARGEST, tl.PropagateNan.ALL)
        high = tl.clamp(high / divisor, -FP8_LARGEST, FP8_LARGEST, tl.PropagateNan.ALL)
    place = cache + (page.to(tl.int64) * PAGE + slot % PAGE) * SLOT_STRIDE + (head - HEADS) * HEAD
    tl.store(place + low_at, low, inside & (head >= HEADS))
    tl.store(place + high_at, high, inside & (head >= HEADS))
