"""What an engine asks of its device in one step, and what it gets back."""

from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectre.engine.sequence import Row
from spectre.kernels.layout import NOT_FINITE
from spectre.speculation.arrays import NO_ROWS, Bools, Ints, Proposal, TokenRows
from spectre.speculation.drafter.outcomes import CANDIDATES
from spectre.speculation.journal import Round


class Decodes(NamedTuple):
    """The requests that are decoding. Their lengths and their last tokens are on the device."""

    lanes: Ints
    lengths: Ints  # the least that they can be, since a round under way may accept drafts
    proposal: Proposal

    @property
    def size(self) -> int:
        """The most tokens that they take in the step."""
        return len(self.lanes) + self.proposal.drafts


NO_DECODES = Decodes(NO_ROWS, NO_ROWS, Proposal.nothing(0))


class Kind(Enum):
    PLAIN = auto()
    # Its `starts` count from each lane's committed length, which only the device may know.
    RELATIVE = auto()
    # It samples after a session's last committed token and after each pending draft. The device
    # then ranks the outcomes of the verification, and stores the first token of `width` branches
    # side by side, just past the row.
    SURVEY = auto()
    # It has the last token of each of those branches, and each sees only its own past. Its `starts`
    # are `step` times `width` past the end of the survey.
    BRANCHES = auto()
    # It has a request's last token, and then the nodes of a tree of drafts.
    TREE = auto()


class Spans(NamedTuple):
    """Rows of one kind, as arrays. Each takes `sizes` of its lane's tokens, from `starts`."""

    lanes: Ints
    starts: Ints
    sizes: Ints
    sampled: Ints  # how many of its last tokens need a sample
    settled: Ints  # how many of its lane's first tokens will never be taken back or run again
    kind: Kind = Kind.PLAIN
    width: int = 1
    step: int = 0
    tokens: NDArray[Any] | None = None  # [row, token], if the device does not have them yet
    ancestors: Ints | None = None  # [row, node], of a tree

    @classmethod
    def of(cls, rows: list[Row]) -> "Spans":
        columns = [(r.sequence.lane, r.start, r.size, r.sampled, r.settled) for r in rows]
        lanes, starts, sizes, sampled, settled = np.array(columns, np.int64).T
        return cls(lanes, starts, sizes, sampled, settled)

    def following(self) -> "Spans":
        """The rows that take these ones' samples as their tokens."""
        starts = self.starts + self.sizes
        if self.kind in (Kind.PLAIN, Kind.RELATIVE):
            return self._replace(starts=starts, sizes=self.sampled, tokens=None)
        sizes = np.full(len(starts), self.width)
        step = 0 if self.kind is Kind.SURVEY else self.step + 1
        return Spans(
            self.lanes, starts, sizes, sizes, self.settled, Kind.BRANCHES, self.width, step
        )


class Step(NamedTuple):
    """One forward pass. Its tokens are in the order of these fields."""

    decodes: Decodes = NO_DECODES
    rows: list[Row] = []  # chunks of prefills. A sequence's first step must have it here
    spans: list[Spans] = []  # rows that draft
    repeats: int = 1  # with only BRANCHES: so many passes, each on the samples of the last
    hooked: bool = False  # whether `Device.resume` will bring hooks


class Sampled(NamedTuple):
    """What one `Spans` of a step gave. A survey gives the first token of each branch."""

    tokens: NDArray[np.int32]  # [row, branch, repeat]
    confidences: NDArray[np.float32]
    passed: NDArray[np.int32] | None = None  # [row, branch]: of a survey's pending drafts


class Result(NamedTuple):
    # For the decodes, and then for each chunk that ends its prompt.
    committed: TokenRows
    finite: Bools  # whether the logits of its last token were
    sampled: list[Sampled]
    seconds: float  # that the device took to verify
    proposing: float = 0.0  # and before that, to propose and select


def read_result(
    step: Step,
    decode_tokens: int,
    verdicts: NDArray[Any] | None,
    samples: list[NDArray[np.int32]],
    forks: list[NDArray[np.int32]],
) -> tuple[TokenRows, Bools, list[Sampled]]:
    """The first fields of a `Result`, from each repeat's samples and each survey's fork."""
    if verdicts is None:
        verdicts = np.zeros((0, 3), np.int32)
    verdicts, at = verdicts[:, : 2 + verdicts[:, 0].max(initial=1)], decode_tokens
    for row in step.rows:
        if row.sampled:
            report, token = samples[0][:2, (at := at + row.sampled) - 1]
            verdicts = np.vstack([verdicts, [1, report] + [token] * (verdicts.shape[1] - 2)])
    sampled, surveys = [], iter(forks)
    for spans in step.spans:
        first, at = at, at + int(spans.sampled.sum())
        if spans.kind is Kind.SURVEY:
            passed, tokens, bits = next(surveys)
            sampled.append(Sampled(tokens[..., None], bits.view(np.float32)[..., None], passed))
        else:
            own = [each[1 : 2 + CANDIDATES : CANDIDATES, first:at] for each in samples]
            both = np.stack(own or [np.zeros((2, 0), np.int32)], axis=2)
            tokens, bits = both.reshape(2, len(spans.lanes), -1, both.shape[2])
            sampled.append(Sampled(tokens, bits.view(np.float32)))
    return TokenRows(verdicts[:, 0], verdicts[:, 2:]), verdicts[:, 1] != NOT_FINITE, sampled


def describe_step(step: Step, record: Round | None = None, decode_tokens: int = 0) -> Round:
    """Fills in the sizes that a step's time depends on."""
    record, decodes = record or Round(), step.decodes
    record.steps, record.rows, record.tokens = step.repeats, len(decodes.lanes), decode_tokens
    if record.rows:
        record.context = int(decodes.lengths.sum()) - record.rows
        record.attended = record.context * record.tokens // record.rows
    for spans in step.spans + ([Spans.of(step.rows)] if step.rows else []):
        record.rows += len(spans.lanes)
        record.tokens += int(spans.sizes.sum())
        record.context += int(spans.starts.sum())
        record.attended += int(spans.sizes @ (spans.starts + spans.sizes // 2))
    record.prefill = sum(row.size - row.sampled for row in step.rows if row.size > row.sampled + 1)
    return record
