"""Launches a mixture of experts. The grids fit any routing, so a CUDA graph can hold them."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from spectre.kernels.cuda.fp8 import Narrower
from spectre.kernels.cuda.programs import fused
from spectre.kernels.cuda.programs.experts import gather, route
from spectre.kernels.cuda.programs.tiled import expert_product
from spectre.kernels.cuda.tiled import Tiles, scales_of
from spectre.kernels.weights import SCALE_BLOCK, Dimensions, Experts, Fp8Linear, Linear

BLOCK = 1024  # values in a program of `gate` or `gather`
MOST_EXPERTS = 4096
FEW_CHOICES = 32


def _tiles(choices: int, experts: int, itemsize: int, *, hopper: bool) -> Tiles:
    """Tuned on an H200. A tile has room for an expert with somewhat more than its share."""
    block_m = min(max(next_power_of_2(cdiv(3 * choices, 2 * experts)), 16), 64)
    inputs = SCALE_BLOCK if itemsize == 1 else 256 // itemsize
    if block_m > 16:
        return Tiles(block_m, 128, SCALE_BLOCK // itemsize, 4 if hopper else 3)
    # With few experts at work, it takes thin tiles to fill the GPU.
    if choices <= FEW_CHOICES or not hopper:
        return Tiles(block_m, 64, inputs, 4)
    return Tiles(block_m, 128, inputs, 3)


class CudaExperts:
    def __init__(
        self, size: Dimensions, device: torch.device, fp8: Narrower, *, overlap: bool
    ) -> None:
        self._size, self._fp8, self._overlap = size, fp8, overlap
        # How many tokens chose each expert. It is all zeros between layers.
        self._counts = torch.zeros(MOST_EXPERTS, dtype=torch.int32, device=device)

    def add(
        self, x: Tensor, inputs: Tensor, scores: Tensor, experts: Experts, real: Tensor
    ) -> None:
        (tokens, hidden), count, chosen = x.shape, experts.count, experts.chosen
        overlap, block_experts = self._overlap, next_power_of_2(count)
        shares = x.new_empty(tokens, chosen, dtype=torch.float32)
        members = x.new_empty(count, tokens, dtype=torch.int32)
        route[(tokens,)](
            shares, self._counts, members, scores, experts.gains, real, count, chosen,
            experts.renormalized, scores.stride(0), block_experts, next_power_of_2(chosen), overlap,
            num_warps=1, launch_pdl=overlap,
        )  # fmt: skip
        both = self._product(inputs, experts.gate_up, experts, members, first=True)
        outputs = self._product(both, experts.down, experts, members, first=False)
        gather[tokens, cdiv(hidden, BLOCK)](
            x, outputs, shares, self._counts, real, count, chosen, hidden, block_experts, BLOCK,
            overlap, launch_pdl=overlap,
        )  # fmt: skip

    def _product(
        self, x: Tensor, linear: Linear, experts: Experts, members: Tensor, *, first: bool
    ) -> Tensor:
        """The `first` product takes tokens. The second takes its outputs, and gates them."""
        (count, tokens), overlap = members.shape, self._overlap
        rows, inputs = len(linear.weight) // count, linear.weight.shape[1]
        choices, x_scales, (scales, blocked) = tokens * experts.chosen, None, scales_of(linear)
        out = x.new_empty(choices, rows)
        if isinstance(linear, Fp8Linear):
            x, x_scales = self._fp8.narrowed(x, linear, gated=not first)
        elif not first:
            both, x = x, x.new_empty(choices, inputs)
            fused.gate[choices, cdiv(inputs, BLOCK)](
                x, both, inputs, self._size.gelu, BLOCK, overlap, launch_pdl=overlap
            )
        tiles = _tiles(choices, count, x.itemsize, hopper=overlap)
        blocks = min(choices, count + choices // tiles.tokens)
        expert_product[cdiv(rows, tiles.rows), blocks](
            out, x, x_scales, linear.weight, scales, self._counts, members, tokens,
            count, experts.chosen, first, rows, inputs, blocked, next_power_of_2(count),
            *tiles[:4], overlap, launch_pdl=overlap,
        )  # fmt: skip
        return out
