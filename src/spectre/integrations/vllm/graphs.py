"""The CUDA graphs for steps with a prompt.

Such a step has graphs for its pieces, up to some size. Past that, the host launches every kernel.
"""

from functools import cache, wraps
from typing import Any

from vllm.config.compilation import decode_cudagraph_capture_max_tokens

from spectre.integrations.vllm import WORKER

# vLLM's largest graph by default, in tokens, and the sizes that the plugin adds. Drafts would
# otherwise push a step with one usual prompt past it.
STOCK_LARGEST, LARGER_SIZES = 512, range(544, 1025, 32)
_CHOSEN_BY_THE_USER = (
    *("cudagraph_capture_sizes", "max_cudagraph_capture_size"),
    *("prefill_cudagraph_capture_token_sizes", "max_prefill_cudagraph_capture_tokens"),
)


@cache
def leave_room_for_drafts() -> None:
    """vLLM gives a speculative method no say in these sizes, so this wraps where it sets them."""
    from vllm.config import VllmConfig

    set_stock_sizes = VllmConfig._set_cudagraph_sizes

    @wraps(set_stock_sizes)
    def set_sizes(config: Any) -> None:
        compilation = config.compilation_config
        by_default = all(getattr(compilation, name) is None for name in _CHOSEN_BY_THE_USER)
        set_stock_sizes(config)
        if by_default and config.parallel_config.worker_cls == WORKER:
            _add_larger_sizes(compilation, config.scheduler_config.max_num_batched_tokens)

    VllmConfig._set_cudagraph_sizes = set_sizes


def _add_larger_sizes(compilation: Any, most_tokens: int) -> None:
    larger = [size for size in LARGER_SIZES if size <= most_tokens]
    at_the_ceiling = compilation.max_cudagraph_capture_size == STOCK_LARGEST
    if not (larger and at_the_ceiling and compilation.cudagraph_mode.has_piecewise_cudagraphs()):
        return
    # Full graphs keep their budget, because each size is captured again for every depth.
    budget = decode_cudagraph_capture_max_tokens(compilation)
    compilation.max_decode_cudagraph_capture_tokens = budget
    compilation.prefill_cudagraph_capture_token_sizes += larger
    compilation.cudagraph_capture_sizes += larger
    compilation.max_prefill_cudagraph_capture_tokens = larger[-1]
    compilation.max_cudagraph_capture_size = larger[-1]


def largest_graph(config: Any) -> int:
    """In tokens, for a step that holds a prompt. 0 if there are no graphs."""
    return int(config.compilation_config.max_cudagraph_capture_size or 0)
