"""Repetition, frequency and presence penalties, for all the requests of a step at once.

They are worked out on the device from each request's tokens. So a position sees the drafts before
it, a rollback leaves nothing to undo, and a step need not wait for the host to see the last one.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from spectre.engine.commands import Penalties
from spectre.engine.device.transfer import upload
from spectre.engine.sequence import Row, Sequence

# Most tokens of history that are looked at together, which bounds the temporaries.
SLICE = 1 << 21


class Penalized(NamedTuple):
    penalties: Penalties
    row: Row
    first_sample: int


class Penalizer:
    """Keeps the tokens of penalised requests on the device, by lane."""

    def __init__(self) -> None:
        self._tokens = torch.empty(0, 0, dtype=torch.int32)
        self._owners: dict[int, tuple[Sequence, int]] = {}
        self._following = torch.empty(3, 0, dtype=torch.long)

    def apply(self, logits: Tensor, work: list[Penalized]) -> None:
        places, amounts = [], []
        for penalties, (sequence, start, size, sampled, *_), first in work:
            known = start + size - sampled + 1
            for at in range(sampled):
                places.append((first + at, sequence.lane, known + at, sequence.answer_start))
            amounts += [(penalties.repetition, penalties.frequency, penalties.presence)] * sampled
        _, lanes, lengths, _ = zip(*places, strict=True)
        longest = max(lengths)
        self._grow(max(lanes) + 1, longest + 1, logits.device)
        self._catch_up([item.row for item in work])
        where, by = upload(places, logits.device), upload(amounts, logits.device, torch.float32)
        self._following = where.T[:3]
        counting = any(frequency or presence for _, frequency, presence in amounts)
        rows = max(SLICE // longest, 1)
        for some, their in zip(where.split(rows), by.split(rows), strict=True):
            self._penalize(logits, some, their, longest, counting)

    def record(self, samples: Tensor) -> None:
        """Stores the samples of the step that `apply` was last called for."""
        rows, lanes, slots = self._following
        self._tokens[lanes, slots] = samples[rows].int()

    def _grow(self, lanes: int, length: int, device: torch.device) -> None:
        old, (old_lanes, old_length) = self._tokens, self._tokens.shape
        if lanes > old_lanes or length > old_length:
            shape = max(old_lanes, lanes + -lanes % 16), max(old_length, length + -length % 1024)
            self._tokens = torch.zeros(shape, dtype=torch.int32, device=device)
            self._tokens[:old_lanes, :old_length] = old

    def _catch_up(self, rows: list[Row]) -> None:
        """Uploads drafts, and the tokens of a sequence that is new to its lane."""
        device, drafted = self._tokens.device, []
        for sequence, start, size, _, drafts, *_ in rows:
            lane, tokens = sequence.lane, sequence.tokens
            if self._owners.get(lane) != (sequence, sequence.epoch):
                self._owners[lane] = sequence, sequence.epoch
                self._tokens[lane, : len(tokens)] = upload(tokens, device, torch.int32)
            if drafts:
                drafted += [(lane, *each) for each in enumerate(drafts, start + size - len(drafts))]
        if drafted:
            lanes, slots, values = upload(drafted, device).T
            self._tokens[lanes, slots] = values.int()

    def _penalize(
        self, logits: Tensor, places: Tensor, amounts: Tensor, longest: int, counting: bool
    ) -> None:
        row, lane, length, answer_start = places.T[:, :, None]
        repetition, frequency, presence = amounts.T[:, :, None]
        flat = logits.view(-1)
        # Slots out of range repeat one in range. A token that repeats is given one value twice.
        slots = torch.minimum(torch.arange(longest, device=logits.device), length - 1)
        seen = self._tokens[lane, slots] + row * logits.shape[1]
        values = flat[seen]
        flat[seen] = torch.where(values > 0, values / repetition, values * repetition)
        if counting:
            counted = (slots >= answer_start) & (slots == torch.arange(longest, device=row.device))
            flat.index_add_(0, seen.view(-1), (-frequency * counted).view(-1))
            answered = torch.where(counted, seen, seen[:, -1:])
            flat[answered] -= presence * (length > answer_start)
