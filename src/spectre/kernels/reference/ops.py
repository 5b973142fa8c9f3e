"""The operations in plain torch: the CPU's path, and the reference for the Triton kernels."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from spectre.kernels import Attend, Memory
from spectre.kernels.layout import PAGE, Batch, Rows, Tables, pages_for
from spectre.kernels.reference.draw import draw
from spectre.kernels.weights import Dimensions, Layer, Linear
from spectre.speculation.drafter.outcomes import CANDIDATES

SMALL_WEIGHT = 1 << 16  # under this, oneDNN's overhead outweighs its speed


def cpu_has_bfloat16() -> bool:
    mkldnn = torch.backends.mkldnn.is_available()
    return bool(mkldnn and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class TorchOps:
    workers = 1

    def __init__(self, size: Dimensions) -> None:
        self._size = size

    def tile(self, tokens: int, rows: Rows) -> int:
        return tokens

    def prepare(self, linear: Linear) -> None:
        # Packed ahead, weights stream at memory speed: twice as fast as through F.linear.
        dtype = linear.weight.dtype
        packs = cpu_has_bfloat16() if dtype is torch.bfloat16 else dtype is torch.float32
        if packs and torch.backends.mkldnn.is_available() and linear.weight.numel() > SMALL_WEIGHT:
            linear.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight, 4)

    def embed(self, embedding: Tensor, batch: Batch, tables: Tables) -> Tensor:
        return embedding.index_select(0, tables.tokens[batch.lane, batch.slot])

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, self._size.epsilon)

    def norm_linear(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor:
        return _linear(self._norm(x, norm), linear)

    def norm_gate(self, x: Tensor, norm: Tensor, gate_up: Linear) -> Tensor:
        gate, up = self.norm_linear(x, norm, gate_up).chunk(2, dim=1)
        return F.silu(gate).mul_(up)

    def add_linear(self, x: Tensor, update: Tensor, linear: Linear) -> Tensor:
        return x.add_(_linear(update, linear))

    def attention(self, batch: Batch, memory: Memory) -> Attend:
        return _Attention(self._size, batch, memory)

    def sample(self, logits: Tensor, picks: Tensor, batch: Batch, tables: Tables) -> Tensor:
        lanes, following = batch.lane[picks], batch.following[picks]
        settings, positions = tables.settings[lanes].cpu().numpy(), batch.position[picks].tolist()
        result = np.empty((1 + 2 * CANDIDATES, len(picks)), np.int32)
        for row, scores in enumerate(_widened(logits.cpu())):
            temperature, top_p, min_p = settings[row, :3].view(np.float32).tolist()
            top_k, answer_start, low, high = settings[row, 3:7].tolist()
            key, index = high << 32 | low & 0xFFFFFFFF, positions[row] + 1 - answer_start
            tokens, shares = draw(scores, temperature, top_k, top_p, min_p, key, index)
            result[1:, row] = [*tokens, *np.array(shares, np.float32).view(np.int32)]
        samples = torch.from_numpy(result).to(logits.device)
        samples[0] = tables.tokens[lanes, following] == samples[1]
        tables.tokens[lanes, following] = samples[1]
        return samples


def _widened(logits: Tensor) -> NDArray[np.float32]:
    if logits.dtype is not torch.bfloat16:
        return logits.float().numpy()
    # torch would wake its threads for this, and they would spin on the C kernels' cores.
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


class _Attention:
    """Works out once what all layers of a step share."""

    def __init__(self, size: Dimensions, batch: Batch, memory: Memory) -> None:
        self._size, self._batch = size, batch
        self._dtype = memory.caches[0].dtype
        pages = memory.tables.pages
        self._stores = (pages[batch.lane, batch.slot // PAGE] * PAGE + batch.slot % PAGE).long()
        cos, sin = memory.rotary[batch.position, :, None].to(self._dtype).unbind(1)
        self._cos, self._sin = torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)
        self._rows: list[tuple[slice, Tensor]] = []
        first = 0
        for lane, start, count in batch.spans:
            # Whole pages, masked at the end, give the same sums with drafts as without.
            slots = torch.arange(pages_for(start + count) * PAGE, device=pages.device)
            slots.clamp_(max=start + count - 1)
            places = pages[lane, slots // PAGE] * PAGE + slots % PAGE
            self._rows.append((slice(first, first + count), places))
            first += count
        self._masks: dict[int, list[Tensor]] = {}

    def _mask(self, tokens: slice, places: Tensor, window: int) -> Tensor:
        batch = self._batch
        slots = torch.arange(len(places), device=places.device)
        seen = slots < batch.visible[tokens, None]
        if (stride := batch.stride[tokens, None]).any():
            back = batch.slot[tokens, None] - slots
            reach = (batch.position - batch.visible)[tokens, None] * stride
            seen |= (back >= 0) & (back <= reach) & (back % stride == 0)
        if window:
            seen &= slots > batch.position[tokens, None] - window
        return torch.where(seen, 0.0, -torch.inf).to(self._dtype)

    def __call__(self, qkv: Tensor, layer: Layer, cache: Tensor) -> Tensor:
        size, window = self._size, layer.sliding_window
        heads = qkv.view(len(qkv), -1, size.head)
        rotated = heads[:, : size.heads + size.kv_heads]
        qk = rotated
        if layer.qk_norm is not None:
            qk = F.rms_norm(qk, (size.head,), eps=size.epsilon) * layer.qk_norm
        torch.addcmul(qk * self._cos, qk.roll(size.head // 2, 2), self._sin, out=rotated)
        cache.index_copy_(0, self._stores, heads[:, size.heads :].unflatten(1, (2, -1)))

        if window not in self._masks:
            self._masks[window] = [self._mask(*row, window) for row in self._rows]
        queries = heads[None, :, : size.heads].transpose(1, 2)
        parts = []
        for (tokens, places), mask in zip(self._rows, self._masks[window], strict=True):
            keys, values = cache.index_select(0, places).permute(1, 2, 0, 3).chunk(2)
            own = queries[:, :, tokens]
            # A lone bfloat16 query takes a path in torch that is four times slower than two.
            twice = own.expand(-1, -1, max(len(mask), 2), -1)
            mixed = F.scaled_dot_product_attention(twice, keys, values, mask, enable_gqa=True)
            parts.append(mixed[:, :, : len(mask)])
        out = parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)
        return out.transpose(1, 2).reshape(len(qkv), -1)
