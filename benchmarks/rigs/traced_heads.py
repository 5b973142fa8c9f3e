"""Spectre's heads in a race. Each does all of its work, and then its samples are the trace's.

A head that drafts a token at a time is as sure of each as the trace's drafter was. One that drafts
a block has not seen the tokens before its later positions, so there its scores are blurred.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModel, PreTrainedConfig

from benchmarks.rigs import heads
from benchmarks.rigs.controls import ORDERS
from benchmarks.rigs.synthetic import values_of
from spectre.kernels.layout import LENGTH, Batch, Tables
from spectre.models.checkpoint import Checkpoint
from spectre.models.heads import dflash, eagle3, mtp, saved
from spectre.planner.trace import Trace
from spectre.speculation import speculator
from spectre.speculation.policy.plan import TREE_ROWS

# The score of a block's draft j, counted from 0, is the true one with this chance to the power j.
# Otherwise it is that of a random place in the trace, and tells nothing.
KEPT_SCORES = 0.8


def blurred(trace: Trace, draft: int) -> Trace:
    rng = np.random.default_rng(draft)
    kept = rng.random(len(trace)) < KEPT_SCORES**draft
    return Trace(trace.rank, np.where(kept, trace.confidence, rng.permutation(trace.confidence)))


class _Traced:
    """Its table of samples is changed in place, since graphs hold its address."""

    def __init__(self, head: saved.SavedHead, weights: Any, *rest: Any) -> None:
        super().__init__(head, weights, *rest)
        self._trace, self._vocab = head.options["trace"], head.config.vocab_size
        self._table = torch.from_numpy(self._table_for(self._trace)).to(weights.device)
        ORDERS["head_acceptance"] = self._accept_at
        ORDERS["trees"] = lambda allowed: setattr(speculator, "TREE_ROWS", TREE_ROWS * allowed)

    def _accept_at(self, rate: float | None) -> None:
        self._table.copy_(torch.from_numpy(self._table_for(heads.head_trace(self._trace, rate))))


class _TokenAtATime(_Traced):
    def _table_for(self, trace: Trace) -> np.ndarray:
        """[field, the token before]"""
        return trace.samples(drafter=True)[:, trace.following(np.arange(self._vocab))]

    def forward(self, step: Any, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        self._tokens = tokens
        return super().forward(step, tokens, states)

    def sample(self, *inputs: Any) -> Tensor:
        super().sample(*inputs)
        return self._table.index_select(1, self._tokens)


class Mtp(_TokenAtATime, mtp.Mtp):
    pass


class Eagle3(_TokenAtATime, eagle3.Eagle3):
    pass


class DFlash(_Traced, dflash.DFlash):
    def _table_for(self, trace: Trace) -> np.ndarray:
        """[field, place in the block, last committed token]. The first place drafts nothing."""
        places = range(heads.DFLASH_BLOCK)
        samples = [blurred(trace, max(at - 1, 0)).samples(drafter=True) for at in places]
        return np.stack([np.roll(samples[at], -at, axis=1) for at in places], axis=1)

    def sample(self, logits: Tensor, picks: Tensor, batch: Batch, tables: Tables) -> Tensor:
        super().sample(logits, picks, batch, tables)
        last = tables.all[batch.lane, LENGTH].clamp(min=1) - 1
        token = tables.tokens[batch.lane, last] % self._table.shape[2]
        return self._table[:, batch.slot - last, token]


def with_head(target: Checkpoint, method: str, trace: Trace) -> Checkpoint:
    config = target.config
    if method == "mtp":
        head = saved.SavedHead(target.name, "", config, (config.num_hidden_layers,), tuple)
    else:
        stored = heads.stored_config(method, config)
        if config.num_hidden_layers < 3:  # too few for EAGLE-3's usual three
            stored["eagle_aux_hidden_state_layer_ids"] = [0, 1, 1]
        head = saved.separate(method, stored, tuple, target.name, config)
    kind = {"mtp": Mtp, "eagle3": Eagle3, "dflash": DFlash}[method]
    head = replace(
        head,
        network=f"{__name__}:{kind.__name__}",
        tensors=partial(_tensors, method, head.config, len(head.layers)),
        options=head.options | {"trace": trace},
    )
    return replace(target, head=head)


def _tensors(method: str, config: PreTrainedConfig, taps: int) -> Iterator[tuple[str, Tensor]]:
    device, hidden = "cuda" if torch.cuda.is_available() else "cpu", config.hidden_size
    layers = config.to_dict()
    if method == "mtp":
        layers |= {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    with torch.device("meta"):
        blanks = AutoModel.from_config(type(config)(**layers)).state_dict()
    shapes = {name: each.shape for name, each in blanks.items() if "embed_tokens" not in name}
    shapes["fc.weight"] = hidden, (2 if method == "mtp" else taps) * hidden
    norms = {
        "mtp": ["pre_fc_norm_embedding", "pre_fc_norm_hidden"],
        "eagle3": ["layers.0.hidden_norm"],
        "dflash": ["hidden_norm"],
    }
    shapes |= {f"{name}.weight": (hidden,) for name in norms[method]}
    if method == "eagle3":
        for name in (f"layers.0.self_attn.{part}_proj.weight" for part in "qkv"):
            shapes[name] = shapes[name][0], 2 * hidden
        shapes["lm_head.weight"] = config.draft_vocab_size, hidden
        yield "d2t", torch.zeros(config.draft_vocab_size, dtype=torch.long)
    for name, shape in shapes.items():
        yield name, values_of(config, name, torch.Size(shape), device)
