"""What comes before and after a library's attention to a prompt's far keys."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from spectre.kernels.cuda.programs.attention import LOG2_E, merged


@triton.jit(do_not_specialize=["page_at"])
def gather(
    out: tensor,
    cache: tensor,
    pages: tensor,
    page_at: tensor,
    key_scale: tensor,
    value_scale: tensor,
    SLOT_STRIDE: constexpr,
    KEYS: constexpr,
    PAGE: constexpr,
    BLOCK: constexpr,
) -> None:
    """Copies pages to consecutive rows, and dequantises them. A token has so many KEYS values."""
    slot, at = tl.arange(0, PAGE)[:, None], tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    page = tl.load(pages + page_at + tl.program_id(0)).to(tl.int64)
    kv = tl.load(cache + (page * PAGE + slot) * SLOT_STRIDE + at)
    if kv.dtype.is_fp8():
        kv = kv.to(tl.float32) * tl.where(at < KEYS, key_scale, value_scale)
    tl.store(out + (tl.program_id(0) * PAGE + slot) * 2 * KEYS + at, kv)


@triton.jit(do_not_specialize=["first", "queries", "has_sums"])
def add_part(
    out: tensor,
    peaks: tensor,
    part: tensor,
    part_log_totals: tensor,
    first: tensor,
    queries: tensor,
    has_sums: tensor,
    HEADS: constexpr,
    HEAD: constexpr,
    BLOCK_HEADS: constexpr,
) -> None:
    """Adds the attention to one run of keys, for so many `queries` from the step's `first` token.

    A result that is already divided by its total is the sums of a softmax whose total is 1, and
    whose peak is the logarithm of the true total. `out` and `peaks` have that form.
    """
    query = tl.program_id(0).to(tl.int64)
    head, d = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS), tl.arange(0, HEAD)
    real, own = head < HEADS, (first + query) * HEADS + head
    peak = tl.load(part_log_totals + head * queries + query, real) * LOG2_E
    mixed = tl.load(part + (query * HEADS + head)[:, None] * HEAD + d, real[:, None]).to(tl.float32)
    target = out + own[:, None] * HEAD + d
    if has_sums:
        so_far = tl.load(target, real[:, None]).to(tl.float32)
        peak, total, mixed = merged(peak, 1.0, mixed, tl.load(peaks + own, real), 1.0, so_far)
        peak, mixed = peak + tl.log2(total), mixed / total[:, None]
        tl.debug_barrier()  # several threads read each peak
    tl.store(peaks + own, peak, real)
    tl.store(target, mixed, real[:, None])
