"""Log-probabilities as the model gives them: before bias, penalties, grammar and temperature."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spectre.engine.commands import MAX_LOGPROBS, Score, Submit
from spectre.engine.device.transfer import upload
from spectre.engine.sequence import Row

# Rows of logits that are widened together, which bounds the temporaries.
SLICE = 64
# JSON has no infinity, and this is what OpenAI sends instead.
IMPOSSIBLE = -9999.0


class Table(NamedTuple):
    """On the host once its step is done. A row has one token's logprob, then the likeliest's."""

    logprobs: Tensor
    top: Tensor
    ranks: Tensor | None

    def read(self, first: int, count: int, top: int) -> list[Score]:
        logprobs = self.logprobs[first : first + count, : top + 1].tolist()
        tokens = self.top[first : first + count, :top].tolist()
        ranks = [0] * count if self.ranks is None else self.ranks[first : first + count].tolist()
        rows = zip(logprobs, tokens, ranks, strict=False)
        return [Score(row[0], ids, row[1:], rank) for row, ids, rank in rows]


def _log_softmax(logits: Tensor) -> Tensor:
    """On a GPU the order of a row's additions depends on its alignment, so all rows get one."""
    vocab = logits.shape[1]
    aligned = F.pad(logits, (0, -vocab % 16), value=-torch.inf) if vocab % 16 else logits
    return torch.log_softmax(aligned, dim=1, dtype=torch.float32)[:, :vocab]


def _likeliest(logprobs: Tensor) -> Tensor:
    """Of equal ones the lowest id comes first. `topk` would choose by the number of rows."""
    ids = torch.arange(logprobs.shape[1], device=logprobs.device)
    # No logprob is positive, so their bits with no sign are in the order of unlikeliness.
    keys = logprobs.view(torch.int32).long().bitwise_and_(0x7FFFFFFF).bitwise_left_shift_(32)
    return keys.add_(ids).topk(min(MAX_LOGPROBS, len(ids)), largest=False).indices


def tabulate(
    logits_of: Callable[[Tensor], Tensor], inputs: Tensor, tokens: Tensor, *, ranked: bool = False
) -> Table:
    """Scores a token for each of the inputs."""
    logprobs, tops, ranks = [], [], []
    for some, theirs in zip(inputs.split(SLICE), tokens.split(SLICE), strict=True):
        every = _log_softmax(logits_of(some))
        top = _likeliest(every)
        own, likeliest = every.gather(1, theirs.long()[:, None]), every.gather(1, top)
        logprobs.append(torch.cat([own, likeliest], dim=1))
        tops.append(top)
        if ranked:  # in place, since a sum of booleans would first widen them to 64 bits
            ranks.append(every.ge_(own).sum(dim=1).int())
    finite = torch.cat(logprobs).nan_to_num_(IMPOSSIBLE, neginf=IMPOSSIBLE)
    return Table(
        finite.to("cpu", non_blocking=True),
        torch.cat(tops).to("cpu", non_blocking=True),
        torch.cat(ranks).to("cpu", non_blocking=True) if ranked else None,
    )


class Scorer:
    """The scores of one request's answer, from the launch of a step to its commit."""

    def __init__(self, top: int) -> None:
        self._top = top
        self._tables: dict[int, tuple[Table, int]] = {}  # by the first token sampled after

    def expect(self, row: Row, table: Table, first: int) -> None:
        self._tables[row.start + row.size - row.sampled] = table, first

    def commit(self, start: int, count: int) -> list[Score]:
        table, first = self._tables.pop(start)
        return table.read(first, count, self._top)


class PromptScorer:
    """The same for its prompt, a chunk at a time."""

    def __init__(self, submit: Submit) -> None:
        self._top, self._ranked = submit.prompt_logprobs or 0, submit.rank_prompt
        self._prompt = [] if submit.prompt_logprobs is None else submit.prompt
        self._tables: dict[int, Table] = {}  # by the start of the row
        self.scores: list[Score] = []

    @property
    def unfinished(self) -> bool:
        """While it is, the prompt must be computed even if it is in the prefix cache."""
        return len(self.scores) < len(self._prompt) - 1

    def score(self, row: Row, hidden: Tensor, logits_of: Callable[[Tensor], Tensor]) -> None:
        """`hidden` begins with the row's tokens."""
        if following := self._prompt[row.start + 1 : row.start + row.size + 1]:
            tokens, inputs = upload(following, hidden.device), hidden[: len(following)]
            self._tables[row.start] = tabulate(logits_of, inputs, tokens, ranked=self._ranked)

    def commit(self, row: Row) -> None:
        if self.unfinished and (table := self._tables.pop(row.start, None)):
            self.scores[row.start :] = table.read(0, row.size, self._top)
