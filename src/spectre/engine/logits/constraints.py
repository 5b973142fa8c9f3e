"""What a request asks beyond sampling. It holds at each position, given the drafts before it."""

from typing import NamedTuple

import torch
from llguidance import LLMatcher
from torch import Tensor

from spectre.engine.commands import Submit, ThinkingBudget
from spectre.engine.device.transfer import upload
from spectre.engine.logits.bad_words import BadWords
from spectre.engine.logits.grammars import error_of
from spectre.engine.logits.logprobs import PromptScorer, Scorer
from spectre.engine.logits.penalties import Penalizer
from spectre.engine.sequence import Row
from spectre.errors import GRAMMAR_ERROR

# An opener counts only within so many tokens of the answer's start. Later, it is just text.
_OPENING_TOKENS = 8
_ONLY_BAD_WORDS = f"{GRAMMAR_ERROR}it lets the answer go on only with one of the bad_words"


def adjusts(submit: Submit) -> bool:
    shapes_answer = submit.grammar or submit.min_tokens or submit.thinking_budget
    return bool(submit.logit_bias or submit.penalties or submit.bad_words or shapes_answer)


class _Thought(NamedTuple):
    """How far an answer has got with its thought. It is immutable, so drafts leave no trace."""

    budget: ThinkingBudget
    is_open: bool
    length: int = 0  # of the answer, in tokens
    tail: str = ""  # the end of its text, as far as that may be part of a tag
    forced: int = 0  # how many of the closer's tokens the budget has put there

    @property
    def due(self) -> int | None:
        """The token that must come next, if any."""
        is_spent = self.is_open and self.length >= self.budget.tokens
        return self.budget.closing[self.forced] if is_spent else None

    def after(self, token: int) -> "_Thought":
        budget, forced = self.budget, self.forced + (token == self.due)
        tail = self.tail[-len(budget.closer) :] + budget.pieces.get(token, " ")
        opens = bool(budget.opener) and self.length < _OPENING_TOKENS and budget.opener in tail
        closes = budget.closer in tail or forced == len(budget.closing)
        return _Thought(
            budget, (self.is_open or opens) and not closes, self.length + 1, tail, forced
        )


class Constraint:
    def __init__(
        self, submit: Submit, ends: list[int], penalizer: Penalizer, matcher: LLMatcher | None
    ) -> None:
        """`ends` are the tokens that `min_tokens` holds back."""
        self.adjusts, self.penalties, self.penalizer = adjusts(submit), submit.penalties, penalizer
        self.adds = bool(submit.logit_bias or submit.penalties)  # which 16 bits would round
        self.scorer = None if submit.logprobs is None else Scorer(submit.logprobs)
        self.prompt_scorer = PromptScorer(submit)
        self._bad_words = BadWords(submit.bad_words) if submit.bad_words else None
        self._bias, self._ends, self._matcher = submit.logit_bias, ends, matcher
        self._shortest = len(submit.prompt) + submit.min_tokens
        budget = submit.thinking_budget
        self._thought = _Thought(budget, is_open=not budget.opener) if budget else None
        self._uploaded: tuple[Tensor, Tensor, Tensor] | None = None

    @property
    def concerns_answer(self) -> bool:
        """One that only scores the prompt leaves the rounds of its answer as any other's."""
        return self.adjusts or self.scorer is not None

    @property
    def follows_tokens(self) -> bool:
        """Whether it must be told each token before the next is sampled."""
        return self._matcher is not None or self._thought is not None

    @property
    def error(self) -> str:
        if self._bad_words and self._bad_words.were_written:
            return _ONLY_BAD_WORDS
        return error_of(self._matcher) if self._matcher else ""

    def commit(self, tokens: list[int]) -> None:
        for token in tokens:
            # A finished grammar allows only EOS, but counts it as an error.
            if self._matcher and not self._matcher.is_stopped():
                self._matcher.consume_token(token)
            if self._thought:
                self._thought = self._thought.after(token)
            if self._bad_words:
                self._bad_words.commit(token)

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
        if self._thought:
            self._close_thought(self._thought, logits[first:], row.drafts or [])

    def _close_thought(self, thought: _Thought, logits: Tensor, drafts: list[int]) -> None:
        for at in range(len(drafts) + 1):
            thought = thought.after(drafts[at - 1]) if at else thought
            # A grammar allows no closer in the middle of a character, so there it comes later.
            if (due := thought.due) is not None and self._allowed([*drafts[:at], due]) > at:
                logits[at] = -torch.inf
                logits[at, due : due + 1] = 0

    def _allowed(self, drafts: list[int]) -> int:
        """How many of them come before the first that the grammar forbids."""
        return self._matcher.validate_tokens(drafts) if self._matcher and drafts else len(drafts)

    def masks(self, drafts: list[int], vocab_size: int) -> list[bytes]:
        """For each of a row's samples, a bit for each token that is allowed there."""
        size = -(-vocab_size // 8)
        masks = [mask[:size] for mask in self._grammar_masks(drafts)]
        if self._bad_words is None:
            return masks
        masks = masks or [b"\xff" * size] * (1 + len(drafts))
        return [self._bad_words.narrow(mask, drafts[:at]) for at, mask in enumerate(masks)]

    def _grammar_masks(self, drafts: list[int]) -> list[bytes]:
        if self._matcher is None:
            return []
        # Nothing is committed after a draft that the grammar forbids, so no mask is needed there.
        drafts = drafts[: self._allowed(drafts)]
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
