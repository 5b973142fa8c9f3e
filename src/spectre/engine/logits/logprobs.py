"""Log-probabilities as the model gives them: before bias, penalties, grammar and temperature."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from spectre.engine.commands import MAX_LOGPROBS, Score, Submit
from spectre.engine.device.transfer import upload
from spectre.engine.sequence import Row

# Rows of logits that are widened together, which bounds the temporaries.
SLICE = 128
# JSON has no infinity, and this is what OpenAI sends instead.
IMPOSSIBLE = -9999.0


class Table(NamedTuple):
    """On the host once its step is done. A row has one token's logprob, then the likeliest's."""

    logprobs: Tensor
    top: Tensor

    def read(self, first: int, count: int, top: int) -> list[Score]:
        logprobs = self.logprobs[first : first + count, : top + 1].tolist()
        tokens = self.top[first : first + count, :top].tolist()
        return [Score(row[0], ids, row[1:]) for row, ids in zip(logprobs, tokens, strict=True)]


def tabulate(logits_of: Callable[[Tensor], Tensor], inputs: Tensor, tokens: Tensor) -> Table:
    """Scores a token for each of the inputs."""
    logprobs, tops = [], []
    for some, theirs in zip(inputs.split(SLICE), tokens.split(SLICE), strict=True):
        every = torch.log_softmax(logits_of(some), dim=1, dtype=torch.float32)
        # Always the most, so that the order of ties does not depend on other requests.
        likeliest, top = every.topk(min(MAX_LOGPROBS, every.shape[1]))
        logprobs.append(torch.cat([every.gather(1, theirs.long()[:, None]), likeliest], dim=1))
        tops.append(top)
    finite = torch.cat(logprobs).nan_to_num_(IMPOSSIBLE, neginf=IMPOSSIBLE)
    return Table(finite.to("cpu", non_blocking=True), torch.cat(tops).to("cpu", non_blocking=True))


class Scorer:
    """One request's scores, from the launch of a step to its commit."""

    def __init__(self, submit: Submit) -> None:
        self._top = submit.logprobs or 0
        self._prompt = submit.prompt if submit.score_prompt else []
        self._prompt_tables: dict[int, Table] = {}  # by the start of the row
        self._answer_tables: dict[int, tuple[Table, int]] = {}  # by the first token sampled after
        self.prompt_scores: list[Score] = []

    @property
    def needs_prompt(self) -> bool:
        """Whether the prompt must be computed, even if it is in the prefix cache."""
        return len(self.prompt_scores) < len(self._prompt) - 1

    def score_prompt(self, row: Row, hidden: Tensor, logits_of: Callable[[Tensor], Tensor]) -> None:
        """`hidden` begins with the row's tokens."""
        if following := self._prompt[row.start + 1 : row.start + row.size + 1]:
            tokens = upload(following, hidden.device)
            self._prompt_tables[row.start] = tabulate(logits_of, hidden[: len(tokens)], tokens)

    def expect(self, row: Row, table: Table, first: int) -> None:
        self._answer_tables[row.start + row.size - row.sampled] = table, first

    def commit_prompt(self, row: Row) -> None:
        if self.needs_prompt and (table := self._prompt_tables.pop(row.start, None)):
            self.prompt_scores[row.start :] = table.read(0, row.size, self._top)

    def commit_answer(self, start: int, count: int) -> list[Score]:
        table, first = self._answer_tables.pop(start)
        return table.read(first, count, self._top)
