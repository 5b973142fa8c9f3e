"""Gives vLLM `--load-format synthetic`, which makes the weights that a model's folder is named for.

vLLM imports this in each worker when it is given `--worker-extension-cls` with `Extension`.
"""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from benchmarks.rigs.controls import ORDERS, steerable, wait_for_turn
from benchmarks.rigs.edits import Edits
from benchmarks.rigs.heads import RIG_VARIABLE, head_trace
from benchmarks.rigs.synthetic import synthetic
from benchmarks.rigs.traces import load_trace
from spectre.planner.trace import Trace
from spectre.speculation.arrays import MAX_DRAFTS

RIG = json.loads(os.environ.get(RIG_VARIABLE, "{}"))

# vLLM has done most of its imports by now, and has not touched the GPU.
wait_for_turn()


class Extension:
    pass


@register_model_loader("synthetic")
class Loader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        pass

    def load_weights(self, model: Any, model_config: Any) -> None:
        folder, trace = Path(model_config.model), load_trace()
        if RIG.get("edits"):  # on one GPU, the plugin's scheduler is made next, in this process
            trace = (edits := Edits()).trace
            edits.shown_to_lookups().start()
        if RIG.get("traced_head"):
            draft_from(trace)
        else:
            accept_as_ordered()
        checkpoint = synthetic(folder.name, trace, drafter=folder.parent.name == "drafter")
        model.load_weights(steerable(checkpoint.tensors))


def accept_as_ordered() -> None:
    """The rates of vLLM's synthetic sampler follow the load."""
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler

    make_stock = rejection_sampler.RejectionSampler.__init__

    def make(sampler: Any, *args: Any, **kwargs: Any) -> None:
        def accept_at(rates: list[float]) -> None:
            conditional = rejection_sampler.unconditional_to_conditional_rates(rates)
            sampler.synthetic_conditional_rates.copy_(torch.tensor(conditional))

        make_stock(sampler, *args, **kwargs)
        ORDERS["acceptance_rates"] = accept_at

    rejection_sampler.RejectionSampler.__init__ = make


def draft_from(trace: Trace) -> None:
    """The plugin really compares drafts. So a head does its work, and then gives the trace's."""
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

    load_stock = DraftModelSpeculator.load_model

    def load(head: Any, target: Any) -> None:
        load_stock(head, target)
        vocab, propose_stock = head.vllm_config.model_config.get_vocab_size(), head.propose
        positions = trace.following(np.arange(vocab))[:, None] + np.arange(MAX_DRAFTS)
        after_token = torch.zeros(positions.shape, dtype=torch.long, device=head.device)

        def accept_at(rate: float | None) -> None:
            first_choices = head_trace(trace, rate).candidates()[0][positions % len(trace), 0]
            after_token.copy_(torch.from_numpy(first_choices))

        def propose(*args: Any, **kwargs: Any) -> torch.Tensor:
            drafts = propose_stock(*args, **kwargs)
            if args and kwargs.get("num_speculative_tokens"):  # a dummy run names all arguments
                last_sampled = args[7].view(-1)[args[0].idx_mapping]
                drafts.copy_(after_token[last_sampled, : drafts.shape[1]])
            return drafts

        head.propose, ORDERS["head_acceptance"] = propose, accept_at

    DraftModelSpeculator.load_model = load
