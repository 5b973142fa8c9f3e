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
from spectre.speculation.arrays import MAX_DRAFTS, Selection, TokenRows

RECORD = rounds.RECORD.value


class CudaRounds:
    """Each call into torch or Triton takes about 50 µs, which a late drafter's round waits for. So
    one copy brings all of a round's inputs, and its working memory is made once.
    """

    def __init__(self, tables: Tables, vocab_size: int) -> None:
        self._device, self._vocab_size = tables.all.device, vocab_size
        self._tables, self._tokens_at = (tables.all, tables.width), tables.tokens_at
        lanes = tables.padding_lane
        self._chosen = tables.all.new_zeros(lanes, RECORD)
        self._verdicts = torch.zeros_like(self._chosen)
        self._chances, self._products = torch.zeros(2, lanes * MAX_DRAFTS, device=self._device)
        self._all_places = torch.arange(lanes * MAX_DRAFTS, device=self._device)

    def _upload(self, array: Any) -> Tensor:
        return upload(array.astype(np.int32), self._device, torch.int32)

    def select(self, decodes: Decodes) -> Chosen:
        lanes, _, (offers, most, limits, _) = decodes
        parts, found = [np.column_stack([lanes, most, limits]).ravel()], []
        for places, origins, source, *_ in offers:
            if branches := source(most[places]) if callable(source) else source:
                starts, tokens, chances = branches
                offer_at = sum(map(len, parts))
                parts += [places, origins] if starts is None else [places, origins, starts.ravel()]
                found.append((branches, offer_at, sum(map(len, parts))))
                if not isinstance(tokens, Tensor):
                    parts += [tokens.ravel(), chances.astype(np.float32).view(np.int32).ravel()]
        requests = self._upload(np.concatenate(parts))
        for (starts, tokens, chances), offer_at, branches_at in found:
            where = requests, branches_at
            if isinstance(tokens, Tensor):
                where = torch.stack([tokens, chances.view(torch.int32)]), 0
            rounds.match[(len(tokens),)](
                self._chosen, self._chances, self._products, requests, offer_at, *where,
                *self._tables, self._tokens_at, self._vocab_size,
                0 if starts is None else starts.shape[1], tokens.shape[2], num_warps=1,
            )  # fmt: skip
        drafts, candidates = decodes.proposal.drafts, len(lanes) * MAX_DRAFTS
        top = self._products, self._all_places, candidates * bool(drafts)
        if 0 < drafts < most.sum():
            likeliest = self._products[:candidates].topk(drafts, sorted=False)
            top = likeliest.values, likeliest.indices, drafts
        return Chosen([], (requests, *top), len(lanes), drafts, offered=bool(offers))

    def lay_out(self, chosen: Chosen, prepared: Pass) -> None:
        requests, top_chances, top_places, count = chosen.state
        shape = prepared.batch.shape
        state_rows_at = (FIELDS * shape.tokens + 1) * shape.recurrent
        rounds.lay_out[(chosen.rows,)](
            self._chosen, requests, top_places, top_chances, prepared.described, prepared.picks,
            *self._tables, self._tokens_at, count, shape.tokens, shape.tile, state_rows_at,
            num_warps=1,
        )  # fmt: skip
        if chosen.offered:
            host = download(self._chosen[: chosen.rows])
            chosen.read = lambda: Selection(
                TokenRows(host[:, 1].astype(np.int64), host[:, 3 : 3 + host[:, 1].max()]),
                host[:, 2] - 1,
            )

    def commit(self, chosen: Chosen, samples: Tensor) -> Tensor:
        rounds.commit[(chosen.rows,)](
            self._verdicts, self._chosen, self._chances, self._products, chosen.state[0], samples,
            *self._tables, samples.shape[1], num_warps=1,
        )  # fmt: skip
        return self._verdicts[: chosen.rows]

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
