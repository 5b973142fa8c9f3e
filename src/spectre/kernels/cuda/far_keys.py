"""A chunk's attention to the far keys of its prompt, by cuDNN's kernel in PyTorch.

Far keys come before the chunk, so all of its queries see them. There that kernel takes a third less
time than `paged_attention`. But it knows no pages, and takes a tenth of a second to plan for each
new shape. So it gets copies of those keys in a few fixed shapes, and the rest stay with ours.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv

from spectre.kernels import Memory
from spectre.kernels.cuda.programs.far_keys import add_part, gather
from spectre.kernels.devices import has_fast_cudnn_attention
from spectre.kernels.layout import MOST_FAR_KEYS, PAGE, Batch
from spectre.kernels.weights import Attention, Dimensions, Heads
from spectre.speculation.arrays import Ints

LEAST_FAR_KEYS = 4096  # fewer would not repay their copy
QUERY_BLOCK = 512
KEY_RUNS = tuple(MOST_FAR_KEYS >> halvings for halvings in range(4))
QUERY_COUNTS = range(QUERY_BLOCK, 4 * QUERY_BLOCK + 1, QUERY_BLOCK)
LEAST_FILL = 0.75  # with more padding among its queries, the library would be the slower
# A pass with the library has no graph, and its host takes about a millisecond to launch a layer.
# The GPU should have as much to do, in floating-point operations.
LEAST_LAYER_WORK = 6e11
HEAD_WIDTHS = (64, 128, 256)
HEADS_A_PROGRAM = 16

# For a layer's output and inputs: each token's count of far keys, and the peaks of their softmax.
AttendFar = Callable[[Tensor, Tensor, Attention], tuple[Tensor, Tensor] | tuple[None, None]]


class _Piece(NamedTuple):
    """Some of a row's queries, with the far keys that they all see."""

    lane: int
    first: int  # of the step's tokens
    size: int
    keys: int


def library_attention(queries: Tensor, kv: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The result as [query, head, value], and the logarithms of its totals as [head, query]."""
    inputs = (each.transpose(0, 1)[None] for each in (queries, *kv.unbind(1)))
    attend = torch.ops.aten._scaled_dot_product_cudnn_attention
    out, log_totals, *_ = attend(*inputs, None, True, scale=scale)
    return out[0].transpose(0, 1).contiguous(), log_totals.contiguous()


def _pays(starts: Ints | int, sizes: Ints | int) -> bool:
    filled = sizes >= LEAST_FILL * QUERY_BLOCK * -(-sizes // QUERY_BLOCK)
    return bool(np.any(filled & (starts >= LEAST_FAR_KEYS)))


def _pieces(batch: Batch) -> Iterator[_Piece]:
    first, most = batch.spans_at, QUERY_COUNTS[-1]
    for lane, start, size in batch.spans:
        # All of a tile's queries must have the same far keys.
        stride = size if size <= most else most // batch.shape.tile * batch.shape.tile
        for at in range(0, size, stride):
            if _pays(start + at, count := min(stride, size - at)):
                yield _Piece(lane, first + at, count, (start + at) // KEY_RUNS[-1] * KEY_RUNS[-1])
        first += size


def _queries(qkv: Tensor, heads: Heads) -> Tensor:
    with_gates: Tensor = qkv[:, : heads.queries * heads.query_stride].unflatten(
        1, (heads.queries, -1)
    )
    return with_gates[:, :, : heads.width]


def _suits(heads: Heads) -> bool:
    is_plain = not (heads.sliding_window or heads.softcap)
    return is_plain and heads.queries > 0 and heads.width in HEAD_WIDTHS


class FarKeys:
    def __init__(self, size: Dimensions, device: torch.device, dtype: torch.dtype) -> None:
        is_faster = has_fast_cudnn_attention(device) and dtype.itemsize == 2
        self._usable = is_faster and any(map(_suits, size.heads))
        heads = max(size.heads, key=_suits)
        self._pair_work = 4 * heads.queries * heads.width  # for a query's token and a key's
        matrices = 3 * size.inner + heads.inputs + heads.queries * heads.width
        self._token_work = 2 * size.hidden * matrices
        self._planned: set[Heads] = set()

    def takes(self, starts: Ints, sizes: Ints) -> bool:
        # Most steps have only short rows, and this is the quickest way to tell.
        if not self._usable or sizes.max() < LEAST_FILL * QUERY_BLOCK:
            return False
        work = sizes @ (self._token_work + self._pair_work * (starts + sizes / 2))
        last_pieces = starts + (sizes - QUERY_COUNTS[-1]).clip(min=0)
        return bool(work >= LEAST_LAYER_WORK) and _pays(last_pieces, sizes)

    def for_step(self, batch: Batch, memory: Memory) -> AttendFar | None:
        if not (self._usable and batch.spans and self.takes(*np.array(batch.spans).T[1:])):
            return None
        pieces = list(_pieces(batch))
        counts = torch.zeros(batch.shape.tokens, dtype=torch.int32, device=batch.lane.device)
        for piece in pieces:
            counts[piece.first : piece.first + piece.size] = piece.keys

        def attend(
            out: Tensor, qkv: Tensor, layer: Attention
        ) -> tuple[Tensor, Tensor] | tuple[None, None]:
            if not _suits(heads := layer.heads):
                return None, None
            if heads not in self._planned:
                self._plan(heads, qkv, memory.tables.tokens.shape[1])
            peaks = qkv.new_empty(len(qkv), heads.queries, dtype=torch.float32)
            for piece in pieces:
                _attend(out, peaks, qkv, layer, memory, piece)
            return counts, peaks

        return attend

    def _plan(self, heads: Heads, like: Tensor, most_keys: int) -> None:
        """Runs each shape once, so that no later step waits for its plan."""
        self._planned.add(heads)
        for count, run in product(QUERY_COUNTS, (run for run in KEY_RUNS if run < most_keys)):
            queries = _queries(like.new_empty(count, heads.inputs), heads)
            library_attention(queries, like.new_empty(run, 2, heads.kv, heads.width), heads.scale)


def _attend(
    out: Tensor, peaks: Tensor, qkv: Tensor, layer: Attention, memory: Memory, piece: _Piece
) -> None:
    heads, cache, tables = layer.heads, memory.caches[layer.cache], memory.tables
    # No query's result depends on another, so the step's next tokens can fill up a block.
    count = cdiv(piece.size, QUERY_BLOCK) * QUERY_BLOCK
    rows = qkv[piece.first : piece.first + count]
    queries = _queries(
        rows if len(rows) == count else F.pad(rows, (0, 0, 0, count - len(rows))), heads
    )
    done = 0
    while done < piece.keys:
        run = next(run for run in KEY_RUNS if done + run <= piece.keys)
        kv = qkv.new_empty(run, 2, heads.kv, heads.width)
        gather[run // PAGE, heads.kv](
            kv, cache.kv, tables.pages[cache.group], piece.lane * tables.width + done // PAGE,
            *cache.scales, cache.kv.stride(0), heads.kv * heads.width, PAGE, 2 * heads.width,
        )  # fmt: skip
        add_part[piece.size, cdiv(heads.queries, HEADS_A_PROGRAM)](
            out, peaks, *library_attention(queries, kv, heads.scale), piece.first, len(queries),
            done, heads.queries, heads.width, HEADS_A_PROGRAM,
        )  # fmt: skip
        done += run
