"""vLLM's model runner, with the scheduler's drafts, graphs for each depth, and timed steps."""

from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager
from vllm.v1.worker.gpu.input_batch import combine_sampled_and_draft_tokens
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from spectre.errors import SetupError
from spectre.integrations.head import ABSENT
from spectre.integrations.vllm import choosing, heads, start_up
from spectre.integrations.vllm.branches import PADDING, BranchTable
from spectre.integrations.vllm.depths import head_shape, query_lengths
from spectre.integrations.vllm.matching import MatchingSampler
from spectre.integrations.vllm.timing import Stopwatch
from spectre.speculation.arrays import NO_BRANCH, TokenRows

if ON_GPU := not current_platform.is_cpu():
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner as StockRunner
else:
    from vllm.v1.worker.cpu.model_runner import CPUModelRunner as StockRunner

FLASH = "FlashAttentionMetadataBuilder"  # by name, because a CPU cannot import it


class FullGraphs(ModelCudaGraphManager):
    """vLLM has full graphs either for each depth or for steps of any shape. This has both."""

    def _init_candidates(self) -> None:
        graphs = []
        for mode in CUDAGraphMode.FULL_DECODE_ONLY, CUDAGraphMode.FULL:
            self.cudagraph_mode = mode
            super()._init_candidates()
            graphs += self._capture_descs.pop(CUDAGraphMode.FULL, [])
        # The smaller ones reuse the memory of the first.
        self._capture_descs[CUDAGraphMode.FULL] = sorted(graphs, key=lambda each: -each.num_tokens)


class Runner(StockRunner):
    cudagraph_manager: Any
    fast_prefill: Any
    rejection_sampler: Any
    speculator: Any
    _preparing: Any = None  # the scheduler's output, until its step's forward pass
    _measured: dict[int, float] | None = None  # at start-up, until a step's output has taken it

    def __init__(self, config: Any, device: Any) -> None:
        super().__init__(config, device)
        self._head = head_shape(self.speculative_config)
        if self._head and self.speculator:  # of a pipeline, only the last stage has it
            self.speculator = heads.adapted(self.speculator, self._head, config, device)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        # A model may bring its own, and only vLLM's can replay a trace.
        if type(self.rejection_sampler) is RejectionSampler and not self.sampler.trace_replay_state:
            self.rejection_sampler = MatchingSampler(
                self.sampler, self.speculative_config, self.device
            )
            if self.speculator.draft_logits is not None:
                heads.share_the_targets_noise()
        elif self.speculator and self.speculator.draft_logits is not None:
            # That sampler would weigh another proposer's drafts by the head's distribution.
            raise SetupError('With this model, Spectre needs "draft_sample_method": "greedy"')
        # Of vLLM's general kinds of model, none reads a step's tokens before its attention is
        # prepared. Embeddings come next, and then the forward pass.
        state, prepare_attn = self.model_state, self.model_state.prepare_attn
        self._has_own_state = not type(state).__module__.startswith("vllm.v1.")

        def prepare_attn_and_receive(input_batch: Any, *args: Any, **kwargs: Any) -> Any:
            metadata = prepare_attn(input_batch, *args, **kwargs)
            if self._preparing:  # and not capturing a graph
                self._receive(input_batch)
                self._stopwatch.prepared()
                self._preparing = None
            return metadata

        state.prepare_attn = prepare_attn_and_receive

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        manager = FullGraphs if self._can_replay_any_step() else ModelCudaGraphManager
        self.cudagraph_manager = manager(
            self.vllm_config,
            self.device,
            self.cudagraph_manager.cudagraph_mode,
            decode_query_lens=query_lengths(self.vllm_config),
            lora_capture_cases=self.lora_capture_cases,
            ubatch_runner=self.ubatch_runner,
        )
        if self.fast_prefill is not None:
            self.fast_prefill = type(self.fast_prefill)(self.cudagraph_manager, self.max_num_tokens)
        self._follow(np.array([[0, NO_BRANCH, PADDING]], np.int32), 1)  # compiles the kernel

    def _can_replay_any_step(self) -> bool:
        """Whether attention is FlashAttention 3, and nothing else runs between a graph's pieces."""
        config, groups = self.vllm_config, chain.from_iterable(self.attn_groups)
        builders = [builder for group in groups for builder in group.metadata_builders]
        return (
            self.cudagraph_manager.cudagraph_mode is CUDAGraphMode.FULL_AND_PIECEWISE
            and all(type(each).__name__ == FLASH and each.aot_schedule for each in builders)
            and config.parallel_config.world_size_across_dp == 1
            and not (self._has_own_state or config.model_config.is_mm_prefix_lm)
            and not (self.fast_prefill or config.kv_transfer_config or config.lora_config)
        )

    def capture_model(self, *, profile_only: bool = False) -> int:
        graph_bytes = int(super().capture_model(profile_only=profile_only))
        # A stage of a pipeline could time only its own share of a step.
        if self._head and not profile_only and self.parallel_config.pipeline_parallel_size == 1:
            sizes = start_up.sizes_to_time(self.vllm_config)
            self._measured = start_up.time_steps(self, sizes, self._head.depths)
            torch.accelerator.empty_cache()  # vLLM may size its KV cache by what is free now
        return graph_bytes

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        self._stopwatch = Stopwatch(on_gpu=ON_GPU)
        output = super().execute_model(*args, **kwargs)
        self._stopwatch.pause()
        return output

    def prepare_inputs(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        """Puts the drafts where vLLM looks for those of its own speculator, over the head's."""
        self._preparing = scheduler_output
        self._stopwatch.goes_on = getattr(scheduler_output, "spectre_goes_on", None)
        if drafts := scheduler_output.scheduled_spec_decode_tokens:
            if not (branches := getattr(scheduler_output, "spectre_branches", None)):
                self._place(drafts)
            else:
                # vLLM leaves -1 where the head made no draft, and no model can embed that.
                self.req_states.draft_tokens.clamp_(min=PADDING)
                if not callable(branches):
                    self._choose(branches)
        self._batch = input_batch = super().prepare_inputs(scheduler_output, *args, **kwargs)
        if self._has_own_state:  # which may read the tokens at any time
            self._receive(input_batch)
        return input_batch

    def _receive(self, batch: Any) -> None:
        """Waits for the branches that the step lacks, and copies its drafts to its inputs again."""
        output, states = self._preparing, self.req_states
        if not callable(receive := getattr(output, "spectre_branches", None)):
            return
        self._stopwatch.pause()
        output.spectre_branches = receive(lambda: ON_GPU and not self.main_stream.query())
        self._stopwatch.resume()
        self._choose(output.spectre_branches)
        combine_sampled_and_draft_tokens(
            batch.input_ids, batch.idx_mapping, states.last_sampled_tokens, batch.query_start_loc,
            batch.seq_lens, states.prefill_len.gpu, states.draft_tokens, batch.cu_num_logits,
            len(batch.logits_indices),
        )  # fmt: skip

    def _place(self, drafts: dict[str, list[int]]) -> None:
        states, tokens = self.req_states, TokenRows.of(list(drafts.values())).tokens
        rows = np.fromiter(map(states.req_id_to_index.__getitem__, drafts), np.int64, len(drafts))
        staged = async_tensor_h2d(np.column_stack([rows, tokens]), device=self.device)
        states.draft_tokens[staged[:, 0], : tokens.shape[1]] = staged[:, 1:]

    def _choose(self, table: BranchTable) -> None:
        # A request that is not in this step keeps the head's drafts, or has lost its row.
        row_of, in_step = self.req_states.req_id_to_index, self._preparing.num_scheduled_tokens
        rows = np.array([row_of[name] if name in in_step else -1 for name in table.names])
        if (present := rows >= 0).any():
            self._follow(choosing.flattened(table, rows)[present], table.starts.shape[1])

    def _follow(self, lines: NDArray[np.int32], branches: int) -> None:
        states, staged = self.req_states, async_tensor_h2d(lines, device=self.device)
        texts, lengths = states.all_token_ids.gpu, states.total_len.gpu
        choosing.follow(staged, branches, texts, lengths, states.draft_tokens)

    def _get_num_drafted_and_verified(self, input_batch: Any) -> tuple[None, None]:
        """With no counts from the device, vLLM's metrics take the scheduler's."""
        return None, None

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        sampled = super().sample(*args, **kwargs)
        self._stopwatch.sampled()
        return sampled

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        self._stopwatch.resume()
        output = self._stopwatch.pending = super().sample_tokens(*args, **kwargs)
        if output is None:  # the forward pass has failed
            return None
        drafts, rows = self.req_states.draft_tokens, self._batch.idx_mapping
        if not self.is_last_pp_rank:
            # All stages must hold the same drafts, and the last sends none if its head was skipped.
            drafts.index_fill_(0, rows.long(), ABSENT)
        elif self._head:
            self._stopwatch.drafted(drafts[rows])
            self._stopwatch.measured, self._measured = self._measured, None
        self._stopwatch.pause()
        return self._stopwatch if isinstance(output, AsyncModelRunnerOutput) else output
