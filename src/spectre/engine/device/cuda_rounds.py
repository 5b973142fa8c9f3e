"""Selecting, committing and forking on a GPU. Nothing here waits for the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from spectre.engine.device.passes import Pass
from spectre.engine.device.rounds import Chosen, survey_columns
from spectre.engine.device.transfer import download, upload
from spectre.engine.step import Decodes, Spans
from spectre.kernels.cuda.programs import rounds
from spectre.kernels.layout import FIELDS, Tables
from spectre.speculation.arrays import MAX_DRAFTS, Branches, Offer, Selection, TokenRows

RECORD = rounds.RECORD.value


class CudaRounds:
    def __init__(self, tables: Tables, vocab_size: int) -> None:
        self._device, self._vocab_size = tables.all.device, vocab_size
        self._tables = tables.all, tables.width
        self._tokens_at = tables.tokens_at
        self._no_drafts = tuple(
            torch.zeros(1, dtype=kind, device=self._device) for kind in (torch.float32, torch.int64)
        )

    def _upload(self, array: Any) -> Tensor:
        return upload(array, self._device, torch.int32)

    def select(self, decodes: Decodes) -> Chosen:
        lanes, _, (offers, most, limits, _) = decodes
        drafts = decodes.proposal.drafts
        requests = self._upload(np.column_stack([lanes, most, limits]))
        if not offers:
            chosen = requests.new_empty(len(lanes), RECORD)
            return Chosen([], (requests, chosen, *self._no_drafts), len(lanes))
        chosen = requests.new_zeros(len(lanes), RECORD)
        chances = torch.zeros(2, len(lanes), MAX_DRAFTS, device=self._device).unbind()
        for offer in offers:
            source = offer.branches
            if branches := source(most[offer.places]) if callable(source) else source:
                width = 0 if branches.starts is None else branches.starts.shape[1]
                rounds.match[(len(offer.places),)](
                    chosen, *chances, requests, *self._on_device(offer, branches), *self._tables,
                    self._tokens_at, self._vocab_size, width, branches.tokens.shape[2], num_warps=1,
                )  # fmt: skip
        top = chances[1].view(-1).topk(drafts, sorted=False) if drafts else self._no_drafts
        return Chosen([], (requests, chosen, *top), len(lanes), drafts, offered=True)

    def _on_device(self, offer: Offer, branches: Branches) -> list[Tensor]:
        """The offer's places and origins, and the three parts of its branches, in one copy."""
        starts, tokens, chances = branches
        parts = [offer.places, offer.origins, offer.places if starts is None else starts.ravel()]
        if on_host := not isinstance(tokens, Tensor):
            parts += [tokens.ravel(), chances.astype(np.float32).view(np.int32).ravel()]
        there = self._upload(np.concatenate(parts)).split_with_sizes(list(map(len, parts)))
        return [*there[:4], there[4].view(torch.float32)] if on_host else [*there, tokens, chances]

    def lay_out(self, chosen: Chosen, prepared: Pass) -> None:
        requests, records, top_chances, top_places = chosen.state
        shape = prepared.batch.shape
        state_rows_at = (FIELDS * shape.tokens + 1) * shape.recurrent
        rounds.lay_out[(chosen.rows,)](
            records, requests, top_places, top_chances, prepared.described, prepared.picks,
            *self._tables, self._tokens_at, chosen.drafts, shape.tokens, shape.tile, state_rows_at,
            num_warps=1,
        )  # fmt: skip
        if chosen.offered:
            host = download(records)
            chosen.read = lambda: Selection(
                TokenRows(host[:, 1].astype(np.int64), host[:, 3 : 3 + host[:, 1].max()]),
                host[:, 2] - 1,
            )

    def commit(self, chosen: Chosen, samples: Tensor) -> Tensor:
        requests, records, *_ = chosen.state
        verdicts: Tensor = torch.empty_like(records)
        rounds.commit[(chosen.rows,)](
            verdicts, records, requests, samples, *self._tables, samples.shape[1], num_warps=1
        )
        return verdicts

    def fork(self, survey: Spans, first_sample: int, samples: Tensor) -> Tensor:
        ranked = samples.new_empty(3, len(survey.lanes), survey.width)
        surveys = self._upload(np.column_stack(survey_columns(survey, first_sample)))
        rounds.fork[(len(survey.lanes),)](
            ranked, surveys, samples, *self._tables, self._tokens_at, samples.shape[1],
            survey.width, num_warps=1,
        )  # fmt: skip
        return ranked

    def rebase(self, described: Tensor, tokens: int) -> None:
        rounds.rebase[(cdiv(tokens, rounds.BLOCK.value),)](described, *self._tables, tokens)
