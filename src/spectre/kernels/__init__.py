"""The operations that a model is made of: in Triton on CUDA, in C on x86, or in plain torch."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from spectre.kernels.layout import Batch, Cache, HeadStates, Rows, States, Tables
from spectre.kernels.weights import Attention, DeltaNet, Dimensions, Experts, Linear, Mlp

Attend = Callable[[Tensor, Attention], Tensor]


class Memory(NamedTuple):
    """The tensors that stay on the device from one step to the next."""

    tables: Tables
    caches: list[Cache]
    rotaries: list[Tensor]  # each is [position, cos or sin, half of the rotated values]
    states: States | None = None
    head: HeadStates | None = None


class Ops(Protocol):
    """A norm's gains are always in float32."""

    same_bits: bool  # whether a token's results depend only on the tokens before it
    has_fp8: bool  # whether it can multiply by an `Fp8Linear`

    def tile(self, tokens: int, rows: Rows) -> int:
        """How many queries of a row attention takes together, in a step of this size."""

    def prepare(self, linear: Linear, experts: int = 1) -> None:
        """Rearranges a weight, once, into the layout that multiplies fastest."""

    def norm(self, x: Tensor, norm: Tensor) -> Tensor: ...

    def add_norm(self, x: Tensor, update: Tensor, norm: Tensor, factor: float = 1.0) -> Tensor:
        """(x + norm(update)) * factor. Like each `add_`, it may overwrite x."""

    def linear(self, x: Tensor, linear: Linear) -> Tensor: ...

    def norm_linear(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor: ...

    def add_linear(self, x: Tensor, update: Tensor, linear: Linear) -> Tensor:
        """x + linear(update)."""

    def mlp(self, x: Tensor, norm: Tensor, mlp: Mlp) -> Tensor:
        """mlp(norm(x))."""

    def add_mlp(self, x: Tensor, norm: Tensor, mlp: Mlp) -> Tensor:
        """x + mlp(norm(x))."""

    def add_experts(
        self, x: Tensor, inputs: Tensor, scores: Tensor, experts: Experts, real: Tensor
    ) -> Tensor:
        """Adds to x what each token's best-scored experts make of its `inputs`.

        A token that is not `real` pads the step, and no expert's weights need be read for it.
        """

    def attention(self, batch: Batch, memory: Memory) -> Attend:
        """A function that rotates a layer's queries and keys, stores its KV, and attends.

        For a layer with no queries it only stores, and its result is empty.
        """

    def delta_net(
        self, inputs: Tensor, rates: Tensor, net: DeltaNet, batch: Batch, states: States
    ) -> Tensor:
        """A gated delta net, from its projections to its gated norm.

        `rates` has, for each token, how strongly each value head writes and then how fast each
        forgets. `States` says how drafts are rolled back.
        """

    def sample(
        self, logits: Tensor, picks: Tensor, batch: Batch, tables: Tables, ids: Tensor | None = None
    ) -> Tensor:
        """Draws a token from each row of `logits`, and stores it at `batch.following`.

        `picks` says which of the batch's tokens each row of `logits` belongs to, and `ids` which
        token each column is, if there is not one for each. The result is int32, with a column
        for each pick and these rows:

        - one that says whether the token agreed with the draft that it replaced (1 or 0), or
          holds NOT_FINITE if the logits had a NaN, a +inf, or nothing above -inf. The token is
          then meaningless, but it is a valid id, and its confidences are 0;
        - CANDIDATES of token ids: the token, then the runners-up;
        - CANDIDATES with the confidence in each of those, as the bits of a float32.
        """


def ops_for(
    size: Dimensions,
    device: torch.device,
    dtype: torch.dtype,
    drafts: bool = False,
    fp8_kv: bool = False,
    same_bits: bool = False,
) -> Ops:
    """A model that only `drafts` may take short cuts. On a CPU, `same_bits` is not a choice."""
    if device.type == "cuda":
        from spectre.kernels.cuda.ops import TritonOps  # a CPU install has no Triton

        return TritonOps(size, device, dtype, drafts, fp8_kv, same_bits)
    from spectre.kernels.cpu.ops import compiled_ops
    from spectre.kernels.reference.ops import TorchOps

    compiled = compiled_ops(size) if dtype is torch.bfloat16 else None
    if compiled and fp8_kv:
        compiled.same_bits = False  # attention to such a cache is left to torch
    return compiled or TorchOps(size)
