"""Paged attention in plain torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spectre.kernels import Memory
from spectre.kernels.layout import PAGE, Batch, pages_for
from spectre.kernels.weights import Attention, Heads


class _Row(NamedTuple):
    tokens: slice
    places: Tensor  # in the cache, of the keys that it may see
    mask: Tensor  # to add to the scores: 0 for a key that is seen, or -inf


class StepAttention:
    """One step's attention. What its layers share is worked out once."""

    def __init__(self, batch: Batch, memory: Memory, epsilon: float) -> None:
        self._batch, self._memory, self._epsilon = batch, memory, epsilon
        self._dtype = memory.caches[0].dtype
        own_pages = memory.tables.pages[batch.lane, batch.slot // PAGE]
        self._own_places = (own_pages * PAGE + batch.slot % PAGE).long()
        self._angles = []
        for rotary in memory.rotaries:
            cos, sin = rotary[batch.position, :, None].to(self._dtype).unbind(1)
            self._angles.append((torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)))
        self._rows: dict[int, list[_Row]] = {}  # for each sliding window

    def _rows_for(self, window: int) -> list[_Row]:
        batch, pages = self._batch, self._memory.tables.pages
        rows, first = [], 0
        for lane, _, count in batch.spans:
            tokens = slice(first, first := first + count)
            end = int(batch.slot[tokens].max()) + 1
            oldest = max(int(batch.position[tokens].min()) + 1 - window, 0) if window else 0
            # The order of torch's sums depends on the number of keys. That is rounded to whole
            # pages, with masked copies of the last key, so that drafts seldom change it.
            bounds = oldest // PAGE * PAGE, pages_for(end) * PAGE
            keys = torch.arange(*bounds, device=pages.device)
            written = keys.clamp(max=end - 1)
            places = pages[lane, written // PAGE] * PAGE + written % PAGE
            seen = sees(batch, tokens, keys)
            if window:
                seen &= keys > batch.position[tokens, None] - window
            rows.append(_Row(tokens, places, torch.where(seen, 0.0, -torch.inf).to(self._dtype)))
        return rows

    def _norm(self, heads: Tensor) -> Tensor:
        return F.rms_norm(heads.float(), heads.shape[-1:], eps=self._epsilon)

    def __call__(self, qkv: Tensor, layer: Attention) -> Tensor:
        heads, cache = layer.heads, self._memory.caches[layer.cache]
        all_heads, gates = qkv.view(len(qkv), -1, heads.width), None
        if heads.gated:
            gates = all_heads[:, 1 : 2 * heads.queries : 2]
            queries = all_heads[:, : 2 * heads.queries : 2]
            all_heads = torch.cat([queries, all_heads[:, 2 * heads.queries :]], dim=1)
        qk = all_heads[:, : heads.queries + heads.kv]
        if layer.qk_norm is not None:
            qk.copy_(self._norm(qk) * layer.qk_norm)
        part, (cos, sin) = qk[:, :, : heads.rotated], self._angles[layer.rotary]
        torch.addcmul(part * cos, part.roll(heads.rotated // 2, 2), sin, out=part)
        if heads.stores:
            kv = all_heads[:, heads.queries :].unflatten(1, (2, -1))
            if heads.normed_values:
                kv[:, 1] = self._norm(kv[:, 1])
            cache.index_copy_(0, self._own_places, kv)
        if not heads.queries:
            return qkv[:, :0]

        if heads.sliding_window not in self._rows:
            self._rows[heads.sliding_window] = self._rows_for(heads.sliding_window)
        queries = all_heads[None, :, : heads.queries].transpose(1, 2)
        parts = []
        for tokens, places, mask in self._rows[heads.sliding_window]:
            keys, values = cache.index_select(0, places).permute(1, 2, 0, 3).chunk(2)
            # A lone bfloat16 query takes a path in torch that is four times slower than two.
            padded = queries[:, :, tokens].expand(-1, -1, max(len(mask), 2), -1)
            parts.append(attention_of(padded, keys, values, mask, heads)[0, :, : len(mask)])
        out = (parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)).transpose(0, 1)
        return (out if gates is None else out * gates.sigmoid()).reshape(len(qkv), -1)


def attention_of(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, heads: Heads
) -> Tensor:
    """Each is [1, head, token, value], and the mask is added to the scores."""
    if not (cap := heads.softcap):
        return F.scaled_dot_product_attention(
            queries, keys, values, mask, scale=heads.scale, enable_gqa=True
        )
    groups = queries.unflatten(1, (heads.kv, -1)).float()
    scores = groups @ keys[:, :, None].float().mT
    shares = scores.mul_(heads.scale / cap).tanh_().mul_(cap).add_(mask).softmax(dim=-1)
    return torch.matmul(shares, values[:, :, None].float()).flatten(1, 2).to(values.dtype)


def sees(batch: Batch, tokens: slice, slots: Tensor) -> Tensor:
    """[token, slot]: whether what is stored there is the token itself or part of its past."""
    seen = slots < batch.visible[tokens, None]
    if (stride := batch.stride[tokens, None]).any():
        back = batch.slot[tokens, None] - slots
        reach = (batch.position - batch.visible)[tokens, None] * stride
        seen |= (back >= 0) & (back <= reach) & (back % stride == 0)
    if batch.shape.trees:
        bit = (slots - batch.visible[tokens, None]).clamp(0, 63)  # the last bit is never set
        seen |= (batch.ancestors[tokens, None] >> bit & 1).bool()
    return seen
