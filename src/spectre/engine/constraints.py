"""Logit bias and grammars. They apply at each verified position, given the drafts before it."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from spectre.checkpoint import Checkpoint
from spectre.commands import Submit


class Constraint:
    def __init__(self, bias: dict[int, float], matcher: LLMatcher | None) -> None:
        self._bias = torch.tensor(list(bias), dtype=torch.long), torch.tensor(list(bias.values()))
        self._matcher = matcher

    @property
    def follows_tokens(self) -> bool:
        """Whether the next step must wait until the host has seen the last one's token."""
        return self._matcher is not None

    @property
    def error(self) -> str:
        return self._matcher.get_error().partition("\n<")[0] if self._matcher else ""

    def allowed(self, drafts: list[int]) -> list[int]:
        return drafts[: self._matcher.validate_tokens(drafts)] if self._matcher else drafts

    def commit(self, tokens: list[int]) -> None:
        for token in tokens:
            # A finished grammar allows only end-of-text, but counts it as an error.
            if self._matcher and not self._matcher.is_stopped():
                self._matcher.consume_token(token)

    def apply(self, logits: Tensor, drafts: list[int]) -> None:
        """`logits` has a row for the last committed token, and one for each draft."""
        ids, amounts = (part.to(logits.device, non_blocking=True) for part in self._bias)
        logits[:, ids] += amounts
        if self._matcher is None:
            return
        # On a copy, so that drafts leave no trace in the request's own state.
        matcher = self._matcher.deep_copy() if drafts else self._matcher
        masks = [matcher.compute_logit_bias()]
        for draft in drafts:
            matcher.consume_token(draft)
            masks.append(matcher.compute_logit_bias())
        banned = np.frombuffer(b"".join(masks), np.uint8).reshape(len(masks), -1) == 0
        mask = torch.from_numpy(banned[:, : logits.shape[1]])
        logits.masked_fill_(mask.to(logits.device, non_blocking=True), -torch.inf)


class Compiler:
    """A grammar can take a second to compile, so it is done beside the engine's loop."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._worker = ThreadPoolExecutor(1, "grammar")

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        tokenizer, eos = self._checkpoint.tokenizer, sorted(self._checkpoint.eos)
        size = max(self._checkpoint.config.vocab_size, len(tokenizer))
        return from_tokenizer(tokenizer, size, eos or None)

    def compile(self, submit: Submit) -> Future[Constraint]:
        def build() -> Constraint:
            matcher = LLMatcher(self._tokenizer, submit.grammar or "", log_level=0)
            return Constraint(submit.logit_bias, matcher)

        return self._worker.submit(build)


class StepHooks:
    """Each row is its first place among a step's logits, its constraint and its drafts."""

    def __init__(self, rows: list[tuple[int, Constraint, list[int]]]) -> None:
        self._rows = rows

    def adjust(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        for first, constraint, drafts in self._rows:
            constraint.apply(logits[first : first + len(drafts) + 1], drafts)
        return logits

    def observe(
        self, hidden: Tensor, tokens: Tensor | None, logits_of: Callable[[Tensor], Tensor]
    ) -> None:
        """Constraints need nothing of a step but what the scheduler commits."""
