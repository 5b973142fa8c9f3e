"""The experiments that `benchmarks.gpu.decode` can run. Each is compared with plain decoding."""

from dataclasses import dataclass

from benchmarks.rigs.steady import Workload
from benchmarks.rigs.synthetic import with_agreement
from benchmarks.rigs.traces import load_trace
from spectre.planner.trace import Trace


@dataclass(frozen=True)
class Case:
    policy: str = "auto"
    drafter: str = "emulated"  # or "private", on the target's GPU
    agreement: float | None = None  # every position agrees by this chance, in place of the trace

    def __str__(self) -> str:
        changed = (
            f"{k}={v}" for k, v in vars(self).items() if v != getattr(Case, k) and k != "policy"
        )
        return " ".join([self.policy, *changed])

    @property
    def drafts(self) -> bool:
        return self.policy != "off"

    def agreement_trace(self) -> Trace:
        trace = load_trace()
        return trace if self.agreement is None else with_agreement(trace, self.agreement)

    def tokens(self, work: Workload) -> int:
        """How many to measure. Fewer will do where the place in the trace does not matter."""
        if not self.drafts:
            return max(work.tokens // 4, 100)
        if self.agreement == 0:
            return 288 if work.batch == 1 else work.tokens * 3 // 4
        return work.tokens


PLAIN = Case("off")

EXPERIMENTS: dict[str, list[tuple[Workload, list[Case]]]] = {
    "headline": [(Workload(batch), [Case()]) for batch in (1, 32, 64, 128)],
    "useless": [(Workload(batch), [Case(agreement=0)]) for batch in (1, 32)],
    "private": [(Workload(batch), [Case(drafter="private")]) for batch in (1, 32, 64)],
}
