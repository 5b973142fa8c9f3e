"""The product of tokens with an FP8 weight on Hopper, with no split.

Tensor cores keep few bits of an FP8 sum, so each block of inputs is summed alone and then added in
float32. In `tiled_product` a program waits for one block before it starts the next, and only a
split keeps the GPU busy meanwhile. This kernel is in Gluon, so that it can multiply several blocks
at once while other warps copy the following ones.
"""

# Triton cannot read the annotations that its growing tuples would need.
# mypy: disable-error-code="assignment, var-annotated"

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language import constexpr, tensor

from spectre.kernels.cuda.programs.overlap import let_next_start, only_wait
from spectre.kernels.cuda.programs.tiled import SCALE_BLOCK, store_product

GROUP_THREADS = constexpr(128)
# Triton has renamed these.
_async_load = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)
_tile_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)


def in_tiles(matrix: Tensor, rows: int) -> TensorDescriptor:
    """For Hopper's copy engine, which fills what is past the matrix's edge with zeros."""
    layout = gl.NVMMASharedLayout(128, 8, 2)
    return TensorDescriptor.from_tensor(matrix, [rows, SCALE_BLOCK.value], layout)


@gluon.jit
def _copy(
    ring: tl.tuple, x: tensor, weight: tensor, scaled: tl.tuple, sizes: tl.tuple, BLOCKED: constexpr
) -> None:
    """Fills each slot of the ring with a few blocks of the weight and of x, and their scales."""
    weights, xs, factors, filled, emptied = ring
    x_scales, scales = scaled
    tokens, _, groups = sizes
    STAGES: constexpr = filled.shape[0]
    PIECES: constexpr = xs.shape[0] // STAGES
    BLOCK_M: constexpr = xs.shape[1]
    first_token, first_row = gl.program_id(0) * BLOCK_M, gl.program_id(1) * weights.shape[1]
    each = gl.arange(0, 2 * PIECES * BLOCK_M, gl.BlockedLayout([1], [32], [4], [0]))
    token = gl.minimum(first_token + each % BLOCK_M, tokens - 1)
    for stage in range(gl.cdiv(groups, PIECES)):
        slot = stage % STAGES
        mbarrier.wait(emptied.index(slot), stage // STAGES & 1 ^ 1)
        mbarrier.expect(filled.index(slot), PIECES * (weights.shape[1] + BLOCK_M) * SCALE_BLOCK)
        for piece in gl.static_range(PIECES):
            at, buffer = (stage * PIECES + piece) * SCALE_BLOCK, slot * PIECES + piece
            _tile_load(weight, [first_row, at], filled.index(slot), weights.index(buffer))
            _tile_load(x, [first_token, at], filled.index(slot), xs.index(buffer))
        if BLOCKED:
            # A block has its tokens' scales, and then as many copies of the weight's scale.
            group = gl.minimum(stage * PIECES + each // (2 * BLOCK_M), groups - 1)
            of_weight = scales + (first_row // SCALE_BLOCK * groups + group)
            of_tokens = x_scales + (group * tokens + token)
            _async_load(factors.index(slot), gl.where(each & BLOCK_M == 0, of_tokens, of_weight))
        async_copy.mbarrier_arrive(filled.index(slot), increment_count=False)


@gluon.jit
def _sums(ring: tl.tuple, groups: tensor, BLOCKED: constexpr) -> tensor:
    weights, xs, factors, filled, emptied = ring
    STAGES: constexpr = filled.shape[0]
    PIECES: constexpr = xs.shape[0] // STAGES
    BLOCK_M: constexpr = xs.shape[1]
    BLOCK_N: constexpr = weights.shape[1]
    SUMS: constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_M, 32])
    unused = gl.zeros([BLOCK_N, BLOCK_M], gl.float32, SUMS)
    sums = unused
    for stage in range(gl.cdiv(groups, PIECES)):
        slot, blocks, scales = stage % STAGES, (), ()
        mbarrier.wait(filled.index(slot), stage // STAGES & 1)
        for piece in gl.static_range(PIECES):
            buffer = slot * PIECES + piece
            a, b = weights.index(buffer), xs.index(buffer).permute((1, 0))
            blocks += (hopper.warpgroup_mma(a, b, unused, use_acc=False, is_async=True),)
        if BLOCKED:
            for piece in gl.static_range(PIECES):
                both = factors.index(slot).slice(2 * piece * BLOCK_M, 2 * BLOCK_M)
                of_tokens = both.slice(0, BLOCK_M).load(gl.SliceLayout(0, SUMS))
                scales += (of_tokens * both.slice(BLOCK_M, 1).load(gl.SliceLayout(0, SUMS)),)
        blocks = hopper.warpgroup_mma_wait(0, blocks)
        mbarrier.arrive(emptied.index(slot))
        for piece in gl.static_range(PIECES):
            if BLOCKED:
                sums = gl.fma(blocks[piece], scales[piece][None, :], sums)
            else:
                sums += blocks[piece]
    return sums


@gluon.jit
def _multiply(
    ring: tl.tuple,
    out: tensor,
    scaled: tl.tuple,
    bias: tensor,
    sizes: tl.tuple,
    adds: tensor,
    BLOCKED: constexpr,
) -> None:
    x_scales, scales = scaled
    tokens, rows, groups = sizes
    sums = _sums(ring, groups, BLOCKED)
    let_next_start(True)
    BLOCK_N: constexpr = sums.shape[0]
    BLOCK_M: constexpr = sums.shape[1]
    m = gl.program_id(0) * BLOCK_M + gl.arange(0, BLOCK_M, gl.SliceLayout(0, sums.type.layout))
    n = gl.program_id(1) * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(1, sums.type.layout))
    if not BLOCKED:
        sums *= gl.load(scales + n, n < rows)[:, None]
        sums *= gl.load(x_scales + m, m < tokens)[None, :]
    store_product(out, sums, bias, m, n, tokens, rows, adds, True)


@gluon.jit(do_not_specialize=["tokens", "adds"])
def fp8_product(
    out: tensor,
    x: tensor,
    x_scales: tensor,
    weight: tensor,
    scales: tensor,
    bias: tensor,
    tokens: tensor,
    rows: tensor,
    width: tensor,
    adds: tensor,
    BLOCKED: constexpr,
    STAGES: constexpr,
    PIECES: constexpr,
) -> None:
    """x and the weight come `in_tiles`. A stage of the pipeline holds PIECES blocks of inputs."""
    BLOCK_M: constexpr = x.block_shape[0]
    BLOCK_N: constexpr = weight.block_shape[0]
    FLAT: constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    # The buffers, and the barriers that say when each stage's have been filled, and when emptied.
    ring = (
        gl.allocate_shared_memory(x.dtype, [STAGES * PIECES, BLOCK_N, SCALE_BLOCK], x.layout),
        gl.allocate_shared_memory(x.dtype, [STAGES * PIECES, BLOCK_M, SCALE_BLOCK], x.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES, 2 * PIECES * BLOCK_M], FLAT),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for slot in gl.static_range(STAGES):
        mbarrier.init(ring[3].index(slot), 1 + GROUP_THREADS)
        mbarrier.init(ring[4].index(slot), 1)
    only_wait(True)
    scaled, sizes = (x_scales, scales), (tokens, rows, gl.cdiv(width, SCALE_BLOCK))
    gl.warp_specialize(
        [
            (_multiply, (ring, out, scaled, bias, sizes, adds, BLOCKED)),
            (_copy, (ring, x, weight, scaled, sizes, BLOCKED)),
        ],
        worker_num_warps=[4],
        worker_num_regs=[40],
    )
