"""The loads of `benchmarks.gpu.race`. A server takes one after another, without starting again."""

import re
from typing import NamedTuple

_WITH_A_HEAD = "-(dflash|eagle3|mtp)"


class Load(NamedTuple):
    description: str
    servers: str = ""  # a pattern that finds the names of those that take it
    batches: tuple[int, ...] = (1, 32, 64)
    context: int = 512  # its mean, in a batch of several
    drafter: bool = False  # whether an emulated drafter is up, which stands for a second GPU
    head_acceptance: float | None = None  # a lower acceptance rate than the trace's
    edits: bool = False
    trees: bool = True
    agents: bool = False  # then `context` is where a session ends
    decoding: bool = False  # whether the clock starts only once every request has a token

    @property
    def caches(self) -> bool:
        """Whether it needs the servers' prefix caches on."""
        return self.agents or self.decoding

    def is_for(self, server: str) -> bool:
        return bool(re.search(self.servers, server))


LOADS = {
    "chat": Load("the trace's acceptance rate, with no drafter up"),
    "remote": Load(
        "the same, with an emulated drafter",
        "^(vllm|plugin|plugin-invariant|spectre|spectre-bits-off)$",
        drafter=True,
    ),
    "chains": Load("chat, with no trees", f"^spectre{_WITH_A_HEAD}", (1,), trees=False),
    "edits": Load("the recorded edits", "^(?!vllm$)", (1, 32), context=768, edits=True),
    "faded": Load(
        "heads at an acceptance rate of 0.45, and an emulated drafter",
        _WITH_A_HEAD,
        drafter=True,
        head_acceptance=0.45,
    ),
    "first-8k": Load("a lone request of 8,000 tokens, for its TTFT", "", (1,), 8048),
    "first-32k": Load("the same with 32,000", "", (1,), 32_048),
    "decoding-32k": Load("decoding only, after 32,000 tokens", "", (1, 8), 32_000, decoding=True),
    "documents": Load(
        "8,000 tokens with answers of 1,024, and an emulated drafter", "", (16,), 8000, drafter=True
    ),
    "agents": Load(
        "sessions of several turns, with prefix caching and an emulated drafter",
        batches=(16,),
        context=32_000,
        drafter=True,
        edits=True,
        agents=True,
    ),
    # At this rate three drafts give an acceptance length of 2.25, as in vLLM's test of that head.
    "published": Load("as Qwen3-8B's own EAGLE-3 on chat", "-eagle3", head_acceptance=0.65),
    "useless": Load(
        "heads that are never right", f"^(spectre|plugin){_WITH_A_HEAD}", (1, 32), head_acceptance=0
    ),
}
