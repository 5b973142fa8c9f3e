"""Gemma 4's assistant: a few of Gemma's own layers, that read the target's KV and store none."""

import copy

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from spectre.errors import SetupError
from spectre.kernels.layout import LENGTH
from spectre.kernels.weights import Dimensions
from spectre.models.families.gemma4 import Gemma4
from spectre.models.families.network import Needs, Step
from spectre.models.heads.head import Head, Target
from spectre.models.heads.saved import SavedHead
from spectre.models.weights import Weights


def _config(saved: SavedHead) -> PreTrainedConfig:
    """transformers lets it see one key more than the window, and none is at its own position."""
    config = copy.deepcopy(saved.config)
    config.sliding_window += 2
    return config


class Assistant(Head):
    kind = "assistant"

    @staticmethod
    def dimensions(saved: SavedHead) -> Dimensions:
        return Gemma4.dimensions(_config(saved))

    def __init__(self, saved: SavedHead, weights: Weights, needs: Needs, target: Target) -> None:
        super().__init__(saved, weights, needs, target)
        assert isinstance(target.network, Gemma4)
        config, options, self._embed = _config(saved), saved.options, target.network.embed
        self.state_size = size = target.size.hidden
        caches = target.network.caches
        for kind, own in zip(config.layer_types, self.dimensions(saved).heads, strict=True):
            theirs = needs.caches[caches[kind]] if kind in caches else None
            if not theirs or (own.kv, own.width) != (theirs.kv, theirs.width):
                raise SetupError(f"{saved.name} is a head for a model with other {kind} layers")
        self._decoder = Gemma4(config, weights, needs, caches)
        self._output = self.ops, self._decoder.head
        self._before = weights.linear([("pre_projection", config.hidden_size)], 2 * size)
        self._after = weights.linear([("post_projection", size)], config.hidden_size)
        self._centroids = None
        if options.get("use_ordered_embeddings"):
            count, vocab = options.get("num_centroids", 2048), config.vocab_size
            rows = [("masked_embedding.centroids", count)]
            self._centroids = weights.linear(rows, config.hidden_size, exact=True)
            self._searched = options.get("centroid_intermediate_top_k", 32)
            ordered = weights.indices("masked_embedding.token_ordering", vocab)
            self._cluster_of = ordered.argsort() // (vocab // count)

    def keep_to_likely_tokens(self, size: int) -> None:
        if not self._centroids:
            super().keep_to_likely_tokens(size)

    def absorb(self, step: Step, tapped: Tensor) -> Tensor:
        return self._target.ops.norm(tapped, self._target.network.norm)

    def forward(self, step: Step, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        # At every depth it stands where the last committed token does, and sees those before it.
        ops, batch = step.ops, step.batch
        last = step.memory.tables.all[batch.lane, LENGTH].long().clamp_(min=2) - 1
        shape = batch.shape._replace(trees=False)
        batch = batch._replace(shape=shape, slot=last - 1, position=last, visible=last)
        untapped = step.memory._replace(head=None)
        x = ops.linear(torch.cat([self._embed(tokens), states], dim=1), self._before)
        x = self._decoder.through_layers(Step(ops, batch, untapped), x)
        logits = self._logits(x := ops.norm(x, self._decoder.norm))
        if self._centroids:  # it was trained to draft only from its likeliest clusters of tokens
            scores = ops.linear(x, self._centroids)
            left_out = torch.ones_like(scores, dtype=torch.bool)
            left_out.scatter_(1, scores.topk(self._searched).indices, False)
            logits.masked_fill_(left_out[:, self._cluster_of], -torch.inf)
        return logits, ops.linear(x, self._after)
