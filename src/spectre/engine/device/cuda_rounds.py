"""Selecting, committing and forking on a GPU. The host never waits here."""

from collections.abc import Callable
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
from spectre.speculation.arrays import MAX_DRAFTS, Branches, Selection, TokenRows

RECORD = rounds.RECORD.value
# A GPU takes at least this long to read a word of the host's memory.
POLL_SECONDS, MOST_POLLS = 5e-7, 1 << 30


def _flat(branches: Branches) -> list[Any]:
    starts, tokens, chances = branches
    rest = [tokens.ravel(), chances.astype(np.float32).view(np.int32).ravel()]
    return rest if starts is None else [starts.ravel(), *rest]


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
        for offer in offers:
            source = offer.branches
            if branches := source(most[offer.places]) if callable(source) else source:
                offer_at, on_host = sum(map(len, parts)), not isinstance(branches.tokens, Tensor)
                parts += [offer.places, offer.origins, *(_flat(branches) if on_host else ())]
                found.append((branches, offer_at, offer.awaited))
        requests, deliver = self._upload(np.concatenate(parts)), None
        for branches, offer_at, awaited in found:
            starts, tokens, chances = branches
            width, starts_at = 0 if starts is None else starts.shape[1], offer_at + 2 * len(tokens)
            where = requests, starts_at + width * len(tokens)
            if isinstance(tokens, Tensor):
                where = torch.stack([tokens, chances.view(torch.int32)]), 0
            if awaited:
                size = starts.size + 2 * tokens.size
                deliver = self._wait_for(requests, starts_at, size, awaited.seconds)
            rounds.match[(len(tokens),)](
                self._chosen, self._chances, self._products, requests, offer_at, *where,
                *self._tables, self._tokens_at, self._vocab_size, width, tokens.shape[2],
                num_warps=1,
            )  # fmt: skip
        drafts, candidates = decodes.proposal.drafts, len(lanes) * MAX_DRAFTS
        top = self._products, self._all_places, candidates * bool(drafts)
        if 0 < drafts < most.sum():
            likeliest = self._products[:candidates].topk(drafts, sorted=False)
            top = likeliest.values, likeliest.indices, drafts
        return Chosen([], (requests, *top), len(lanes), drafts, bool(offers), deliver=deliver)

    def _wait_for(
        self, requests: Tensor, at: int, size: int, seconds: float
    ) -> Callable[[Branches], None]:
        """The stream waits until the returned function has been given what goes at that place.

        The host calls it by the drafter's deadline. But a call such as a kernel's first can make
        the host wait for the stream, so the device also gives up by itself.
        """
        mailbox = torch.zeros(1 + size, dtype=torch.int32, pin_memory=requests.is_cuda)
        polls = min(int(seconds / POLL_SECONDS), MOST_POLLS)
        rounds.receive[(1,)](mailbox, requests, at, size, polls, num_warps=8)

        def deliver(branches: Branches) -> None:
            array = mailbox.numpy()
            array[1:] = np.concatenate(_flat(branches))
            array[0] = 1

        return deliver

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
