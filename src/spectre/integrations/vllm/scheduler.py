"""vLLM's scheduler, with drafts from the link. There is one however many ranks there are."""

from typing import Any

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.scheduler import Scheduler as StockScheduler
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request

from spectre.integrations.speculation import Speculation
from spectre.integrations.vllm.config import settings_of


class Scheduler(StockScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        model = self.vllm_config.model_config
        self._speculation = Speculation[Request](
            settings_of(self.vllm_config.speculative_config),
            cached_tokenizer_from_config(model),
            model.get_vocab_size(),
            Request.is_finished,
        )
        self._committed: dict[Request, list[int]] = {}

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        decoding = [request for request in self.running if not request.is_prefill_chunk]
        drafts = self._speculation.drafts(decoding)
        names = [request.request_id for request in drafts]
        super().update_draft_token_ids(DraftTokenIds(names, list(drafts.values())))
        output = super().schedule(*args, **kwargs)
        # A grammar or the step's budget may have cut the drafts.
        taken, verifying = output.scheduled_spec_decode_tokens, {}
        for name in output.num_scheduled_tokens:
            request = self.requests[name]
            if request in drafts:
                verifying[request] = taken.get(name, [])
            elif self._follow(request) and not request.is_prefill_chunk:
                verifying[request] = []
        self._speculation.launched(verifying, output.total_num_scheduled_tokens)
        return output

    def _follow(self, request: Request) -> bool:
        """Opens it if it is new. False for one whose input is not simply a list of tokens."""
        if request not in self._speculation:
            if (
                request.resumable
                or request.prompt_embeds is not None
                or not request.sampling_params
            ):
                return False
            prompt = request.num_prompt_tokens
            limit = min(prompt + request.max_tokens, self.max_model_len)
            self._speculation.open(request, request.all_token_ids, prompt, limit)
        return True

    def update_draft_token_ids(self, draft_token_ids: DraftTokenIds) -> None:
        """Ignores the speculator's placeholders."""

    def update_from_output(self, *args: Any, **kwargs: Any) -> Any:
        self._committed = {}
        outputs = super().update_from_output(*args, **kwargs)
        self._speculation.commit(self._committed)
        return outputs

    def _update_request_with_output(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        result = super()._update_request_with_output(request, *args, **kwargs)
        self._committed[request] = result[0]
        return result

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        self._speculation.close(request)
        super()._preempt_request(request, *args, **kwargs)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._speculation.close(request)
        return super()._free_request(request, *args, **kwargs)

    def shutdown(self) -> None:
        self._speculation.shutdown()
        super().shutdown()
