"""What a worker changes in vLLM's own speculator, so that each step can choose its depth."""

from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode import speculator as heads_in_general
from vllm.v1.worker.gpu.spec_decode.autoregressive import cudagraph_utils
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.dspark import speculator as dspark

from spectre.integrations.head import HeadShape
from spectre.integrations.vllm.depths import is_plain_dflash, query_lengths


def adapted(speculator: Any, shape: HeadShape, config: Any, device: torch.device) -> Any:
    """vLLM captures a head's graphs for the depths in a table by batch size, where any one size
    has one depth. So its two readers of that table are given the plugin's depths instead.
    """
    cudagraph_utils.build_dynamic_sd_schedule_lookup = lambda *_, **__: shape.depths
    # A head that samples keeps a row of logits for each draft that vLLM has room for. That is
    # gigabytes, so it is given rows only for its own drafts.
    heads_in_general.DraftLogitsCache = lambda requests, _, *sizes, **named: DraftLogitsCache(
        requests, shape.depths[-1], *sizes, **named
    )
    if is_plain_dflash(config.speculative_config):
        return AnyBlock(config, device, [depth for depth in shape.depths if depth])

    def lengths(config: Any, longest: int) -> dict[int, int]:
        return query_lengths(config, undrafted=longest - config.num_speculative_tokens)

    # Only during this call, because vLLM also checks each copy of its configuration by that reader.
    with_our_depths = mock.patch.object(VllmConfig, "get_decode_cudagraph_query_lens", lengths)
    speculator.init_cudagraph_manager = with_our_depths(speculator.init_cudagraph_manager)
    return speculator


def share_the_targets_noise() -> None:
    """A head that samples its drafts must draw the target's own noise, for its draws to match."""

    def draw(*args: Any, **named: Any) -> Any:
        # With a cache of logits, which only vLLM's own verifier reads, the seed would be changed.
        named = {name: each for name, each in named.items() if not name.startswith("logits_cache")}
        return gumbel_sample(*args, **named | {"is_drafting": False})

    heads_in_general.gumbel_sample = dspark.gumbel_sample = draw


class AnyBlock(DFlashSpeculator):
    """vLLM's DFlash always drafts its whole block. This one drafts as a shorter one would."""

    num_query_per_req: int
    num_speculative_steps: int
    draft_tokens: torch.Tensor
    query_cudagraph_manager: Any

    def __init__(self, config: Any, device: torch.device, depths: Sequence[int]) -> None:
        super().__init__(config, device)
        self._all_drafts = self.draft_tokens
        self._columns = {
            depth: torch.arange(depth, dtype=torch.int32, device=device).repeat(self.max_num_reqs)
            for depth in sorted(depths, reverse=True)  # smaller graphs reuse the first's memory
        }
        self._use(max(depths))

    def _use(self, depth: int) -> None:
        self.num_query_per_req += depth - self.num_speculative_steps
        self.num_speculative_steps, self.sample_col = depth, self._columns[depth]
        self.draft_tokens = self._all_drafts[:, :depth]
        self.query_cudagraph_manager = getattr(self, f"graphs_{depth}", None)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        for depth in self._columns:
            self._use(depth)
            super().init_cudagraph_manager(cudagraph_mode)
            # After it has measured their memory, vLLM frees the graphs that are attributes.
            setattr(self, f"graphs_{depth}", self.query_cudagraph_manager)

    def capture(self) -> None:
        for depth in self._columns:
            self._use(depth)
            super().capture()

    def propose(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        # vLLM's warm-up asks for all the drafts that it has room for.
        depth = kwargs.get("num_speculative_tokens")
        self._use(depth if depth in self._columns else max(self._columns))
        return self._all_drafts[: len(super().propose(*args, **kwargs))]
