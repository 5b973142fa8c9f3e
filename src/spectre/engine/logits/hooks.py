"""Applies the constraints of a step's requests to its logits, and scores what it samples."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spectre.engine.device.transfer import upload
from spectre.engine.logits.constraints import Constraint
from spectre.engine.logits.logprobs import tabulate
from spectre.engine.logits.penalties import Penalized, Penalizer
from spectre.engine.sequence import Row

_BITS = [1 << bit for bit in range(8)]


class Placed(NamedTuple):
    """A row, and where it begins among a step's tokens and among its samples."""

    constraint: Constraint
    row: Row
    first_token: int
    first_sample: int


class StepHooks:
    def __init__(self, rows: list[Placed]) -> None:
        self._rows = rows
        self._sampled = [placed for placed in rows if placed.row.sampled]
        self._penalizer: Penalizer | None = None
        self._raw: Tensor | None = None

    def adjust(self, logits: Tensor) -> Tensor:
        if any(placed.constraint.scorer for placed in self._sampled):
            self._raw = logits
        if not any(placed.constraint.adjusts for placed in self._sampled):
            return logits
        dtype = torch.float32 if any(p.constraint.adds for p in self._sampled) else logits.dtype
        logits = logits.to(dtype, copy=self._raw is not None).contiguous()
        penalized, masks = [], dict[int, bytes]()
        for constraint, row, _, first in self._sampled:
            constraint.apply(logits, first, row)
            masks.update(enumerate(constraint.masks(row.drafts or [], logits.shape[1]), first))
            if constraint.penalties:
                self._penalizer = constraint.penalizer
                penalized.append(Penalized(constraint.penalties, row, first))
        if masks:
            _apply_masks(logits, masks)
        if self._penalizer:
            self._penalizer.apply(logits, penalized)
        return logits

    def observe(
        self, hidden: Tensor, tokens: Tensor | None, logits_of: Callable[[Tensor], Tensor]
    ) -> None:
        if tokens is not None and self._penalizer:
            self._penalizer.record(tokens)
        if tokens is not None and self._raw is not None:
            self._score(self._raw, tokens)
        for constraint, row, first, _ in self._rows:
            if constraint.prompt_scorer.unfinished:
                constraint.prompt_scorer.score(row, hidden[first:], logits_of)

    def _score(self, logits: Tensor, tokens: Tensor) -> None:
        picks: list[int] = []
        waiting = []
        for constraint, row, _, first in self._sampled:
            if constraint.scorer:
                waiting.append((constraint.scorer, row, len(picks)))
                picks += range(first, first + row.sampled)
        rows = upload(picks, logits.device)
        table = tabulate(logits.__getitem__, rows, tokens[rows])
        for scorer, row, first in waiting:
            scorer.expect(row, table, first)


def _apply_masks(logits: Tensor, masks: dict[int, bytes]) -> None:
    """All of a step's masks go to the device together, at one bit a token."""
    device = logits.device
    packed = np.frombuffer(bytearray().join(masks.values()), np.uint8).reshape(len(masks), -1, 1)
    bits = upload(packed, device, torch.uint8) & upload(_BITS, device, torch.uint8)
    banned = (bits == 0).flatten(1)[:, : logits.shape[1]]
    if len(masks) == len(logits):
        logits.masked_fill_(banned, -torch.inf)
    else:
        rows = upload(list(masks), device)
        logits[rows] = logits[rows].masked_fill_(banned, -torch.inf)
