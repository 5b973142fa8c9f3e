"""Chooses the device, the dtype, and how much KV memory there is to divide."""

import logging
import os
from bisect import bisect_right

import torch

from spectre.engine.device.interface import Capacity
from spectre.engine.device.states import TARGET_RING
from spectre.errors import SetupError
from spectre.kernels.cpu.ops import compiled_ops
from spectre.kernels.devices import find_device
from spectre.kernels.layout import BRANCHING_RING, PAGE, TAIL, pages_for
from spectre.kernels.reference.ops import cpu_has_bfloat16
from spectre.models.checkpoint import Checkpoint
from spectre.models.decoder import Model, dimensions_of
from spectre.protocol.messages import MAX_DEPTH
from spectre.settings import Settings
from spectre.speculation.arrays import MAX_DRAFTS

log = logging.getLogger(__name__)

GIB = 1 << 30
STEP_TOKENS = {"cuda": 2048, "cpu": 512}
# Only sampled tokens need logits, and prompts have few. Drafts past this many in a step never pay.
STEP_SAMPLES = 2048
# With a large vocabulary a step has fewer, or their logits would take gigabytes from the KV cache.
STEP_LOGITS, LEAST_STEP_SAMPLES = 1 << 28, 512
# Recurrent states may take this share of the cache's memory, and KV has the rest.
STATE_SHARE = 0.5
SNAPSHOT_LANES = 64  # beside those of running sequences, if there is room


def choose_device(name: str) -> torch.device:
    device = find_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def choose_dtype(name: str, checkpoint: Checkpoint, device: torch.device) -> torch.dtype:
    if name != "auto":
        chosen: torch.dtype = getattr(torch, name)
        return chosen
    stored = checkpoint.config.dtype
    if device.type == "cpu":
        fits = stored is torch.bfloat16 and (
            cpu_has_bfloat16() or compiled_ops(dimensions_of(checkpoint.config))
        )
        return torch.bfloat16 if fits else torch.float32
    return torch.float16 if stored is torch.float16 else torch.bfloat16


def _step_bytes(model: Model, tokens: int, samples: int, lanes: int, window: int) -> int:
    """A generous bound on what a step, the graphs and the tables take beside weights and KV."""
    size = model.size
    mixers = [heads.inputs + heads.queries * heads.width for heads in size.heads]
    mixers += [2 * heads.convolved + 3 * heads.outputs for heads in model.needs.states]
    # Each expert's output is as wide as the model.
    widest = 3 * size.inner + max(mixers) + (3 + size.experts) * size.hidden
    # In a graph, outside one, again in float32 for a bias, and a grammar's mask.
    logits = 9 * size.vocab
    if head := model.draft_head:  # what it reads of each token, and its own logits
        widest += (len(head.layers) + 4) * size.hidden
        logits += 2 * size.vocab
    tables = 13 * lanes * window  # tokens and pages, and the penalties' tokens as they are regrown
    tables += 4 * window * sum(rotated for *_, rotated in model.needs.rotaries)
    return tokens * 2 * widest * model.dtype.itemsize + samples * logits + tables + GIB // 2


def _free_memory(settings: Settings, device: torch.device, needed: int) -> int:
    if device.type == "cpu":
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return min(total // 4, 4 * GIB)
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * settings.gpu_memory_utilization) - torch.cuda.memory_reserved(device)
    return min(free, allowed) - needed


def _ring(model: Model, *, lends: bool) -> int:
    if not model.needs.states:
        return 0
    return BRANCHING_RING if lends else TARGET_RING


def plan_capacity(settings: Settings, model: Model, drafter: Model | None) -> Capacity:
    """The target's capacity. A draft model gets the same number of pages."""
    longest = model.size.window
    if (window := settings.max_model_len or longest) > longest:
        raise SetupError(f"--max-model-len {window} is past the window of the model, {longest}")
    lanes = settings.max_num_seqs + (settings.lend_max_sessions if settings.lend else 0)
    tokens = settings.max_num_batched_tokens or STEP_TOKENS[model.device.type]
    tokens = max(tokens, settings.max_num_seqs)  # or the last requests would never decode
    models = [model, drafter] if drafter else [model]
    affordable = max(STEP_LOGITS // model.size.vocab - settings.max_num_seqs, LEAST_STEP_SAMPLES)
    samples = min(tokens, max(min(STEP_SAMPLES, affordable), lanes))
    # Each prompt that ends in a step adds one sample to those of the decodes and the drafts.
    with_prompts = min(samples + settings.max_num_seqs, tokens)
    needed = sum(_step_bytes(each, tokens, with_prompts, lanes, window) for each in models)
    memory = settings.kv_cache_memory_bytes or _free_memory(settings, model.device, needed)
    recent = _ring(model, lends=bool(settings.lend))
    lane_bytes = model.state_bytes(recent)
    if drafter:
        lane_bytes += drafter.state_bytes(_ring(drafter, lends=True))
    if lane_bytes:
        wanted = lanes + SNAPSHOT_LANES * settings.enable_prefix_caching
        if (fitting := min(wanted, int(memory * STATE_SHARE) // lane_bytes)) < 1:
            raise SetupError(
                f"A request's recurrent state takes {lane_bytes} bytes, which is more than half of "
                "the cache. Raise --gpu-memory-utilization or --kv-cache-memory-bytes"
            )
        if fitting < lanes:
            log.warning("There is memory for the recurrent state of only %d sequences", fitting)
        lanes, memory = fitting, memory - fitting * lane_bytes
    layout = model.cache_layout(window)
    page_bytes = layout.page_bytes + (drafter.cache_layout().page_bytes if drafter else 0)
    # Twice what the lanes can hold leaves the prefix cache something to keep.
    pages = min(memory // page_bytes, layout.groups * (2 * lanes * pages_for(window) + 64))
    capacity = Capacity(
        window, pages, lanes, tokens, samples, recent, _tree_depth(settings, model),
        layout.groups, layout.kept,
    )  # fmt: skip
    if (fits := _longest_that_fits(capacity)) < window:
        if settings.max_model_len or fits < PAGE:
            raise SetupError(
                f"The KV cache holds {fits} tokens, and one request may need {window}. Lower "
                "--max-model-len, or raise --gpu-memory-utilization or --kv-cache-memory-bytes"
            )
        log.warning("The KV cache holds only %d tokens, so that is the window", fits)
        return capacity._replace(window=fits)
    return capacity


def _longest_that_fits(capacity: Capacity) -> int:
    """A lone sequence may hold a window from the prefix cache, beside its own and its drafts."""
    ahead = capacity.kept + capacity.step_tokens + TAIL
    lengths = range(PAGE, capacity.pages * PAGE, PAGE)
    fitting = bisect_right(
        lengths, capacity.pages - 1, key=lambda length: capacity.pages_to_hold(length, ahead)
    )
    return fitting * PAGE


def _tree_depth(settings: Settings, model: Model) -> int:
    # A lender's steps have sessions' rows too, and a step with trees has nothing else.
    if not settings.trees or settings.lend or not (settings.borrows or model.draft_head):
        return 0
    if model.needs.states and model.ops.same_bits and model.device.type == "cuda":
        return 0  # `scan_by_token` takes only chains
    # Attention tells by its slot whether a key is in the window, so all of a path has to be.
    windows = [heads.sliding_window - 1 for heads in model.size.heads if heads.sliding_window]
    return min([MAX_DRAFTS, *windows])


def private_capacity(settings: Settings, target: Capacity, drafter: Model) -> Capacity:
    window = min(drafter.size.window, target.window + 2 * MAX_DEPTH + 2)
    recent = _ring(drafter, lends=True)
    lanes = target.lanes if recent else min(target.lanes, settings.max_num_seqs)
    return target._replace(window=window, lanes=lanes, recent=recent, tree_depth=0, groups=1)
