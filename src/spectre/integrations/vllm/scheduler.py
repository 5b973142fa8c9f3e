"""vLLM's scheduler, with drafts from the link. There is one however many ranks there are.

vLLM schedules a step while the last one still runs. Such a step is queued: it carries branches
of drafts, and the device follows one when it has the verdict, or else keeps its head's drafts. A
worker in this process can prepare it before they have come. If the plan would rather see the
verdict first, the step is held back.
"""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from spectre.integrations.adapter import Adapter, Proposed
from spectre.integrations.vllm import requests, stepping
from spectre.integrations.vllm.branches import PADDING, BranchTable
from spectre.integrations.vllm.config import settings_of
from spectre.integrations.vllm.depths import captured_depths, head_shape
from spectre.integrations.vllm.graphs import largest_graph
from spectre.integrations.vllm.timing import TimedOutput
from spectre.speculation.policy.cost import CostCurve
from spectre.speculation.requests import Size

log = logging.getLogger(__name__)


class _UnderWay(NamedTuple):
    scheduling_seconds: float
    has_prefill: bool


class Scheduler(AsyncScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, most_requests = self.vllm_config, self.scheduler_config.max_num_seqs
        self._stepping = stepping.of(config)
        self._size = Size(most_requests, self.max_model_len, config.model_config.get_vocab_size())
        self._graphs = CostCurve(
            depths=captured_depths(config), largest_graph=largest_graph(config)
        )
        self._adapter = Adapter[str](
            settings_of(config.speculative_config),
            cached_tokenizer_from_config(config.model_config),
            self._size,
            self._graphs,
            self._stepping,
            head=head_shape(config.speculative_config),
        )
        self._head_drafts: dict[str, list[int]] = {}  # of the requests that have a grammar
        self._under_way: deque[_UnderWay] = deque()
        self._verdict_seconds = self._chores_seconds = 0.0
        self.dynamic_sd_lookup = [0] * (most_requests + 1)
        # What `should_schedule` has found, for `schedule`.
        self._decoding: list[Request] = []
        self._names: list[str] = []
        self._prefill, self._proposing_seconds = 0, 0.0
        self._proposed: Proposed[str] | None = None
        self.held_back = self._has_chores = False

    def add_request(self, request: Request) -> None:
        if self._adapter.has_a_drafter:
            requests.give_seed(request)
        super().add_request(request)

    # Scheduling a step

    def should_schedule(self) -> bool:
        self._proposed, self.held_back = None, False
        if not super().should_schedule():
            return False
        if self._has_chores:
            self._do_chores()
        if self._under_way:
            self._proposed = self._propose()
            self.held_back = self._proposed is None
        return not self.held_back

    def _propose(self) -> Proposed[str] | None:
        adapter, stages = self._adapter, self._stepping.stages
        began = time.monotonic() - adapter.waited_seconds
        decoding = [
            request
            for request in self.running
            if not (request.is_prefill_chunk or self._needs_no_more_steps(request))
        ]
        self._prefill = self._prefill_tokens(all_decode=len(decoding) == len(self.running))
        if stages > 1:
            step = self.current_step + 1
            decoding = [each for each in decoding if each.next_decode_eligible_step <= step]
        self._decoding, self._names = decoding, [request.request_id for request in decoding]
        proposed = adapter.propose(self._names, self._prefill)
        self._proposing_seconds = time.monotonic() - adapter.waited_seconds - began
        if proposed and proposed.has_remote_branches and stages > 1:
            proposed = None  # only the last stage has the verdict as soon as it is made
        # Other replicas would stall behind a step that is held back, so there it has no drafts.
        return proposed or (None if self._stepping.may_wait else Proposed.nothing())

    def _prefill_tokens(self, *, all_decode: bool) -> int:
        """About how many prompt tokens the next step will have."""
        places = max(self.max_num_running_reqs - len(self.running), 0)
        prompts = list(itertools.islice(self.waiting, places))
        if not all_decode:
            prompts += (request for request in self.running if request.is_prefill_chunk)
        tokens = sum(request.num_tokens - request.num_computed_tokens for request in prompts)
        return int(min(tokens, self.max_num_scheduled_tokens))

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        proposed, self._proposed = self._proposed or self._propose() or Proposed.nothing(), None
        began = time.monotonic()
        if has_drafts := proposed.proposal.drafts:
            self._give_drafts(proposed)
        output = super().schedule(*args, **kwargs)
        if has_drafts:
            for request in self._decoding:  # one that was left out would keep its drafts
                request.spec_token_ids = []
        # Otherwise vLLM would fetch its speculator's drafts from the workers, for the grammars.
        output.has_structured_output_spec_decode = False
        if output.total_num_scheduled_tokens:
            if proposed.selection is None:
                awaited, vocab = proposed.proposal.awaited, self._size.vocab
                output.spectre_branches = (
                    self._receive if awaited else BranchTable.of(proposed, vocab)
                )
            if proposed.has_remote_branches:
                # vLLM then reads the last verdict before it dispatches this step's sampling, as it
                # does for a grammar. So the drafter is asked sooner, and works meanwhile.
                output.pending_structured_output_tokens = True
            prefill = self._launch(output, proposed)
            seconds = self._proposing_seconds + time.monotonic() - began
            self._under_way.append(_UnderWay(seconds, prefill > 0))
            # After an idle time, a drafter can then read the prompt while this step is dispatched.
            if not self._stepping.overlaps or not self._decoding:
                self._adapter.do_chores()
        return output

    def _give_drafts(self, proposed: Proposed[str]) -> None:
        """With no prefill, a step is padded to the next depth that has a full graph, if any has."""
        selection = proposed.selection
        counts = (selection.drafts.counts if selection else proposed.proposal.most).tolist()
        depths = [] if self._prefill else self._graphs.even_depths(len(self._decoding))
        deepest = max(counts)
        padding = [PADDING] * next((depth for depth in depths if depth >= deepest), 0)
        if proposed.proposal.awaited and not padding:  # nothing says whose drafts will be likeliest
            padding = [PADDING] * round(sum(counts) / len(counts))
        if padding and not selection:
            for request in self._decoding:
                request.spec_token_ids = padding
            return
        lists = selection.drafts.lists() if selection else [[PADDING] * each for each in counts]
        offered = dict(zip(proposed.requests, lists, strict=True))
        for request in self._decoding:
            drafts = offered.get(request.request_id, [])
            request.spec_token_ids = drafts + padding[len(drafts) :]

    def _launch(self, output: Any, proposed: Proposed[str]) -> int:
        """Also sets how deep the head drafts after this step. Returns its tokens of prompts."""
        adapter, sizes = self._adapter, output.num_scheduled_tokens
        if not adapter.requests >= sizes.keys():
            for name in itertools.filterfalse(adapter.requests.__contains__, sizes):
                requests.add(adapter, self.requests[name], self.max_model_len)
        sampling, tokens, prefill = list(sizes), output.total_num_scheduled_tokens, 0
        if sampling != self._names:
            sampling = [name for name in sizes if not self.requests[name].is_prefill_chunk]
            prefill = tokens - sum(map(sizes.get, self._names, itertools.repeat(0)))
        adapter.launched(proposed, sampling, output.scheduled_spec_decode_tokens, tokens, prefill)
        output.num_spec_tokens_to_schedule = adapter.order_head_drafts()
        if self._stepping.has_mailbox:  # a worker in this process can call it
            output.spectre_goes_on = lambda: any(map(self.requests.__contains__, sizes))
        return prefill

    def _receive(self, device_is_busy: Callable[[], bool]) -> BranchTable:
        """Stands for a step's branches. The worker calls it, and puts them in its place."""
        return BranchTable.of(self._adapter.receive(device_is_busy), self._size.vocab)

    # While the device works

    def get_grammar_bitmask(self, scheduler_output: Any) -> Any:
        """vLLM calls this once it has dispatched each step.

        If the step has grammars, it also waits for their verdicts. So the masks can follow the
        drafts that the device has chosen.
        """
        drafts = scheduler_output.scheduled_spec_decode_tokens
        table = getattr(scheduler_output, "spectre_branches", None)
        if table and scheduler_output.has_structured_output_requests:
            for name, slots in drafts.items():
                if (request := self.requests.get(name)) and request.use_structured_output:
                    heads = self._head_drafts.get(name, [])
                    drafts[name] = table.follow(name, request.all_token_ids, heads, len(slots))
        if table and scheduler_output.pending_structured_output_tokens:
            # The step has begun, and the device will soon need its sampling. So that goes first.
            self._has_chores = True
        else:
            self._do_chores()
        return super().get_grammar_bitmask(scheduler_output)

    def _do_chores(self) -> None:
        began, self._has_chores = time.monotonic(), False
        self._adapter.do_chores()
        self._chores_seconds = time.monotonic() - began

    def update_draft_token_ids(self, draft_token_ids: object) -> None:
        """A head's drafts have already come with the verdict."""

    # The verdict

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        if not scheduler_output.total_num_scheduled_tokens:
            return super().update_from_output(scheduler_output, model_runner_output)
        began, new = time.monotonic(), model_runner_output.sampled_token_ids or []
        names = model_runner_output.req_ids[: len(new)]
        if not all(there := list(map(self.requests.__contains__, names))):
            # A request can end while a step of it is queued.
            names, new = (list(itertools.compress(each, there)) for each in (names, new))
        step, timing = self._under_way.popleft(), None
        # A stage of a pipeline sees only its own share of a step, so there the adapter times it.
        if isinstance(model_runner_output, TimedOutput) and self._stepping.stages == 1:
            scheduling = self._verdict_seconds + step.scheduling_seconds
            timing = model_runner_output.timing(scheduling, self._chores_seconds, self.vllm_config)
        with self._adapter.lock:
            if measured := getattr(model_runner_output, "measured", None):
                self._adapter.set_cost(CostCurve(measured, depths=self._graphs.depths))
                times = {size: round(1000 * each, 1) for size, each in sorted(measured.items())}
                log.info("Step times from start-up, in ms by tokens: %s", times)
            if getattr(model_runner_output, "head_drafts", None) is not None:
                self._take_head_drafts(scheduler_output, model_runner_output, step)
            # This asks the drafters, so it comes first: the next step will wait for their replies.
            self._adapter.commit(names, new, timing)
            outputs = super().update_from_output(scheduler_output, model_runner_output)
        self._verdict_seconds = time.monotonic() - began
        return outputs

    def _take_head_drafts(self, scheduled: Any, output: Any, step: _UnderWay) -> None:
        sampled = list(map(bool, output.sampled_token_ids))
        names = list(itertools.compress(output.req_ids, sampled))
        drafts = output.head_drafts[sampled]
        self._adapter.head_drafted(names, drafts, None if step.has_prefill else output.head_seconds)
        if scheduled.has_structured_output_requests:
            for name, own in zip(names, drafts.tolist(), strict=True):
                if (request := self.requests.get(name)) and request.use_structured_output:
                    self._head_drafts[name] = own

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        self._adapter.remove(request.request_id, finished=False)
        super()._preempt_request(request, *args, **kwargs)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._adapter.remove(request.request_id, finished=requests.was_answered(request))
        self._head_drafts.pop(request.request_id, None)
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
