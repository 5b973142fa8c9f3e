"""vLLM's scheduler, with drafts from the link. There is one however many ranks there are."""

import itertools
import time
from typing import Any

from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.scheduler import Scheduler as StockScheduler
from vllm.v1.request import Request, RequestStatus

from spectre.integrations.adapter import Adapter
from spectre.integrations.vllm import NO_DRAFT
from spectre.integrations.vllm.config import settings_of

UNANSWERED = RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR


def _ending(request: Request) -> bool | None:
    return request.status not in UNANSWERED if request.is_finished() else None


class Scheduler(StockScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        model = self.vllm_config.model_config
        self._adapter = Adapter[Request](
            settings_of(self.vllm_config.speculative_config),
            cached_tokenizer_from_config(model),
            model.get_vocab_size(),
            _ending,
        )
        self._verifying: dict[Request, list[int]] = {}
        self._decoding: list[Request] = []
        self._scheduled_at = 0.0
        # With no worker process and no GPU, dispatching a step returns only when it is over.
        executor = self.parallel_config.distributed_executor_backend
        self._overlaps = executor != "uni" or not current_platform.is_cpu()

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self._decoding = decoding = [
            request for request in self.running if not request.is_prefill_chunk
        ]
        offered = self._adapter.propose(decoding, self._prefill_tokens())
        for request in decoding:
            if (drafts := offered.get(request, [])) and request.use_structured_output:
                drafts = self.structured_output_manager.trim_spec_tokens(request, drafts)
            request.spec_token_ids = drafts
        output = super().schedule(*args, **kwargs)
        self._scheduled_at = time.monotonic()
        if not self._overlaps:
            self._tell_drafters(output)
        return output

    def _prefill_tokens(self) -> int:
        """About how many prompt tokens the next step will have."""
        places = max(self.max_num_running_reqs - len(self.running), 0)
        prompts = list(itertools.islice(self.waiting, places))
        if len(self._decoding) < len(self.running):
            prompts += (request for request in self.running if request.is_prefill_chunk)
        tokens = sum(request.num_tokens - request.num_computed_tokens for request in prompts)
        return int(min(tokens, self.max_num_scheduled_tokens))

    def get_grammar_bitmask(self, output: Any) -> Any:
        """vLLM calls this once it has dispatched each step, so the work here overlaps that."""
        if self._overlaps:
            self._tell_drafters(output)
        return super().get_grammar_bitmask(output)

    def _tell_drafters(self, output: Any) -> None:
        # The step's budget may have cut the drafts.
        taken, verifying = output.scheduled_spec_decode_tokens, {}
        known = self._adapter.requests
        for name in output.num_scheduled_tokens:
            request = self.requests[name]
            if (drafts := taken.get(name)) and drafts[0] != NO_DRAFT:
                verifying[request] = drafts
            elif (request in known or self._add(request)) and not request.is_prefill_chunk:
                verifying[request] = []
        self._verifying = verifying
        sizes, tokens = output.num_scheduled_tokens, output.total_num_scheduled_tokens
        decoded = sum(sizes.get(request.request_id, 0) for request in self._decoding)
        self._adapter.launched(verifying, tokens, tokens - decoded, self._scheduled_at)

    def _add(self, request: Request) -> bool:
        """False for a request whose input is not simply a list of tokens."""
        if request.resumable or request.prompt_embeds is not None or not request.sampling_params:
            return False
        prompt = request.num_prompt_tokens
        limit = min(prompt + request.max_tokens, self.max_model_len)
        self._adapter.add(request, request.all_token_ids, prompt, limit)
        return True

    def update_draft_token_ids(self, draft_token_ids: object) -> None:
        """Ignores the speculator's placeholders."""

    def update_from_output(self, scheduler_output: Any, result: Any) -> Any:
        outputs = super().update_from_output(scheduler_output, result)
        # The stock scheduler has just cut each list of tokens at its request's stop.
        sampled = dict(zip(result.req_ids, result.sampled_token_ids, strict=False))
        self._adapter.commit(
            {
                request: new
                for request in self._verifying
                if (new := sampled.get(request.request_id))
            }
        )
        return outputs

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        self._adapter.remove(request, finished=False)
        super()._preempt_request(request, *args, **kwargs)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._adapter.remove(request, finished=bool(_ending(request)))
        return super()._free_request(request, *args, **kwargs)

    def shutdown(self) -> None:
        self._adapter.shutdown()
        super().shutdown()
