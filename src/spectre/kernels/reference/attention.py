"""Paged attention in plain torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spectre.kernels import Memory
from spectre.kernels.layout import PAGE, Batch, Cache, pages_for
from spectre.kernels.weights import FP8, FP8_LARGEST, Attention, Heads


class _Row(NamedTuple):
    tokens: slice
    places: Tensor  # in the cache, of the keys that it may see
    mask: Tensor  # to add to the scores: 0 for a key that is seen, or -inf


class StepAttention:
    """One step's attention. What its layers share is worked out once."""

    def __init__(self, batch: Batch, memory: Memory, epsilon: float) -> None:
        self._batch, self._memory, self._epsilon = batch, memory, epsilon
        self._own_places = [
            (pages[batch.lane, batch.slot // PAGE] * PAGE + batch.slot % PAGE).long()
            for pages in memory.tables.pages
        ]
        self._angles: dict[int, tuple[Tensor, Tensor]] = {}  # by rotary table
        self._rows: dict[tuple[int, int], list[_Row]] = {}  # by sliding window and cache group

    def _angles_for(self, rotary: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if rotary not in self._angles:
            table = self._memory.rotaries[rotary]
            cos, sin = table[self._batch.position, :, None].to(dtype).unbind(1)
            self._angles[rotary] = torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)
        return self._angles[rotary]

    def _rows_for(self, window: int, group: int, dtype: torch.dtype) -> list[_Row]:
        if (window, group) in self._rows:
            return self._rows[window, group]
        batch, pages = self._batch, self._memory.tables.pages[group]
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
            rows.append(_Row(tokens, places, torch.where(seen, 0.0, -torch.inf).to(dtype)))
        self._rows[window, group] = rows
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
        part, (cos, sin) = qk[:, :, : heads.rotated], self._angles_for(layer.rotary, qkv.dtype)
        torch.addcmul(part * cos, part.roll(heads.rotated // 2, 2), sin, out=part)
        if heads.stores:
            kv = all_heads[:, heads.queries :].unflatten(1, (2, -1))
            if heads.normed_values:
                kv[:, 1] = self._norm(kv[:, 1])
            _store(cache, self._own_places[cache.group], kv)
        if not heads.queries:
            return qkv[:, :0]

        queries = all_heads[None, :, : heads.queries].transpose(1, 2)
        parts = []
        for tokens, places, mask in self._rows_for(heads.sliding_window, cache.group, qkv.dtype):
            keys, values = _load(cache, places, qkv.dtype).permute(1, 2, 0, 3).chunk(2)
            # A lone bfloat16 query takes a path in torch that is four times slower than two.
            padded = queries[:, :, tokens].expand(-1, -1, max(len(mask), 2), -1)
            parts.append(attention_of(padded, keys, values, mask, heads)[0, :, : len(mask)])
        out = (parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)).transpose(0, 1)
        return (out if gates is None else out * gates.sigmoid()).reshape(len(qkv), -1)


def _scales(cache: Cache) -> Tensor:
    return torch.tensor(cache.scales, device=cache.kv.device)[:, None, None]


def _store(cache: Cache, places: Tensor, kv: Tensor) -> None:
    if cache.kv.dtype is FP8:  # which torch can index only as bytes
        stored = (kv / _scales(cache)).clamp_(-FP8_LARGEST, FP8_LARGEST).to(FP8)
        cache.kv.view(torch.uint8).index_copy_(0, places, stored.view(torch.uint8))
    else:
        cache.kv.index_copy_(0, places, kv)


def _load(cache: Cache, places: Tensor, dtype: torch.dtype) -> Tensor:
    if cache.kv.dtype is FP8:
        stored = cache.kv.view(torch.uint8).index_select(0, places).view(FP8)
        return (stored.float() * _scales(cache)).to(dtype)
    return cache.kv.index_select(0, places)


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
