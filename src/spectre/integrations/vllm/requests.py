"""What Spectre needs to know of one of vLLM's requests."""

import copy
import secrets

from vllm.v1.request import Request, RequestStatus

from spectre.integrations.adapter import Adapter
from spectre.protocol.messages import VLLM_NOISE, Sampling

UNANSWERED = RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR
KEY_BITS = 63


def was_answered(request: Request) -> bool:
    return bool(request.is_finished()) and request.status not in UNANSWERED


def add(adapter: Adapter[str], request: Request, window: int) -> None:
    """Tells the adapter of a request that has been scheduled, if it can have drafts."""
    running = request.status == RequestStatus.RUNNING and not request.num_stale_output_tokens
    if request.resumable or not (running and request.sampling_params):  # its text may be rewritten
        return
    prompt, tokens = request.num_prompt_tokens, request.all_token_ids[:]
    if not (is_text := not request.mm_features and request.prompt_embeds is None):
        tokens[:prompt] = [0] * prompt  # or a lookup could draft an image's placeholders
    adapter.add(
        request.request_id,
        tokens,
        prompt,
        min(prompt + request.max_tokens, window),
        sampling_of(request),
        request.sampling_params.extra_args,
        request.cache_salt,
        is_text=is_text,
    )


def give_seed(request: Request) -> None:
    """Without one, a worker would draw the request's noise, and no drafter could share it."""
    params = request.sampling_params
    if params and params.temperature and params.seed is None:
        request.sampling_params = copy.copy(params)  # the choices of one prompt may share theirs
        request.sampling_params.seed = secrets.randbits(KEY_BITS)


def sampling_of(request: Request) -> Sampling:
    """How a drafter should sample, to draw the same tokens as vLLM wherever it can."""
    params = request.sampling_params
    if not params.temperature or params.seed is None or not 0 <= params.seed < 1 << KEY_BITS:
        return Sampling()
    top_k = min(max(params.top_k, 0), (1 << 31) - 1)
    return Sampling(
        min(params.temperature, 1e6),
        top_k,
        params.top_p,
        params.min_p,
        key=params.seed,
        noise=VLLM_NOISE,
        first_index=request.num_prompt_tokens - 1,
    )
