"""The operations that the model is made of: plain torch anywhere, C or Triton where they can."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from spectre.kernels.layout import Batch, Rows, Tables
from spectre.kernels.weights import Dimensions, Layer, Linear

Attend = Callable[[Tensor, Layer, Tensor], Tensor]


class Memory(NamedTuple):
    """What outlives a step."""

    tables: Tables
    caches: list[Tensor]  # for each layer: [page * PAGE + offset, key or value, KV head, head]
    rotary: Tensor


class Ops(Protocol):
    workers: int  # how many parts attention can work on at once

    def tile(self, tokens: int, rows: Rows) -> int:
        """How many queries of a row attention takes together, in a step of this size."""

    def prepare(self, linear: Linear) -> None:
        """Rearranges a weight, once, into the layout that multiplies fastest."""

    def embed(self, embedding: Tensor, batch: Batch, tables: Tables) -> Tensor: ...

    def norm_linear(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor: ...

    def norm_gate(self, x: Tensor, norm: Tensor, gate_up: Linear) -> Tensor: ...

    def add_linear(self, x: Tensor, update: Tensor, linear: Linear) -> Tensor:
        """x + linear(update). It may overwrite x."""

    def attention(self, batch: Batch, memory: Memory) -> Attend:
        """A function that rotates a layer's queries and keys, stores its KV, and attends."""

    def sample(self, logits: Tensor, picks: Tensor, batch: Batch, tables: Tables) -> Tensor:
        """Draws a token for each pick, and stores it in the slot that follows.

        Returns int32 rows: whether each token equals the one that it replaced; the tokens, and
        then the runners-up; and the bits of a float32 confidence for each of those.
        """


def ops_for(size: Dimensions, device: torch.device, dtype: torch.dtype) -> Ops:
    if device.type == "cuda":
        from spectre.kernels.cuda.ops import TritonOps  # a CPU install has no Triton

        return TritonOps(size, device, dtype)
    from spectre.kernels.cpu.ops import native_ops
    from spectre.kernels.reference.ops import TorchOps

    return (dtype is torch.bfloat16 and native_ops(size)) or TorchOps(size)
