"""SGLang's worker for EAGLE and MTP, with other proposers' drafts where those are likelier."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from sglang.srt.runtime_context import get_model, get_parallel
from sglang.srt.speculative.eagle_worker_v2 import EAGLEWorkerV2

from spectre.integrations.head import HeadShape
from spectre.integrations.sglang import matching
from spectre.integrations.sglang.algorithm import settings_of
from spectre.integrations.sglang.rounds import HeadDrafts, Rounds


class ChosenDepth:
    """The policy of SGLang's adaptive speculation, which here only passes on Spectre's choice."""

    def __init__(self, depths: Sequence[int]) -> None:
        self.candidate_steps, self.depth = depths, depths[-1]
        self._graph_sizes: list[int] | None = None

    def set_cuda_graph_bs(self, sizes: list[int] | None) -> None:
        self._graph_sizes = sizes

    def cuda_graph_bs_for_step(self, depth: int) -> list[int] | None:
        return self._graph_sizes

    def get_steps_for_batch(self, batch_size: int) -> int:
        return self.depth

    def on_verify_complete(self, *_: object) -> None:
        """The adapter learns from each verdict by itself."""


class HeadWorker(EAGLEWorkerV2):
    def __init__(self, server_args: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(server_args, *args, **kwargs)
        adaptive, target = self.adaptive_controller, self.target_worker
        depths = adaptive.candidate_steps if adaptive else [self.speculative_num_steps]
        self._chosen, self._ranks = ChosenDepth(depths), get_parallel().tp_group
        if adaptive:
            adaptive.params = self._chosen
        matching.verify_with(target.model_runner, "eagle_worker_common")
        self._rounds: Rounds | None = None
        self._drafting_since = 0.0
        if self._ranks.rank_in_group == 0:
            settings = settings_of(get_model().model_path, 1 + depths[-1])
            self._rounds = Rounds(settings, target, self.device, HeadShape(depths, sets_width=True))

    def _init_post_verify_graphs(self) -> None:
        """Those graphs would sample in SGLang's own way, and a seed would no longer fix a text."""

    def forward_batch_generation(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        forward, rounds = partial(super().forward_batch_generation, batch), self._rounds
        if batch.forward_mode.is_decode():
            depth = rounds.order_head_drafts() if rounds else 0
            if self.adaptive_controller:
                self._chosen.depth = self._ranks.broadcast_object(depth)
            self._drafting_since = time.monotonic()
        elif rounds:
            return rounds.run(batch, lambda _: forward(*args, **kwargs))
        return forward(*args, **kwargs)

    def verify(self, batch: Any, **more: Any) -> Any:
        """SGLang calls this once the head has drafted. Only the first rank reads those drafts."""
        slots = batch.spec_info.draft_token.view(len(batch.reqs), -1)[:, 1:]
        stock = partial(super().verify, batch, **more)

        def verify_in_their_place(drafts: Any) -> Any:
            if (drafts := self._ranks.broadcast_object(drafts)) is not None:
                slots.copy_(torch.from_numpy(drafts), non_blocking=True)
            return stock()

        if self._rounds is None:
            return verify_in_their_place(None)
        heads = HeadDrafts(slots.cpu().numpy().copy(), time.monotonic() - self._drafting_since)

        def verify_selected(selected: list[list[int]]) -> Any:
            drafts = heads.tokens.copy()
            for row, own in zip(drafts, selected, strict=True):
                row[: len(own)] = own
            return verify_in_their_place(None if np.array_equal(drafts, heads.tokens) else drafts)

        return self._rounds.run(batch, verify_selected, heads)
