"""vLLM's model runner, with the scheduler's drafts, graphs for each depth, and timed steps."""

from itertools import repeat
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.platforms import current_platform
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from spectre.integrations.vllm import choosing
from spectre.integrations.vllm.branches import PADDING, BranchTable
from spectre.integrations.vllm.graphs import captured_depths
from spectre.integrations.vllm.matching import MatchingSampler
from spectre.integrations.vllm.stopwatch import Stopwatch
from spectre.speculation.arrays import NO_BRANCH, TokenRows

if current_platform.is_cpu():
    from vllm.v1.worker.cpu.model_runner import CPUModelRunner as StockRunner
else:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner as StockRunner


class Runner(StockRunner):
    cudagraph_manager: Any
    fast_prefill: Any
    rejection_sampler: Any

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.step_timing = Stopwatch(on_gpu=not current_platform.is_cpu())

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if type(self.rejection_sampler) is RejectionSampler:  # a model may bring its own
            self.rejection_sampler = MatchingSampler(
                self.sampler, self.speculative_config, self.device
            )

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        most_requests = {depth + 1: n for depth, n in captured_depths(self.vllm_config).items()}
        self.cudagraph_manager = ModelCudaGraphManager(
            self.vllm_config,
            self.device,
            self.cudagraph_manager.cudagraph_mode,
            decode_query_lens={1: self.max_num_reqs} | most_requests,
            lora_capture_cases=self.lora_capture_cases,
            ubatch_runner=self.ubatch_runner,
        )
        if self.fast_prefill is not None:
            self.fast_prefill = type(self.fast_prefill)(self.cudagraph_manager, self.max_num_tokens)
        self._follow(np.array([[0, NO_BRANCH, PADDING]], np.int32), 1)  # compiles the kernel

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        self.step_timing.begin()
        output = super().execute_model(*args, **kwargs)
        self.step_timing.pause()
        return output

    def prepare_inputs(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        """Puts the drafts where vLLM looks for those of its own speculator."""
        if drafts := scheduler_output.scheduled_spec_decode_tokens:
            self.req_states.draft_tokens.fill_(PADDING)
            if branches := getattr(scheduler_output, "spectre_branches", None):
                self._choose(branches)
            else:
                self._place(drafts)
        return super().prepare_inputs(scheduler_output, *args, **kwargs)

    def _place(self, drafts: dict[str, list[int]]) -> None:
        states, tokens = self.req_states, TokenRows.of(list(drafts.values())).tokens
        rows = np.fromiter(map(states.req_id_to_index.__getitem__, drafts), np.int64, len(drafts))
        staged = async_tensor_h2d(np.column_stack([rows, tokens]), device=self.device)
        states.draft_tokens[staged[:, 0], : tokens.shape[1]] = staged[:, 1:]

    def _choose(self, table: BranchTable) -> None:
        row_of = self.req_states.req_id_to_index.get
        rows = np.fromiter(map(row_of, table.names, repeat(-1)), np.int64)
        # A request that this step has preempted has no row any more.
        if len(lines := choosing.flattened(table, rows)[rows >= 0]):
            self._follow(lines, table.starts.shape[1])

    def _follow(self, lines: NDArray[np.int32], branches: int) -> None:
        states, staged = self.req_states, async_tensor_h2d(lines, device=self.device)
        texts, lengths = states.all_token_ids.gpu, states.total_len.gpu
        choosing.follow(staged, branches, texts, lengths, states.draft_tokens)

    def _get_num_drafted_and_verified(self, input_batch: Any) -> tuple[None, None]:
        """With no counts from the device, vLLM's metrics take the scheduler's."""
        return None, None

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        sampled = super().sample(*args, **kwargs)
        self.step_timing.sampled()
        return sampled

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        self.step_timing.resume()
        output = super().sample_tokens(*args, **kwargs)
        # A stage of a pipeline sees only its own share of a step, so there the scheduler times it.
        timed = isinstance(output, AsyncModelRunnerOutput) and not self.use_pp
        return self.step_timing.added_to(output) if timed else output
