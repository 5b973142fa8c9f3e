"""Products with FP8 weights. The tokens are narrowed to FP8 too, so that tensor cores take both.

That is so in a step of any size. If small steps kept 16 bits, a verification would round a token
quite differently from a plain step, and drafts would change answers.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from spectre.kernels.cuda.programs.fused import narrow
from spectre.kernels.cuda.tiled import TiledProducts
from spectre.kernels.weights import FP8, SCALE_BLOCK, Dimensions, Fp8Linear

OWN_TOKENS = 64  # on an H200, the library's product is the faster for more


class Narrowed(NamedTuple):
    """Tokens in FP8."""

    values: Tensor
    scales: Tensor  # [group of inputs, token]


class Fp8Products:
    def __init__(
        self, size: Dimensions, tiled: TiledProducts, *, overlap: bool, library_takes_blocks: bool
    ) -> None:
        self._size, self._tiled, self._overlap = size, tiled, overlap
        self._library_takes_blocks = library_takes_blocks

    def narrowed(
        self, x: Tensor, linear: Fp8Linear, norm: Tensor | None = None, *, gated: bool = False
    ) -> Narrowed:
        """x as `linear` takes it: after a `norm`, or after an MLP's gate."""
        inputs = linear.weight.shape[1]
        block = max(next_power_of_2(inputs), SCALE_BLOCK)
        group = SCALE_BLOCK if linear.blocked else block
        if linear.blocked and norm is None:  # no program then needs the whole token
            block = min(block, 2048)
        out = Narrowed(
            x.new_empty(len(x), inputs, dtype=FP8),
            x.new_empty(cdiv(inputs, group), len(x), dtype=torch.float32),
        )
        narrow[len(x), cdiv(inputs, block)](
            *out, x, norm, self._size.epsilon, inputs, gated, self._size.gelu, group, block,
            self._overlap, num_warps=min(max(block // 512, 1), 16), launch_pdl=self._overlap,
        )  # fmt: skip
        return out

    def multiply(self, out: Tensor, x: Narrowed, linear: Fp8Linear, *, adds: bool) -> Tensor:
        if (self._library_takes_blocks or not linear.blocked) and _suits_library(out, linear):
            return _library_product(out, x, linear, adds=adds)
        return self._tiled.multiply(out, *x, linear, adds=adds)


def _suits_library(out: Tensor, linear: Fp8Linear) -> bool:
    rows, inputs = linear.weight.shape
    if len(out) <= OWN_TOKENS:
        return False
    if linear.blocked and (len(out) % 4 or rows % SCALE_BLOCK or inputs % (4 * SCALE_BLOCK)):
        return False
    return out.dtype is torch.bfloat16 and rows % 16 == 0 and inputs % 16 == 0


def _library_product(out: Tensor, x: Narrowed, linear: Fp8Linear, *, adds: bool) -> Tensor:
    tokens = len(out)
    # One scale a token is a column, whose strides must say so.
    x_scales = x.scales.T if linear.blocked else x.scales.view(tokens, 1)
    scales = linear.scales.T if linear.blocked else linear.scales.view(1, -1)
    product = torch.empty_like(out) if adds else out
    torch._scaled_mm(x.values, linear.weight.T, x_scales, scales, out_dtype=out.dtype, out=product)
    if linear.bias is not None:
        product.add_(linear.bias)
    return out.add_(product) if adds else out
