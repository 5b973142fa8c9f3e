"""Matrix products that the libraries lack or do slowly: of experts, of few tokens, in one order.

The weight is the left side of each product, because the tensor cores want 64 rows there and take
as few as 8 on the right. A token's sums do not depend on the tokens beside it.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from spectre.kernels import weights
from spectre.kernels.cuda.programs.overlap import let_next_start, only_wait, wait_for_previous

SCALE_BLOCK = constexpr(weights.SCALE_BLOCK)


@triton.jit
def _sums(
    x: tensor,
    x_scales: tensor,
    weight: tensor,
    scales: tensor,
    inputs: tensor,
    real: tensor,
    input_count: tensor,
    first_row: tensor,
    rows_left: tensor,
    begin: tensor,
    end: tensor,
    width: tensor,
    first_input: tensor,
    BLOCKED: constexpr,
    RAGGED: constexpr,
    BLOCK_M: constexpr,
    BLOCK_N: constexpr,
    BLOCK_K: constexpr,
    STAGES: constexpr,
    PIECES: constexpr,
) -> tensor:
    """[row of the weight, one of the `inputs` rows of x], summed from column `begin` to `end`.

    It is RAGGED if the last stage reaches past the `width` of a row. With a `first_input`, from
    which the others follow, x and the weight are tensor descriptors.
    """
    n, k = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
    # The weight's places past the end repeat a row that exists, so they need no mask. The tokens'
    # do have one, or with a lone token every program would read the same addresses many times over.
    n, inputs = tl.minimum(n, rows_left - 1), tl.where(real, inputs, 0)
    if first_input is None:
        left = weight + first_row.to(tl.int64) * width + n[:, None] * width + k
        right = x + inputs[:, None].to(tl.int64) * width + k
    sums = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for stage in tl.range(begin, end, PIECES * BLOCK_K, num_stages=STAGES):
        for piece in tl.static_range(PIECES):
            at = stage + piece * BLOCK_K
            if first_input is not None:
                a, b = weight.load([first_row, at]), x.load([first_input, at])
            elif RAGGED:
                a = tl.load(left + at, at + k < width, 0.0)
                b = tl.load(right + at, real[:, None] & (at + k < width), 0.0)
            else:
                a, b = tl.load(left + at), tl.load(right + at, real[:, None], 0.0)
            if BLOCKED:
                groups, group = tl.cdiv(width, SCALE_BLOCK), at // SCALE_BLOCK
                if RAGGED:
                    group = tl.minimum(group, groups - 1)
                scale = tl.load(scales + first_row // SCALE_BLOCK * groups + group)
                scale *= tl.load(x_scales + group * input_count + inputs)
                sums = tl.fma(tl.dot(a, tl.trans(b)), scale[None, :], sums)
            elif scales is not None:
                # The tensor cores keep few bits of an FP8 sum, so it is moved to float32 each time.
                sums = tl.dot(a, tl.trans(b), sums, max_num_imprecise_acc=BLOCK_K)
            else:
                sums = tl.dot(a, tl.trans(b), sums, input_precision="ieee")
    if scales is not None and not BLOCKED:
        sums = sums * tl.load(scales + first_row + n)[:, None] * tl.load(x_scales + inputs)[None, :]
    return sums


@triton.jit
def _places(m: tensor, n: tensor, tokens: tensor, rows: tensor) -> tuple[tensor, tensor]:
    """Where a tile's sums lie in the output, and which of them exist."""
    return m[None, :].to(tl.int64) * rows + n[:, None], (m < tokens)[None, :] & (n < rows)[:, None]


@triton.jit
def store_product(
    out: tensor,
    sums: tensor,
    bias: tensor,
    m: tensor,
    n: tensor,
    tokens: tensor,
    rows: tensor,
    adds: tensor,
    FP8: constexpr,
) -> None:
    """For the library's bits, a sum is rounded before it is added to x, and in FP8 to a bias."""
    place, inside = _places(m, n, tokens, rows)
    KIND: constexpr = out.dtype.element_ty if FP8 else tl.float32
    if bias is not None:
        sums = sums.to(KIND).to(tl.float32) + tl.load(bias + n, n < rows)[:, None]
    if adds:
        sums = sums.to(out.dtype.element_ty).to(tl.float32) + tl.load(out + place, inside)
    tl.store(out + place, sums, inside)


@triton.jit(do_not_specialize=["tokens", "splits", "adds"])
def tiled_product(
    out: tensor,
    x: tensor,
    x_scales: tensor,
    weight: tensor,
    scales: tensor,
    bias: tensor,
    partial: tensor,
    arrivals: tensor,
    tokens: tensor,
    rows: tensor,
    width: tensor,
    splits: tensor,
    adds: tensor,
    DESCRIPTORS: constexpr,
    BLOCKED: constexpr,
    RAGGED: constexpr,
    BLOCK_M: constexpr,
    BLOCK_N: constexpr,
    BLOCK_K: constexpr,
    STAGES: constexpr,
    PIECES: constexpr,
    OVERLAP: constexpr,
) -> None:
    """With too few outputs to fill the GPU, rows are split, and the last part to end adds them."""
    STAGE: constexpr = PIECES * BLOCK_K
    across, part = tl.program_id(0) // splits, tl.program_id(0) % splits
    m, first_row = across * BLOCK_M + tl.arange(0, BLOCK_M), tl.program_id(1) * BLOCK_N
    n, stages = first_row + tl.arange(0, BLOCK_N), tl.cdiv(width, STAGE)
    only_wait(OVERLAP)
    sums = _sums(
        x, x_scales, weight, scales, m, m < tokens, tokens, first_row, rows - first_row,
        part * stages // splits * STAGE, (part + 1) * stages // splits * STAGE, width,
        across * BLOCK_M if DESCRIPTORS else None,
        BLOCKED, RAGGED, BLOCK_M, BLOCK_N, BLOCK_K, STAGES, PIECES,
    )  # fmt: skip
    # A product that started any sooner would crowd into the few multiprocessors that have room.
    let_next_start(OVERLAP)
    if partial is not None:
        place, inside = _places(m, n, tokens, rows)
        tl.store(partial + part * tokens * rows + place, sums, inside)
        tl.debug_barrier()  # every thread's stores must precede the arrival that announces them
        counter = arrivals + across * tl.num_programs(1) + tl.program_id(1)
        if tl.atomic_add(counter, 1, sem="acq_rel") < splits - 1:
            return
        tl.store(counter, 0)
        # The parts are added in a fixed order, so the result is the same whichever came last.
        sums = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
        AT_ONCE: constexpr = min(128 // BLOCK_M, 8)  # loads, as the registers allow
        for first in range(0, splits, AT_ONCE):
            for offset in tl.static_range(AT_ONCE):
                other = tl.full([1, 1], first + offset, tl.int32)
                own = partial + other * tokens * rows + place
                sums += tl.load(own, inside & (other < splits), 0.0, cache_modifier=".cg")
    store_product(out, sums, bias, m, n, tokens, rows, adds, scales is not None)


@triton.jit(do_not_specialize=["tokens"])
def expert_product(
    out: tensor,
    x: tensor,
    x_scales: tensor,
    weight: tensor,
    scales: tensor,
    counts: tensor,
    members: tensor,
    tokens: tensor,
    EXPERTS: constexpr,
    CHOSEN: constexpr,
    BY_TOKEN: constexpr,
    N: constexpr,
    K: constexpr,
    BLOCKED: constexpr,
    BLOCK_EXPERTS: constexpr,
    BLOCK_M: constexpr,
    BLOCK_N: constexpr,
    BLOCK_K: constexpr,
    STAGES: constexpr,
    OVERLAP: constexpr,
) -> None:
    """`out` has a row for each choice: token * CHOSEN + rank. So has x, unless it is BY_TOKEN.

    `experts.route` has listed each expert's choices. The grid has room for the most blocks that
    those lists can need, and each program works out which is its own.
    """
    block, each = tl.program_id(1), tl.arange(0, BLOCK_EXPERTS)
    wait_for_previous(OVERLAP)
    sizes = tl.load(counts + each, each < EXPERTS, 0)
    blocks = tl.cdiv(sizes, BLOCK_M)
    earlier = tl.cumsum(blocks) <= block
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    m = (block - tl.sum(tl.where(earlier, blocks, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    real = m < tl.load(counts + expert)
    choices = tl.load(members + expert * tokens + m, real, 0)
    first = tl.program_id(0) * BLOCK_N
    sums = _sums(
        x, x_scales, weight, scales, choices // CHOSEN if BY_TOKEN else choices, real,
        tokens if BY_TOKEN else tokens * CHOSEN, expert * N + first, N - first, 0, K, K, None,
        BLOCKED, K % BLOCK_K != 0, BLOCK_M, BLOCK_N, BLOCK_K, STAGES, 1,
    )  # fmt: skip
    n = first + tl.arange(0, BLOCK_N)[:, None]
    tl.store(out + choices[None, :].to(tl.int64) * N + n, sums, real[None, :] & (n < N))
