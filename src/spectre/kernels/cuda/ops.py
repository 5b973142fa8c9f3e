"""The operations on CUDA: library matrix products, and Triton kernels around them.

A small model's step of a few tokens spends most of its time launching kernels. There the products
are Triton's too, so that each kernel can start before the last has ended (see `overlap`). The
block sizes were tuned on an H200.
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

LONG_STEP = 192  # tokens; a smaller step would have too few long tiles to fill the GPU
SHORT_TILE = 8  # tokens; most verifications fit in one such tile
MANY_DECODES = 96  # rows of one token; so many fill the GPU with small programs
FEW_TOKENS = 8  # a step this small is split the most, so its parts have few keys each
MIN_BLOCK = 16  # the shortest side of a matrix that `tl.dot` takes
# Attention's BLOCK_M is the queries in a program: the tokens of a tile, times the heads of a group.
MAX_BLOCK_M = 128
PREFILL_BLOCK_M = 64  # a larger block than this is a prefill's
# With heads of more bytes than this, the usual blocks would not fit in shared memory.
WIDE_HEAD_BYTES, WIDE_MAX_BLOCK_M = 256, 32
GATE_BLOCK = 1024  # values in a program of `silu_gate`
ROTATE_HEADS = 16  # heads in a program of `rotate_and_store`
SAMPLE_BLOCK = 4096  # logits that `sample` reads at a time
PROGRAMS = 256  # about two for each multiprocessor of a large GPU
# The limits of `product`, whose weights and tokens must fit in shared memory.
FUSED_TOKENS, FUSED_HIDDEN, FUSED_INPUTS = 16, 1024, 3072


class TritonOps:
    def __init__(self, size: Dimensions, device: torch.device, dtype: torch.dtype) -> None:
        self._size = size
        self._group = size.heads // size.kv_heads
        self._block_d = max(next_power_of_2(size.head), MIN_BLOCK)
        self._wide = self._block_d * dtype.itemsize > WIDE_HEAD_BYTES
        self._hopper = device.type == "cuda" and _is_hopper(device)
        inputs = max(size.inner, size.heads * size.head)
        small = size.hidden <= FUSED_HIDDEN and inputs <= FUSED_INPUTS
        fuses = self._hopper and small and dtype is torch.bfloat16
        self.fused_tokens = FUSED_TOKENS if fuses else 0
        self.workers = max(PROGRAMS // size.kv_heads, 1)
        # Where the parts of a split tile leave their sums, and count how many have finished.
        parts = self.workers * size.kv_heads
        rows = parts * max(MAX_BLOCK_M, next_power_of_2(self._group))
        self._partial = torch.empty(rows, self._block_d, device=device)
        self._partial_sums = torch.empty(rows, 2, device=device)
        self._arrivals = torch.zeros(parts, dtype=torch.int32, device=device)

    def tile(self, tokens: int, rows: Rows) -> int:
        block_m = WIDE_MAX_BLOCK_M if self._wide else MAX_BLOCK_M
        most = max(block_m // self._group, 1)
        if rows is Rows.LONG and tokens >= LONG_STEP:
            return most
        if rows is Rows.SINGLE and tokens >= MANY_DECODES:
            return 1
        return min(SHORT_TILE, most, tokens)

    def prepare(self, linear: Linear) -> None:
        """Weights are taken as they are stored."""

    def embed(self, embedding: Tensor, batch: Batch, tables: Tables) -> Tensor:
        return embedding[tables.tokens[batch.lane, batch.slot]]

    def _product(self, out: Tensor, x: Tensor, linear: Linear, norm: Tensor | None) -> Tensor:
        (rows, inputs), tokens = linear.weight.shape, len(x)
        adds, gated = norm is None, rows > out.shape[1]
        # A product that is added to the residual has few outputs, so a program takes fewer.
        if tokens == 1:
            block_m, slices, warps = 1, 1, 4
            block_n = 4 if adds else 8
        else:
            block_m = max(next_power_of_2(tokens), 8)
            warps = 8 if adds else 4
            block_n, slices = 128 // warps, warps
        chunk = min(max(next_power_of_2(inputs), 128), 1024)
        product[(cdiv(rows, block_n),)](
            out, x, linear.weight, linear.bias, norm, tokens, self._size.epsilon,
            out.shape[1], inputs, gated,
            block_m, block_n, slices, chunk, cdiv(inputs, chunk), self._hopper,
            # Unless it is allowed this many registers, the assembler loads the weight in pieces.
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
        fused.silu_gate[len(x), cdiv(inner, GATE_BLOCK)](out, both, inner, GATE_BLOCK)
        return out

    def add_linear(self, x: Tensor, update: Tensor, linear: Linear) -> Tensor:
        if len(x) <= self.fused_tokens:
            return self._product(x, update, linear, None)
        x.addmm_(update, linear.weight.T)
        return x if linear.bias is None else x.add_(linear.bias)

    def _blocks(self, tokens: int, tile: int, block_m: int) -> tuple[int, int, int]:
        """How many keys attention takes at a time, its pipeline's stages, and its warps.

        A block needs a load of its pages and then one of its keys, so it takes five stages to
        keep two blocks in flight.
        """
        if self._wide:
            return 32, 2, 4
        if block_m > PREFILL_BLOCK_M:
            return (128, 5, 8) if self._hopper else (64, 3, 8)
        if tile == 1 and tokens >= MANY_DECODES and block_m == MIN_BLOCK:
            return 64, 3, 2
        if tokens <= FEW_TOKENS and block_m == MIN_BLOCK:
            return 32, 5, 4
        return 64, 5, 4

    def attention(self, batch: Batch, memory: Memory) -> Attend:
        size, tables, (tokens, tile) = self._size, memory.tables, batch.shape
        heads = size.heads, size.kv_heads, size.head, PAGE
        # The most tiles that a step of this shape can have: each lane may end in a partial one.
        tiles = min(tokens, tables.padding_lane + tokens // tile)
        block_m = max(next_power_of_2(tile * self._group), MIN_BLOCK)
        block_n, stages, warps = self._blocks(tokens, tile, block_m)
        # Overlapping saves a few microseconds, which is nothing to a prefill.
        overlap = self._hopper and block_m <= PREFILL_BLOCK_M

        def attend(qkv: Tensor, layer: Layer, cache: Tensor) -> Tensor:
            fused.rotate_and_store[tokens, cdiv(size.heads + 2 * size.kv_heads, ROTATE_HEADS)](
                qkv, cache, layer.qk_norm, memory.rotary, tables.pages,
                batch.lane, batch.slot, batch.position, tables.width,
                size.epsilon, *heads, ROTATE_HEADS, self._block_d // 2, overlap,
                launch_pdl=overlap,
            )  # fmt: skip
            out = qkv.new_empty(tokens, size.heads * size.head)
            paged_attention[size.kv_heads, max(tiles, self.workers)](
                out, qkv, cache, tables.pages,
                batch.lane, batch.slot, batch.position, batch.visible, batch.stride,
                batch.tile_first, batch.tile_size, batch.splits,
                self._partial, self._partial_sums, self._arrivals, tables.width, tiles,
                layer.sliding_window, *heads, block_m, block_n, self._block_d, overlap,
                num_warps=warps, num_stages=stages, launch_pdl=overlap,
            )  # fmt: skip
            return out

        return attend

    def sample(self, logits: Tensor, picks: Tensor, batch: Batch, tables: Tables) -> Tensor:
        count, vocab = logits.shape
        result = torch.empty(1 + 2 * CANDIDATES, count, dtype=torch.int32, device=logits.device)
        block = min(next_power_of_2(vocab), SAMPLE_BLOCK)
        sampling.sample[(count,)](
            result, logits, picks, batch.lane, batch.position, batch.following,
            tables.settings, tables.tokens, tables.width, count, CANDIDATES, vocab, block,
            num_warps=16,
        )  # fmt: skip
        return result


def _is_hopper(device: torch.device) -> bool:
    """A Blackwell for data centres counts too, because it has as much shared memory."""
    return torch.cuda.get_device_capability(device)[0] in (9, 10)
