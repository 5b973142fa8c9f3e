"""What every rank runs. The first owns the link, and tells the others each round's drafts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sglang.srt.managers.req import Req
from sglang.srt.runtime_context import get_device, get_model, get_parallel, get_schedule, get_spec
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.ngram_worker import NGRAMWorker

from spectre.integrations.adapter import Adapter
from spectre.integrations.sglang.algorithm import settings_of

# Fills the width after a request's drafts. It is verified like one, so any token would do.
PADDING = 0


class Worker(NGRAMWorker):
    def __init__(self, server_args: Any, target_worker: Any, **_: object) -> None:
        BaseSpecWorker.__init__(self)  # not NGRAMWorker's, which builds the corpus
        spec, config = get_spec(), target_worker.model_runner.model_config
        self.server_args, self._target_worker = server_args, target_worker
        self.model_runner, self.device = target_worker.model_runner, get_device().device
        self.page_size, self.topk = get_schedule().page_size, spec.speculative_eagle_topk
        self.speculative_num_steps = spec.speculative_num_steps
        self._width: int = spec.speculative_num_draft_tokens
        self.draft_token_num = self.speculative_num_draft_tokens = self._width
        self._chain = np.tri(self._width, dtype=bool).ravel()
        self._window, self._ranks = config.context_len, get_parallel().tp_group
        self._adapter: Adapter[Req] | None = None
        if self._ranks.rank_in_group == 0:
            settings = settings_of(get_model().model_path, self._width)
            self._adapter = Adapter(
                settings, target_worker.tokenizer, config.vocab_size, _ending, self._width
            )

    def forward_batch_generation(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._prev_decode_rids: set[str] = set()  # the stock worker would tell the corpus of them
        adapter, decoding = self._adapter, batch.forward_mode.is_decode()
        if adapter is None or not (decoding or batch.forward_mode.is_extend()):
            return super().forward_batch_generation(batch, *args, **kwargs)
        # SGLang reports neither a retraction nor an end at prefill.
        adapter.remove_ended()
        for request in batch.reqs:
            if request not in adapter.requests and request.input_embeds is None:
                prompt = request.origin_input_ids_unpadded
                limit = min(len(prompt) + request.sampling_params.max_new_tokens, self._window)
                adapter.add(request, [*prompt, *request.output_ids], len(prompt), limit)
        chunked = None if decoding else batch.chunked_req
        if not decoding:
            sampled: dict[Req, list[int]] = {each: [] for each in batch.reqs if each is not chunked}
            adapter.launched(sampled, batch.extend_num_tokens, batch.extend_num_tokens)
        result = super().forward_batch_generation(batch, *args, **kwargs)
        rows = result.next_draft_input.accept_tokens.view(-1, self._width).tolist()
        verdicts = zip(batch.reqs, rows, result.accept_lens.tolist(), strict=True)
        adapter.commit(
            {each: _kept(each, row[:count]) for each, row, count in verdicts if each is not chunked}
        )
        return result

    def _prepare_draft_tokens(self, batch: Any) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """For each request, its last token and its drafts, and the mask of a chain."""
        drafts = None
        if self._adapter is not None:
            offered = self._adapter.propose(batch.reqs)
            drafts = [offered.get(request, []) for request in batch.reqs]
            tokens = len(drafts) * self._width
            self._adapter.launched(dict(zip(batch.reqs, drafts, strict=True)), tokens, 0)
        padding = [PADDING] * (self._width - 1)
        rows = [
            [request.output_ids[-1], *own, *padding[len(own) :]]
            for request, own in zip(batch.reqs, self._ranks.broadcast_object(drafts), strict=True)
        ]
        return np.array(rows, np.int64).ravel(), np.tile(self._chain, len(rows))

    def _skip(self, *_: object) -> None:
        """There is no corpus to keep."""

    clear_cache_pool = insert_prompt_tails = _update_ngram_corpus = _skip


def _ending(request: Req) -> bool | None:
    if request.finished():
        return bool(request.finished_reason.to_json()["type"] != "abort")
    return False if request.is_retracted else None


def _kept(request: Req, tokens: list[int]) -> list[int]:
    """The scheduler drops what follows an end of text or the limit, but only later."""
    params = request.sampling_params
    tokens = tokens[: max(params.max_new_tokens - len(request.output_ids), 1)]
    ends = () if params.ignore_eos else request.eos_token_ids or ()
    return next((tokens[: at + 1] for at, token in enumerate(tokens) if token in ends), tokens)
