"""One of the server's own requests, and how a verdict becomes its output."""

from collections.abc import Hashable
from dataclasses import dataclass

from spectre.engine.commands import Finish, Output, Start, Stats, Submit
from spectre.engine.logits.constraints import Constraint
from spectre.engine.sequence import Sequence

NOT_FINITE_ERROR = (
    "The model's logits are not finite, so no token can be sampled. In float16 that is usually an "
    "overflow: start the server with --dtype bfloat16 or float32"
)


@dataclass(slots=True, eq=False)
class Request:
    submit: Submit
    sequence: Sequence
    limit: int  # prompt and answer together
    constraint: Constraint | None
    ends: frozenset[int]
    start: Start | None = None
    cached: int | None = None  # tokens that the prefix cache had for it, when it was waiting

    @property
    def group(self) -> Hashable:
        return ("alone", self.submit.id) if self.submit.group is None else self.submit.group

    def extend(self, tokens: list[int], drafted: int, origin: int, stats: Stats) -> Output:
        """Appends what a round with so many drafts has committed."""
        sequence, accepted = self.sequence, len(tokens) - 1
        finish: Finish | None = None
        if not self.ends.isdisjoint(tokens):
            end = next(index for index, token in enumerate(tokens) if token in self.ends) + 1
            tokens, accepted, finish = tokens[:end], min(accepted, end), "stop"
        output = Output(self.submit.id, tokens, accepted, finish)
        if sequence.answer_start < len(sequence.tokens):
            stats.request_rounds += 1
        else:
            output.start = self.start
        sequence.tokens += tokens
        sequence.computed = len(sequence.tokens) - 1
        stats.generated_tokens += len(tokens)
        if drafted:
            # Drafts after an accepted EOS were never part of the answer.
            output.drafted = accepted if accepted == len(tokens) else drafted
            output.origin = origin
            stats.count_drafts(origin, output.drafted, accepted)
        if constraint := self.constraint:
            constraint.commit(tokens)
            if error := constraint.error:
                return self.failure(error)
            if constraint.scorer:
                output.scores = constraint.scorer.commit(
                    len(sequence.tokens) - len(tokens) - 1, len(tokens)
                )
            if output.start:
                output.start.scores = constraint.prompt_scorer.scores
        if finish is None and len(sequence.tokens) >= self.limit:
            output.finish = "length"
        return output

    def failure(self, error: str) -> Output:
        return Output(self.submit.id, [], finish="error", error=error)


def priority_of(request: Request) -> int:
    return request.submit.priority
