"""The depths that a step can be verified at, and those that vLLM's head can draft to.

vLLM replays a full CUDA graph only if every request of a step has the same number of tokens. So the
workers capture graphs for a few depths, and the scheduler pads each step to one of them.
"""

from typing import Any

from vllm.config.compilation import decode_cudagraph_capture_max_tokens

from spectre.integrations.head import HeadShape
from spectre.settings import AUTO_DEPTH

# Each depth adds some twenty graphs to start-up, so they are close only where one draft matters.
DEPTHS = (1, 2, 3, 4, 5, 7, 11)
# Past this depth, drafts pay only in steps that are small, so those get no larger graphs.
DEEP, MOST_TOKENS_IF_DEEP = 4, 256
# Among the plugin's options in vLLM's configuration, this one has the most that the head drafts.
HEAD_DEPTH = "head_depth"


def is_recurrent(spec: Any) -> bool:
    """vLLM then keeps a state for each declared draft of each request."""
    return bool(spec.target_model_config.is_hybrid or spec.target_model_config.is_attention_free)


def in_lockstep(spec: Any) -> bool:
    """Whether replicas step together. They must then run their heads to the same depth."""
    replicas = spec.target_parallel_config.data_parallel_size
    return bool(spec.target_model_config.is_moe and replicas > 1)


def is_plain_dflash(spec: Any) -> bool:
    """Its relatives, such as DSpark, are built for one size of block."""
    return str(spec.speculator_config.speculator_class).endswith(".DFlashSpeculator")


def head_depth(spec: Any) -> int:
    """0 if there is no head."""
    return int((spec.speculator_options or {}).get(HEAD_DEPTH, 0))


def head_shape(spec: Any) -> HeadShape | None:
    if not (deepest := head_depth(spec)):
        return None
    shallower = [] if in_lockstep(spec) else [0, *(each for each in DEPTHS if each < deepest)]
    return HeadShape([*shallower, deepest], spec.speculator_config.parallel_drafting)


def captured_depths(config: Any) -> dict[int, int]:
    """Each depth, with the most requests that its graphs hold. Empty without full graphs."""
    compilation, declared = config.compilation_config, config.num_speculative_tokens
    mode = compilation.cudagraph_mode
    if not (mode.has_full_cudagraphs() and mode.separate_routine()):
        return {}
    most_tokens = decode_cudagraph_capture_max_tokens(compilation)
    most_requests = compilation.max_decode_cudagraph_capture_requests
    deepest_head = head_depth(config.speculative_config)
    wanted = {each for each in (*DEPTHS, AUTO_DEPTH) if each < declared}
    wanted |= {deepest_head or declared, declared}
    if deepest_head and in_lockstep(config.speculative_config):
        wanted = {declared}  # replicas have a full graph only if they all choose the same
    depths = {}
    for depth in sorted(wanted):
        small = depth > deepest_head and (DEEP < depth < declared or depth > DEPTHS[-1])
        tokens = min(most_tokens, MOST_TOKENS_IF_DEEP) if small else most_tokens
        if requests := min(tokens // (depth + 1), most_requests):
            depths[depth] = requests
    return depths


def query_lengths(config: Any, undrafted: int = 1) -> dict[int, int]:
    """A request's tokens in a step at each depth, with the most requests of such a step."""
    most_requests = {0: config.scheduler_config.max_num_seqs} | captured_depths(config)
    return {undrafted + depth: requests for depth, requests in most_requests.items()}
