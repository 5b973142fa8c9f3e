"""What the plugin uses of vLLM, each with the parameters that it relies on.

The CPU's worker and runner are left out, because importing them replaces parts of the GPU's.
"""

from spectre.integrations.interfaces import members

_GPU = "vllm.v1.worker.gpu"
_DECODING = f"{_GPU}.spec_decode"
_CONFIG = f"{_DECODING}.speculator_config.SpeculatorConfig"
_MODEL = "vllm.config.ModelConfig"
_SPECULATOR = f"{_DECODING}.speculator.BaseSpeculator"
_DFLASH = f"{_DECODING}.dflash.speculator.DFlashSpeculator"
_VERIFIER = f"{_DECODING}.rejection_sampler.RejectionSampler"
_SCHEDULER = "vllm.v1.core.sched.async_scheduler.AsyncScheduler"
_STEP = "vllm.v1.core.sched.output.SchedulerOutput"
_REQUEST = "vllm.v1.request.Request"
_WORKER = "vllm.v1.worker.gpu_worker.Worker"
_RUNNER = f"{_GPU}.model_runner.GPUModelRunner"
_OPENAI = "vllm.entrypoints.openai"
_GRAPHS = f"{_GPU}.cudagraph_utils.ModelCudaGraphManager"
_SAMPLER = f"{_GPU}.sample.sampler.Sampler"
_STATES = f"{_GPU}.states.RequestState"

INTERFACES: dict[str, tuple[str, ...]] = {
    # Configuration
    f"{_DECODING}.speculator_config.register_speculative_method": (),
    **members(_CONFIG, "configure default_model speculator_class supported_options"),
    **members(_MODEL, "get_vocab_size is_attention_free is_hybrid is_mm_prefix_lm is_moe use_mla"),
    **members(
        "vllm.config.ParallelConfig",
        "data_parallel_size distributed_executor_backend pipeline_parallel_size worker_cls "
        "world_size_across_dp",
    ),
    **members("vllm.config.SchedulerConfig", "async_scheduling max_num_seqs scheduler_cls"),
    **members(
        "vllm.config.SpeculativeConfig",
        "custom_method num_speculative_tokens num_speculative_tokens_per_batch_size "
        "speculator_options target_model_config target_parallel_config",
    ),
    "vllm.config.VllmConfig.num_speculative_tokens": (),
    **members("vllm.platforms.interface.Platform", "get_device_uuid is_cpu is_cuda_alike"),
    "vllm.tokenizers.cached_tokenizer_from_config": (),
    # Heads
    **members(
        "vllm.engine.arg_utils.EngineArgs",
        "create_speculative_config scheduler_cls spec_method spec_model spec_tokens "
        "speculative_config watermark_config",
    ),
    **members(
        "vllm.config.SpeculativeConfig",
        "draft_model_config draft_sample_method enable_adaptive_verification num_mtp_modules "
        "prefill_context_kv_only "
        "rejection_sample_method speculator_config uses_dynamic_speculative_decoding",
    ),
    **members(_CONFIG, "one_token_draft_decodes parallel_drafting proposes_draft_tokens"),
    "vllm.config.VllmConfig.get_decode_cudagraph_query_lens": ("decode_query_len",),
    f"{_DECODING}.autoregressive.cudagraph_utils.build_dynamic_sd_schedule_lookup": (),
    f"{_DFLASH}.propose": ("input_batch", "num_speculative_tokens"),
    **members(
        _DFLASH,
        "draft_logits draft_tokens num_query_per_req num_speculative_steps "
        "query_cudagraph_manager sample_col",
    ),
    f"{_DECODING}.speculator.gumbel_sample": ("is_drafting", "logits_cache"),
    f"{_DECODING}.dspark.speculator.gumbel_sample": (),
    f"{_DECODING}.speculator.DraftLogitsCache": ("max_num_reqs", "num_steps"),
    **members(
        f"{_DECODING}.dflash.config.DFlashSpeculatorConfig",
        "max_num_draft_seqs num_lookahead_tokens spec_config",
    ),
    f"{_STEP}.num_spec_tokens_to_schedule": (),
    # Timing steps at start-up
    f"{_RUNNER}._dummy_run": ("num_tokens", "randomize_inputs", "skip_eplb"),
    f"{_RUNNER}.capture_model": ("profile_only",),
    f"{_RUNNER}.prepare_dummy_attn": ("input_batch",),
    f"{_RUNNER}.step_timing": (),
    f"{_GPU}.async_utils.StepTimingCollector.collect": (),
    f"{_GPU}.async_utils.StepTimingSample": ("forward_ms", "full_cudagraph", "num_target_tokens"),
    f"{_GPU}.input_batch.InputBatch.is_padding": (),
    # Graphs
    **members(
        "vllm.config.compilation",
        "CUDAGraphMode.has_full_cudagraphs CUDAGraphMode.separate_routine "
        "CUDAGraphMode.has_piecewise_cudagraphs decode_cudagraph_capture_max_tokens",
    ),
    **members(
        "vllm.config.compilation.CompilationConfig",
        "cudagraph_capture_sizes max_cudagraph_capture_size max_decode_cudagraph_capture_requests "
        "max_decode_cudagraph_capture_tokens max_prefill_cudagraph_capture_tokens "
        "prefill_cudagraph_capture_token_sizes",
    ),
    "vllm.config.VllmConfig._set_cudagraph_sizes": (),
    _GRAPHS: ("decode_query_lens", "lora_capture_cases", "ubatch_runner"),
    **members(_GRAPHS, "_capture_descs _init_candidates cudagraph_mode"),
    # The scheduler
    "vllm.v1.engine.core.EngineCore.step_with_batch_queue": (),
    f"{_SCHEDULER}._free_request": ("request",),
    f"{_SCHEDULER}._needs_no_more_steps": ("request",),
    f"{_SCHEDULER}._preempt_request": ("request",),
    f"{_SCHEDULER}.add_request": ("request",),
    f"{_SCHEDULER}.get_grammar_bitmask": ("scheduler_output",),
    f"{_SCHEDULER}.update_draft_token_ids": ("draft_token_ids",),
    f"{_SCHEDULER}.update_from_output": ("scheduler_output", "model_runner_output"),
    **members(
        _SCHEDULER,
        "current_step dynamic_sd_lookup max_model_len max_num_running_reqs "
        "max_num_scheduled_tokens requests running schedule should_schedule shutdown waiting",
    ),
    **members(
        _STEP,
        "has_structured_output_requests has_structured_output_spec_decode num_scheduled_tokens "
        "pending_structured_output_tokens scheduled_spec_decode_tokens total_num_scheduled_tokens",
    ),
    **members("vllm.v1.outputs.ModelRunnerOutput", "req_ids sampled_token_ids"),
    **members("vllm.v1.outputs.AsyncModelRunnerOutput", "get_kv_connector_output get_output"),
    # Requests
    **members(
        _REQUEST,
        "all_token_ids cache_salt is_finished is_prefill_chunk max_tokens mm_features "
        "next_decode_eligible_step num_computed_tokens num_prompt_tokens "
        "num_stale_output_tokens num_tokens prompt_embeds resumable sampling_params "
        "spec_token_ids status use_structured_output",
    ),
    **members("vllm.v1.request.RequestStatus", "FINISHED_ABORTED FINISHED_ERROR RUNNING"),
    "vllm.sampling_params.SamplingParams.extra_args": (),
    f"{_OPENAI}.chat_completion.protocol.ChatCompletionRequest.to_sampling_params": (),
    f"{_OPENAI}.completion.protocol.CompletionRequest.to_sampling_params": (),
    # The workers
    f"{_WORKER}.__init__": ("vllm_config",),
    **members(_WORKER, "_make_model_runner init_device"),
    f"{_SPECULATOR}.capture": (),
    f"{_SPECULATOR}.init_cudagraph_manager": ("cudagraph_mode",),
    f"{_SPECULATOR}.propose": ("input_batch",),
    f"{_RUNNER}._get_num_drafted_and_verified": ("input_batch",),
    f"{_RUNNER}.prepare_inputs": ("scheduler_output",),
    **members(
        _RUNNER,
        "attn_groups cudagraph_manager execute_model fast_prefill initialize_kv_cache load_model "
        "is_last_pp_rank lora_capture_cases main_stream model_state rejection_sampler req_states "
        "sample sample_tokens sampler speculator ubatch_runner",
    ),
    **members(
        _STATES,
        "all_token_ids draft_tokens last_sampled_tokens prefill_len req_id_to_index total_len",
    ),
    f"{_GPU}.input_batch.combine_sampled_and_draft_tokens": (
        *("input_ids", "idx_mapping", "last_sampled_tokens", "query_start_loc", "seq_lens"),
        *("prefill_len", "draft_tokens", "cu_num_logits", "num_logits"),
    ),
    f"{_GPU}.model_states.interface.ModelState.prepare_attn": ("input_batch",),
    "vllm.utils.torch_utils.async_tensor_h2d": ("device",),
    # Sampling
    f"{_VERIFIER}._verify": (
        *("logits", "draft_logits", "draft_sampled", "pos", "cu_num_logits", "idx_mapping"),
        *("idx_mapping_np", "expanded_idx_mapping", "expanded_local_pos"),
        "seq_lens_upper_bound_np",
    ),
    f"{_SAMPLER}.sample": ("pos", "expanded_local_pos", "return_logprobs"),
    **members(_SAMPLER, "apply_sampling_params sampling_states trace_replay_state"),
}
