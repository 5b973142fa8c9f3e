"""Random weights in Qwen3's shapes, with a real pair's agreement planted in them.

Token i stands for position i of a recorded trace, joined in a ring. The target's head maps i to
i+1. The drafter's offers four candidates, with i+1 at its recorded rank and spare ids in the
other places. The engine is unmodified: it does all of its work, and meets real agreement.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from tokenizers import Tokenizer, models
from torch import Tensor
from transformers import PreTrainedTokenizerFast, Qwen3Config

from benchmarks.common import read_jsonl
from spectre.checkpoint import Checkpoint

# Layers, hidden size, inner size, query heads. "tiny" is for trying a script on a CPU.
SHAPES = {
    "32B": (64, 5120, 25600, 64),
    "8B": (36, 4096, 12288, 32),
    "0.6B": (28, 1024, 3072, 16),
    "tiny": (1, 256, 64, 8),
}
KV_HEADS, HEAD, VOCAB, CANDIDATES = 8, 128, 151_936, 4
GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Trace:
    rank: NDArray[np.int64]
    confidence: NDArray[np.float64]

    @classmethod
    def read(cls, path: Path) -> "Trace":
        rows = read_jsonl(path)
        return cls(*(np.concatenate([row[key] for row in rows]) for key in ("rank", "confidence")))

    def __len__(self) -> int:
        return len(self.rank)

    def prompt(self, index: int, length: int) -> list[int]:
        """The index-th request's prompt. Any run of indices spreads evenly over the ring."""
        start = int(index * GOLDEN % 1 * len(self))
        return [(start + offset) % len(self) for offset in range(length)]

    def candidates(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The drafter's four ids at each position, and their probabilities.

        The probabilities depend on the recorded confidence alone, so they leak no oracle.
        """
        position, place = np.arange(len(self))[:, None], np.arange(CANDIDATES)
        spare = len(self) + CANDIDATES * position + place
        first = self.confidence.clip(0.02, 0.999)[:, None]
        others = np.minimum(first * 0.8 ** place[1:], (1 - first) * np.array([0.45, 0.2, 0.1]))
        return np.where(self.rank[:, None] == place, position, spare), np.hstack([first, others])


def planted(shape: str, trace: Trace, *, drafter: bool = False) -> Checkpoint:
    layers, hidden, inner, heads = SHAPES[shape]
    config = Qwen3Config(
        vocab_size=VOCAB if shape != "tiny" else len(trace) * (CANDIDATES + 1),
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD,
        max_position_embeddings=16_384,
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
        spares = embedding[ring : ring * (CANDIDATES + 1)]
        spares[:] = F.normalize(embedding[:ring].repeat_interleave(CANDIDATES, 0) + 0.05 * spares)
        ids, chances = (torch.from_numpy(array).to(device) for array in trace.candidates())
        # All other ids have logits near 0, and share the probability that is left.
        logits = (vocab * chances / (1 - chances.sum(1, keepdim=True))).log().float()
        head[ids] = logits[:, :, None] * before[:, None]
    else:
        head[:ring] = 20 * before
    yield "model.embed_tokens.weight", embedding
    yield "lm_head.weight", head / hidden**0.5
