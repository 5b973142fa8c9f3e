"""Prints the graphs that vLLM would capture for the model in a folder, in a few set-ups, as JSON.

vLLM turns graphs off on a CPU, so each set-up turns them on again and has vLLM size them anew.
"""

import json
import sys
from unittest.mock import MagicMock

from vllm import EngineArgs
from vllm.config import CompilationConfig, CUDAGraphMode

from spectre.integrations.head import HeadShape
from spectre.integrations.vllm import METHOD, SCHEDULER
from spectre.integrations.vllm.depths import captured_depths
from spectre.integrations.vllm.graphs import largest_graph
from spectre.integrations.vllm.heads import adapted

PLUGIN = {"method": METHOD, "speculator_options": {"lookup": True}}


def replayed(config):
    """The graph that each of a few steps gets, where attention allows full graphs of any shape."""
    from vllm.v1.worker.gpu import cudagraph_utils

    from spectre.integrations.vllm.runner import FullGraphs

    cudagraph_utils.get_pp_group = cudagraph_utils.current_platform = MagicMock()
    manager = FullGraphs(config, "cpu", CUDAGraphMode.FULL_AND_PIECEWISE, {1: 256, 3: 128})
    [captured], manager._graphs_captured = manager._capture_descs.values(), True
    assert len(set(captured)) == len(captured)
    steps = {"plain": (32, 32, 1), "padded": (32, 96, 3), "prompt": (33, 600, None)}
    found = {name: manager.dispatch(*step, 0) for name, step in steps.items()}
    assert all(each in captured and each.cg_mode is CUDAGraphMode.FULL for each in found.values())
    return {name: (each.num_tokens, each.uniform_token_count) for name, each in found.items()}


def graphs(*, plugin, requests=256, **chosen):
    arguments = {"scheduler_cls": SCHEDULER, "speculative_config": dict(PLUGIN)} if plugin else {}
    config = EngineArgs(
        sys.argv[1], max_num_seqs=requests, max_num_batched_tokens=2048, **arguments
    ).create_engine_config()
    mode = CUDAGraphMode.FULL_AND_PIECEWISE
    config.compilation_config = compilation = CompilationConfig(cudagraph_mode=mode, **chosen)
    config.model_config.enforce_eager = False
    config._set_cudagraph_sizes()
    sizes = list(compilation.prefill_cudagraph_capture_token_sizes)
    if plugin:
        adapted(MagicMock(), HeadShape([0, 3]), config, "cpu")
    config._set_cudagraph_sizes()  # as it does for the copy of its configuration that a head gets
    assert compilation.prefill_cudagraph_capture_token_sizes == sizes
    depths = captured_depths(config) if plugin else {}
    full = max((most * (1 + depth) for depth, most in depths.items()), default=0)
    found = {"with_prompts": sizes, "largest": largest_graph(config), "largest_full": full}
    return found | (replayed(config) if found["largest"] > 512 else {})


if __name__ == "__main__":
    set_ups = {
        "plugin": graphs(plugin=True),
        "stock": graphs(plugin=False),
        "chosen": graphs(plugin=True, max_prefill_cudagraph_capture_tokens=512),
        "small": graphs(plugin=True, requests=8),
    }
    print(json.dumps(set_ups))
