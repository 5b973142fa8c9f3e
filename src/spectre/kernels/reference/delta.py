"""The gated delta net in plain torch.

Each head has a matrix S that maps keys to values. A token first multiplies S by exp(decay). Its
change is strength * (value - key S), and S gains the outer product of its key and that change. Its
output is query S. A chunk's changes depend on each other linearly, so they are solved together.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spectre.kernels.layout import Batch, States
from spectre.kernels.reference.attention import sees
from spectre.kernels.weights import DeltaHeads, DeltaNet

CHUNK = 64  # tokens, which is enough for a whole tree


def _kept(decay: Tensor) -> Tensor:
    """The share that is left. A smaller one counts for nothing, and a CPU multiplies it slowly."""
    return decay.clamp(-30, 0).exp()


class _Updates(NamedTuple):
    """What some tokens do to the matrix. Each is [value head, token, ...] in float32."""

    keys: Tensor
    changes: Tensor
    decays: Tensor

    def between(self, start: int, end: int | None) -> "_Updates":
        return _Updates(*(part[:, start:end] for part in self))

    def applied_to(self, matrix: Tensor) -> Tensor:
        if not self.decays.shape[1]:
            return matrix
        total = self.decays.sum(dim=1, keepdim=True)
        changes = self.changes * _kept(total - self.decays.cumsum(dim=1))
        return (matrix * _kept(total)).baddbmm_(self.keys.mT, changes)


def _by_head(x: Tensor, width: int, heads: DeltaHeads) -> Tensor:
    """[value head, token, width]. Several value heads share each head of keys or queries."""
    x = x.float().unflatten(1, (-1, width)).transpose(0, 1)
    return x if len(x) == heads.values else x.repeat_interleave(heads.values // len(x), dim=0)


def _convolve(own: Tensor, ring: Tensor, net: DeltaNet, batch: Batch, tokens: slice) -> Tensor:
    """`own` has a row's inputs, and `ring` those of the tokens before it."""
    back = torch.arange(net.heads.taps - 1, -1, -1, device=own.device)[:, None]
    slot, stride, position = batch.slot[tokens], batch.stride[tokens], batch.position[tokens]
    in_own_branch, earlier = back <= position - batch.visible[tokens], slot - back * stride
    if batch.shape.trees:
        # A node's ancestor at some position is the first slot by which it has seen that many.
        seen_so_far = slot[0] - 1 + sees(batch, tokens, slot).cumsum(dim=1)
        earlier = slot[0] + (seen_so_far < (position - back)[..., None]).sum(dim=2)
    slots = torch.where(in_own_branch, earlier, position - back)
    places = torch.where(slots < slot[0], slots % len(ring), len(ring) + slots - slot[0])
    inputs = torch.where(slots[..., None] < 0, 0, torch.cat([ring, own])[places])
    return F.silu((inputs * net.convolution[:, None]).sum(dim=0))


def _read(matrix: Tensor, pending: _Updates, seen: Tensor, probes: Tensor) -> Tensor:
    """Each probe times the matrix as it is after the pending updates that its token sees."""
    decays = pending.decays.mT * seen
    total = decays.sum(dim=2, keepdim=True)
    weights = (probes @ pending.keys.mT) * _kept(total - decays.cumsum(dim=2)) * seen
    return (probes @ matrix) * _kept(total) + weights @ pending.changes


def delta_net(
    inputs: Tensor, rates: Tensor, net: DeltaNet, batch: Batch, states: States, epsilon: float
) -> Tensor:
    assert batch.rows is not None
    heads = net.heads
    strengths, forgetting = rates.float().chunk(2, dim=1)
    decays = -net.decay_rate * F.softplus(forgetting + net.decay_bias)
    outputs = inputs.new_zeros(len(inputs), heads.values, heads.value_width, dtype=torch.float32)
    firsts, folded, fold_to = (
        each.tolist() for each in (batch.rows.first, batch.rows.folded, batch.rows.fold_to)
    )
    for row, (lane, start, size) in enumerate(batch.spans):
        tokens = slice(firsts[row], firsts[row] + size)
        own = inputs[tokens, : heads.convolved], strengths[tokens].sigmoid(), decays[tokens]
        place = _Place(tokens, lane, start, folded[row], fold_to[row])
        outputs[tokens] = _row(*own, net, batch, states, place).transpose(0, 1)
    normed = F.rms_norm(outputs, net.norm.shape, net.norm, epsilon).flatten(1)
    return (normed * F.silu(inputs[:, heads.convolved :].float())).to(inputs.dtype)


class _Place(NamedTuple):
    """Where a row is, in its step and in its sequence."""

    tokens: slice
    lane: int
    start: int
    folded: int
    fold_to: int


def _row(
    inputs: Tensor,
    strengths: Tensor,
    decays: Tensor,
    net: DeltaNet,
    batch: Batch,
    states: States,
    place: _Place,
) -> Tensor:
    heads, size, (tokens, lane, start, folded, fold_to) = net.heads, len(inputs), place
    parts = states.matrix, states.inputs, states.keys, states.changes, states.decays
    stored, ring_inputs, ring_keys, ring_changes, ring_decays = (p[net.state, lane] for p in parts)

    mixed = _convolve(inputs, ring_inputs, net, batch, tokens)
    both = mixed[:, : -heads.outputs].unflatten(1, (-1, heads.key_width))
    unit = both * (both.square().sum(dim=2, keepdim=True) + 1e-6).rsqrt()
    # Rounded as they will be stored, so that a token's key is the same in each step.
    flat_queries, flat_keys = unit.to(inputs.dtype).flatten(1).chunk(2, dim=1)
    queries = _by_head(flat_queries, heads.key_width, heads) / heads.key_width**0.5
    keys = _by_head(flat_keys, heads.key_width, heads)
    values = _by_head(mixed[:, -heads.outputs :], heads.value_width, heads)
    strengths, own_decays = strengths.T[..., None], decays.T[..., None]

    slots = torch.arange(folded, start, device=inputs.device)
    pending = _Updates(
        _by_head(ring_keys[slots % states.recent], heads.key_width, heads),
        _by_head(ring_changes[slots % states.recent], heads.value_width, heads),
        ring_decays[slots % states.recent].T[..., None],
    )
    matrix, settled = stored if folded else torch.zeros_like(stored), min(fold_to, start) - folded
    matrix = pending.between(0, settled).applied_to(matrix)
    pending, slots = pending.between(settled, None), slots[settled:]
    if folded < fold_to <= start:
        stored.copy_(matrix)

    outputs, changes, at = torch.empty_like(values), torch.empty_like(values), 0
    while at < size:
        end = min(at + CHUNK, size, fold_to - start if start + at < fold_to else size)
        q, k, v, strength, decay = (
            x[:, at:end] for x in (queries, keys, values, strengths, own_decays)
        )
        chunk = slice(tokens.start + at, tokens.start + end)
        follows = sees(batch, chunk, batch.slot[chunk]).float()
        so_far = follows @ decay
        weights = _kept(so_far - so_far.mT) * follows
        seen = sees(batch, chunk, slots).repeat(2, 1)
        recalled, answered = _read(matrix, pending, seen, torch.cat([k, q], dim=1)).chunk(2, dim=1)
        wanted = strength * (v - recalled * _kept(so_far))
        solved = torch.linalg.solve_triangular(
            strength * weights * (k @ k.mT), wanted, upper=False, unitriangular=True
        )
        changes[:, at:end] = change = solved.to(inputs.dtype).float()
        outputs[:, at:end] = answered * _kept(so_far) + (weights * (q @ k.mT)) @ change
        if end < size or start + end == fold_to:
            matrix = _Updates(k, change, decay).applied_to(pending.applied_to(matrix))
            pending, slots = pending.between(0, 0), slots[:0]
        if start + end == fold_to:
            stored.copy_(matrix)
        at = end

    last = slice(-states.recent, None)
    places = batch.slot[tokens][last] % states.recent
    ring_inputs[places], ring_keys[places] = inputs[last], flat_keys[last]
    ring_changes[places] = changes.transpose(0, 1).flatten(1)[last].to(inputs.dtype)
    ring_decays[places] = decays[last]
    return outputs
