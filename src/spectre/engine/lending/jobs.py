"""The engine's half of a session, and the rows that take its job from ask to reply.

A job for several outcomes first **surveys** the pending drafts, to see what the drafter would put
in their places. It then **forks**: each step stores one token for each branch, side by side after
the pending drafts, and a mask lets each see only its own past.
"""

import math
from dataclasses import dataclass, field

from spectre.engine.sequence import Row, Sequence, Tree
from spectre.protocol import messages as wire
from spectre.speculation.drafter.lender import Session
from spectre.speculation.drafter.outcomes import Outcome


@dataclass(slots=True, eq=False)
class Draft:
    session: Session
    sequence: Sequence
    committed: int = 0
    trunk: int = 0  # committed and pending tokens
    goal: int = 0  # the sequence's length when its job is done
    surveying: bool = False
    forks: list[Outcome] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)

    @property
    def steps_left(self) -> int:
        sequence = self.sequence
        return (self.goal - len(sequence.tokens) - sequence.unseen) // (len(self.forks) or 1)

    @property
    def least(self) -> float:
        job = self.session.job
        return job.least if job and not job.outcomes else 0.0

    def stop_if_unlikely(self) -> bool:
        """Drops the rest of a repair, and any steps of it that are under way."""
        if stopped := math.prod(self.confidences) < self.least:
            self.sequence.rewind(len(self.sequence.tokens) - 1)
        return stopped

    def next_row(self, budget: int) -> Row | None:
        """None if the part that cannot be split does not fit."""
        sequence, forks = self.sequence, self.forks
        start, behind = sequence.computed, sequence.behind
        sampled = self.trunk - self.committed + 1 if self.surveying else len(forks) or 1
        if behind > budget:
            size = min(budget, behind - sampled)
            return Row(sequence, start, size, 0) if size > 0 else None
        if not forks:
            return Row(sequence, start, behind, sampled)
        visible = [self.committed + fork.accepted for fork in forks]
        tree = Tree(visible, (start - self.trunk) // sampled)
        return Row(sequence, start, sampled, sampled, tree=tree)

    def fork(self, outcomes: list[Outcome], depth: int) -> None:
        self.forks, self.surveying = outcomes, False
        self.sequence.tokens += [outcome.token for outcome in outcomes]
        self.goal = self.trunk + len(outcomes) * (depth + 1)

    def branches(self, depth: int) -> list[wire.Branch]:
        tokens, start, width = self.sequence.tokens, self.committed, len(self.forks)
        if not depth:
            return []
        if not width:
            depth = min(depth, len(self.confidences))
            drafts, confidences = tokens[-depth:], self.confidences[-depth:]
            return [wire.Branch(start, tokens[start:-depth], drafts, confidences)]
        return [
            wire.Branch(
                start,
                [*tokens[start : start + accepted], token],
                tokens[self.trunk + width + index :: width],
                self.confidences[index::width],
            )
            for index, (_, accepted, token) in enumerate(self.forks)
        ]
