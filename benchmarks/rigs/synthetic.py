"""Random weights in real models' shapes, with a real pair's agreement built into them.

The target's head maps token i of a `Trace` to i+1, and the drafter's to its four candidates. The
engine is unmodified: it does all of its work, and meets real agreement.
"""

import copy
import re
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerFast

from benchmarks.rigs.fp8 import in_blocks
from benchmarks.rigs.shapes import config_of
from spectre.models.checkpoint import Checkpoint
from spectre.planner.trace import Trace
from spectre.speculation.drafter.outcomes import CANDIDATES

# The layers add so little that the residual stream still holds the embedding after the last.
_UPDATE_SIZE = 0.01
_WRITES_UPDATE = re.compile(r"(o_proj|out_proj|down_proj)(\.weight)?$")
# Gemma norms each update before it adds it, so there it is the norm that makes it small.
_NORMS_UPDATE = re.compile(r"post_(attention|feedforward)_layernorm")
_IN_FP8 = re.compile(r"(proj|qkv|_z)\.weight$")


def with_agreement(trace: Trace, agreement: float) -> Trace:
    """A ring of the same length, in which each position agrees by the same chance."""
    rng = np.random.default_rng(0)
    misses = rng.choice(trace.rank[trace.rank > 0], len(trace))
    rank = np.where(rng.random(len(trace)) < agreement, 0, misses if agreement else 99)
    return Trace(rank, np.full(len(trace), agreement) if agreement else trace.confidence)


def synthetic(shape: str, trace: Trace, *, drafter: bool = False, **changes: object) -> Checkpoint:
    if shape.startswith("tiny"):
        changes["vocab_size"] = trace.vocab_size
    config = config_of(shape, **changes)
    words = models.WordLevel({f"t{index}": index for index in range(len(trace))}, "t0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
    tensors = partial(_tensors, config, trace, drafter)
    return Checkpoint(shape, config, tokenizer, frozenset(), tensors)


def _tensors(config: PreTrainedConfig, trace: Trace, drafter: bool) -> Iterator[tuple[str, Tensor]]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(int(drafter))
    # These come from the host, as a real checkpoint does. Their work in float32 would leave holes
    # of gigabytes among the weights.
    ends = [(name, each.bfloat16().cpu()) for name, each in _ends(config, trace, drafter, device)]
    torch.cuda.empty_cache()
    yield from ends
    fp8 = hasattr(config, "quantization_config")
    with torch.device("meta"):
        names = AutoModelForCausalLM.from_config(copy.deepcopy(config)).state_dict()
    for name, blank in names.items():
        if name in ("model.embed_tokens.weight", "lm_head.weight"):
            continue
        for part, tensor in _apart(name, values_of(config, name, blank.shape, device)):
            if fp8 and _IN_FP8.search(part):
                tensor, scales = in_blocks(tensor)
                yield f"{part}_scale_inv", scales
            yield part, tensor
        torch.cuda.empty_cache()  # or a weight might take a part of this memory, and leave a hole


def values_of(config: PreTrainedConfig, name: str, shape: torch.Size, device: str) -> Tensor:
    tensor = torch.empty(shape, device=device, dtype=torch.bfloat16)
    if len(shape) > 1:
        scale = _UPDATE_SIZE / config.hidden_size**0.5 if _WRITES_UPDATE.search(name) else 1
        return tensor.normal_(0, scale / shape[-1] ** 0.5)
    if name.endswith("A_log"):
        return tensor.uniform_(-4, 1)
    family = config.model_type
    gain = _UPDATE_SIZE if family.startswith("gemma") and _NORMS_UPDATE.search(name) else 1
    from_one = family.startswith(("qwen3_5", "gemma3")) and ".linear_attn." not in name
    return tensor.fill_(gain - from_one)


def _apart(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """transformers holds a layer's experts together, and checkpoints mostly do not."""
    layer, together, kind = name.partition(".experts.")
    if not together:
        yield name, tensor
        return
    parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
    for index, expert in enumerate(tensor):
        for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
            yield f"{layer}.experts.{index}.{part}.weight", matrix


def _ends(
    config: PreTrainedConfig, trace: Trace, drafter: bool, device: str
) -> Iterator[tuple[str, Tensor]]:
    hidden, vocab, ring = config.hidden_size, config.vocab_size, len(trace)
    # These hold the agreement, which arithmetic in vLLM's default type would blur.
    embedding = F.normalize(torch.randn(vocab, hidden, device=device, dtype=torch.float32))
    head = F.normalize(torch.randn_like(embedding))
    before = embedding[:ring].roll(1, 0)
    if drafter:
        # A spare id is close to the token that it displaces, so a miss leaves no less confidence.
        spares = embedding[ring : trace.vocab_size]
        spares[:] = F.normalize(embedding[:ring].repeat_interleave(CANDIDATES, 0) + 0.05 * spares)
        ids, chances = (torch.from_numpy(array).to(device) for array in trace.candidates())
        # All other ids have logits near 0, and share the probability that is left.
        logits = (vocab * chances / (1 - chances.sum(1, keepdim=True))).log().float()
        head[ids] = logits[:, :, None] * before[:, None]
    else:
        head[:ring] = 20 * before
    yield "model.embed_tokens.weight", embedding
    yield "lm_head.weight", head.div_(hidden**0.5)
