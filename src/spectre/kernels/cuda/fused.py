"""Triton kernels for the small operations between matrix products."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from spectre.kernels.cuda.overlap import wait_for_previous


@triton.jit
def rms_norm(
    out: tensor, x: tensor, weight: tensor, EPSILON: constexpr, SIZE: constexpr, BLOCK: constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * SIZE
    at = tl.arange(0, BLOCK)
    values = tl.load(x + row + at, at < SIZE, other=0.0).to(tl.float32)
    gain = tl.load(weight + at, at < SIZE).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / SIZE + EPSILON)
    tl.store(out + row + at, values * scale * gain, at < SIZE)


@triton.jit
def silu_gate(out: tensor, gate_up: tensor, SIZE: constexpr, BLOCK: constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * SIZE
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * row + at, at < SIZE).to(tl.float32)
    up = tl.load(gate_up + 2 * row + SIZE + at, at < SIZE).to(tl.float32)
    tl.store(out + row + at, gate * tl.sigmoid(gate) * up, at < SIZE)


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
    EPSILON: constexpr,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    HEAD: constexpr,
    PAGE: constexpr,
    BLOCK_HEADS: constexpr,
    BLOCK_HALF: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Norms and rotates a token's queries in place, and writes its keys and values to a page."""
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    at = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (at < HEAD // 2) & (head < HEADS + 2 * KV_HEADS)
    rotates = head < HEADS + KV_HEADS  # queries and keys do, and values do not
    angle = rotary + tl.load(positions + token) * HEAD + at
    cos, sin = tl.load(angle, at < HEAD // 2), tl.load(angle + HEAD // 2, at < HEAD // 2)
    slot = tl.load(slots + token)
    page = tl.load(pages + tl.load(lanes + token) * lane_stride + slot // PAGE)
    if qk_norm is not None:
        low_gain = tl.load(qk_norm + head * HEAD + at, inside & rotates)
        high_gain = tl.load(qk_norm + head * HEAD + HEAD // 2 + at, inside & rotates)
    wait_for_previous(OVERLAP)

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD + at
    low = tl.load(source, inside, other=0.0).to(tl.float32)
    high = tl.load(source + HEAD // 2, inside, other=0.0).to(tl.float32)
    a, b = low, high
    if qk_norm is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, axis=1) / HEAD + EPSILON)[:, None]
        a, b = a * scale * low_gain, b * scale * high_gain
    low = tl.where(rotates, a * cos - b * sin, low)
    high = tl.where(rotates, b * cos + a * sin, high)

    tl.store(source, low, inside & (head < HEADS))
    tl.store(source + HEAD // 2, high, inside & (head < HEADS))
    place = cache + ((page.to(tl.int64) * PAGE + slot % PAGE) * 2 * KV_HEADS + head - HEADS) * HEAD
    tl.store(place + at, low, inside & (head >= HEADS))
    tl.store(place + HEAD // 2 + at, high, inside & (head >= HEADS))
