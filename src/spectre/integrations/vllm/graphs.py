"""The numbers of drafts that get full CUDA graphs.

vLLM replays a full graph only if every request of a step has the same number of tokens. So the
workers capture graphs for a few depths, and the scheduler pads each step to one of them.
"""

from typing import Any

from vllm.config.compilation import decode_cudagraph_capture_max_tokens

# Each depth adds some twenty graphs to start-up, so they are close only where one draft matters.
DEPTHS = (1, 2, 3, 4, 5, 7, 11)
# Past this depth, drafts pay only in steps that are small, so those get no larger graphs.
DEEP, MOST_TOKENS_IF_DEEP = 4, 256


def largest_graph(config: Any) -> int:
    """In tokens, for a step that holds a prompt. 0 if there are no graphs."""
    return int(config.compilation_config.max_cudagraph_capture_size or 0)


def captured_depths(config: Any) -> dict[int, int]:
    """Each depth, with the most requests that its graphs hold. Empty without full graphs."""
    compilation, declared = config.compilation_config, config.num_speculative_tokens
    mode = compilation.cudagraph_mode
    if not (mode.has_full_cudagraphs() and mode.separate_routine()):
        return {}
    most_tokens = decode_cudagraph_capture_max_tokens(compilation)
    most_requests = compilation.max_decode_cudagraph_capture_requests
    depths = {}
    for depth in (*(each for each in DEPTHS if each < declared), declared):
        small = DEEP < depth < declared or depth > DEPTHS[-1]
        tokens = min(most_tokens, MOST_TOKENS_IF_DEEP) if small else most_tokens
        if requests := min(tokens // (depth + 1), most_requests):
            depths[depth] = requests
    return depths
