"""Verifies drafts by drawing each token just as a plain step would, and comparing.

Left alone, SGLang ignores a request's seed beside any drafts, and on a CPU its temperature too.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

HAS_A_SEED = "sglang.srt.sampling.sampling_params_pool._any_row_with_seed"
_FOR_EACH_REQUEST = "temperatures", "top_ps", "top_ks", "min_ps", "sampling_seeds"


def verify_with(runner: Any, module: str) -> None:
    """The `module` is the one of SGLang's that verifies for this kind of worker."""
    accept = f"sglang.srt.speculative.{module}.accept_draft_tree"
    HookRegistry.register(HAS_A_SEED, _has_a_seed, HookType.REPLACE)
    HookRegistry.register(accept, partial(_accept, runner), HookType.AROUND)
    HookRegistry.apply_hooks()


def _has_a_seed(seeded: Any, top_ks: Any) -> bool:
    return bool((seeded & (top_ks > 1)).any())


def _accept(runner: Any, stock: Any, batch: Any, logits: Tensor, info: Any, **more: Any) -> Any:
    if not info.facts.all_greedy:
        step, given = more["verify_input"], {key: getattr(info, key) for key in _FOR_EACH_REQUEST}
        for_each_token = {
            key: values.repeat_interleave(step.draft_token_num, dim=0)
            for key, values in given.items()
            if values is not None
        }
        output = LogitsProcessorOutput(logits := logits.clone())  # the sampler overwrites them
        sampler = runner.sampling_pipeline.sampler
        drawn = sampler(output, replace(info, **for_each_token), False, [], [], step.positions)
        # SGLang's greedy verification does the comparing, on logits that peak at the drawn tokens.
        logits.zero_().scatter_(1, drawn[:, None].long(), 1)
        info = replace(info, facts=msgspec.structs.replace(info.facts, all_greedy=True))
    return stock(batch, logits, info, **more)
