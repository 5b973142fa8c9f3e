"""Gives vLLM `--load-format synthetic`, which makes the weights that a model's folder is named for.

vLLM imports this in each worker when it is given `--worker-extension-cls` with `Extension`.
"""

import itertools
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.utils.torch_utils import set_default_torch_dtype

from benchmarks.rigs.controls import timeable, wait_for_turn
from benchmarks.rigs.synthetic import synthetic
from benchmarks.rigs.traces import load_trace

# vLLM has done most of its imports by now, and has not touched the GPU.
wait_for_turn()


class Extension:
    pass


@register_model_loader("synthetic")
class Loader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        pass

    def load_weights(self, model: Any, model_config: Any) -> None:
        folder = Path(model_config.model)
        checkpoint = synthetic(folder.name, load_trace(), drafter=folder.parent.name == "drafter")
        tensors = timeable(checkpoint.tensors)
        # The embedding and the head hold the agreement, which bfloat16 arithmetic would blur.
        with set_default_torch_dtype(torch.float32):
            ends = list(itertools.islice(tensors, 2))
        model.load_weights(itertools.chain(ends, tensors))
