"""Recorded edits, for a synthetic or emulated target to replay.

Such a target follows token i with i+1, so its answers can never repeat a token as a real edit does.
The edits are therefore laid end to end around its ring, and lookups are shown the recorded token at
each place of the ring. They search the real repeats, and a draft is right where it really was.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.rigs.common import read_jsonl
from benchmarks.rigs.traces import FOLDER, MAIN, load_trace
from spectre.speculation.arrays import Ints, TokenRows
from spectre.speculation.proposers.lookups import proposer
from spectre.speculation.proposers.lookups.search import Search
from spectre.speculation.proposers.lookups.texts import Tokens
from spectre.speculation.requests import Hints
from spectre.speculation.selection import Candidates

RECORDED = FOLDER / "1.7b-edits.jsonl"
LONGEST_CHAT_ANSWER = 1024


class Edits:
    def __init__(self) -> None:
        rows = read_jsonl(RECORDED)
        edits = np.concatenate([row["prompt"] + row["answer"] for row in rows])
        # The ring begins with the main trace, in which no token repeats, so it serves chat too.
        chat = edits.max() + 1 + np.arange(len(load_trace()) + LONGEST_CHAT_ANSWER)
        self.recorded = np.concatenate([chat, edits])
        self.trace = load_trace(MAIN, len(self.recorded))
        self.answers = [len(row["answer"]) for row in rows]
        lengths = np.array([len(row["prompt"]) for row in rows]) + self.answers
        self.ends = len(chat) + lengths.cumsum()
        self.starts = self.ends - lengths

    def shown_to_lookups(self) -> Any:
        """Holds for the engines that are made inside it."""
        return mock.patch.object(proposer, "Search", partial(_RecordedSearch, self.recorded))

    def request(self, key: int, share: float) -> tuple[list[int], int]:
        """The prompt and the tokens to ask for, if this share of an edit's answer is to come."""
        number = key % len(self.answers)
        tokens = max(int(self.answers[number] * share), 1)
        return list(range(self.starts[number], self.ends[number] - tokens)), tokens


def showing_edits(tensors: Callable[[], Any]) -> Any:
    """A checkpoint's tensors. The process that loads them is the one that makes the engine."""
    Edits().shown_to_lookups().start()
    return tensors()


class _RecordedSearch(Search):
    def __init__(self, recorded: Ints, requests: int, history_tokens: int) -> None:
        super().__init__(requests, history_tokens)
        self._recorded = recorded
        self._last = np.zeros(requests, np.int64)  # each request's place in the ring

    def add(self, request: int, tokens: Tokens, prompt: int, hints: Hints) -> None:
        self._last[request] = tokens[-1]
        super().add(request, self._recorded[tokens], prompt, hints)

    def append(self, requests: Ints, committed: TokenRows) -> None:
        self._last[requests] += committed.counts
        recorded = self._recorded.take(committed.tokens, mode="wrap")
        super().append(requests, TokenRows(committed.counts, recorded))

    def remember(self, tenant: bytes, tokens: Tokens, prompt: int) -> None:
        super().remember(tenant, self._recorded[tokens], prompt)

    def candidates(self, requests: Ints, most: Ints) -> Candidates | None:
        if not (found := super().candidates(requests, most)):
            return None
        ring = len(self._recorded)
        places = (self._last[requests, None] + 1 + np.arange(found.tokens.shape[1])) % ring
        # The ids past the ring are never the target's choice.
        return found._replace(tokens=np.where(self._recorded[places] == found.tokens, places, ring))
