"""What the plugin uses of SGLang, each with the parameters that it relies on."""

_CONTEXT = "sglang.srt.runtime_context"
_SPECULATIVE = "sglang.srt.speculative"
_ALGORITHM = f"{_SPECULATIVE}.spec_registry.CustomSpecAlgo"
_WORKER = f"{_SPECULATIVE}.ngram_worker.NGRAMWorker"
_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_BATCH = "sglang.srt.managers.schedule_batch.ScheduleBatch"
_RESULT = "sglang.srt.managers.utils.GenerationBatchResult"
_REQUEST = "sglang.srt.managers.req.Req"
_HOOKS = "sglang.srt.plugins.hook_registry"

INTERFACES: dict[str, tuple[str, ...]] = {
    # Configuration
    f"{_SPECULATIVE}.spec_info.SpeculativeAlgorithm.register": ("supports_overlap", "spec_class"),
    f"{_ALGORITHM}.handle_server_args": ("server_args",),
    f"{_ALGORITHM}.has_draft_kv": (),
    f"{_ALGORITHM}.is_ngram": (),
    f"{_CONTEXT}.attn_dp_enabled_of": (),
    f"{_CONTEXT}.get_device": (),
    f"{_CONTEXT}.get_exec": (),
    f"{_CONTEXT}.get_model": (),
    f"{_CONTEXT}.get_parallel": (),
    f"{_CONTEXT}.get_spec": (),
    # The worker
    f"{_SPECULATIVE}.base_spec_worker.BaseSpecWorker.alloc_memory_pool": (),
    f"{_WORKER}._prepare_for_speculative_decoding": ("batch",),
    f"{_WORKER}._prev_decode_rids": (),
    f"{_WORKER}._target_worker": (),
    f"{_WORKER}._update_ngram_corpus": (),
    f"{_WORKER}.clear_cache_pool": (),
    f"{_WORKER}.draft_token_num": (),
    f"{_WORKER}.forward_batch_generation": ("batch",),
    f"{_WORKER}.init_cuda_graphs": (),
    f"{_WORKER}.insert_prompt_tails": (),
    f"{_WORKER}.speculative_num_draft_tokens": (),
    f"{_WORKER}.staged_tree_parts": (),
    f"{_SPECULATIVE}.ngram_info.NgramVerifyInput": (
        "accept_lens",
        "accept_tokens",
        "custom_mask",
        "draft_token",
        "draft_token_num",
        "positions",
        "retrieve_index",
        "retrieve_next_sibling",
        "retrieve_next_token",
    ),
    f"{_SPECULATIVE}.spec_utils.prepare_mamba_track_for_verify": ("batch",),
    "sglang.kernels.ops.speculative.cache_locs.assign_extend_cache_locs_func": (
        "batch_size",
        "device",
        "draft_token_num",
        "end_offset",
        "req_pool_indices",
        "req_to_token",
        "start_offset",
    ),
    "sglang.srt.distributed.parallel_state.GroupCoordinator.broadcast_object": (),
    "sglang.srt.model_executor.forward_mode.ForwardMode.TARGET_VERIFY": (),
    # Plain steps
    f"{_RUNNER}._get_attention_backend": ("init_new_workspace",),
    f"{_RUNNER}.attn_backend": (),
    f"{_RUNNER}.decode_cuda_graph_runner": (),
    f"{_RUNNER}.init_new_workspace": (),
    f"{_RUNNER}.max_running_requests": (),
    "sglang.srt.model_executor.runner.DecodeCudaGraphRunner": ("attn_backend",),
    # Steps and their results
    f"{_HOOKS}.HookRegistry.apply_hooks": (),
    f"{_HOOKS}.HookRegistry.register": ("target", "hook", "hook_type"),
    f"{_HOOKS}.HookType.BEFORE": (),
    "sglang.srt.managers.scheduler.Scheduler.process_batch_result": ("batch", "result"),
    f"{_BATCH}.chunked_req": (),
    f"{_BATCH}.extend_num_tokens": (),
    f"{_BATCH}.forward_mode": (),
    f"{_BATCH}.input_ids": (),
    f"{_BATCH}.out_cache_loc": (),
    f"{_BATCH}.req_pool_indices": (),
    f"{_BATCH}.req_to_token_pool": (),
    f"{_BATCH}.reqs": (),
    f"{_BATCH}.seq_lens": (),
    f"{_BATCH}.seq_lens_cpu": (),
    f"{_BATCH}.spec_info": (),
    f"{_RESULT}.accept_lens": (),
    f"{_RESULT}.copy_done": (),
    f"{_RESULT}.next_draft_input": (),
    f"{_RESULT}.next_token_ids": (),
    # Requests
    f"{_REQUEST}.cache_salt": (),
    f"{_REQUEST}.eos_token_ids": (),
    f"{_REQUEST}.finished": (),
    f"{_REQUEST}.finished_reason": (),
    f"{_REQUEST}.input_embeds": (),
    f"{_REQUEST}.is_retracted": (),
    f"{_REQUEST}.origin_input_ids_unpadded": (),
    f"{_REQUEST}.output_ids": (),
    f"{_REQUEST}.sampling_params": (),
    "sglang.srt.sampling.sampling_params.SamplingParams.custom_params": (),
}
