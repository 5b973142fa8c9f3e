"""What only the first rank does: it tells the adapter of SGLang's requests, steps and verdicts.

The overlap scheduler launches a step before it processes the last one's result. So a request's own
list of tokens can be a step behind, and a request that has ended can take one step more.
"""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.managers.req import Req
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_schedule

from spectre.integrations.adapter import Adapter, Proposed
from spectre.integrations.head import HeadShape
from spectre.settings import Settings
from spectre.speculation.arrays import Ints
from spectre.speculation.policy.cost import CostCurve
from spectre.speculation.policy.estimates import Stepping
from spectre.speculation.requests import Size
from spectre.speculation.speculator import Timing

PROCESS_RESULT = "sglang.srt.managers.scheduler.Scheduler.process_batch_result"


class Step(NamedTuple):
    """A step whose verdict the adapter has not had."""

    requests: list[Req]  # one for each row of the result
    proposed: Proposed[Req]
    sampled: dict[Req, list[int]]  # those that get tokens, with their drafts
    tokens: int
    prefill: int  # how many of those tokens are prompts
    began: float


class HeadDrafts(NamedTuple):
    """What SGLang's own head has drafted for each request of a step."""

    tokens: Ints
    seconds: float


class Rounds:
    def __init__(
        self, settings: Settings, target: Any, device: str, head: HeadShape | None = None
    ) -> None:
        config = target.model_runner.model_config
        # A request that has ended can keep its row for a step after another has taken its place.
        size = Size(2 * get_schedule().max_running_requests, config.context_len, config.vocab_size)
        cost = CostCurve(depths=dict.fromkeys(head.depths if head else [settings.depth], math.inf))
        stepping, self._on_cpu = _stepping(device), device == "cpu"
        self._adapter = Adapter[Req](
            settings, target.tokenizer, size, cost, stepping, _ending, head
        )
        self._depth, self._window = settings.depth, config.context_len
        self._chunked: Req | None = None
        self._under_way: tuple[Step, Any] | None = None  # with its result
        # No step follows the last one before an idle time, so that one is committed from here.
        HookRegistry.register(PROCESS_RESULT, self._before_processing, HookType.BEFORE)
        HookRegistry.apply_hooks()

    def order_head_drafts(self) -> int:
        """How deep the head should draft for the next step. It begins once the last has ended."""
        self._commit()
        return self._adapter.order_head_drafts()

    def run(
        self, batch: Any, launch: Callable[[list[list[int]]], Any], heads: HeadDrafts | None = None
    ) -> Any:
        """Launches a step with each request's drafts, and returns its result."""
        step = self._prepare(batch, heads)
        # A CPU's step is over when the call returns. A GPU's has only begun, and telling the
        # drafters first would keep it waiting.
        if self._on_cpu:
            self._launched(step)
        result = launch(list(step.sampled.values()))
        if not self._on_cpu:
            self._launched(step)
        self._under_way = step, result  # which the scheduler is about to start copying to the host
        return result

    def _prepare(self, batch: Any, heads: HeadDrafts | None) -> Step:
        """Commits the last step, and waits for this one's drafts as long as the plan says."""
        adapter, requests = self._adapter, list(batch.reqs)
        self._commit()
        adapter.remove_ended()  # SGLang tells a worker of neither a retraction nor an abort
        if batch.forward_mode.is_decode():
            if heads:
                adapter.head_drafted(requests, *heads)
            slots = heads.tokens.shape[1] if heads else None
            proposed = adapter.propose(requests, slots=slots)
            assert proposed and proposed.selection  # no step is under way
            drafts = dict(zip(proposed.requests, proposed.selection.drafts.lists(), strict=True))
            sampled = {each: drafts.get(each, []) for each in requests}
            if slots is None:
                slots = self._depth * any(drafts.values())
            tokens = len(requests) * (1 + slots)
            return Step(requests, proposed, sampled, tokens, 0, time.monotonic())
        for request in requests:
            if request is not self._chunked and request.input_embeds is None:
                self._add(request)
        self._chunked, tokens = batch.chunked_req, batch.extend_num_tokens
        sampled = {each: [] for each in requests if each is not self._chunked}
        return Step(requests, Proposed.nothing(), sampled, tokens, tokens, time.monotonic())

    def _add(self, request: Req) -> None:
        # It is still there if it was retracted and resumed with no step between.
        self._adapter.remove(request, finished=False)
        prompt = request.origin_input_ids_unpadded
        limit = min(len(prompt) + request.sampling_params.max_new_tokens, self._window)
        tokens, extras = [*prompt, *request.output_ids], request.sampling_params.custom_params
        salt = request.cache_salt
        self._adapter.add(request, tokens, len(prompt), limit, extras=extras, cache_salt=salt)

    def _launched(self, step: Step) -> None:
        requests = list(step.sampled)
        self._adapter.launched(step.proposed, requests, step.sampled, step.tokens, step.prefill)
        self._adapter.do_chores()

    def _before_processing(self, scheduler: object, batch: object, result: object) -> None:
        if self._under_way is not None and self._under_way[1] is result:
            self._commit()

    def _commit(self) -> None:
        """Always runs after SGLang has processed the step before, and before it does this one."""
        if self._under_way is None:
            return
        (step, result), self._under_way = self._under_way, None
        result.copy_done.synchronize()
        rows = result.next_token_ids.view(len(step.requests), -1).tolist()
        committed, ended = {}, []
        counts = [1] * len(rows) if step.prefill else result.accept_lens.tolist()
        for request, row, count in zip(step.requests, rows, counts, strict=True):
            if request in step.sampled and _ending(request) is None:
                committed[request], ends = _kept(request, row[:count])
                if ends:
                    ended.append(request)
        timing = Timing(time.monotonic() - step.began)
        self._adapter.commit(list(committed), list(committed.values()), timing)
        for request in ended:  # now, or the next round would wait for their drafts
            self._adapter.remove(request, finished=True)


def _stepping(device: str) -> Stepping:
    on_cpu, uuid = device == "cpu", ""
    if device == "cuda":
        uuid = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
    return Stepping(overlaps=not on_cpu, uuid=uuid, shares_cores=on_cpu)


def _ending(request: Req) -> bool | None:
    if request.finished():
        return bool(request.finished_reason.to_json()["type"] != "abort")
    return False if request.is_retracted else None


def _kept(request: Req, tokens: list[int]) -> tuple[list[int], bool]:
    """The tokens up to an end of text or the limit, and whether the answer ends with them."""
    params = request.sampling_params
    room = max(params.max_new_tokens - len(request.output_ids), 1)
    ends = () if params.ignore_eos else request.eos_token_ids or ()
    for count, token in enumerate(tokens, 1):
        if count == room or token in ends:
            return tokens[:count], True
    return tokens, False
