"""How a step, and the tables that last between steps, are laid out in the device's memory."""

import math
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spectre.kernels.weights import DeltaHeads
from spectre.protocol.messages import MAX_BRANCHES, MAX_DEPTH

# A lane's first columns: temperature, top_p and min_p as float32 bits, then top_k, the position
# at which the noise's index is 0, the low and high halves of its key, and 1 if it is vLLM's.
SETTINGS = 8
# The next two: a decoding request's committed tokens, and how many its recurrent state holds.
LENGTH, FOLDED = SETTINGS, SETTINGS + 1
FORKS = 16  # from this column: how many of a session's tokens each of its branches sees
PAGES = FORKS + MAX_BRANCHES  # the first page table's first column
FIELDS = 10  # of a `Batch`, that have an entry for each token
# Writing a matrix costs as much as reading it, so settled tokens wait until there are this many.
FOLD_EVERY = 8
TAIL = (MAX_BRANCHES + 1) * (MAX_DEPTH + 1)  # room past the window for drafts and branches
PAGE = 16  # tokens in a page of the KV cache
# A draft model or a head may run this far past a request's pages, and writes to page 0 there.
SPARE_PAGES = 4
# Attention reads whole blocks of keys, so a sliding group keeps this many tokens past its window.
KEPT_PAST_WINDOW = 128
# What sampling reports, in place of whether a token agreed, for logits that hold NaN or overflow.
NOT_FINITE = -1
# Places in a ring of recurrent state that has room for a session's drafts and branches.
BRANCHING_RING = 128


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Tables:
    """What stays on the device for each lane: sampling settings, lengths, page tables and tokens.

    A lane is the row that one running sequence has here. The tables are columns of one
    tensor, so that one scatter applies a step's changes. The last lane is for the dummy tokens
    that pad a step to the size of a CUDA graph.
    """

    def __init__(self, lanes: int, window: int, device: torch.device, groups: int = 1) -> None:
        self.padding_lane, pages = lanes, pages_for(window + TAIL) + SPARE_PAGES
        self.pages_at = [PAGES + group * pages for group in range(groups)]  # for each cache group
        self.tokens_at = PAGES + groups * pages
        self.width = self.tokens_at + window + TAIL
        shape = (lanes + 1, self.width)
        # numpy's zeros take no memory until they are written.
        self.all = (
            torch.from_numpy(np.zeros(shape, np.int32))
            if device.type == "cpu"
            else torch.zeros(shape, dtype=torch.int32, device=device)
        )
        self.settings = self.all[:, :SETTINGS]
        self.pages = [self.all[:, at : at + pages] for at in self.pages_at]
        self.tokens = self.all[:, self.tokens_at :]


class Cache(NamedTuple):
    """One layer's KV."""

    kv: Tensor  # [page * PAGE + offset, key or value, KV head, head]; other layers' may lie between
    group: int = 0  # whose page table it follows
    scales: tuple[float, float] = (1.0, 1.0)  # a true key, or value, is the stored one times this


class States:
    """What the gated delta nets keep for each lane.

    A recurrent state cannot be rolled back, so a lane's `matrix` holds only tokens that are
    settled. What each later token would add to it waits in a ring of `recent` places, at the
    token's slot modulo that size. A step applies the entries that its tokens can see to a copy,
    and the entries of rejected drafts are simply overwritten.

    Each part is [layer, lane, ...], and all are views of `all`, so that one copy moves a lane.
    """

    def __init__(
        self,
        heads: DeltaHeads,
        layers: int,
        lanes: int,
        recent: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.recent, self.branches = recent, recent >= BRANCHING_RING
        parts = [
            ((heads.values, heads.key_width, heads.value_width), torch.float32),
            ((recent, heads.values), torch.float32),
            ((recent, heads.convolved), dtype),
            ((recent, heads.keys * heads.key_width), dtype),
            ((recent, heads.outputs), dtype),
        ]
        sizes = [layers * math.prod(shape) * kind.itemsize for shape, kind in parts]
        self.lane_bytes = sum(sizes)
        self.all = torch.empty(lanes, self.lane_bytes, dtype=torch.uint8, device=device)
        # A token multiplies the matrix by exp(decay), and adds the product of its key and change.
        # Its inputs are kept for the convolution of the tokens after it.
        self.matrix, self.decays, self.inputs, self.keys, self.changes = (
            part.view(kind).unflatten(1, (layers, *shape)).transpose(0, 1)
            for part, (shape, kind) in zip(self.all.split(sizes, dim=1), parts, strict=True)
        )
        self.rings = self.decays, self.inputs, self.keys, self.changes


class HeadStates(NamedTuple):
    """The hidden states that pass from a target to its draft head."""

    layers: tuple[int, ...]  # the head reads their inputs; one past the last, that layer's output
    tapped: Tensor  # [token, those inputs side by side], of the step under way
    of_step: Tensor  # [token, value]: the state that the head has made of them
    last: Tensor  # [lane, value]: the state of each lane's last token that has KV


class Rows(Enum):
    """What a step's rows are like, which decides how attention should take them."""

    SINGLE = auto()  # one token each
    SHORT = auto()  # a few tokens each, as in verification: reading KV is the cost
    TREES = auto()  # the same, with drafts that branch
    LONG = auto()  # many tokens, as in prefill: arithmetic is the cost


class Shape(NamedTuple):
    """What a CUDA graph fixes about a step."""

    tokens: int
    tile: int  # most queries of one row that attention handles together
    recurrent: bool = False  # whether it is described row by row too
    lent: bool = False  # whether it has only sessions' rows, and a cheaper model for those
    trees: bool = False  # whether its rows are trees, so that `Batch.ancestors` counts


class StateRows(NamedTuple):
    """A step's rows, for the layers that take a row's tokens in order."""

    row: Tensor  # for each token; -1 for padding
    first: Tensor  # for each row, the index of its first token
    size: Tensor
    folded: Tensor  # how many of its sequence's tokens the lane's matrix holds
    fold_to: Tensor  # how many it is to hold after the step
    total: Tensor  # of rows, in its first place


class Batch(NamedTuple):
    """A step's tokens, flat. Every tensor before `rows` has one entry for each.

    A drafter extends several branches of one sequence at once. Their tokens are stored in turn,
    so a branch's token is stored further on than its position, and sees only some of the others.
    The same holds for the nodes of a tree, of which a parent is always stored before its children.
    """

    shape: Shape
    spans: list[tuple[int, int, int]]  # lane, start and size of each row, for the host's use
    lane: Tensor
    slot: Tensor  # where the token and its KV are stored in its sequence
    position: Tensor  # its position in the text, for the rotary embedding
    visible: Tensor  # it sees this many of its sequence's first tokens
    stride: Tensor  # a branch's own tokens are stored this far apart; 0 outside a branch
    following: Tensor  # where the token that is sampled after it is stored
    base: Tensor  # a column of its lane that its places count from, until `rebase`; 0 for none
    tile_first: Tensor  # for each tile, the index of its first token
    tile_size: Tensor  # for each tile, how many tokens it has; 0 for one that is not used
    ancestors: Tensor  # in a tree, bit j says that it sees slot `visible + j`; it sees itself
    rows: StateRows | None = None
