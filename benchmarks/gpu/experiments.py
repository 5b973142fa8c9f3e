"""The experiments that `benchmarks.gpu.decode` can run. Each is compared with plain decoding."""

from dataclasses import dataclass
from typing import Any

from benchmarks.rigs.steady import Workload
from benchmarks.rigs.synthetic import with_agreement
from benchmarks.rigs.traces import MAIN, OTHERS, load_trace
from spectre.planner.trace import Trace


@dataclass(frozen=True)
class Case:
    policy: str = "auto"
    depth: int | None = None
    drafter: str = "emulated"  # or "private", on the target's GPU; or "dead"
    round_trip_ms: float = 0
    trace: str = MAIN
    agreement: float | None = None  # every position agrees by this chance, in place of the trace
    keep: float | None = None  # --draft-context-keep

    def __str__(self) -> str:
        changed = (
            f"{k}={v}" for k, v in vars(self).items() if v != getattr(Case, k) and k != "policy"
        )
        return " ".join([self.policy, *changed])

    @property
    def drafts(self) -> bool:
        return self.policy != "off" and self.drafter != "dead"

    def agreement_trace(self) -> Trace:
        # The target follows a ring of one length, so another trace is repeated to fill it.
        trace = load_trace(self.trace, len(load_trace(MAIN)))
        return trace if self.agreement is None else with_agreement(trace, self.agreement)

    def tokens(self, work: Workload) -> int:
        """How many to measure. Fewer will do where the place in the trace does not matter."""
        if work.long:  # each run is to have as many prefills
            return work.tokens
        if not self.drafts:
            return max(work.tokens // (4 if work.batch < 256 else 2), 100)
        if self.agreement == 0:
            return 288 if work.batch == 1 else work.tokens * 3 // 4
        return work.tokens

    @property
    def settings(self) -> dict[str, Any]:
        keep = str(self.keep or "auto")
        return {
            "policy": self.policy,
            "num_speculative_tokens": self.depth,
            "draft_context_keep": keep,
        }


PLAIN, AUTO = Case("off"), Case()
# By batch, the fastest fixed policy and depth on the main trace, as simulated.
BEST_FIXED = {1: ("hybrid", 8), 32: ("parallel", 5), 64: ("parallel", 3), 128: ("parallel", 1)}

EXPERIMENTS: dict[str, list[tuple[Workload, list[Case]]]] = {
    "headline": [(Workload(batch), [AUTO]) for batch in BEST_FIXED],
    "policies": [(Workload(batch), [AUTO, Case(*best)]) for batch, best in BEST_FIXED.items()],
    "traces": [(Workload(batch), [Case(trace=name) for name in OTHERS]) for batch in (1, 32)],
    "links": [(Workload(batch), [Case(round_trip_ms=ms) for ms in (20, 50)]) for batch in (1, 32)],
    "useless": [(Workload(batch), [Case(agreement=0), Case(drafter="dead")]) for batch in (1, 32)],
    "private": [(Workload(batch), [Case(drafter="private")]) for batch in (1, 32, 64)],
    "loads": [(Workload(256), [AUTO]), (Workload(16, 8000), [AUTO])],
    "compression": [(Workload(16, 8000), [Case(keep=keep) for keep in (1, 0.1, 2048, 4096, None)])],
}
