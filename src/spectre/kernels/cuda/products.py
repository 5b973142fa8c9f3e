"""Chooses between Spectre's own matrix product and the library's.

For the same bits, a product adds its terms from first to last, with no split. The library does that
for most shapes, and for nearly all if it is asked to, but does not promise it. So it gets a shape
only once it has given the bits of Spectre's own product for random tokens.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spectre.kernels.cuda.tiled import TALL_ROWS, TiledProducts, scales_of
from spectre.kernels.devices import has_block_scaled_gemm, is_hopper
from spectre.kernels.weights import SCALE_BLOCK, Fp8Linear, Linear

# On an H200, the library's product is the faster for more tokens than these.
OWN_TOKENS, OWN_TOKENS_FOR_FEW_ROWS = 64, 16
# Another order of additions changes about one result in a thousand, and far fewer in FP8. So
# trials go on until there are this many results, or this many trials.
TRIAL_RESULTS, MOST_TRIALS = 1 << 20, 64
TRIAL_TOKENS = 8  # only multiples of this are tried, as the sizes of graphs are
TIMINGS = 3
QUEUEING_CYCLES = 1_000_000  # the GPU waits so long before a timing, so that no launch is timed

Product = Callable[..., Tensor]  # as `Products.multiply`


@contextlib.contextmanager
def _no_split() -> Iterator[None]:
    """Only cuBLASLt can be told so."""
    cuda, matmul = torch.backends.cuda, torch.backends.cuda.matmul
    before = cuda.preferred_blas_library()
    names = "allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction"
    allowed = [(getattr(matmul, name), getattr(matmul, f"{name}_split_k")) for name in names]
    cuda.preferred_blas_library("cublaslt")
    for name in names:
        setattr(matmul, name, (False, False))
    try:
        yield
    finally:
        cuda.preferred_blas_library(before)
        for name, value in zip(names, allowed, strict=True):
            setattr(matmul, name, value)


def _library_product(
    out: Tensor, x: Tensor, x_scales: Tensor | None, linear: Linear, *, adds: bool
) -> Tensor:
    if isinstance(linear, Fp8Linear) and x_scales is not None:
        # One scale a token is a column, whose strides must say so.
        x_scales = x_scales.T if linear.blocked else x_scales.view(len(out), 1)
        scales = linear.scales.T if linear.blocked else linear.scales.view(1, -1)
        product = torch.empty_like(out) if adds else out
        torch._scaled_mm(x, linear.weight.T, x_scales, scales, out_dtype=out.dtype, out=product)
        if linear.bias is not None:
            product.add_(linear.bias)
        return out.add_(product) if adds else out
    if not adds:
        return F.linear(x, linear.weight, linear.bias)
    out.addmm_(x, linear.weight.T)
    return out if linear.bias is None else out.add_(linear.bias)


def _unsplit_library_product(*arguments: Any, adds: bool) -> Tensor:
    with _no_split():
        return _library_product(*arguments, adds=adds)


def _milliseconds(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(QUEUEING_CYCLES)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


class Products:
    def __init__(self, device: torch.device, dtype: torch.dtype, *, same_bits: bool) -> None:
        self._own = TiledProducts(device, hopper=is_hopper(device), same_bits=same_bits)
        self._same_bits, self._library_takes_blocks = same_bits, has_block_scaled_gemm(device)
        self.own_tokens = OWN_TOKENS if is_hopper(device) and dtype.itemsize == 2 else 0
        self._chosen: dict[object, Product] = {}

    def _suits_library(self, out: Tensor, linear: Linear) -> bool:
        tokens, (rows, inputs) = len(out), linear.weight.shape
        if not isinstance(linear, Fp8Linear):
            most = OWN_TOKENS if rows >= TALL_ROWS else OWN_TOKENS_FOR_FEW_ROWS
            return tokens > min(most, self.own_tokens)
        in_blocks = not (tokens % 4 or rows % SCALE_BLOCK or inputs % (4 * SCALE_BLOCK))
        if tokens <= OWN_TOKENS or (
            linear.blocked and not (self._library_takes_blocks and in_blocks)
        ):
            return False
        return out.dtype is torch.bfloat16 and rows % 16 == 0 and inputs % 16 == 0

    def _tried(
        self, out: Tensor, x: Tensor, x_scales: Tensor | None, linear: Linear, *, adds: bool
    ) -> Product:
        """A quick product that has the bits of Spectre's own for this shape."""

        def agrees(product: Product) -> bool:
            tokens = torch.randn_like(x, dtype=out.dtype).to(x.dtype)
            inputs = tokens, None if x_scales is None else torch.rand_like(x_scales), linear
            # What is added to must be small, or it would hide the product's last bits.
            ours = torch.randn_like(out).div_(1024)
            theirs = product(ours.clone(), *inputs, adds=adds)
            return torch.equal(self._own.multiply(ours, *inputs, adds=adds), theirs)

        def time_of(product: Product) -> float:
            work = partial(product, torch.zeros_like(out), x, x_scales, linear, adds=adds)
            return min(_milliseconds(work) for _ in range(TIMINGS))

        trials = range(0, TRIAL_RESULTS, out.numel())[:MOST_TRIALS]
        if all(agrees(_library_product) for _ in trials):
            return _library_product
        # For some shapes, the kernel that it finds with no split is many times slower.
        unsplit, own = _unsplit_library_product, self._own.multiply
        is_better = all(agrees(unsplit) for _ in trials) and time_of(unsplit) < time_of(own)
        return unsplit if is_better else own

    def multiply(
        self, out: Tensor, x: Tensor, x_scales: Tensor | None, linear: Linear, *, adds: bool
    ) -> Tensor:
        """x has the weight's type, and scales if that is FP8. Without `adds`, `out` may be left."""
        arguments = out, x, x_scales, linear
        product: Product = self._own.multiply
        if self._suits_library(out, linear) and not self._same_bits:
            product = _library_product
        elif self._suits_library(out, linear) and out.is_cuda and len(out) % TRIAL_TOKENS == 0:
            form = out.shape, x.shape, x.dtype, scales_of(linear)[1], linear.bias is None, adds
            if form not in self._chosen:
                self._chosen[form] = self._tried(*arguments, adds=adds)
            product = self._chosen[form]
        return product(*arguments, adds=adds)
