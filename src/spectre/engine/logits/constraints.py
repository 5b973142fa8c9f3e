"""What a request asks beyond sampling. It holds at each position, given the drafts before it."""

import torch
from llguidance import LLMatcher
from torch import Tensor

from spectre.engine.commands import Submit
from spectre.engine.device.transfer import upload
from spectre.engine.logits.grammars import error_of
from spectre.engine.logits.logprobs import Scorer
from spectre.engine.logits.penalties import Penalizer
from spectre.engine.sequence import Row


def adjusts(submit: Submit) -> bool:
    return bool(submit.logit_bias or submit.grammar or submit.min_tokens or submit.penalties)


class Constraint:
    def __init__(
        self, submit: Submit, ends: list[int], penalizer: Penalizer, matcher: LLMatcher | None
    ) -> None:
        """`ends` are the tokens that `min_tokens` holds back."""
        self.adjusts, self.penalties, self.penalizer = adjusts(submit), submit.penalties, penalizer
        self.adds = bool(submit.logit_bias or submit.penalties)  # which 16 bits would round
        self.scorer = None if submit.logprobs is None else Scorer(submit)
        self._bias, self._ends, self._matcher = submit.logit_bias, ends, matcher
        self._shortest = len(submit.prompt) + submit.min_tokens
        self._uploaded: tuple[Tensor, Tensor, Tensor] | None = None

    @property
    def follows_tokens(self) -> bool:
        """Whether it must be told each token before the next is sampled."""
        return self._matcher is not None

    @property
    def error(self) -> str:
        return error_of(self._matcher) if self._matcher else ""

    def commit(self, tokens: list[int]) -> None:
        for token in tokens:
            # A finished grammar allows only end-of-text, but counts it as an error.
            if self._matcher and not self._matcher.is_stopped():
                self._matcher.consume_token(token)

    def apply(self, logits: Tensor, first: int, row: Row) -> None:
        """From `first`, `logits` has a row for the last committed token and one for each draft."""
        first_position = row.start + row.size - row.sampled + 1
        early = min(self._shortest - first_position, row.sampled)  # samples before `min_tokens`
        if self._bias or early > 0:
            ids, amounts, ends = self._tensors(logits.device)
            if self._bias:
                logits[first : first + row.sampled, ids] += amounts
            if early > 0:
                logits[first : first + early].index_fill_(1, ends, -torch.inf)

    def masks(self, drafts: list[int]) -> list[bytes]:
        """For each of a row's samples, a bit for each token that its grammar allows there."""
        if self._matcher is None:
            return []
        # Nothing is committed after a draft that the grammar forbids, so no mask is needed there.
        drafts = drafts[: self._matcher.validate_tokens(drafts)] if drafts else drafts
        # On a copy, so that drafts leave no trace in the request's own state.
        matcher = self._matcher.deep_copy() if drafts else self._matcher
        masks = [matcher.compute_bitmask()]
        for draft in drafts:
            matcher.consume_token(draft)
            masks.append(matcher.compute_bitmask())
        return masks

    def _tensors(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        if self._uploaded is None:
            amounts = upload(list(self._bias.values()), device, torch.float32)
            self._uploaded = upload(list(self._bias), device), amounts, upload(self._ends, device)
        return self._uploaded
