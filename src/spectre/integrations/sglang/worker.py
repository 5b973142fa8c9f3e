"""What every rank runs. The first owns the link, and tells the others each round's drafts."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from sglang.kernels.ops.speculative.cache_locs import assign_extend_cache_locs_func
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_device, get_exec, get_model, get_parallel, get_spec
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.ngram_info import NgramVerifyInput
from sglang.srt.speculative.ngram_worker import NGRAMWorker
from sglang.srt.speculative.spec_utils import prepare_mamba_track_for_verify

from spectre.integrations.sglang import matching
from spectre.integrations.sglang.algorithm import settings_of
from spectre.integrations.sglang.chains import Chains
from spectre.integrations.sglang.plain import PlainSteps
from spectre.integrations.sglang.rounds import Rounds

# Fills the width after a request's drafts. It is verified like one, so any token would do.
PADDING = 0


class Worker(NGRAMWorker):
    def __init__(self, server_args: Any, target_worker: Any, **_: object) -> None:
        BaseSpecWorker.__init__(self)  # not NGRAMWorker's, which builds the corpus
        self.server_args, self._target_worker = server_args, target_worker
        self.model_runner, self.device = target_worker.model_runner, get_device().device
        self._width: int = get_spec().speculative_num_draft_tokens
        self._ranks = get_parallel().tp_group
        self._plain: PlainSteps | None = None
        self._drafts: list[list[int]] = []  # of the step that is being launched
        self._rounds: Rounds | None = None
        matching.verify_with(self.model_runner, "ngram_worker")
        if self._ranks.rank_in_group == 0:
            settings = settings_of(get_model().model_path, self._width)
            self._rounds = Rounds(settings, target_worker, self.device)

    def alloc_memory_pool(self, **pools: Any) -> None:
        BaseSpecWorker.alloc_memory_pool(self, **pools)  # without NGRAMWorker's buffers for trees
        most = self.model_runner.max_running_requests
        self._chains = {width: Chains(width, most, self.device) for width in (1, self._width)}

    def init_cuda_graphs(self) -> None:
        """SGLang calls this on any device, once the graphs of the full width are captured."""
        # Two-batch overlap wraps the attention backend, and SGLang cannot build a second of those.
        if not get_exec().overlap.enable_two_batch_overlap:
            self._plain = PlainSteps(self.model_runner)

    def forward_batch_generation(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self._rounds is None:
            return self._forward(batch, [], *args, **kwargs)
        return self._rounds.run(batch, lambda drafts: self._forward(batch, drafts, *args, **kwargs))

    def _forward(self, batch: Any, drafts: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        """Only the first rank's `drafts` count."""
        plain = None
        if batch.forward_mode.is_decode():
            self._drafts = self._ranks.broadcast_object(drafts if any(drafts) else [])
            plain = None if self._drafts else self._plain
        # The stock worker reads the step's width from these two, and the third is for its corpus.
        self.draft_token_num = self.speculative_num_draft_tokens = 1 if plain else self._width
        self._prev_decode_rids: set[str] = set()
        with plain.in_use() if plain else nullcontext():
            result = super().forward_batch_generation(batch, *args, **kwargs)
        _keep_last_tokens(result.next_draft_input)
        return result

    def _prepare_for_speculative_decoding(self, batch: Any) -> None:
        """Makes a decoding batch verify each request's last token and its padded drafts."""
        if not batch.forward_mode.is_decode():
            return
        chains, requests = self._chains[self.draft_token_num], len(batch.reqs)
        rows = np.full((requests, chains.width), PADDING, np.int64)
        for row, drafts in zip(rows, self._drafts, strict=False):
            row[1 : 1 + len(drafts)] = drafts
        # Grammars and logit processors read the drafts on the host, and skip the first column.
        self.staged_tree_parts = np.tile(chains.host_mask, (requests, 1)), rows
        tokens = torch.from_numpy(rows).to(self.device, non_blocking=True)
        tokens[:, 0] = batch.spec_info.accept_tokens

        lengths = batch.seq_lens
        if self.device == "cpu":  # its kernels take a mask with no columns for the context
            mask = chains.mask(torch.zeros_like(lengths), 0)
        else:
            mask = chains.mask(lengths, int(batch.seq_lens_cpu.sum()))
        batch.forward_mode, batch.input_ids = ForwardMode.TARGET_VERIFY, tokens.flatten()
        batch.out_cache_loc = assign_extend_cache_locs_func(
            req_pool_indices=batch.req_pool_indices,
            req_to_token=batch.req_to_token_pool.req_to_token,
            start_offset=lengths,
            end_offset=lengths + chains.width,
            batch_size=requests,
            draft_token_num=chains.width,
            device=self.device,
        )
        prepare_mamba_track_for_verify(batch)
        indices, children, siblings = chains.links(requests)
        batch.spec_info = NgramVerifyInput(
            draft_token=batch.input_ids,
            custom_mask=mask,
            positions=chains.positions(lengths),
            retrieve_index=indices,
            retrieve_next_token=children,
            retrieve_next_sibling=siblings,
            draft_token_num=chains.width,
        )

    def _skip(self, *_: object) -> None:
        """There is no corpus to keep."""

    clear_cache_pool = insert_prompt_tails = _update_ngram_corpus = _skip


def _keep_last_tokens(carried: Any) -> None:
    """SGLang carries a verdict to each request's next step on the device, in rows of one width.

    Steps differ in width, and the next one needs only the last token, so that is all it gets.
    """
    if carried.draft_token_num > 1:
        rows = carried.accept_tokens.view(-1, carried.draft_token_num)
        last = rows.gather(1, carried.accept_lens[:, None].long() - 1)
        carried.accept_tokens, carried.draft_token_num = last.flatten(), 1
        carried.accept_lens = torch.ones_like(carried.accept_lens)
