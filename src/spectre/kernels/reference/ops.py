"""The operations in plain torch: they run anywhere, and define what the others must give."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from spectre.kernels import Attend, Memory
from spectre.kernels.layout import NOT_FINITE, Batch, Rows, States, Tables
from spectre.kernels.reference.attention import StepAttention
from spectre.kernels.reference.delta import delta_net
from spectre.kernels.reference.draw import draw
from spectre.kernels.weights import DeltaNet, Dimensions, Experts, Linear, Mlp
from spectre.speculation.drafter.outcomes import CANDIDATES

SMALL_WEIGHT = 1 << 16  # values; for fewer, a call into oneDNN costs more than it saves
TYPICAL_ROWS = 4  # the batch for which oneDNN is asked to pack a weight


def cpu_has_bfloat16() -> bool:
    mkldnn = torch.backends.mkldnn.is_available()
    return bool(mkldnn and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class TorchOps:
    has_fp8 = same_bits = False

    def __init__(self, size: Dimensions) -> None:
        self._size = size

    def tile(self, tokens: int, rows: Rows) -> int:
        return tokens

    def prepare(self, linear: Linear, experts: int = 1) -> None:
        # oneDNN multiplies by a weight that it has packed twice as fast as F.linear does.
        if linear.weight.dtype is torch.bfloat16:
            can_pack = cpu_has_bfloat16()
        else:
            can_pack = linear.weight.dtype is torch.float32 and torch.backends.mkldnn.is_available()
        if can_pack and experts == 1 and linear.weight.numel() > SMALL_WEIGHT:
            linear.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight, TYPICAL_ROWS)

    def norm(self, x: Tensor, norm: Tensor) -> Tensor:
        return F.rms_norm(x.float(), norm.shape, norm, self._size.epsilon).to(x.dtype)

    def add_norm(self, x: Tensor, update: Tensor, norm: Tensor, factor: float = 1.0) -> Tensor:
        return x.add_(self.norm(update, norm)).mul_(factor)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return _linear(x, linear)

    def norm_linear(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor:
        return self.linear(self.norm(x, norm), linear)

    def add_linear(self, x: Tensor, update: Tensor, linear: Linear) -> Tensor:
        return x.add_(self.linear(update, linear))

    def gate(self, x: Tensor, norm: Tensor | None, gate_up: Linear) -> Tensor:
        """The first half of an MLP."""
        gate, up = self.linear(x if norm is None else self.norm(x, norm), gate_up).chunk(2, dim=1)
        return (F.gelu(gate, approximate="tanh") if self._size.gelu else F.silu(gate)).mul_(up)

    def mlp(self, x: Tensor, norm: Tensor, mlp: Mlp) -> Tensor:
        return self.linear(self.gate(x, norm, mlp.gate_up), mlp.down)

    def add_mlp(self, x: Tensor, norm: Tensor, mlp: Mlp) -> Tensor:
        return self.add_linear(x, self.gate(x, norm, mlp.gate_up), mlp.down)

    def add_experts(
        self, x: Tensor, inputs: Tensor, scores: Tensor, experts: Experts, real: Tensor
    ) -> Tensor:
        # A stable sort gives a tie to the first expert, as the CUDA kernel does.
        chosen = scores.argsort(dim=1, descending=True, stable=True)[:, : experts.chosen]
        shares = scores.float().softmax(dim=1).gather(1, chosen)
        if experts.renormalized:
            shares /= shares.sum(dim=1, keepdim=True)
        if experts.gains is not None:
            shares *= experts.gains[chosen]
        total = x.float()
        for expert in chosen.unique().tolist():
            tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
            gate_up, down = (
                each.part(expert, experts.count) for each in (experts.gate_up, experts.down)
            )
            outputs = self.linear(self.gate(inputs[tokens], None, gate_up), down)
            total.index_add_(0, tokens, outputs * shares[tokens, ranks, None])
        return total.to(x.dtype)

    def attention(self, batch: Batch, memory: Memory) -> Attend:
        return StepAttention(batch, memory, self._size.epsilon)

    def delta_net(
        self, inputs: Tensor, rates: Tensor, net: DeltaNet, batch: Batch, states: States
    ) -> Tensor:
        return delta_net(inputs, rates, net, batch, states, self._size.epsilon)

    def sample(
        self, logits: Tensor, picks: Tensor, batch: Batch, tables: Tables, ids: Tensor | None = None
    ) -> Tensor:
        lanes, following = batch.lane[picks], batch.following[picks]
        settings = tables.settings[lanes].cpu().numpy()
        positions = batch.position[picks].tolist()
        result = np.zeros((1 + 2 * CANDIDATES, len(picks)), np.int32)
        all_scores = _as_float32(logits.cpu())
        if ids is not None:
            some, all_scores = (
                all_scores,
                np.full((len(picks), self._size.vocab), -np.inf, np.float32),
            )
            all_scores[:, ids.cpu().numpy()] = some
        for row, scores in enumerate(all_scores):
            temperature, top_p, min_p = settings[row, :3].view(np.float32).tolist()
            top_k, answer_start, key_low, key_high, vllm_noise = settings[row, 3:].tolist()
            key = (key_high << 32) | (key_low & 0xFFFFFFFF)
            index = positions[row] + 1 - answer_start
            filters = temperature, top_k, top_p, min_p
            if drawn := draw(scores, *filters, key, index, vllm_noise=bool(vllm_noise)):
                tokens, shares = drawn
                result[1:, row] = [*tokens, *np.array(shares, np.float32).view(np.int32)]
            else:
                result[0, row] = NOT_FINITE
        samples = torch.from_numpy(result).to(logits.device)
        agreed = tables.tokens[lanes, following] == samples[1]
        samples[0] = torch.where(samples[0] == NOT_FINITE, NOT_FINITE, agreed)
        tables.tokens[lanes, following] = samples[1]
        return samples


def _as_float32(logits: Tensor) -> NDArray[np.float32]:
    if logits.dtype is not torch.bfloat16:
        return logits.float().numpy()
    # A bfloat16 is the top half of a float32. If torch converted it, torch's threads would wake
    # and then spin on the cores that the C kernels need.
    return (logits.view(torch.uint16).numpy().astype(np.uint32) << 16).view(np.float32)


def _linear(x: Tensor, linear: Linear) -> Tensor:
    if linear.weight.is_mkldnn:
        # A lone row is summed in another order than a batch's rows, which can flip a near-tie.
        rows = x.repeat(2, 1) if len(x) == 1 else x
        packed: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            rows, linear.weight, linear.bias, "none", [], ""
        )
        return packed[: len(x)]
    return F.linear(x, linear.weight, linear.bias)
