"""The operations on CUDA: library matrix products, and Triton kernels around them.

In a step of a few tokens the products are Triton's too, so that each kernel can start before the
last has ended (see `programs.overlap`). A small model's step is mostly launches, so there they
are also fused with what surrounds them. The block sizes were tuned on an H200.
"""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from spectre.kernels import Attend, Memory
from spectre.kernels.cuda.attention.launch import CudaAttention
from spectre.kernels.cuda.delta import delta_net
from spectre.kernels.cuda.experts import CudaExperts
from spectre.kernels.cuda.fp8 import Narrower
from spectre.kernels.cuda.products import Products
from spectre.kernels.cuda.programs import fused, sampling
from spectre.kernels.cuda.programs.product import product
from spectre.kernels.cuda.tiled import scales_of
from spectre.kernels.devices import is_hopper
from spectre.kernels.layout import Batch, Rows, States, Tables
from spectre.kernels.weights import DeltaNet, Dimensions, Experts, Fp8Linear, Linear, Mlp
from spectre.speculation.drafter.outcomes import CANDIDATES

GATE_BLOCK = 1024  # values in a program of `gate`
SAMPLE_BLOCK = 4096  # logits that `sample` reads at a time
# The limits of `product`, whose weights and tokens must fit in shared memory.
FUSED_TOKENS, FUSED_HIDDEN, FUSED_INPUTS = 16, 1024, 4096
FUSED_ROWS = 12_288  # a head has more, and a tiled product reads those faster


class TritonOps:
    def __init__(
        self,
        size: Dimensions,
        device: torch.device,
        dtype: torch.dtype,
        drafts: bool = False,
        fp8_kv: bool = False,
        same_bits: bool = False,
    ) -> None:
        self._size, self._drafts, self.same_bits = size, drafts, same_bits
        self._hopper = hopper = is_hopper(device)
        self.has_fp8 = hopper and dtype is not torch.float32
        fuses = hopper and size.hidden <= FUSED_HIDDEN and dtype is torch.bfloat16
        self.fused_tokens = FUSED_TOKENS if fuses and not same_bits else 0
        self.products = Products(device, dtype, same_bits=same_bits)
        self._fp8 = Narrower(size, overlap=hopper)
        self._attention = CudaAttention(size, device, dtype, fp8_kv=fp8_kv, same_bits=same_bits)
        self._experts = CudaExperts(size, device, self._fp8, overlap=hopper)

    def tile(self, tokens: int, rows: Rows) -> int:
        return self._attention.tile(tokens, rows)

    def prepare(self, linear: Linear, experts: int = 1) -> None:
        """Weights are taken as they are stored."""

    def _norm(self, out: Tensor, x: Tensor, norm: Tensor, factor: float | None) -> Tensor:
        block = next_power_of_2(len(norm))
        fused.rms_norm[(x.numel() // len(norm),)](
            out, x, norm, factor, self._size.epsilon, len(norm), block, self._hopper,
            num_warps=min(max(block // 256, 1), 16), launch_pdl=self._hopper,
        )  # fmt: skip
        return out

    def norm(self, x: Tensor, norm: Tensor) -> Tensor:
        return self._norm(torch.empty_like(x), x, norm, None)

    def add_norm(self, x: Tensor, update: Tensor, norm: Tensor, factor: float = 1.0) -> Tensor:
        return self._norm(x, update, norm, factor)

    def _fuses(self, x: Tensor, linear: Linear) -> bool:
        rows, inputs = linear.weight.shape
        if len(x) > self.fused_tokens or inputs > FUSED_INPUTS or rows > FUSED_ROWS:
            return False
        # It leaves the tokens in 16 bits, which larger steps do not.
        return not isinstance(linear, Fp8Linear) or (self._drafts and not linear.blocked)

    def _fused_product(
        self, out: Tensor, x: Tensor, linear: Linear, norm: Tensor | None, *, adds: bool
    ) -> Tensor:
        (rows, inputs), tokens = linear.weight.shape, len(x)
        # A product that follows no norm has few outputs, so a program takes fewer.
        if tokens == 1:
            block_m, slices, warps = 1, 1, 4
            block_n = 4 if norm is None else 8
        else:
            block_m = max(next_power_of_2(tokens), 8)
            warps = 8 if norm is None and inputs >= 128 else 4
            block_n, slices = 128 // warps, warps
        scales, _ = scales_of(linear)
        chunk = min(max(next_power_of_2(inputs), 128), 1024)
        product[(cdiv(rows, block_n),)](
            out, x, linear.weight, scales, linear.bias, norm, tokens, self._size.epsilon,
            out.shape[1], inputs, rows > out.shape[1], self._size.gelu, adds,
            block_m, block_n, slices, chunk, cdiv(inputs, chunk), self._hopper,
            # Unless it is allowed this many registers, the assembler loads the weight in pieces.
            num_warps=warps, maxnreg=128 if warps > 4 else 255, launch_pdl=self._hopper,
        )  # fmt: skip
        return out

    def _product(
        self,
        x: Tensor,
        linear: Linear,
        norm: Tensor | None = None,
        *,
        gated: bool = False,
        onto: Tensor | None = None,
    ) -> Tensor:
        """x is first normed, or `gated` as the middle of an MLP is. The result is added `onto`."""
        adds = onto is not None
        out = x.new_empty(len(x), len(linear.weight)) if onto is None else onto
        fuses = self._fuses(x, linear)
        if isinstance(linear, Fp8Linear) and not fuses:
            narrowed = self._fp8.narrowed(x, linear, norm, gated=gated)
            return self.products.multiply(out, *narrowed, linear, adds=adds)
        if gated:
            x = self._gate(x)
        if fuses:
            return self._fused_product(out, x, linear, norm, adds=adds)
        x = x if norm is None else self.norm(x, norm)
        return self.products.multiply(out, x, None, linear, adds=adds)

    def _gate(self, both: Tensor) -> Tensor:
        out = both.new_empty(len(both), inner := both.shape[1] // 2)
        fused.gate[len(both), cdiv(inner, GATE_BLOCK)](
            out, both, inner, self._size.gelu, GATE_BLOCK, self._hopper, launch_pdl=self._hopper
        )
        return out

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return self._product(x, linear)

    def norm_linear(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor:
        return self._product(x, linear, norm)

    def add_linear(self, x: Tensor, update: Tensor, linear: Linear) -> Tensor:
        return self._product(update, linear, onto=x)

    def _mlp(self, x: Tensor, norm: Tensor, mlp: Mlp, onto: Tensor | None) -> Tensor:
        if not self._fuses(x, mlp.gate_up):
            return self._product(
                self._product(x, mlp.gate_up, norm), mlp.down, gated=True, onto=onto
            )
        inner = x.new_empty(len(x), mlp.down.weight.shape[1])
        self._fused_product(inner, x, mlp.gate_up, norm, adds=False)
        return self._product(inner, mlp.down, onto=onto)

    def mlp(self, x: Tensor, norm: Tensor, mlp: Mlp) -> Tensor:
        return self._mlp(x, norm, mlp, None)

    def add_mlp(self, x: Tensor, norm: Tensor, mlp: Mlp) -> Tensor:
        return self._mlp(x, norm, mlp, x)

    def add_experts(
        self, x: Tensor, inputs: Tensor, scores: Tensor, experts: Experts, real: Tensor
    ) -> Tensor:
        self._experts.add(x, inputs, scores, experts, real)
        return x

    def attention(self, batch: Batch, memory: Memory) -> Attend:
        return self._attention.for_step(batch, memory)

    def delta_net(
        self, inputs: Tensor, rates: Tensor, net: DeltaNet, batch: Batch, states: States
    ) -> Tensor:
        return delta_net(
            inputs,
            rates,
            net,
            batch,
            states,
            self._size.epsilon,
            overlap=self._hopper,
            same_bits=self.same_bits,
        )

    def sample(
        self, logits: Tensor, picks: Tensor, batch: Batch, tables: Tables, ids: Tensor | None = None
    ) -> Tensor:
        count, vocab = logits.shape
        result = torch.empty(1 + 2 * CANDIDATES, count, dtype=torch.int32, device=logits.device)
        block = min(next_power_of_2(vocab), SAMPLE_BLOCK)
        sampling.sample[(count,)](
            result, logits, ids, picks, batch.lane, batch.position, batch.following,
            tables.settings, tables.tokens, tables.width, count, CANDIDATES, vocab, block,
            num_warps=16,
        )  # fmt: skip
        return result
