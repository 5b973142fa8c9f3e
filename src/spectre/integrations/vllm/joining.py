"""Adds the plugin to the configuration that an operator gave vLLM, with or without a head."""

import logging
import os
from functools import cache, wraps
from typing import Any

from spectre.errors import SetupError
from spectre.integrations.options import settings_from
from spectre.integrations.vllm import METHOD, OPTIONS_VARIABLE, SCHEDULER, config
from spectre.integrations.vllm.depths import (
    HEAD_DEPTH,
    head_depth,
    in_lockstep,
    is_plain_dflash,
    is_recurrent,
)
from spectre.settings import AUTO_DEPTH, json_object
from spectre.speculation.arrays import MAX_DRAFTS

log = logging.getLogger(__name__)

DEPTH = "num_speculative_tokens"
# The most that a head drafts a token at a time, if no depth is given. A further pass seldom pays.
DEFAULT_HEAD_DEPTH = 7
# vLLM has no default depth for these methods.
_NEED_A_DEPTH = ("eagle", "eagle3", "dflash", "draft_model")


@cache
def join_when_configured() -> None:
    """vLLM lets no plugin add to a built-in method, so this wraps where it reads that method."""
    from vllm.engine.arg_utils import EngineArgs

    create_stock = EngineArgs.create_speculative_config

    @wraps(create_stock)
    def create(args: Any, *configs: Any, **named: Any) -> Any:
        options = json_object(os.environ[OPTIONS_VARIABLE], OPTIONS_VARIABLE)
        depth, given = options.pop(DEPTH, None), args.speculative_config or {}
        if args.scheduler_cls not in (None, SCHEDULER):
            raise SetupError("Spectre brings a scheduler of its own: leave out --scheduler-cls")
        if args.watermark_config:
            raise SetupError("Spectre's plugin cannot watermark: leave out --watermark-config")
        args.scheduler_cls, method = SCHEDULER, args.spec_method or given.get("method")
        if method == METHOD or not (given or method or args.spec_model or args.spec_tokens):
            ours = {"method": METHOD, "speculator_options": options}
            args.speculative_config = ours | ({DEPTH: depth} if depth else {}) | given
            return create_stock(args, *configs, **named)
        has_depth = bool(args.spec_tokens or given.get(DEPTH) or given.get(DEPTH.replace("_", "-")))
        if not has_depth and method in _NEED_A_DEPTH:
            args.speculative_config = given | {DEPTH: DEFAULT_HEAD_DEPTH}
        spec = create_stock(args, *configs, **named)
        _join_head(spec, options, depth, has_depth=has_depth)
        return spec

    EngineArgs.create_speculative_config = create
    _keep_dflashs_batch_size()


def _keep_dflashs_batch_size() -> None:
    """vLLM runs only as many requests as one pass of DFlash has tokens for.

    It would count the room for other proposers' drafts among those tokens.
    """
    from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig

    def most_requests(kind: Any, tokens: int) -> int | None:
        spec, depth = kind.spec_config, head_depth(kind.spec_config)
        unused = spec.num_speculative_tokens - depth if depth else 0
        return tokens // (kind.num_lookahead_tokens - unused) if kind.num_lookahead_tokens else None

    DFlashSpeculatorConfig.max_num_draft_seqs = most_requests


def _join_head(spec: Any, options: dict[str, Any], depth: int | None, *, has_depth: bool) -> None:
    if obstacle := _obstacle(spec):
        raise SetupError(f"Spectre's plugin cannot draft beside {obstacle}")
    if spec.enable_adaptive_verification or spec.uses_dynamic_speculative_decoding():
        log.warning("Spectre chooses each step's depth, in place of vLLM's own rules for that")
        spec.enable_adaptive_verification = False
    model, deepest = spec.target_model_config, spec.num_speculative_tokens
    settings = settings_from(options, model.model, depth)
    # A head may draft nearly as deep as a drafter, so a copy must go deeper to gain much on it.
    copies = settings.lookup and settings.policy == "auto"
    wanted = depth or (MAX_DRAFTS if copies else settings.depth)
    if _takes_any_depth(spec):
        # vLLM's kernels for latent attention are slow or missing past a few drafts.
        shallow = is_recurrent(spec) or in_lockstep(spec) or model.use_mla
        if not has_depth:
            block = getattr(spec.draft_model_config.hf_config, "block_size", None) or AUTO_DEPTH
            usual = block if is_plain_dflash(spec) else DEFAULT_HEAD_DEPTH
            deepest = min(config.SHALLOW_DEPTH if shallow else usual, block - 1)
        # A copy or a remote drafter's branch may be longer than the head's drafts.
        widens = not in_lockstep(spec) and (depth or not shallow)
        spec.num_speculative_tokens = max(deepest, wanted) if widens else deepest
    spec.speculator_options = options | {HEAD_DEPTH: min(deepest, AUTO_DEPTH), DEPTH: depth}
    config.take_over(spec)


def _obstacle(spec: Any) -> str | None:
    if spec.custom_method:
        return f"another plugin's method, {spec.custom_method!r}"
    if not spec.speculator_config.proposes_draft_tokens or spec.prefill_context_kv_only:
        return "a speculator that makes no drafts"
    if spec.rejection_sample_method in ("synthetic", "fly"):
        return f"rejection_sample_method {spec.rejection_sample_method!r}, which changes answers"
    # The plugin can give the target's noise only to those that sample with vLLM's usual kernel.
    own_noise = spec.speculator_config.parallel_drafting and spec.method != "dspark"
    if spec.draft_sample_method != "greedy" and own_noise and not is_plain_dflash(spec):
        return 'this head\'s sampled drafts: set "draft_sample_method" to "greedy"'
    return None


def _takes_any_depth(spec: Any) -> bool:
    """Whether the head's drafts stay the same, however many vLLM has made room for."""
    kind = spec.speculator_config
    if kind.parallel_drafting:
        return is_plain_dflash(spec)
    return bool(kind.one_token_draft_decodes and spec.num_mtp_modules() <= 1)
