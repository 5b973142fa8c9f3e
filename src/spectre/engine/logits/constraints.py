"""What a request asks beyond sampling. It holds at each position, given the drafts before it."""

import numpy as np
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
        self.scorer = None if submit.logprobs is None else Scorer(submit)
        self._bias, self._ends, self._matcher = submit.logit_bias, ends, matcher
        self._shortest = len(submit.prompt) + submit.min_tokens
        self._uploaded: tuple[Tensor, Tensor, Tensor] | None = None

    @property
    def follows_tokens(self) -> bool:
        """Whether the next step must wait until the host has seen the last one's token."""
        return self._matcher is not None

    @property
    def error(self) -> str:
        return error_of(self._matcher) if self._matcher else ""

    def allowed(self, drafts: list[int]) -> list[int]:
        return drafts[: self._matcher.validate_tokens(drafts)] if self._matcher else drafts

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
        if self._matcher:
            _mask(logits[first : first + row.sampled], self._matcher, row.drafts or [])

    def _tensors(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        if self._uploaded is None:
            amounts = upload(list(self._bias.values()), device, torch.float32)
            self._uploaded = upload(list(self._bias), device), amounts, upload(self._ends, device)
        return self._uploaded


def _mask(logits: Tensor, matcher: LLMatcher, drafts: list[int]) -> None:
    # On a copy, so that drafts leave no trace in the request's own state.
    matcher = matcher.deep_copy() if drafts else matcher
    masks = [matcher.compute_logit_bias()]
    for draft in drafts:
        matcher.consume_token(draft)
        masks.append(matcher.compute_logit_bias())
    banned = np.frombuffer(b"".join(masks), np.uint8).reshape(len(masks), -1) == 0
    mask = upload(banned[:, : logits.shape[1]], logits.device, torch.bool)
    logits.masked_fill_(mask, -torch.inf)
