"""What the plugin uses of SGLang, each with the parameters that it relies on."""

from spectre.integrations.interfaces import members

_SPECULATIVE = "sglang.srt.speculative"
_ALGORITHM = f"{_SPECULATIVE}.spec_registry.CustomSpecAlgo"
_WORKER = f"{_SPECULATIVE}.ngram_worker.NGRAMWorker"
_HEAD_WORKER = f"{_SPECULATIVE}.eagle_worker_v2.EAGLEWorkerV2"
_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_HOOKS = "sglang.srt.plugins.hook_registry"
_SAMPLING = "sglang.srt.sampling"

INTERFACES: dict[str, tuple[str, ...]] = {
    # Configuration
    f"{_SPECULATIVE}.spec_info.SpeculativeAlgorithm.register": ("supports_overlap", "spec_class"),
    f"{_ALGORITHM}.handle_server_args": ("server_args",),
    **members(_ALGORITHM, "has_draft_kv is_ngram"),
    **members(
        "sglang.srt.runtime_context",
        "attn_dp_enabled_of get_device get_exec get_model get_parallel get_schedule get_spec",
    ),
    # The worker
    f"{_SPECULATIVE}.base_spec_worker.BaseSpecWorker.alloc_memory_pool": (),
    f"{_WORKER}._prepare_for_speculative_decoding": ("batch",),
    f"{_WORKER}.forward_batch_generation": ("batch",),
    **members(
        _WORKER,
        "_prev_decode_rids _target_worker _update_ngram_corpus clear_cache_pool draft_token_num "
        "init_cuda_graphs insert_prompt_tails speculative_num_draft_tokens staged_tree_parts",
    ),
    f"{_SPECULATIVE}.ngram_info.NgramVerifyInput": (
        *("accept_lens", "accept_tokens", "custom_mask", "draft_token", "draft_token_num"),
        *("positions", "retrieve_index", "retrieve_next_sibling", "retrieve_next_token"),
    ),
    f"{_SPECULATIVE}.spec_utils.prepare_mamba_track_for_verify": ("batch",),
    "sglang.kernels.ops.speculative.cache_locs.assign_extend_cache_locs_func": (
        *("batch_size", "device", "draft_token_num", "end_offset", "req_pool_indices"),
        *("req_to_token", "start_offset"),
    ),
    "sglang.srt.distributed.parallel_state.GroupCoordinator.broadcast_object": (),
    "sglang.srt.model_executor.forward_mode.ForwardMode.TARGET_VERIFY": (),
    # Heads
    "sglang.srt.arg_groups.model_override_base.resolved_view": (),
    "sglang.srt.arg_groups.speculative_hook.handle_speculative_decoding": ("server_args",),
    f"{_SPECULATIVE}.spec_info.SpeculativeAlgorithm.create_worker": ("server_args",),
    f"{_HEAD_WORKER}.forward_batch_generation": ("batch",),
    f"{_HEAD_WORKER}.verify": ("batch",),
    **members(_HEAD_WORKER, "_init_post_verify_graphs adaptive_controller speculative_num_steps"),
    **members(
        f"{_SPECULATIVE}.adaptive_runtime_state",
        "AdaptiveController.params AdaptiveSpecPolicy.candidate_steps "
        "AdaptiveSpecPolicy.cuda_graph_bs_for_step AdaptiveSpecPolicy.get_steps_for_batch "
        "AdaptiveSpecPolicy.on_verify_complete AdaptiveSpecPolicy.set_cuda_graph_bs",
    ),
    f"{_SPECULATIVE}.eagle_worker_common.accept_draft_tree": ("logits", "verify_input"),
    # Plain steps
    f"{_RUNNER}._get_attention_backend": ("init_new_workspace",),
    **members(
        _RUNNER,
        "attn_backend decode_cuda_graph_runner init_new_workspace max_running_requests "
        "sampling_pipeline",
    ),
    "sglang.srt.model_executor.runner.DecodeCudaGraphRunner": ("attn_backend",),
    # Sampling
    f"{_SPECULATIVE}.ngram_worker.accept_draft_tree": ("logits", "sampling_info", "verify_input"),
    f"{_SAMPLING}.sampling_params_pool._any_row_with_seed": ("has_seed", "top_ks"),
    "sglang.srt.layers.sampler.Sampler.forward": ("logits_output", "sampling_info", "positions"),
    **members(
        f"{_SAMPLING}.sampling_batch_info.SamplingBatchInfo",
        "facts min_ps sampling_seeds temperatures top_ks top_ps",
    ),
    # Steps and their results
    f"{_HOOKS}.HookRegistry.register": ("target", "hook", "hook_type"),
    **members(_HOOKS, "HookRegistry.apply_hooks HookType.AROUND HookType.BEFORE HookType.REPLACE"),
    "sglang.srt.managers.scheduler.Scheduler.process_batch_result": ("batch", "result"),
    **members(
        "sglang.srt.managers.schedule_batch.ScheduleBatch",
        "chunked_req extend_num_tokens forward_mode input_ids out_cache_loc req_pool_indices "
        "req_to_token_pool reqs seq_lens seq_lens_cpu spec_info",
    ),
    **members(
        "sglang.srt.managers.utils.GenerationBatchResult",
        "accept_lens copy_done next_draft_input next_token_ids",
    ),
    # Requests
    **members(
        "sglang.srt.managers.req.Req",
        "cache_salt eos_token_ids finished finished_reason input_embeds is_retracted "
        "origin_input_ids_unpadded output_ids sampling_params",
    ),
    f"{_SAMPLING}.sampling_params.SamplingParams.custom_params": (),
}
