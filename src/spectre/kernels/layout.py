"""How a step and what outlives it are laid out in the device's memory."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spectre.protocol.messages import MAX_BRANCHES, MAX_DEPTH

SETTINGS = 8
TAIL = (MAX_BRANCHES + 1) * (MAX_DEPTH + 1)  # room past the window for drafts and branches
PAGE = 16
# What sampling reports, in place of whether a token agreed, for logits that hold NaN or overflow.
NOT_FINITE = -1


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Tables:
    """What stays on the device for each lane: sampling settings, page table and tokens.

    They are columns of one tensor, so that one scatter applies a step's changes. The last lane
    belongs to the padding.
    """

    def __init__(self, lanes: int, window: int, device: torch.device) -> None:
        self.padding_lane = lanes
        self.tokens_at = SETTINGS + pages_for(window + TAIL)
        self.width = self.tokens_at + window + TAIL
        shape = (lanes + 1, self.width)
        # numpy's zeros take no memory until they are written.
        self.all = (
            torch.from_numpy(np.zeros(shape, np.int32))
            if device.type == "cpu"
            else torch.zeros(shape, dtype=torch.int32, device=device)
        )
        self.settings = self.all[:, :SETTINGS]
        self.pages = self.all[:, SETTINGS : self.tokens_at]
        self.tokens = self.all[:, self.tokens_at :]


class Rows(Enum):
    """What a step's rows are like, which decides how attention should take them."""

    SINGLE = auto()  # one token each
    SHORT = auto()
    LONG = auto()  # so that attention is bound by arithmetic, and not by reading KV


class Shape(NamedTuple):
    """What a CUDA graph fixes about a step."""

    tokens: int
    tile: int  # most queries of one row that attention handles together


class Batch(NamedTuple):
    """A step's tokens, flat. Every tensor but `splits` has one entry for each."""

    shape: Shape
    spans: list[tuple[int, int, int]]  # lane, start and size of each row, for the host's use
    lane: Tensor
    slot: Tensor  # where the token and its KV are stored in its sequence
    position: Tensor
    visible: Tensor  # it sees this many of its sequence's first tokens
    stride: Tensor  # a branch's token also sees itself and its past, this many slots apart
    following: Tensor  # the slot that takes its sample
    tile_first: Tensor
    tile_size: Tensor
    splits: Tensor  # into how many parts attention cuts each tile's KV
