"""vLLM's scheduler, with drafts from the link. There is one however many ranks there are.

vLLM schedules a step while the last one still runs. Such a step is queued: it carries the drafter's
branches, and the device chooses among them when it has the verdict. If the plan would rather see
the verdict first, the step is held back until then.
"""

import itertools
import time
from collections import deque
from typing import Any

from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from spectre.integrations.adapter import Adapter, Timing
from spectre.integrations.vllm import requests
from spectre.integrations.vllm.config import settings_of
from spectre.integrations.vllm.graphs import captured_depths, largest_graph
from spectre.integrations.vllm.steps import Branches, Step, TimedOutput
from spectre.speculation.arrays import PADDING, BranchOffer, key_of
from spectre.speculation.policy.estimates import Stepping


class Scheduler(AsyncScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, parallel = self.vllm_config, self.parallel_config
        # With no worker process and no GPU, dispatching a step returns only when it is over.
        self._overlaps = (
            parallel.distributed_executor_backend != "uni" or not current_platform.is_cpu()
        )
        stages = parallel.pipeline_parallel_size
        self._stepping = Stepping(
            queues=bool(config.scheduler_config.async_scheduling) and stages == 1,
            # Replicas that do not step together are each told that they are the only one.
            may_wait=parallel.data_parallel_size == 1,
            stages=stages,
        )
        self._adapter = Adapter[Request](
            settings_of(config.speculative_config),
            cached_tokenizer_from_config(config.model_config),
            config.model_config.get_vocab_size(),
            requests.ending,
            captured_depths(config),
            self._stepping,
            largest_graph(config),
        )
        self.dynamic_sd_lookup = [0] * (self.scheduler_config.max_num_seqs + 1)
        self._steps: deque[Step] = deque()  # those that have no verdict yet, the oldest first
        # What `should_schedule` has found, for `schedule`. No offer means that no step would queue.
        self._offer: tuple[list[Request], BranchOffer] | None = None
        self.held_back = False

    def add_request(self, request: Request) -> None:
        if any(source.usable for source in self._adapter.speculator.sources.values()):
            requests.give_seed(request)
        super().add_request(request)

    # Scheduling a step

    def _decoding(self) -> list[Request]:
        """Those that the next step will decode for, unless it runs out of room."""
        decoding = [
            request
            for request in self.running
            if not (request.is_prefill_chunk or self._needs_no_more_steps(request))
        ]
        if self._stepping.stages == 1:
            return decoding
        step = self.current_step + 1
        return [request for request in decoding if request.next_decode_eligible_step <= step]

    def should_schedule(self) -> bool:
        self._offer, self.held_back = None, False
        if not super().should_schedule():
            return False
        if not self._steps:
            return True
        self._offer = [], BranchOffer.empty(0)
        if not self._adapter.speculator.drafting:
            return True
        offer, decoding = None, self._decoding()
        if self._steps[-1].told:
            if not any(request.num_output_placeholders for request in decoding):
                self._offer = None
                return True
            rows, offer = self._adapter.propose_branches(decoding, self._prefill_tokens())
        if offer is not None:
            self._offer = rows, offer
        # Other replicas would stall behind a step that is held back, so there it has no drafts.
        self.held_back = offer is None and self._stepping.may_wait
        return not self.held_back

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        queued, self._offer, prefill = self._offer, None, self._prefill_tokens()
        if queued is None:
            offered = self._adapter.propose(self._decoding(), prefill)
        else:
            counts = zip(queued[0], queued[1].counts.tolist(), strict=True)
            offered = {request: [PADDING] * count for request, count in counts}
        began = time.monotonic()
        decoding = [request for request in self.running if not request.is_prefill_chunk]
        self._give_drafts(offered, decoding, even=not prefill)
        output = super().schedule(*args, **kwargs)
        # Otherwise vLLM would fetch its speculator's drafts from the workers, for the grammars.
        output.has_structured_output_spec_decode = False
        if output.total_num_scheduled_tokens:
            self._steps.append(step := self._describe(output, offered, decoding, began))
            if queued is not None:
                step.queued = True
                if output.scheduled_spec_decode_tokens:
                    names = [request.request_id for request in queued[0]]
                    output.spectre_branches = Branches(names, queued[1])
            self._tell_drafters()
            if not self._overlaps:
                self._adapter.do_chores()
        return output

    def _prefill_tokens(self) -> int:
        """About how many prompt tokens the next step will have."""
        places = max(self.max_num_running_reqs - len(self.running), 0)
        prompts = list(itertools.islice(self.waiting, places))
        prompts += (request for request in self.running if request.is_prefill_chunk)
        tokens = sum(request.num_tokens - request.num_computed_tokens for request in prompts)
        return int(min(tokens, self.max_num_scheduled_tokens))

    def _give_drafts(
        self, offered: dict[Request, list[int]], decoding: list[Request], *, even: bool
    ) -> None:
        """An `even` step is padded to the next depth that has a full graph, if there is one."""
        deepest = max(map(len, offered.values()), default=0)
        graphs = self._adapter.speculator.estimates.cost.even_depths(len(offered)) if even else []
        padding = [PADDING] * next((depth for depth in graphs if depth >= deepest), 0)
        for request in decoding:
            drafts = offered.get(request, [])
            request.spec_token_ids = drafts + padding[len(drafts) :]

    def _describe(
        self, output: Any, offered: dict[Request, list[int]], decoding: list[Request], began: float
    ) -> Step:
        sizes, verifying = output.num_scheduled_tokens, {}
        for name, size in sizes.items():
            if not (request := self.requests[name]).is_prefill_chunk:
                # The step's budget may have cut the drafts.
                verifying[request] = offered.get(request, [])[: size - 1]
        tokens = output.total_num_scheduled_tokens
        decoded = sum(sizes.get(request.request_id, 0) for request in decoding)
        return Step(output, verifying, tokens - decoded, began, time.monotonic() - began)

    def _tell_drafters(self) -> None:
        """Tells them of each step as soon as the verdicts before it are there for its requests."""
        awaited: set[Request] = set()
        for step in self._steps:
            if not step.told:
                if not awaited.isdisjoint(step.verifying):
                    return
                self._tell_of(step)
            if step is not self._steps[-1]:
                awaited.update(step.verifying)

    def _tell_of(self, step: Step) -> None:
        adapter, sizes, step.told = self._adapter, step.output.num_scheduled_tokens, True
        if len(sizes) > len(step.verifying) or not adapter.requests >= step.verifying.keys():
            for request in filter(None, map(self.requests.get, sizes)):
                if request not in adapter.requests and requests.can_have_drafts(request):
                    prompt = request.num_prompt_tokens
                    limit = min(prompt + request.max_tokens, self.max_model_len)
                    tokens, sampling = request.all_token_ids, requests.sampling_of(request)
                    extras = request.sampling_params.extra_args
                    adapter.add(request, tokens, prompt, limit, sampling, extras)
        tokens = step.output.total_num_scheduled_tokens
        if step.queued:
            plain = not step.output.scheduled_spec_decode_tokens
            if plain and adapter.pass_over(step.verifying, tokens, step.prefill):
                return
            counts = {request: len(places) for request, places in step.verifying.items()}
            step.verifying |= adapter.chosen(counts)
        adapter.launched(step.verifying, tokens, step.prefill, 0 if step.queued else step.began)

    # While the device works

    def get_grammar_bitmask(self, scheduler_output: Any) -> Any:
        """vLLM calls this once it has dispatched each step.

        If the step has grammars, it also waits for the verdicts before it. So the masks can follow
        the drafts that the device has chosen.
        """
        drafts = scheduler_output.scheduled_spec_decode_tokens
        branches = getattr(scheduler_output, "spectre_branches", None)
        if branches and scheduler_output.has_structured_output_requests:
            for row, name in enumerate(branches.names):
                request = self.requests.get(name)
                if request and request.use_structured_output and name in drafts:
                    key = key_of(request.num_tokens, request.all_token_ids[-1])
                    drafts[name] = branches.offer.choose(row, key, len(drafts[name]))
        if self._steps and self._steps[0].output is scheduler_output:
            self._adapter.do_chores()
        return super().get_grammar_bitmask(scheduler_output)

    def update_draft_token_ids(self, draft_token_ids: object) -> None:
        """Ignores the speculator's placeholders."""

    # The verdict

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        if not scheduler_output.total_num_scheduled_tokens:
            return super().update_from_output(scheduler_output, model_runner_output)
        with self._adapter.lock:
            # The drafters are asked first, because the next step will wait for their replies.
            self._commit(self._steps.popleft(), model_runner_output)
            self._tell_drafters()
            outputs = super().update_from_output(scheduler_output, model_runner_output)
            if self._steps:
                self._adapter.do_chores()
        return outputs

    def _commit(self, step: Step, result: Any) -> None:
        sampled = dict(zip(result.req_ids, result.sampled_token_ids or (), strict=False))
        committed = {
            request: new
            for request in step.verifying
            if (new := sampled.get(request.request_id))
            # A request can be preempted, or end, while a step of it is queued.
            if not request.num_stale_output_tokens and request.request_id in self.requests
        }
        timing = None
        if isinstance(result, TimedOutput):
            timing = Timing(result.device_seconds, step.host_seconds + result.host_seconds)
        self._adapter.commit(committed, timing)

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        self._adapter.remove(request, finished=False)
        super()._preempt_request(request, *args, **kwargs)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._adapter.remove(request, finished=bool(requests.ending(request)))
        return super()._free_request(request, *args, **kwargs)

    def shutdown(self) -> None:
        self._adapter.shutdown()
        super().shutdown()


_stock_step = EngineCore.step_with_batch_queue


def _step(core: Any) -> tuple[Any, bool]:
    """vLLM sleeps for a millisecond after a turn that launched nothing, and has no hook there.

    After a step that was held back, the device would idle for that long. So it counts as work.
    """
    outputs, launched = _stock_step(core)
    return outputs, launched or getattr(core.scheduler, "held_back", False)


EngineCore.step_with_batch_queue = _step
