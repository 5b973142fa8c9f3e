"""The operations on CUDA: library matrix products, and Triton kernels around them."""

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from spectre.engine.batch import Batch, Tables
from spectre.engine.kernels import Attend, Memory, fused, sampling
from spectre.engine.kernels.attention import paged_attention
from spectre.engine.pages import PAGE
from spectre.engine.weights import Dimensions, Layer, Linear

# Steps up to this size are mostly decoding and verification, whose rows are short.
SHORT_ROWS_UP_TO = 512
SHORT_TILE = 8
MAX_BLOCK_M = 128
PROGRAMS = 256  # about two for each multiprocessor of a large GPU


class TritonOps:
    def __init__(self, size: Dimensions, device: torch.device, dtype: torch.dtype) -> None:
        self._size = size
        self._group = size.heads // size.kv_heads
        self._block_d = max(next_power_of_2(size.head), 16)
        # Wide rows would not fit shared memory in the usual blocks.
        self._wide = self._block_d * dtype.itemsize > 256
        self.workers = max(PROGRAMS // size.kv_heads, 1)
        parts = self.workers * size.kv_heads
        rows = parts * max(MAX_BLOCK_M, next_power_of_2(self._group))
        self._partial = torch.empty(rows, self._block_d, device=device)
        self._partial_sums = torch.empty(rows, 2, device=device)
        self._arrivals = torch.zeros(parts, dtype=torch.int32, device=device)

    def tile(self, tokens: int) -> int:
        most = max((32 if self._wide else MAX_BLOCK_M) // self._group, 1)
        return min(SHORT_TILE, most, tokens) if tokens <= SHORT_ROWS_UP_TO else most

    def prepare(self, linear: Linear) -> None:
        """cuBLAS takes weights as they are stored."""

    def embed(self, embedding: Tensor, batch: Batch, tables: Tables) -> Tensor:
        return embedding[tables.tokens[batch.lane, batch.slot]]

    def norm_linear(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor:
        normed, block = torch.empty_like(x), next_power_of_2(self._size.hidden)
        fused.rms_norm[(len(x),)](
            normed, x, norm, self._size.epsilon, self._size.hidden, block,
            num_warps=min(max(block // 256, 1), 16),
        )  # fmt: skip
        return F.linear(normed, linear.weight, linear.bias)

    def norm_gate(self, x: Tensor, norm: Tensor, gate_up: Linear) -> Tensor:
        both, inner = self.norm_linear(x, norm, gate_up), self._size.inner
        out = both.new_empty(len(x), inner)
        fused.silu_gate[len(x), cdiv(inner, 1024)](out, both, inner, 1024)
        return out

    def add_linear(self, x: Tensor, update: Tensor, linear: Linear) -> Tensor:
        x.addmm_(update, linear.weight.T)
        return x if linear.bias is None else x.add_(linear.bias)

    def attention(self, batch: Batch, memory: Memory) -> Attend:
        size, tables, (tokens, tile) = self._size, memory.tables, batch.shape
        heads = size.heads, size.kv_heads, size.head, PAGE
        tiles = min(tokens, tables.padding_lane + tokens // tile)
        block_m = max(next_power_of_2(tile * self._group), 16)
        # As many blocks in flight as shared memory holds with two programs on a multiprocessor.
        stages = 2 if self._wide else 5 if block_m == 16 else 3

        def attend(qkv: Tensor, layer: Layer, cache: Tensor) -> Tensor:
            fused.rotate_and_store[tokens, cdiv(size.heads + 2 * size.kv_heads, 16)](
                qkv, cache, layer.qk_norm, memory.rotary, tables.pages,
                batch.lane, batch.slot, batch.position, tables.width,
                size.epsilon, *heads, 16, self._block_d // 2,
            )  # fmt: skip
            out = qkv.new_empty(tokens, size.heads * size.head)
            paged_attention[size.kv_heads, max(tiles, self.workers)](
                out, qkv, cache, tables.pages,
                batch.lane, batch.slot, batch.position, batch.visible, batch.mask,
                batch.tile_first, batch.tile_size, batch.splits,
                self._partial, self._partial_sums, self._arrivals, tables.width, tiles,
                layer.sliding_window, *heads, block_m, 32 if self._wide else 64, self._block_d,
                num_warps=8 if block_m > 64 else 4, num_stages=stages,
            )  # fmt: skip
            return out

        return attend

    def sample(self, logits: Tensor, picks: Tensor, batch: Batch, tables: Tables) -> Tensor:
        count, vocab = logits.shape
        result = torch.empty(3, count, dtype=torch.int32, device=logits.device)
        block = min(next_power_of_2(vocab), 4096)
        sampling.sample[(count,)](
            result, logits, picks, batch.lane, batch.position, batch.following,
            tables.settings, tables.tokens, tables.width, count, vocab, block, num_warps=16,
        )  # fmt: skip
        return result
