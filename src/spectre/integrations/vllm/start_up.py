"""Times steps of each size as a worker starts.

Stock vLLM runs a head at a good depth from its first request. With these times the plugin can too,
where it would otherwise have to try each depth on the requests of each new size of batch.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch

from spectre.integrations.vllm.graphs import largest_graph
from spectre.speculation.policy.cost import UNMEASURED_SIZES

REPEATS = 3  # of which the quickest counts, since the first may compile a kernel


def sizes_to_time(config: Any) -> list[int]:
    """They reach past the largest graph, because a step that has none can be far slower."""
    edge = largest_graph(config)
    most = min(2 * edge, config.scheduler_config.max_num_batched_tokens)
    return sorted(size for size in {*UNMEASURED_SIZES, edge, edge + 1} if 0 < size <= most)


@torch.inference_mode()
def time_steps(runner: Any, sizes: Sequence[int], head_depths: Sequence[int]) -> dict[int, float]:
    """The seconds of the target's forward pass, by its tokens. Every rank must run this.

    The head drafts to each of its depths meanwhile, so that no request waits for it to compile.
    """
    depths = itertools.cycle(filter(None, head_depths))
    propose, prepare_attention = runner.speculator.propose, runner.prepare_dummy_attn

    def propose_in_turn(**named: Any) -> Any:
        return propose(**named, num_speculative_tokens=next(depths))

    def prepare_as_if_real(batch: Any, *args: Any) -> Any:
        batch.is_padding.fill_(False)  # or no expert would run
        return prepare_attention(batch, *args)

    with (
        mock.patch.object(runner.speculator, "propose", propose_in_turn),
        mock.patch.object(runner, "prepare_dummy_attn", prepare_as_if_real),
        runner.step_timing.collect() as samples,
    ):
        for size in [*sizes] * REPEATS:
            runner._dummy_run(size, skip_eplb=True, randomize_inputs=True)

    # A dummy step may have a shape with no full graph, where a real one is padded to have one.
    largest_full = max((s.num_target_tokens for s in samples if s.full_cudagraph), default=0)
    seconds: dict[int, float] = {}
    for sample in samples:
        if (size := sample.num_target_tokens) > largest_full or sample.full_cudagraph:
            seconds[size] = min(seconds.get(size, math.inf), sample.forward_ms / 1000)
    return seconds
