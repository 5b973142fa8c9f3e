"""Launches the product of a few tokens with a large weight. Its tiles were tuned on an H200."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from spectre.kernels.cuda.programs.tiled import tiled_product
from spectre.kernels.weights import SCALE_BLOCK, Fp8Linear, Linear

PROGRAMS = 264  # two for each multiprocessor of an H100 or H200, so that all run at once
# A part of a split product has at least this many inputs, and this many for each token, because
# its sums must be written and read again.
LEAST_PART, LEAST_PART_A_TOKEN = 512, 32


class Tiles(NamedTuple):
    """How a product is cut up among programs."""

    tokens: int
    rows: int
    inputs: int  # that a program multiplies at a time
    stages: int  # of its pipeline
    pieces: int = 1  # how many times `inputs` a stage holds


def _tiles(tokens: int, itemsize: int) -> Tiles:
    """Each fills nearly half of a multiprocessor's shared memory."""
    block_m = min(max(next_power_of_2(tokens), 8), 128)
    stages, pieces = {8: (5, 2), 16: (5, 2), 32: (4, 2), 64: (6, 1), 128: (4, 1)}[block_m]
    return Tiles(block_m, 64, SCALE_BLOCK // itemsize, stages, pieces)


class TiledProducts:
    def __init__(self, device: torch.device, *, overlap: bool) -> None:
        self._overlap = overlap
        # How many parts of each split tile have finished.
        self._arrivals = torch.zeros(PROGRAMS, dtype=torch.int32, device=device)

    def multiply(
        self, out: Tensor, x: Tensor, x_scales: Tensor | None, linear: Linear, *, adds: bool
    ) -> Tensor:
        """x has the weight's type, and scales if that is FP8."""
        tokens, (rows, inputs) = len(out), linear.weight.shape
        tiles = _tiles(tokens, x.itemsize)
        across, down = cdiv(tokens, tiles.tokens), cdiv(rows, tiles.rows)
        least_part = max(LEAST_PART, LEAST_PART_A_TOKEN * tiles.tokens)
        splits = max(min(PROGRAMS // (across * down), inputs // least_part), 1)
        partial = out.new_empty(splits, tokens, rows, dtype=torch.float32) if splits > 1 else None
        scales, blocked = scales_of(linear)
        ragged = inputs % (tiles.inputs * tiles.pieces) != 0
        tiled_product[across * splits, down](
            out, x, x_scales, linear.weight, scales, linear.bias, partial, self._arrivals,
            tokens, rows, inputs, splits, int(adds), blocked, ragged, *tiles, self._overlap,
            launch_pdl=self._overlap,
        )  # fmt: skip
        return out


def scales_of(linear: Linear) -> tuple[Tensor | None, bool]:
    """And whether they are by blocks."""
    return (linear.scales, linear.blocked) if isinstance(linear, Fp8Linear) else (None, False)
