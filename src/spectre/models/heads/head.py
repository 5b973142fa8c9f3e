"""What the engine asks of a draft head, and the parts that several kinds share."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from spectre.errors import SetupError
from spectre.kernels import Ops
from spectre.kernels.layout import Batch, Tables
from spectre.kernels.weights import Attention, Dimensions, Linear
from spectre.models.families.network import Needs, Network, Step
from spectre.models.heads.saved import SavedHead
from spectre.models.likely import LikelyHead
from spectre.models.weights import HEAD, Weights
from spectre.protocol.messages import MAX_DEPTH


class Target(NamedTuple):
    network: Network
    ops: Ops
    size: Dimensions


class Head(ABC):
    """After each of the target's steps it absorbs that step's states. Before one, it drafts.

    A head that drafts a token at a time runs in the slot of the state that it is given, which is
    one before that of the token. Its KV is under the target's page numbers.
    """

    kind: str  # as its makers call it
    in_blocks = False  # whether one pass drafts every position, from the last token and masks
    most_drafts = MAX_DEPTH
    ids: Tensor | None = None  # the token of each of its logits, if it lacks some
    likely: LikelyHead | None = None
    state_size: int

    @staticmethod
    @abstractmethod
    def dimensions(saved: SavedHead) -> Dimensions: ...

    def __init__(self, saved: SavedHead, weights: Weights, needs: Needs, target: Target) -> None:
        self.ops, self.layers, self._target = weights.ops, saved.layers, target
        self._output = target.ops, target.network.head

    @abstractmethod
    def absorb(self, step: Step, tapped: Tensor) -> Tensor:
        """Stores its own KV for the target's step, and returns a state for each token.

        The step has been sampled, so each token has the one that follows it in the next slot.
        """

    @abstractmethod
    def forward(self, step: Step, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Logits, and the states for the next pass. It may overwrite the states given to it."""

    def sample(self, logits: Tensor, picks: Tensor, batch: Batch, tables: Tables) -> Tensor:
        return self.ops.sample(logits, picks, batch, tables, self.ids)

    def keep_to_likely_tokens(self, size: int) -> None:
        """For `--draft-vocab`. It is left as it is if it has a shorter list of its own."""
        ops, matrix = self._output
        if self.ids is None and (likely := LikelyHead.of(matrix, size, ops)):
            self.likely, self.ids, self._output = likely, likely.ids, (ops, likely.linear)

    def _load_output(self, saved: SavedHead, weights: Weights) -> None:
        """Its own matrix of logits, if it has one. That may cover only the commonest tokens."""
        vocab = saved.config.vocab_size
        own = saved.options.get("draft_vocab_size") or vocab
        if own != vocab or weights.find(HEAD):
            self._output = self.ops, weights.linear([("lm_head", own)], saved.config.hidden_size)
        if own != vocab:
            self.ids = weights.indices("d2t", own) + torch.arange(own, device=weights.device)
            if not 0 <= self.ids.min() <= self.ids.max() < vocab:
                raise SetupError(f"d2t of {saved.name} leads to tokens outside its vocabulary")
        weights.discard("d2t", "t2d", "verifier_")

    def _load_embedding(self, saved: SavedHead, weights: Weights) -> Tensor:
        shape, theirs = (saved.config.vocab_size, saved.config.hidden_size), self._target.network
        if weights.find(name := "model.embed_tokens.weight") or theirs.embedding.shape != shape:
            own = weights.tensor(name, *shape)
            return theirs.embedding if torch.equal(own, theirs.embedding) else own
        return theirs.embedding

    def _logits(self, normed: Tensor) -> Tensor:
        ops, matrix = self._output
        return ops.linear(normed, matrix)


class KeysAndValues(NamedTuple):
    """All of a layer that its KV depends on. That is all that need run for the target's tokens."""

    linear: Linear
    attention: Attention

    @classmethod
    def load(cls, weights: Weights, name: str, whole: Attention, inputs: int) -> "KeysAndValues":
        heads, qk_norm = whole.heads, whole.qk_norm
        rows = [(f"{name}.{part}", heads.kv * heads.width) for part in ("k_proj", "v_proj")]
        linear = weights.linear(rows, inputs, bias=bool(weights.find(f"{name}.k_proj.bias")))
        key_norm = None if qk_norm is None else qk_norm[heads.queries :]
        return cls(linear, replace(whole, heads=replace(heads, queries=0), qk_norm=key_norm))


def following_tokens(step: Step) -> Tensor:
    return step.memory.tables.tokens[step.batch.lane, step.batch.following]
