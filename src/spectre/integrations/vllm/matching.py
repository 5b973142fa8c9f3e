"""Verifies drafts by drawing each token just as a plain step would, and comparing.

vLLM's rejection sampler keeps the distribution too. But it draws other random numbers than a plain
step does, so a seed would not fix the text, and no drafter could share the noise. It also takes the
host more launches.
"""

from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from spectre.integrations.vllm import choosing


class MatchingSampler(RejectionSampler):
    def _verify(
        self,
        logits: Tensor,
        draft_logits: Any,
        draft_sampled: Tensor,
        pos: Tensor,
        cu_num_logits: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: Any,
        expanded_idx_mapping: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: Any,
    ) -> Any:
        """Each row of the logits follows that row's token of `draft_sampled`."""
        sampler = self.sampler
        step = expanded_idx_mapping, idx_mapping, idx_mapping_np, pos, draft_sampled
        arguments = logits, *step, expanded_local_pos, seq_lens_upper_bound_np
        if sampler.sampling_states.temperature.np[idx_mapping_np].any():
            drawn, logits = sampler.sample(*arguments, return_logprobs=True)
        else:
            logits = sampler.apply_sampling_params(*arguments)
            drawn = logits.argmax(dim=1)
        width = 1 + self.num_speculative_steps
        return logits, *choosing.accept(drawn, draft_sampled, cu_num_logits, width)
