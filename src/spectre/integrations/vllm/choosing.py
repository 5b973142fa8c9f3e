"""Choosing a step's drafts and accepting them, on vLLM's own tensors, in one launch each."""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from triton.language import constexpr, tensor

from spectre.integrations.vllm.branches import BranchTable
from spectre.protocol.messages import MAX_BRANCHES
from spectre.speculation.arrays import MAX_DRAFTS, Ints


def flattened(table: BranchTable, rows: Ints) -> NDArray[np.int32]:
    """A line for each request, so that one copy takes it all: its row, its starts, its tokens."""
    columns = rows[:, None], table.starts, table.tokens.reshape(len(rows), -1)
    return np.concatenate(columns, axis=1, dtype=np.int32, casting="unsafe")


def follow(lines: Tensor, branches: int, texts: Tensor, lengths: Tensor, drafts: Tensor) -> None:
    """Writes the rest of each request's first valid branch over its row of `drafts`."""
    length = (lines.shape[1] - 1) // branches - 1
    sizes = texts.stride(0), drafts.shape[1], branches, length
    _follow[(len(lines),)](lines, texts, lengths, drafts, *sizes, MAX_BRANCHES, MAX_DRAFTS)


# One program is compiled for all sizes, so that no new size stalls a step.
@triton.jit(do_not_specialize=["branches", "length"])  # type: ignore[untyped-decorator]
def _follow(
    lines: tensor,
    texts: tensor,
    lengths: tensor,
    drafts: tensor,
    text_stride: tensor,
    depth: tensor,
    branches: tensor,
    length: tensor,
    BRANCHES: constexpr,
    PLACES: constexpr,
) -> None:
    line = lines + tl.program_id(0) * (1 + branches * (1 + length))
    row, tokens = tl.load(line).to(tl.int64), line + 1 + branches
    branch, place = tl.arange(0, BRANCHES), tl.arange(0, PLACES)
    starts = tl.load(line + 1 + branch, mask=branch < branches, other=-1)
    used = tl.load(lengths + row) - starts
    in_reach = (starts >= 0) & (used > 0) & (used < length)
    known = in_reach[:, None] & (place[None, :] < used[:, None])
    expected = tl.load(tokens + branch[:, None] * length + place[None, :], mask=known, other=0)
    text = texts + row * text_stride
    committed = tl.load(text + starts[:, None] + place[None, :], mask=known, other=0)
    valid = in_reach & (tl.sum((expected != committed).to(tl.int32), axis=1) == 0)
    first = tl.min(tl.where(valid, branch, BRANCHES), axis=0)
    rest = tl.sum(tl.where(branch == first, used, 0), axis=0) + place
    present = rest < tl.where(first < BRANCHES, length, 0)
    chosen = tl.load(tokens + first * length + rest, mask=present, other=0)
    tl.store(drafts + row * depth + place, chosen.to(tl.int64), mask=present & (place < depth))


def accept(drawn: Tensor, inputs: Tensor, starts: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Each request's row of the tokens drawn after its `inputs`, and how many of them count."""
    tokens, counts = drawn.new_empty(len(starts) - 1, width), starts.new_empty(len(starts) - 1)
    _accept[(len(counts),)](tokens, counts, drawn, inputs, starts, width, 2 * MAX_DRAFTS)
    return tokens, counts


@triton.jit  # type: ignore[untyped-decorator]
def _accept(
    tokens: tensor,
    counts: tensor,
    drawn: tensor,
    inputs: tensor,
    starts: tensor,
    width: tensor,
    PLACES: constexpr,
) -> None:
    request, place = tl.program_id(0), tl.arange(0, PLACES)
    at, end = tl.load(starts + request) + place, tl.load(starts + request + 1)
    own = tl.load(drawn + at, mask=at < end, other=0)
    drafts = tl.load(inputs + at + 1, mask=at + 1 < end, other=-1)
    tl.store(tokens + request * width + place, own, mask=place < width)
    tl.store(counts + request, 1 + tl.min(tl.where(own == drafts, PLACES, place), axis=0))
