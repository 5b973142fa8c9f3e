"""Random weights in Qwen3's shapes, with a real pair's agreement planted in them.

The target's head maps token i of a `Trace` to i+1, and the drafter's to its four candidates. The
engine is unmodified: it does all of its work, and meets real agreement.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models
from torch import Tensor
from transformers import PreTrainedTokenizerFast, Qwen3Config

from spectre.models.checkpoint import Checkpoint
from spectre.planner.trace import Trace
from spectre.speculation.drafter.outcomes import CANDIDATES

# Layers, hidden size, inner size, query heads. "tiny" is for trying a script on a CPU.
SHAPES = {
    "32B": (64, 5120, 25600, 64),
    "8B": (36, 4096, 12288, 32),
    "0.6B": (28, 1024, 3072, 16),
    "tiny": (1, 256, 64, 8),
}
KV_HEADS, HEAD, VOCAB = 8, 128, 151_936


def with_agreement(trace: Trace, agreement: float) -> Trace:
    """A ring of the same length, in which each position agrees by the same chance."""
    rng = np.random.default_rng(0)
    misses = rng.choice(trace.rank[trace.rank > 0], len(trace))
    rank = np.where(rng.random(len(trace)) < agreement, 0, misses if agreement else 99)
    return Trace(rank, np.full(len(trace), agreement) if agreement else trace.confidence)


def degraded(trace: Trace, agreement: float) -> Trace:
    """The same ring with more misses, where the drafter was least sure and with less confidence."""
    power = np.arange(1, 40, 0.01)
    agreeing = trace.confidence[trace.rank == 0].clip(0, 0.97)
    kept = (agreeing ** (power[:, None] - 1)).sum(axis=1) / len(trace)
    survives = trace.confidence.clip(0, 0.97) ** (power[np.abs(kept - agreement).argmin()] - 1)
    rng = np.random.default_rng(0)
    misses = rng.choice(trace.rank[trace.rank > 0], len(trace))
    lost = (trace.rank == 0) & (rng.random(len(trace)) > survives)
    return Trace(np.where(lost, misses, trace.rank), trace.confidence * survives)


def planted(shape: str, trace: Trace, *, drafter: bool = False) -> Checkpoint:
    layers, hidden, inner, heads = SHAPES[shape]
    config = Qwen3Config(
        vocab_size=VOCAB if shape != "tiny" else trace.vocab_size,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD,
        max_position_embeddings=40_960,
        tie_word_embeddings=False,
        dtype="bfloat16",
    )
    words = models.WordLevel({f"t{index}": index for index in range(len(trace))}, "t0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
    return Checkpoint(
        shape, config, tokenizer, frozenset(), partial(_tensors, config, trace, drafter)
    )


def _tensors(config: Qwen3Config, trace: Trace, drafter: bool) -> Iterator[tuple[str, Tensor]]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(int(drafter))
    hidden, inner, q = (
        config.hidden_size,
        config.intermediate_size,
        config.num_attention_heads * HEAD,
    )

    def normal(rows: int, columns: int, deviation: float) -> Tensor:
        return torch.empty(rows, columns, device=device, dtype=torch.bfloat16).normal_(0, deviation)

    yield from _ends(config, trace, drafter, device)
    yield "model.norm.weight", torch.ones(hidden)
    for layer in range(config.num_hidden_layers):
        at = f"model.layers.{layer}."
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield f"{at}{name}.weight", torch.ones(hidden)
        for name in ("q_norm", "k_norm"):
            yield f"{at}self_attn.{name}.weight", torch.ones(HEAD)
        for name, rows in (("q", q), ("k", KV_HEADS * HEAD), ("v", KV_HEADS * HEAD)):
            yield f"{at}self_attn.{name}_proj.weight", normal(rows, hidden, hidden**-0.5)
        for name in ("gate", "up"):
            yield f"{at}mlp.{name}_proj.weight", normal(inner, hidden, hidden**-0.5)
        # Small enough that the residual stream still holds the embedding after the last layer.
        for name, columns in (("self_attn.o", q), ("mlp.down", inner)):
            yield (
                f"{at}{name}_proj.weight",
                normal(hidden, columns, 0.01 / (hidden * columns) ** 0.5),
            )


def _ends(
    config: Qwen3Config, trace: Trace, drafter: bool, device: str
) -> Iterator[tuple[str, Tensor]]:
    hidden, vocab, ring = config.hidden_size, config.vocab_size, len(trace)
    embedding = F.normalize(torch.randn(vocab, hidden, device=device))
    head = F.normalize(torch.randn(vocab, hidden, device=device))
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
