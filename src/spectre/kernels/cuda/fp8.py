"""Narrows the tokens for a product with FP8 weights, so that tensor cores can take both.

That is so in a step of any size. If small steps kept 16 bits, a verification would round a token
quite differently from a plain step, and drafts would change answers.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from spectre.kernels.cuda.programs.fused import narrow
from spectre.kernels.weights import FP8, SCALE_BLOCK, Dimensions, Fp8Linear


class Narrowed(NamedTuple):
    """Tokens in FP8."""

    values: Tensor
    scales: Tensor  # [group of inputs, token]


class Narrower:
    def __init__(self, size: Dimensions, *, overlap: bool) -> None:
        self._size, self._overlap = size, overlap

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
