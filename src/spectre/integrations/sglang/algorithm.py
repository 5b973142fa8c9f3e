"""How the plugin joins SGLang: as the algorithm SPECTRE, or beside its own EAGLE or MTP."""

import json
import os
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.environ import envs
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import attn_dp_enabled_of
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.speculative.spec_registry import CustomSpecAlgo

from spectre.errors import SetupError
from spectre.integrations.options import settings_from
from spectre.integrations.sglang import ALGORITHM, OPTIONS_VARIABLE
from spectre.settings import Settings

# In a drafted step every request pays for the whole width, so `auto` gets no deeper a default
# than the others.
DEFAULT_WIDTH = 4
HEADS = "EAGLE", "EAGLE3"  # SGLang reads NEXTN, its name for MTP, as EAGLE
RESOLVE = "sglang.srt.arg_groups.speculative_hook.handle_speculative_decoding"
CREATE_WORKER = "sglang.srt.speculative.spec_info.SpeculativeAlgorithm.create_worker"


def settings_of(model: str, width: int) -> Settings:
    try:
        options = json.loads(os.environ.get(OPTIONS_VARIABLE, ""))
    except ValueError as error:
        raise SetupError(
            f'Set {OPTIONS_VARIABLE} to JSON, as {{"drafter": "tcp://HOST:PORT"}} ({error})'
        ) from None
    return settings_from(options, model, width - 1)


def _obstacle(args: Any) -> str | None:
    if args.pp_size > 1:
        return "pipeline parallelism: only its last stage sees a verdict. Use --tp-size"
    if attn_dp_enabled_of(args):
        return "data-parallel attention: its ranks verify different requests"
    if args.enable_lora or args.lora_paths:
        return "LoRA: SGLang allows it with its built-in algorithms only"
    if args.disaggregation_mode != "null":
        return "disaggregation: it follows a request from its prefill on"
    if args.speculative_algorithm == ALGORITHM:
        has_model = args.speculative_draft_model_path
        return (
            "--speculative-draft-model-path, unless its algorithm is named" if has_model else None
        )
    if args.speculative_algorithm not in HEADS or args.enable_multi_layer_eagle:
        kind = "multi-layer EAGLE" if args.enable_multi_layer_eagle else args.speculative_algorithm
        return f"{kind}: of SGLang's own algorithms, it adds to EAGLE, EAGLE3 and NEXTN"
    if args.speculative_eagle_topk != 1:
        return "a head's trees: pass --speculative-eagle-topk 1 and --speculative-num-steps"
    if args.speculative_use_rejection_sampling:
        return "--speculative-use-rejection-sampling, which takes every draft for the head's"
    if envs.SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION.get():
        return "SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION, which samples on each rank apart"
    if args.enable_mixed_chunk:
        return "--enable-mixed-chunk: it takes each step for either prompts or answers"
    return None


def _check(args: Any) -> None:
    if obstacle := _obstacle(args):
        raise SetupError(f"Spectre cannot draft with {obstacle}")


def _check_head(_: None, server_args: Any) -> None:
    args = resolved_view(server_args)
    if args.speculative_algorithm not in (None, ALGORITHM):
        _check(args)
        settings_of(args.model_path, args.speculative_num_draft_tokens)


def _beside_the_head(stock: type, algorithm: Any, server_args: object) -> type:
    from sglang.srt.speculative.eagle_worker_v2 import EAGLEWorkerV2

    from spectre.integrations.sglang.head_worker import HeadWorker

    if stock is not EAGLEWorkerV2:
        raise SetupError(f"Spectre cannot draft beside SGLang's {stock.__name__}")
    return HeadWorker


class Algorithm(CustomSpecAlgo):
    def is_ngram(self) -> bool:
        return True

    def has_draft_kv(self) -> bool:
        return False

    def handle_server_args(self, server_args: Any) -> None:
        _check(server_args)
        width = server_args.speculative_num_draft_tokens or DEFAULT_WIDTH
        settings = settings_of(server_args.model_path, width)
        server_args.speculative_num_draft_tokens = width
        server_args.speculative_num_steps = width - 1
        server_args.speculative_eagle_topk = 1
        server_args.max_running_requests = server_args.max_running_requests or settings.max_num_seqs
        server_args.enable_mixed_chunk = False


def register_algorithm() -> None:
    def worker_class(server_args: object) -> type:
        from spectre.integrations.sglang.worker import Worker

        return Worker

    register = SpeculativeAlgorithm.register(ALGORITHM, supports_overlap=True, spec_class=Algorithm)
    register(worker_class)
    HookRegistry.register(RESOLVE, _check_head, HookType.AFTER)
    HookRegistry.register(CREATE_WORKER, _beside_the_head, HookType.AFTER)
