"""Launches attention. The block sizes for heads of up to 256 values were tuned on an H200."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from spectre.kernels import Attend, Memory
from spectre.kernels.cuda.attention.finish import finish_tiles, finish_trees
from spectre.kernels.cuda.attention.paged import paged_attention
from spectre.kernels.cuda.attention.parts import PART_FIELDS, PARTS_A_WORKER, plan_parts
from spectre.kernels.cuda.gluon import has_gluon
from spectre.kernels.cuda.programs.fused import rotate_and_store
from spectre.kernels.devices import is_hopper, multiprocessors
from spectre.kernels.layout import PAGE, Batch, Rows, Shape
from spectre.kernels.weights import Attention, Dimensions, Heads

LONG_STEP = 192  # tokens; a smaller step would have too few long tiles to fill the GPU
SHORT_TILE = 8  # tokens; most verifications fit in one such tile
MANY_DECODES = 96  # rows of one token; so many fill the GPU with small programs
FEW_TOKENS = 4  # a step this small is split the most, so its parts have few keys each
MIN_BLOCK = 16  # the shortest side of a matrix that `tl.dot` takes
# BLOCK_M is the queries in a program: the tokens of a tile, times the heads of a group.
MAX_BLOCK_M = 128
PREFILL_BLOCK_M = 64  # a larger block than this is a prefill's
# With heads of more bytes than this, the usual blocks would not fit in shared memory. Hopper has
# enough for twice as many bytes.
WIDE_HEAD_BYTES, WIDE_MAX_BLOCK_M = 256, 32
KEY_BLOCK = 64  # the keys that a program takes at a time, unless a step does better with others
# A step of up to this many tokens has few tiles, and so each is cut into many parts. Unless a tile
# has few queries, its last part would take longer to merge them than another kernel takes.
MUCH_CUT_TOKENS = 64
FINISHERS = 16  # programs of `finish_tiles` or `finish_trees` for each multiprocessor
PLANNERS = 32  # programs of `plan_parts`
ROTATE_VALUES = 2048  # in a program of `rotate_and_store`
# The room for the sums of parts: so many tokens, unless those would take more than so many values.
ROOM_TOKENS, ROOM_VALUES = 8192, 1 << 25


class _Blocks(NamedTuple):
    keys: int  # that a program takes at a time
    stages: int  # of its pipeline
    warps: int
    two_loops: bool = True  # a second loop takes time to start, which only many keys repay
    resident: int = 2  # programs on a multiprocessor
    registers: int | None = None  # the most for a thread


def _block_d(heads: Heads) -> int:
    return max(next_power_of_2(heads.width), MIN_BLOCK)


def _paths(ancestors: Tensor) -> Tensor:
    """For each node, the numbers of its bits that are set, in order. Zeros follow them."""
    bits = ancestors[:, None] >> torch.arange(64, device=ancestors.device) & 1
    found, numbers = bits.sort(descending=True, stable=True)
    return numbers * found


class CudaAttention:
    def __init__(
        self,
        size: Dimensions,
        device: torch.device,
        dtype: torch.dtype,
        *,
        fp8_kv: bool,
        same_bits: bool,
    ) -> None:
        self._epsilon, self._dtype, self._same_bits = size.epsilon, dtype, same_bits
        self._hopper = is_hopper(device)
        self._has_gluon = has_gluon(device)
        self._tuned_for_fp8 = fp8_kv and self._hopper and dtype.itemsize == 2
        self._multiprocessors = multiprocessors(device)
        # Tiles suit the commonest layers. Any other takes a tile in several programs if need be.
        self._usual = max(size.heads, key=size.heads.count)
        queries = max(heads.queries for heads in size.heads)
        values = max(heads.queries * (_block_d(heads) + 4) for heads in size.heads)
        self._room_tokens = min(ROOM_TOKENS, ROOM_VALUES // values)
        self._room = torch.empty(self._room_tokens * values, device=device)
        # How many of each tile's sets of sums have been stored. All are zeros between layers.
        self._arrivals = torch.zeros(self._room_tokens * queries, dtype=torch.int32, device=device)

    def _is_wide(self, heads: Heads) -> bool:
        return _block_d(heads) * self._dtype.itemsize > WIDE_HEAD_BYTES

    def _most_queries(self, heads: Heads) -> int:
        if self._same_bits and not self._hopper:  # storing a segment's sums takes shared memory
            return MIN_BLOCK if self._is_wide(heads) else WIDE_MAX_BLOCK_M
        fits_hopper = self._hopper and self._dtype.itemsize == 2 and heads.width <= WIDE_HEAD_BYTES
        return MAX_BLOCK_M if fits_hopper or not self._is_wide(heads) else WIDE_MAX_BLOCK_M

    def tile(self, tokens: int, rows: Rows) -> int:
        most = max(self._most_queries(self._usual) // self._usual.group, 1)
        if rows is Rows.LONG and tokens >= LONG_STEP:
            return most
        if rows is Rows.SINGLE:
            return 1
        return min(SHORT_TILE, most, tokens)

    def _blocks(self, heads: Heads, shape: Shape, block_m: int) -> _Blocks:
        """A block needs a load of its pages and then one of its keys, so it takes five stages to
        keep two blocks in flight. For the same bits, a layer's blocks have one size in any step.
        """
        is_prefill, is_free = block_m > PREFILL_BLOCK_M, not self._same_bits
        if self._is_wide(heads) and self._most_queries(heads) <= WIDE_MAX_BLOCK_M:
            return _Blocks(32, 2, 4, False) if heads.width <= 256 else _Blocks(16, 3, 8, False)
        if self._is_wide(heads):
            keys = 32 if is_free and not is_prefill else KEY_BLOCK
            stages = 5 if keys * block_m < KEY_BLOCK * PREFILL_BLOCK_M else 3  # as memory allows
            return _Blocks(keys, stages, 8, two_loops=False, resident=1)
        if self._tuned_for_fp8 and is_free:
            # Here a program is bound by its instructions, and larger blocks need fewer for a key.
            return _Blocks(128, 5 if block_m == MIN_BLOCK else 3, 8 if is_prefill else 4)
        if is_prefill and self._hopper and is_free:
            # With so few registers two programs share a multiprocessor, and one's softmax runs
            # beside the other's products.
            return _Blocks(KEY_BLOCK, 3, 8, registers=128)
        if is_prefill:
            return _Blocks(KEY_BLOCK, 3, 8, resident=1)
        if shape.tile == 1 and shape.tokens >= MANY_DECODES and block_m == MIN_BLOCK:
            return _Blocks(KEY_BLOCK, 3, 2, two_loops=False, resident=4)
        if is_free and shape.tokens <= FEW_TOKENS and block_m == MIN_BLOCK:
            return _Blocks(32, 5, 4, two_loops=False)
        return _Blocks(KEY_BLOCK, 5, 4, two_loops=is_free and block_m > MIN_BLOCK)

    def _suits_prompt_kernel(self, heads: Heads, shape: Shape) -> bool:
        fills_a_program = PREFILL_BLOCK_M < shape.tile * heads.group <= MAX_BLOCK_M
        is_plain = heads.width in (64, 128, 256) and not (heads.softcap or shape.trees)
        return self._has_gluon and self._dtype.itemsize == 2 and fills_a_program and is_plain

    def for_step(self, batch: Batch, memory: Memory) -> Attend:
        tables, shape, same_bits = memory.tables, batch.shape, self._same_bits
        # Each lane may end in a partial tile.
        tiles = min(shape.tokens, tables.padding_lane + shape.tokens // shape.tile)
        by_node = shape.trees and same_bits
        assert not by_node or shape.tokens <= self._room_tokens, "every node's sums are stored"
        paths = _paths(batch.ancestors) if by_node else None
        ancestors = batch.ancestors if shape.trees and not by_node else None

        @cache  # layers of one form share a plan
        def planned(window: int, keys: int, workers: int) -> Tensor:
            parts = self._arrivals.new_empty(
                1 + tiles + PARTS_A_WORKER.value * workers, PART_FIELDS.value
            )
            plan_parts[(min(workers, PLANNERS),)](
                parts, batch.lane, batch.slot, batch.position, batch.visible, batch.tile_first,
                batch.tile_size, tiles, workers, self._room_tokens, window, keys,
                same_bits, by_node,
            )  # fmt: skip
            return parts

        def finishers(for_a_tile: int) -> tuple[int, int]:
            return for_a_tile, min(tiles, cdiv(FINISHERS * self._multiprocessors, for_a_tile))

        def attend(qkv: Tensor, layer: Attention) -> Tensor:
            heads, kv, block_d = layer.heads, memory.caches[layer.cache], _block_d(layer.heads)
            queries, pages = shape.tile * heads.group, tables.pages[kv.group]
            form = tables.width, *kv.scales, kv.kv.stride(0)
            block_m = min(max(next_power_of_2(queries), MIN_BLOCK), self._most_queries(heads))
            # Overlapping saves a few microseconds, which is nothing to a prefill.
            overlap = self._hopper and block_m <= PREFILL_BLOCK_M
            new_kv, block_heads = heads.kv * heads.stores, min(ROTATE_VALUES // block_d, 16)
            blocks, teams = self._blocks(heads, shape, block_m), heads.kv * cdiv(queries, block_m)
            for_prompts = self._suits_prompt_kernel(heads, shape)
            keys, resident = blocks.keys, blocks.resident
            if for_prompts:  # longer blocks take a tenth less time, but more registers
                has_room = heads.width <= 128 and kv.kv.itemsize == 2
                keys, resident = KEY_BLOCK * (2 if has_room and not same_bits else 1), 1
            workers = max(self._multiprocessors * resident // max(teams, 1), 1)
            parts = planned(heads.sliding_window, keys, workers) if teams else None
            rotate_and_store[shape.tokens, cdiv(heads.queries + 2 * new_kv, block_heads)](
                qkv, kv.kv, layer.qk_norm, memory.rotaries[layer.rotary], pages,
                batch.lane, batch.slot, batch.position, *form, self._epsilon,
                heads.queries, new_kv, heads.width, heads.rotated, heads.query_stride,
                heads.normed_values, PAGE, block_heads, block_d // 2, overlap,
                launch_pdl=overlap,
            )  # fmt: skip
            out = qkv.new_empty(shape.tokens, heads.queries * heads.width)
            sizes = heads.queries, heads.kv, heads.width, heads.inputs, heads.gated
            shared = (
                out, qkv, kv.kv, pages, parts, self._room,
                batch.slot, batch.position, batch.visible, batch.stride, *form,
                heads.sliding_window, heads.scale, *sizes, PAGE, keys, same_bits,
            )  # fmt: skip
            if not teams:  # the layer only stores KV
                return out
            is_much_cut = shape.tokens <= MUCH_CUT_TOKENS and block_m > MIN_BLOCK
            if for_prompts:
                from spectre.kernels.cuda.attention.hopper import prompt_attention

                prompt_attention[(self._multiprocessors,)](*shared)
            else:
                paged_attention[teams, max(tiles, workers)](
                    *shared, ancestors, None if by_node or is_much_cut else self._arrivals,
                    heads.softcap, min(next_power_of_2(queries), block_m), block_m, block_d,
                    blocks.two_loops, overlap, num_warps=blocks.warps, num_stages=blocks.stages,
                    maxnreg=blocks.registers, launch_pdl=overlap,
                )  # fmt: skip
            if by_node:
                finish_trees[finishers(heads.kv * shape.tile * cdiv(heads.group, MIN_BLOCK))](
                    *shared, paths, heads.softcap, MIN_BLOCK, block_d, overlap,
                    num_warps=max(block_d // 64, 2), num_stages=min(blocks.stages, 3),
                    launch_pdl=overlap,
                )  # fmt: skip
            elif for_prompts or is_much_cut:
                at_once, warps = (MIN_BLOCK, 4) if for_prompts else (1, 1)
                finish_tiles[finishers(heads.kv * cdiv(queries, at_once))](
                    out, qkv, parts, self._room, kv.scales[1], *sizes, at_once, block_d, overlap,
                    num_warps=warps, launch_pdl=overlap,
                )  # fmt: skip
            return out

        return attend
