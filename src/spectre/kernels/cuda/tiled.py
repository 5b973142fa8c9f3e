"""Launches Spectre's own product of tokens with a weight. Its tiles were tuned on an H200."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from spectre.kernels.cuda.gluon import has_gluon
from spectre.kernels.cuda.programs.tiled import tiled_product
from spectre.kernels.weights import SCALE_BLOCK, Fp8Linear, Linear

MULTIPROCESSORS = 132  # of an H100 or H200
PROGRAMS = 2 * MULTIPROCESSORS  # the most of a split product, so that all run at once
# A part of a split product has at least this many inputs, and this many for each token, because
# its sums must be written and read again.
LEAST_PART, LEAST_PART_A_TOKEN = 512, 32
TALL_ROWS = 4096  # a weight of so many rows fills the GPU with no split
# Tensor cores have other instructions for fewer tokens than this, which round FP8 differently.
LEAST_FP8_TILE = 16


class Tiles(NamedTuple):
    """How a product is cut up among programs."""

    tokens: int
    rows: int
    inputs: int  # that a program multiplies at a time
    stages: int  # of its pipeline
    pieces: int = 1  # how many times `inputs` a stage holds


def _usual_tiles(tokens: int, itemsize: int) -> Tiles:
    """Each fills nearly half of a multiprocessor's shared memory."""
    block_m = min(max(next_power_of_2(tokens), 8), 128)
    stages, pieces = {8: (5, 2), 16: (5, 2), 32: (4, 2), 64: (6, 1), 128: (4, 1)}[block_m]
    return Tiles(block_m, 64, SCALE_BLOCK // itemsize, stages, pieces)


def _unsplit_tiles(tokens: int, rows: int) -> Tiles:
    """For 16 bits on Hopper. There may be few programs, so each keeps many loads in flight."""
    block_m = min(max(next_power_of_2(tokens), 16), 128 if rows >= TALL_ROWS else 64)
    if block_m == 128:  # large tiles are the most efficient, but only if they fill the GPU
        programs = cdiv(tokens, 128) * cdiv(rows, 128)
        if programs <= MULTIPROCESSORS // 2:
            return Tiles(block_m, 64, 64, 8)
        return Tiles(block_m, 128, 64, 6 if programs <= MULTIPROCESSORS else 3)
    if block_m == 16 and rows < TALL_ROWS:
        return Tiles(8, 16, 256, 4, 2) if tokens <= 8 else Tiles(16, 16, 256, 6)
    inputs, stages = {16: (256, 5), 32: (256, 4), 64: (128, 6)}[block_m]
    # Where a second wave would be nearly empty, two programs share a multiprocessor.
    shares = MULTIPROCESSORS < rows // 64 <= PROGRAMS
    return Tiles(block_m, 64, inputs // 2 if shares else inputs, stages)


def _fp8_tiles(tokens: int, rows: int) -> Tiles:
    """For `fp8_product`. Two programs share a multiprocessor, unless each can have its own."""
    block_m = min(max(next_power_of_2(tokens), LEAST_FP8_TILE), 64)
    if cdiv(tokens, block_m) * cdiv(rows, 64) > MULTIPROCESSORS:
        stages, pieces = {16: (5, 2), 32: (4, 2), 64: (3, 2)}[block_m]
    else:
        stages, pieces = {16: (5, 4), 32: (4, 4), 64: (6, 2)}[block_m]
    return Tiles(block_m, 64, SCALE_BLOCK, stages, pieces)


def _multiply_fp8(out: Tensor, x: Tensor, x_scales: Tensor, linear: Fp8Linear, adds: bool) -> None:
    from spectre.kernels.cuda.programs.fp8_product import fp8_product, in_tiles

    tokens, (rows, inputs) = len(out), linear.weight.shape
    tiles = _fp8_tiles(tokens, rows)
    fp8_product[cdiv(tokens, tiles.tokens), cdiv(rows, tiles.rows)](
        out, in_tiles(x, tiles.tokens), x_scales, in_tiles(linear.weight, tiles.rows),
        linear.scales, linear.bias, tokens, rows, inputs, int(adds),
        linear.blocked, tiles.stages, tiles.pieces,
        maxnreg=128, launch_pdl=True,  # with more registers, two programs would not fit together
    )  # fmt: skip


class TiledProducts:
    def __init__(self, device: torch.device, *, hopper: bool, same_bits: bool) -> None:
        self._hopper, self._same_bits, self._has_gluon = hopper, same_bits, has_gluon(device)
        # How many parts of each split tile have finished.
        self._arrivals = torch.zeros(PROGRAMS, dtype=torch.int32, device=device)

    def multiply(
        self, out: Tensor, x: Tensor, x_scales: Tensor | None, linear: Linear, *, adds: bool
    ) -> Tensor:
        """x has the weight's type, and scales if that is FP8."""
        tokens, (rows, inputs) = len(out), linear.weight.shape
        is_quick_unsplit = rows >= TALL_ROWS and (x.itemsize > 1 or self._has_gluon)
        may_split = not (self._same_bits or is_quick_unsplit)
        # Hopper's copy engine loads tiles with far fewer instructions, if their rows are aligned.
        by_engine = self._hopper and not may_split and inputs * x.itemsize % 16 == 0
        if by_engine and self._has_gluon and isinstance(linear, Fp8Linear) and x_scales is not None:
            _multiply_fp8(out, x, x_scales, linear, adds)
            return out
        tiles = _usual_tiles(max(tokens, 1 if may_split else LEAST_FP8_TILE), x.itemsize)
        if by_engine and x.itemsize == 2:
            tiles = _unsplit_tiles(tokens, rows)
        across, down = cdiv(tokens, tiles.tokens), cdiv(rows, tiles.rows)
        least_part = max(LEAST_PART, LEAST_PART_A_TOKEN * tiles.tokens)
        splits = max(min(PROGRAMS // (across * down), inputs // least_part), 1) if may_split else 1
        partial = out.new_empty(splits, tokens, rows, dtype=torch.float32) if splits > 1 else None
        scales, blocked = scales_of(linear)
        ragged, weight = inputs % (tiles.inputs * tiles.pieces) != 0, linear.weight
        if by_engine:
            x = TensorDescriptor.from_tensor(x, [tiles.tokens, tiles.inputs])
            weight = TensorDescriptor.from_tensor(weight, [tiles.rows, tiles.inputs])
        tiled_product[across * splits, down](
            out, x, x_scales, weight, scales, linear.bias, partial, self._arrivals,
            tokens, rows, inputs, splits, int(adds), by_engine, blocked, ragged, *tiles,
            self._hopper, num_warps=min(tiles.rows // 16, 4), launch_pdl=self._hopper,
        )  # fmt: skip
        return out


def scales_of(linear: Linear) -> tuple[Tensor | None, bool]:
    """And whether they are by blocks."""
    return (linear.scales, linear.blocked) if isinstance(linear, Fp8Linear) else (None, False)
