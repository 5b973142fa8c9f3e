"""The operations that a model is made of: in Triton on CUDA, in C on x86, or in plain torch."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from spectre.kernels.layout import Batch, Rows, Tables
from spectre.kernels.weights import Dimensions, Layer, Linear

Attend = Callable[[Tensor, Layer, Tensor], Tensor]


class Memory(NamedTuple):
    """The tensors that stay on the device from one step to the next."""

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
        """Draws a token from each row of `logits`, and stores it at `batch.following`.

        `picks` says which of the batch's tokens each row of `logits` belongs to. The result is
        int32, with a column for each pick and these rows:

        - one that says whether the token agreed with the draft that it replaced (1 or 0), or
          holds NOT_FINITE if the logits had a NaN, a +inf, or nothing above -inf. The token is
          then meaningless, but it is a valid id, and its confidences are 0;
        - CANDIDATES of token ids: the token, then the runners-up;
        - CANDIDATES with the confidence in each of those, as the bits of a float32.
        """


def ops_for(size: Dimensions, device: torch.device, dtype: torch.dtype) -> Ops:
    if device.type == "cuda":
        from spectre.kernels.cuda.ops import TritonOps  # a CPU install has no Triton

        return TritonOps(size, device, dtype)
    from spectre.kernels.cpu.ops import compiled_ops
    from spectre.kernels.reference.ops import TorchOps

    compiled = compiled_ops(size) if dtype is torch.bfloat16 else None
    return compiled or TorchOps(size)
