"""A drafter's head, cut down to the tokens that are likely to come.

Half of its rows are the vocabulary's first tokens, which are the commonest where a tokenizer
numbers them in the order of its merges. The rest follow the texts that it drafts for, so that
other languages, names and chat markers are there too.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from spectre.kernels import Ops
from spectre.kernels.weights import Fp8Linear, Linear

ROUNDING = 64  # rows; every kernel takes a multiple of this


class LikelyHead:
    @classmethod
    def of(cls, whole: Linear, size: int, ops: Ops) -> "LikelyHead | None":
        """None if it would save nothing, or the matrix is in FP8."""
        size += -size % ROUNDING
        can_cut = 0 < size < len(whole.weight) and not isinstance(whole, Fp8Linear)
        return cls(whole, size, ops) if can_cut else None

    def __init__(self, whole: Linear, size: int, ops: Ops) -> None:
        self._whole = _by_row(whole)
        self.ids = torch.arange(size, device=whole.weight.device)  # the token of each row
        self.linear = Linear(self._rows_of(self.ids).view(size, -1))
        if whole.panel:
            ops.prepare(self.linear)
        self._tokens = list(range(size))
        self._present = np.arange(len(whole.weight)) < size
        self._met = np.zeros(len(whole.weight), np.bool_)  # since its row was last looked at
        self._next = size - 1

    def _rows_of(self, ids: Tensor) -> Tensor:
        panel = self._whole.shape[1]
        return self._whole[ids // panel, ids % panel].contiguous()

    def _place_for(self, token: int, kept: set[int]) -> int:
        """Goes round the rows that may change, and passes over those `kept` or met lately."""
        size = len(self._tokens)
        while True:
            row, old = self._next, self._tokens[self._next]
            self._next = row - 1 if row > size // 2 else size - 1
            if not self._met[old] and old not in kept:
                self._present[old], self._present[token], self._tokens[row] = False, True, token
                return row
            self._met[old] = False

    def notice(self, tokens: ArrayLike) -> None:
        """Makes room for those that it lacks."""
        met = np.minimum(tokens, len(self._met) - 1)
        self._met[met] = True
        if self._present[met].all():
            return
        kept = set(met.tolist()) if len(met) < len(self._tokens) // 2 else set()
        missing = np.unique(met[~self._present[met]]).tolist()
        placed = {self._place_for(token, kept): token for token in missing}
        changes = torch.tensor([list(placed), list(placed.values())])
        rows, ids = changes.pin_memory().cuda(non_blocking=True) if self.ids.is_cuda else changes
        own = _by_row(self.linear)
        own[rows // own.shape[1], rows % own.shape[1]] = self._rows_of(ids)
        self.ids[rows] = ids


def _by_row(linear: Linear) -> Tensor:
    """A view that is [panel, row in the panel, ...], for either layout."""
    weight, panel = linear.weight.to_dense(), linear.panel
    if not panel:
        return weight[:, None]
    return weight.view(len(weight) // panel, -1, panel, 2).transpose(1, 2)
