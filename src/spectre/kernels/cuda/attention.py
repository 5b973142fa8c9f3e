"""Launches attention. The block sizes for heads of up to 256 values were tuned on an H200."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from spectre.kernels import Attend, Memory
from spectre.kernels.cuda.far_keys import FarKeys
from spectre.kernels.cuda.programs.attention import paged_attention
from spectre.kernels.cuda.programs.fused import rotate_and_store
from spectre.kernels.layout import PAGE, Batch, Rows, Shape
from spectre.kernels.weights import Attention, Dimensions, Heads

LONG_STEP = 192  # tokens; a smaller step would have too few long tiles to fill the GPU
SHORT_TILE = 8  # tokens; most verifications fit in one such tile
MANY_DECODES = 96  # rows of one token; so many fill the GPU with small programs
FEW_TOKENS = 8  # a step this small is split the most, so its parts have few keys each
MIN_BLOCK = 16  # the shortest side of a matrix that `tl.dot` takes
# BLOCK_M is the queries in a program: the tokens of a tile, times the heads of a group.
MAX_BLOCK_M = 128
PREFILL_BLOCK_M = 64  # a larger block than this is a prefill's
# With heads of more bytes than this, the usual blocks would not fit in shared memory. Hopper has
# enough for twice as many bytes.
WIDE_HEAD_BYTES, WIDE_MAX_BLOCK_M = 256, 32
ROTATE_VALUES = 2048  # in a program of `rotate_and_store`
PROGRAMS = 256  # about two for each multiprocessor of a large GPU


class _Blocks(NamedTuple):
    keys: int  # that a program takes at a time
    stages: int  # of its pipeline
    warps: int
    registers: int | None = None  # the most for a thread
    two_loops: bool = False  # a second loop takes time to start, which only many keys repay


def _block_d(heads: Heads) -> int:
    return max(next_power_of_2(heads.width), MIN_BLOCK)


def _most_tiles(shape: Shape, lanes: int) -> int:
    """Each lane may end in a partial one."""
    return min(shape.tokens, lanes + shape.tokens // shape.tile)


class CudaAttention:
    def __init__(
        self,
        size: Dimensions,
        device: torch.device,
        dtype: torch.dtype,
        *,
        hopper: bool,
        fp8_kv: bool,
    ) -> None:
        self._epsilon, self._dtype, self._hopper = size.epsilon, dtype, hopper
        self._tuned_for_fp8 = fp8_kv and hopper and dtype.itemsize == 2
        # Tiles suit the commonest layers. Any other takes a tile in several programs if need be.
        self._usual = usual = max(size.heads, key=size.heads.count)
        self.workers = max(PROGRAMS // usual.kv, 1)
        self.far_keys, self._forms = FarKeys(size, device, dtype), set(size.heads)
        # Where the parts of a split tile leave their sums, and count how many have finished.
        largest = self.tile(LONG_STEP, Rows.LONG)
        rows = self.workers * max(
            heads.kv * max(next_power_of_2(largest * heads.group), MIN_BLOCK)
            for heads in size.heads
        )
        self._partial = torch.empty(rows, max(map(_block_d, size.heads)), device=device)
        self._partial_sums = torch.empty(rows, 2, device=device)
        self._arrivals = torch.zeros(rows // MIN_BLOCK, dtype=torch.int32, device=device)

    def _is_wide(self, heads: Heads) -> bool:
        return _block_d(heads) * self._dtype.itemsize > WIDE_HEAD_BYTES

    def _most_queries(self, heads: Heads) -> int:
        fits_hopper = self._hopper and self._dtype.itemsize == 2 and heads.width <= WIDE_HEAD_BYTES
        return MAX_BLOCK_M if fits_hopper or not self._is_wide(heads) else WIDE_MAX_BLOCK_M

    def tile(self, tokens: int, rows: Rows) -> int:
        most = max(self._most_queries(self._usual) // self._usual.group, 1)
        if rows is Rows.LONG and tokens >= LONG_STEP:
            return most
        if rows is Rows.SINGLE and (tokens >= MANY_DECODES or self._tuned_for_fp8):
            return 1
        return min(SHORT_TILE, most, tokens)

    def most_parts(self, shape: Shape, lanes: int) -> int:
        """Each part needs a program of the step's grid, and room for its sums."""
        room = min(
            len(self._partial)
            // (heads.kv * max(next_power_of_2(shape.tile * heads.group), MIN_BLOCK))
            for heads in self._forms
        )
        return min(max(_most_tiles(shape, lanes), self.workers), room)

    def _blocks(self, heads: Heads, shape: Shape, block_m: int) -> _Blocks:
        """A block needs a load of its pages and then one of its keys, so it takes five stages to
        keep two blocks in flight.
        """
        if self._most_queries(heads) == WIDE_MAX_BLOCK_M:
            return _Blocks(32, 2, 4) if heads.width <= 256 else _Blocks(16, 3, 8)
        if self._is_wide(heads):
            return _Blocks(64, 3, 8) if block_m > PREFILL_BLOCK_M else _Blocks(32, 5, 8)
        if self._tuned_for_fp8:
            # Here a program is bound by its instructions, and larger blocks need fewer for a key.
            stages, warps = 5 if block_m == MIN_BLOCK else 3, 8 if block_m > PREFILL_BLOCK_M else 4
            return _Blocks(128, stages, warps, two_loops=True)
        if block_m > PREFILL_BLOCK_M:
            # With so few registers two programs share a multiprocessor, and one's softmax runs
            # beside the other's products.
            return _Blocks(64, 3, 8, 128 if self._hopper else None, two_loops=True)
        if shape.tile == 1 and shape.tokens >= MANY_DECODES and block_m == MIN_BLOCK:
            return _Blocks(64, 3, 2)
        if shape.tokens <= FEW_TOKENS and block_m == MIN_BLOCK:
            return _Blocks(32, 5, 4)
        return _Blocks(64, 5, 4)

    def for_step(self, batch: Batch, memory: Memory, workers: int) -> Attend:
        tables, tokens, tile = memory.tables, batch.shape.tokens, batch.shape.tile
        tiles = _most_tiles(batch.shape, tables.padding_lane)
        ancestors = batch.ancestors if batch.shape.trees else None
        far = self.far_keys.for_step(batch, memory)

        def attend(qkv: Tensor, layer: Attention) -> Tensor:
            heads, cache, block_d = layer.heads, memory.caches[layer.cache], _block_d(layer.heads)
            queries, pages = tile * heads.group, tables.pages[cache.group]
            form = *cache.scales, cache.kv.stride(0)
            block_m = min(max(next_power_of_2(queries), MIN_BLOCK), self._most_queries(heads))
            blocks, shares = self._blocks(heads, batch.shape, block_m), cdiv(queries, block_m)
            # Overlapping saves a few microseconds, which is nothing to a prefill.
            overlap = self._hopper and block_m <= PREFILL_BLOCK_M
            new_kv, block_heads = heads.kv * heads.stores, min(ROTATE_VALUES // block_d, 16)
            rotate_and_store[tokens, cdiv(heads.queries + 2 * new_kv, block_heads)](
                qkv, cache.kv, layer.qk_norm, memory.rotaries[layer.rotary], pages,
                batch.lane, batch.slot, batch.position, tables.width, *form, self._epsilon,
                heads.queries, new_kv, heads.width, heads.rotated, heads.query_stride,
                heads.normed_values, PAGE, block_heads, block_d // 2, overlap,
                launch_pdl=overlap,
            )  # fmt: skip
            out = qkv.new_empty(tokens, heads.queries * heads.width)
            if not heads.queries:
                return out
            far_sums = far(out, qkv, layer) if far else (None, None)
            paged_attention[heads.kv * shares, max(tiles, workers)](
                out, qkv, cache.kv, pages,
                batch.lane, batch.slot, batch.position, batch.visible, batch.stride,
                ancestors, batch.tile_first, batch.tile_size, batch.splits,
                self._partial, self._partial_sums, self._arrivals, *far_sums,
                tables.width, tiles, *form,
                heads.sliding_window, heads.scale, heads.softcap, heads.queries, heads.kv,
                heads.width, heads.inputs, heads.gated, PAGE, shares, block_m, blocks.keys,
                block_d, blocks.two_loops, overlap,
                num_warps=blocks.warps, num_stages=blocks.stages, maxnreg=blocks.registers,
                launch_pdl=overlap,
            )  # fmt: skip
            return out

        return attend
