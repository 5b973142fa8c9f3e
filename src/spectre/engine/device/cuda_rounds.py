"""Selecting, committing and forking on a GPU. The host never waits here."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from spectre.engine.device.passes import Pass
from spectre.engine.device.rounds import Chosen, survey_columns
from spectre.engine.device.transfer import download, upload
from spectre.engine.step import Decodes, Spans
from spectre.kernels import Memory
from spectre.kernels.cuda.programs import rounds, trees
from spectre.kernels.layout import FIELDS
from spectre.speculation.arrays import (
    MAX_CHAINS,
    MAX_DRAFTS,
    Branches,
    Lattice,
    Offer,
    Selection,
    TokenRows,
)

RECORD, NODES, BLOCK = rounds.RECORD.value, rounds.NODES.value, rounds.BLOCK.value
# A GPU takes at least this long to read a word of the host's memory.
POLL_SECONDS, MOST_POLLS = 5e-7, 1 << 30


def _flat(branches: Branches) -> list[Any]:
    starts, tokens, chances = branches
    rest = [tokens.ravel(), chances.astype(np.float32).view(np.int32).ravel()]
    return rest if starts is None else [starts.ravel(), *rest]


def _words_apart(tensor: Tensor) -> int:
    return tensor.stride(0) * tensor.itemsize // 4


def _stores(memory: Memory) -> list[tuple[int, ...]]:
    """All that has an entry for each slot, as `trees.move` takes it."""
    stores: list[tuple[int, ...]] = [
        (kv.data_ptr(), kv[0].nbytes // 4, _words_apart(kv), 0, memory.tables.pages_at[group])
        for kv, group, _ in memory.caches
    ]
    for ring in chain.from_iterable(memory.states.rings if memory.states else ()):
        entry_words = ring[0, 0].nbytes // 4
        stores.append((ring.data_ptr(), entry_words, _words_apart(ring), ring.shape[1], 0))
    return stores


class CudaRounds:
    """Each call into torch or Triton takes about 50 µs, which a late drafter's round waits for. So
    one copy brings all of a round's inputs, and its working memory is made once.
    """

    def __init__(self, memory: Memory, vocab_size: int) -> None:
        tables, self._head = memory.tables, memory.head
        self._device, self._vocab_size = tables.all.device, vocab_size
        self._tables, self._tokens_at = (tables.all, tables.width), tables.tokens_at
        lanes = tables.padding_lane
        # The first of each holds the round's candidates. The others hold the chains of a tree.
        self._records = tables.all.new_zeros(1 + MAX_CHAINS, lanes, RECORD)
        self._chances = torch.zeros(1 + MAX_CHAINS, lanes * MAX_DRAFTS, device=self._device)
        self._chosen, self._verdicts = self._records[0], torch.zeros_like(self._records[0])
        self._products, self._node_products, self._unused = self._chances.new_zeros(
            3, lanes * NODES
        )
        self._all_places = torch.arange(lanes * NODES, device=self._device)
        self._ancestors = self._all_places.new_zeros(lanes, NODES)
        self._paths = tables.all.new_zeros(lanes, NODES)
        stores = _stores(memory)
        self._stores = torch.tensor(stores, device=self._device)
        self._store_blocks = cdiv(max((words for _, words, *_ in stores), default=0), 4 * BLOCK)

    def _upload(self, array: Any) -> Tensor:
        return upload(array.astype(np.int32), self._device, torch.int32)

    def select(self, decodes: Decodes) -> Chosen:
        lanes, proposal = decodes.lanes, decodes.proposal
        parts, chains = [np.column_stack([lanes, proposal.most, proposal.limits]).ravel()], []
        lattice_of, lattice = np.full(len(lanes) * proposal.has_trees, -1), None
        parts.append(lattice_of)
        for offer in proposal.offers:
            if isinstance(branches := offer.branches, Branches):
                chains.append((branches, sum(map(len, parts)), offer.awaited))
                on_host = not isinstance(branches.tokens, Tensor)
                parts += [offer.places, offer.origins, *(_flat(branches) if on_host else ())]
            else:
                lattice_of[offer.places], lattice = np.arange(len(offer.places)), offer
        requests, deliver = self._upload(np.concatenate(parts)), None
        for index, (branches, offer_at, awaited) in enumerate(chains):
            starts, tokens, chances = branches
            width, starts_at = 0 if starts is None else starts.shape[1], offer_at + 2 * len(tokens)
            where = requests, starts_at + width * len(tokens)
            if isinstance(tokens, Tensor):
                where = torch.stack([tokens, chances.view(torch.int32)]), 0
            if awaited:
                size = starts.size + 2 * tokens.size
                deliver = self._wait_for(requests, starts_at, size, awaited.seconds)
            own = 1 + index if proposal.has_trees else 0
            rounds.match[(len(tokens),)](
                self._records[own], self._chances[own], self._unused if own else self._products,
                requests, offer_at, *where, *self._tables, self._tokens_at, self._vocab_size,
                width, tokens.shape[2], num_warps=1,
            )  # fmt: skip
        products = self._products[: len(lanes) * MAX_DRAFTS]
        if proposal.has_trees:
            products = self._grow(requests, len(lanes), lattice, proposal.tree_depth)
        # A lone request's candidates are in order already.
        drafts = proposal.drafts
        count = drafts if len(lanes) == 1 else len(products) * bool(drafts)
        top = products, self._all_places, count
        if len(lanes) > 1 and 0 < drafts < proposal.most.sum():
            likeliest = products.topk(drafts, sorted=False)
            top = likeliest.values, likeliest.indices, drafts
        offered, state = bool(proposal.offers), (requests, *top)
        return Chosen([], state, len(lanes), drafts, offered, None, deliver, proposal.has_trees)

    def _grow(self, requests: Tensor, rows: int, offer: Offer | None, depth: int) -> Tensor:
        """Returns the chances of the nodes."""
        lattices, sizes = requests, (0, 0, 0)
        if offer and isinstance(offer.branches, Lattice):
            tokens, chances, leads_to = offer.branches
            lattices = torch.stack([tokens, chances.view(torch.int32), leads_to])
            sizes = len(tokens), tokens.shape[1], int(offer.origins[0])
        trees.grow[(rows,)](
            self._chosen, self._ancestors, self._node_products, self._records[1:],
            self._chances[1:], lattices, requests, *self._tables, len(self._chosen), 3 * rows,
            *sizes, self._vocab_size, depth, num_warps=1,
        )  # fmt: skip
        found: Tensor = self._node_products[: rows * NODES]
        return found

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
        state_rows_at = FIELDS * shape.tokens * shape.recurrent
        rounds.lay_out[(chosen.rows,)](
            self._chosen, self._ancestors if chosen.trees else None, requests, top_places,
            top_chances, prepared.described, prepared.picks, *self._tables, self._tokens_at, count,
            shape.tokens, shape.tile, state_rows_at, num_warps=1,
        )  # fmt: skip
        if not chosen.offered:
            return
        host = download(self._chosen[: chosen.rows])
        ancestors = download(self._ancestors[: chosen.rows]) if chosen.trees else None

        def read() -> Selection:
            counts, origins = host[:, 1].astype(np.int64), host[:, 2] - 1
            if ancestors is None:
                return Selection(TokenRows(counts, host[:, 3 : 3 + counts.max()]), origins)
            return Selection.of_trees(TokenRows(counts, host[:, 3:]), ancestors, origins)

        chosen.read = read

    def commit(self, chosen: Chosen, samples: Tensor) -> Tensor:
        rows, requests, verdicts = chosen.rows, chosen.state[0], self._verdicts
        if chosen.trees:
            trees.commit[(rows,)](
                verdicts, self._paths, self._chosen, self._ancestors, requests, samples,
                *self._tables, self._tokens_at, samples.shape[1], num_warps=4,
            )  # fmt: skip
            trees.move[rows, len(self._stores), self._store_blocks](
                self._stores, verdicts, self._paths, requests, *self._tables
            )
        else:
            rounds.commit[(rows,)](
                verdicts, self._chosen, self._chances[0], self._products, requests, samples,
                *self._tables, samples.shape[1], num_warps=1,
            )  # fmt: skip
        if head := self._head:
            size = head.last.shape[1]
            rounds.keep_state[rows, cdiv(size, BLOCK)](
                head.last, head.of_step, verdicts, requests, size, num_warps=1
            )
        return verdicts[:rows]

    def fork(self, survey: Spans, first_sample: int, samples: Tensor) -> Tensor:
        ranked = samples.new_empty(3, len(survey.lanes), survey.width)
        surveys = self._upload(np.column_stack(survey_columns(survey, first_sample)))
        rounds.fork[(len(survey.lanes),)](
            ranked, surveys, samples, *self._tables, self._tokens_at, samples.shape[1],
            survey.width, num_warps=1,
        )  # fmt: skip
        return ranked

    def rebase(self, described: Tensor, tokens: int) -> None:
        rounds.rebase[(cdiv(tokens, BLOCK),)](described, *self._tables, tokens)
