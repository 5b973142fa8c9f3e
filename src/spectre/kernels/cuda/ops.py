"""The operations on CUDA: library matrix products, and Triton kernels around them.

A small model's step of a few tokens is bound by launches, so there the products are Triton's too,
and the kernels run as a relay. The block sizes were tuned on an H200.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from spectre.kernels import Attend, Memory
from spectre.kernels.cuda import fused, sampling
from spectre.kernels.cuda.attention import paged_attention
from spectre.kernels.cuda.product import product
from spectre.kernels.layout import PAGE, Batch, Rows, Tables
from spectre.kernels.weights import Dimensions, Layer, Linear
from spectre.speculation.drafter.outcomes import CANDIDATES

LONG_STEP = 192  # a smaller one has too few long tiles to fill the GPU
SHORT_TILE = 8
CROWD = 96  # rows of one token: enough for many small programs on each multiprocessor
MAX_BLOCK_M = 128
PROGRAMS = 256  # about two for each multiprocessor of a large GPU
# The limits of `product`, whose weights and tokens must fit in shared memory.
FUSED_TOKENS, FUSED_HIDDEN, FUSED_INPUTS = 16, 1024, 3072


class TritonOps:
    def __init__(self, size: Dimensions, device: torch.device, dtype: torch.dtype) -> None:
        self._size = size
        self._group = size.heads // size.kv_heads
        self._block_d = max(next_power_of_2(size.head), 16)
        # Wide rows would not fit shared memory in the usual blocks.
        self._wide = self._block_d * dtype.itemsize > 256
        self._hopper = device.type == "cuda" and _is_hopper(device)
        inputs = max(size.inner, size.heads * size.head)
        small = size.hidden <= FUSED_HIDDEN and inputs <= FUSED_INPUTS
        self.fused_tokens = FUSED_TOKENS * (self._hopper and small and dtype is torch.bfloat16)
        self.workers = max(PROGRAMS // size.kv_heads, 1)
        parts = self.workers * size.kv_heads
        rows = parts * max(MAX_BLOCK_M, next_power_of_2(self._group))
        self._partial = torch.empty(rows, self._block_d, device=device)
        self._partial_sums = torch.empty(rows, 2, device=device)
        self._arrivals = torch.zeros(parts, dtype=torch.int32, device=device)

    def tile(self, tokens: int, rows: Rows) -> int:
        most = max((32 if self._wide else MAX_BLOCK_M) // self._group, 1)
        if rows is Rows.LONG and tokens >= LONG_STEP:
            return most
        return 1 if rows is Rows.SINGLE and tokens >= CROWD else min(SHORT_TILE, most, tokens)

    def prepare(self, linear: Linear) -> None:
        """Weights are taken as they are stored."""

    def embed(self, embedding: Tensor, batch: Batch, tables: Tables) -> Tensor:
        return embedding[tables.tokens[batch.lane, batch.slot]]

    def _product(self, out: Tensor, x: Tensor, linear: Linear, norm: Tensor | None) -> Tensor:
        (rows, inputs), tokens = linear.weight.shape, len(x)
        if tokens == 1:
            block_m, block_n, slices, warps = 1, 4 if norm is None else 8, 1, 4
        else:
            block_m, warps = max(next_power_of_2(tokens), 8), 8 if norm is None else 4
            block_n, slices = 128 // warps, warps
        chunk = min(max(next_power_of_2(inputs), 128), 1024)
        product[(cdiv(rows, block_n),)](
            out, x, linear.weight, linear.bias, norm, tokens, self._size.epsilon,
            out.shape[1], inputs, rows > out.shape[1],
            block_m, block_n, slices, chunk, cdiv(inputs, chunk), self._hopper,
            # Left to itself, the assembler saves registers by loading a little at a time.
            num_warps=warps, maxnreg=128 if warps > 4 else 255, launch_pdl=self._hopper,
        )  # fmt: skip
        return out

    def norm_linear(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor:
        size, rows = self._size, len(linear.weight)
        if len(x) <= self.fused_tokens and rows != size.vocab:
            return self._product(x.new_empty(len(x), rows), x, linear, norm)
        normed, block = torch.empty_like(x), next_power_of_2(size.hidden)
        fused.rms_norm[(len(x),)](
            normed, x, norm, size.epsilon, size.hidden, block,
            num_warps=min(max(block // 256, 1), 16),
        )  # fmt: skip
        return F.linear(normed, linear.weight, linear.bias)

    def norm_gate(self, x: Tensor, norm: Tensor, gate_up: Linear) -> Tensor:
        out = x.new_empty(len(x), inner := self._size.inner)
        if len(x) <= self.fused_tokens:
            return self._product(out, x, gate_up, norm)
        both = self.norm_linear(x, norm, gate_up)
        fused.silu_gate[len(x), cdiv(inner, 1024)](out, both, inner, 1024)
        return out

    def add_linear(self, x: Tensor, update: Tensor, linear: Linear) -> Tensor:
        if len(x) <= self.fused_tokens:
            return self._product(x, update, linear, None)
        x.addmm_(update, linear.weight.T)
        return x if linear.bias is None else x.add_(linear.bias)

    def _blocks(self, tokens: int, tile: int, block_m: int) -> tuple[int, int, int]:
        """Attention's keys at a time, stages and warps. Five stages keep two blocks in flight."""
        if self._wide:
            return 32, 2, 4
        if block_m > 64:
            return (128, 5, 8) if self._hopper else (64, 3, 8)
        if tile == 1 and tokens >= CROWD and block_m == 16:
            return 64, 3, 2
        return 32 if tokens <= 8 and block_m == 16 else 64, 5, 4

    def attention(self, batch: Batch, memory: Memory) -> Attend:
        size, tables, (tokens, tile) = self._size, memory.tables, batch.shape
        heads = size.heads, size.kv_heads, size.head, PAGE
        tiles = min(tokens, tables.padding_lane + tokens // tile)
        block_m = max(next_power_of_2(tile * self._group), 16)
        block_n, stages, warps = self._blocks(tokens, tile, block_m)
        relay = self._hopper and block_m <= 64  # a prefill has no use for a few microseconds

        def attend(qkv: Tensor, layer: Layer, cache: Tensor) -> Tensor:
            fused.rotate_and_store[tokens, cdiv(size.heads + 2 * size.kv_heads, 16)](
                qkv, cache, layer.qk_norm, memory.rotary, tables.pages,
                batch.lane, batch.slot, batch.position, tables.width,
                size.epsilon, *heads, 16, self._block_d // 2, relay, launch_pdl=relay,
            )  # fmt: skip
            out = qkv.new_empty(tokens, size.heads * size.head)
            paged_attention[size.kv_heads, max(tiles, self.workers)](
                out, qkv, cache, tables.pages,
                batch.lane, batch.slot, batch.position, batch.visible, batch.stride,
                batch.tile_first, batch.tile_size, batch.splits,
                self._partial, self._partial_sums, self._arrivals, tables.width, tiles,
                layer.sliding_window, *heads, block_m, block_n, self._block_d, relay,
                num_warps=warps, num_stages=stages, launch_pdl=relay,
            )  # fmt: skip
            return out

        return attend

    def sample(self, logits: Tensor, picks: Tensor, batch: Batch, tables: Tables) -> Tensor:
        count, vocab = logits.shape
        result = torch.empty(1 + 2 * CANDIDATES, count, dtype=torch.int32, device=logits.device)
        block = min(next_power_of_2(vocab), 4096)
        sampling.sample[(count,)](
            result, logits, picks, batch.lane, batch.position, batch.following,
            tables.settings, tables.tokens, tables.width, count, CANDIDATES, vocab, block,
            num_warps=16,
        )  # fmt: skip
        return result


def _is_hopper(device: torch.device) -> bool:
    """Or a Blackwell for data centres, which has as much shared memory."""
    return torch.cuda.get_device_capability(device)[0] in (9, 10)
