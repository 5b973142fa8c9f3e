"""The arithmetic of attention's softmax, which every kernel here shares.

It is taken a block of keys at a time. A query's `peak` is at least its highest score so far,
`total` is the sum of its weights, and `mixed` is that of its weighted values. Both sums are scaled
down whenever the peak rises. A tuple of `sums` has those three.

For the same bits, no result may depend on how a kernel was compiled. So each fused multiplication
is written out.
"""

import math

import triton
import triton.language as tl
from triton.language import constexpr, tensor

LOG2_E = constexpr(math.log2(math.e))
# The first peak is finite, so that a block that a query cannot see gives zeros and not NaN.
NO_PEAK = constexpr(-1e30)
HEADROOM = constexpr(2.0)  # a peak rises so far past the score that raised it, and so rises seldom


@triton.jit
def sees(keys: tensor, slot: tensor, position: tensor, visible: tensor, stride: tensor) -> tensor:
    """[query, key], outside a tree. A branch's token also sees every `stride`-th key behind it."""
    reach = tl.where(stride > 0, (position - visible) * stride, -1)
    inverse = tl.cdiv(1 << 16, tl.maximum(stride, 1))
    back = slot[:, None] - keys
    # The last test is `back % stride == 0` in 16-bit fixed point, as a division is slow.
    in_own_branch = (back >= 0) & (back <= reach[:, None]) & (back * inverse & 0xFFFF < inverse)
    return (keys < visible[:, None]) | in_own_branch


@triton.jit
def weighed(
    scores: tensor, scale: tensor, peak: tensor, total: tensor, IN_ANY_ORDER: constexpr
) -> tuple[tensor, tensor, tensor, tensor]:
    """A block's weights, the factor for the mixed values so far, and the new peak and total."""
    best = tl.max(scores, axis=1)
    new_peak = tl.where(best * scale > peak, tl.fma(best, scale, HEADROOM), peak)
    weights, rescale = tl.exp2(tl.fma(scores, scale, -new_peak[:, None])), tl.exp2(peak - new_peak)
    if IN_ANY_ORDER:
        # They are added as integers. From 2 to 4, the low bits of a float32 count steps of 2**-22.
        steps = tl.sum((weights + 2.0).to(tl.int32, bitcast=True), axis=1) & 0x3FFFFFFF
        added = steps.to(tl.float32) * 2.0**-22
    else:
        added = tl.sum(weights, axis=1)
    return weights, rescale, new_peak, tl.fma(total, rescale, added)


@triton.jit
def no_sums(BLOCK_M: constexpr, BLOCK_D: constexpr) -> tl.tuple:
    total = tl.zeros([BLOCK_M], tl.float32)
    return total + NO_PEAK, total, tl.zeros([BLOCK_M, BLOCK_D], tl.float32)


@triton.jit
def merged(sums: tl.tuple, later: tl.tuple) -> tl.tuple:
    """The sums over two sets of keys. If either set is empty, they are exactly the other's."""
    peak = tl.maximum(sums[0], later[0])
    first, second = tl.exp2(sums[0] - peak), tl.exp2(later[0] - peak)
    total = tl.fma(sums[1], first, later[1] * second)
    return peak, total, tl.fma(sums[2], first[:, None], later[2] * second[:, None])


@triton.jit
def write_result(
    target: tensor,
    sums: tl.tuple,
    value_scale: tensor,
    gates: tensor,
    inside: tensor,
    GATED: constexpr,
) -> None:
    result = sums[2] * (value_scale / tl.maximum(sums[1], 1e-30))[:, None]
    if GATED:
        result *= 1 / (1 + tl.exp2(tl.load(gates, inside, 0.0).to(tl.float32) * -LOG2_E))
    tl.store(target, result, inside)
