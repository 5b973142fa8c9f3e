"""Lending to a target with another tokenizer: its tokens become bytes, and those the drafter's.

A later byte can change how the bytes before it are split. So a session's last few tokens are its
**tail**, which is encoded again for each job, and only the tokens before it are **settled**.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, takewhile
from operator import eq

from spectre.protocol import messages as wire
from spectre.speculation.drafter.branches import Branch
from spectre.speculation.drafter.codec import Codec
from spectre.speculation.drafter.markers import MarkerMap

# The target's tokens that are read at once. They take about a millisecond.
SLICE = 256
# A tail with more bytes than this is cut, to between these numbers of tokens.
TAIL_BYTES, SHORTEST_TAIL, LONGEST_TAIL = 96, 4, 16
# The most tokens that are held back: a space, and three bytes of a character.
MOST_HELD_BACK = 4
# A job's pending drafts may come to this many of the drafter's tokens, within a session's margin.
MOST_PENDING = 2 * wire.MAX_DEPTH - 1
# A session starts as if so many draft steps had each given one of the target's tokens.
PRIOR_STEPS = 8
# A job takes one more step only if it would otherwise fall short by this share of a step.
SHORTFALL = 0.25


class Translator:
    """What all sessions between two tokenizers share."""

    def __init__(self, target: Codec, drafter: Codec) -> None:
        self.target, self.drafter = target, drafter
        self.markers = MarkerMap(target.markers, drafter.markers)
        self._open_ends = frozenset(self._find_open_ends())

    def _find_open_ends(self) -> Iterator[bytes]:
        """White space and parts of characters at which the target splits a drafter's token."""
        known = set(self.target.spellings.values())
        for spelling in set(self.drafter.spellings.values()) - known:
            for cut in _cuts(spelling, known):
                if spelling[:cut].isspace() or _starts_within_character(spelling[cut:]):
                    yield spelling[:cut]

    def held_back(self, spellings: list[bytes]) -> int:
        """How many of a text's last tokens the drafter should write again itself.

        A drafter that has one token for " 7" has never seen a digit after a lone space.
        """
        counts = range(min(MOST_HELD_BACK, len(spellings) - 1), 0, -1)
        return next((n for n in counts if b"".join(spellings[-n:]) in self._open_ends), 0)


class Translation:
    """One session's text, on its way from the target's tokens to the drafter's and back."""

    def __init__(self, translator: Translator) -> None:
        self._translator = translator
        self._target, self._drafter = translator.target, translator.drafter
        self.received = 0  # how many tokens the target has committed
        self._drafts: list[int] = []  # that were pending in its last ask
        self._length = 0  # of the branches that its last ask wants
        self._unread: list[int] = []  # the last first, so that a slice is cheap to take
        self._undecided = b""  # may yet become a marker
        self._in_system = False  # whether the text so far ends in a system message
        self._tail = b""
        self._owed = b""  # committed bytes that the job's tail leaves out
        self._pending: list[int] = []  # the job's, in the drafter's tokens
        self._steps = self._yield = PRIOR_STEPS  # draft steps, and the target's tokens from them

    @property
    def unread(self) -> int:
        return len(self._unread)

    def take(self, tokens: list[int], pending: list[int], length: int) -> None:
        self._drafts, self._length = pending, length
        self.received += len(tokens)
        self._unread[:0] = reversed(tokens)

    def read(self) -> tuple[list[int], int]:
        """Reads a slice. Returns the tokens that it settles, and how many bytes that took."""
        markers = self._translator.markers
        text = self._undecided + self._target.spell(reversed(self._unread[-SLICE:]))
        if self.unread == self.received:
            self._tail, text, self._in_system = markers.open(text)
        del self._unread[-SLICE:]
        decided = markers.decided(text)
        rewritten, self._in_system = markers.rewrite(text[:decided], self._in_system)
        self._tail += rewritten
        self._undecided = text[decided:]
        if (size := len(self._tail)) <= TAIL_BYTES:
            return [], size
        tokens = self._drafter.encode(self._tail)
        tail = _choose_tail(self._drafter.spell_each(tokens[-LONGEST_TAIL:]))
        self._tail = b"".join(tail)
        return tokens[: len(tokens) - len(tail)], size

    def job(self) -> tuple[list[int], list[int], int]:
        """Once all is read: the tail and the pending drafts, and how many draft steps to take."""
        pending = self._target.spell(self._drafts)
        undecided, _ = self._translator.markers.rewrite(self._undecided, self._in_system)
        tokens = self._drafter.encode(self._tail + undecided + pending)
        spellings = self._drafter.spell_each(tokens)
        held = self._translator.held_back(spellings)
        # A token that reaches into the pending drafts counts as pending.
        ends = [0, *accumulate(map(len, spellings))]
        committed_end = max(ends[-1] - len(pending), 0)
        size = min(bisect_right(ends, committed_end) - 1, len(tokens) - held)
        self._owed = b"".join(spellings)[ends[size] : committed_end]
        self._pending = tokens[size : len(tokens) - held]
        if not self._length or len(self._pending) > MOST_PENDING:
            return tokens[:size], [], 0
        steps = math.ceil(self._length * self._steps / self._yield - SHORTFALL) + bool(held)
        return tokens[:size], self._pending, min(max(steps, 1), 1 + wire.MAX_DEPTH)

    def reply(self, drafted: list[Branch]) -> list[Branch]:
        """The job's branches in the target's tokens. Those that guess alike are sent once."""
        found: dict[tuple[int, int], Branch] = {}
        for branch in filter(None, map(self._translate, drafted)):
            found.setdefault((branch.passed, branch.tokens[0]), branch)
        return list(found.values())

    def _translate(self, branch: Branch) -> Branch | None:
        spellings = self._until_the_end(self._pending[: branch.passed] + branch.tokens)
        text = b"".join(spellings)
        if not text.startswith(self._owed):
            return None
        text = text[len(self._owed) :]
        pending, pending_text = self._drafts, self._target.spell(self._drafts)
        if branch.passed == len(self._pending) and text.startswith(pending_text):
            own = pending + self._target.encode(text[len(pending_text) :])
        else:
            own = self._target.encode(text)
        passed = sum(takewhile(bool, map(eq, own, pending)))
        if passed == len(own):
            return None
        if passed == len(pending):
            self._steps += len(spellings) - len(self._pending) - bool(self._owed)
            self._yield += len(own) - passed
        confidences = [1.0] * branch.passed + branch.confidences
        shares = _share_out(confidences, spellings, len(self._owed), self._target.spell_each(own))
        sent = slice(passed, passed + self._length)
        return Branch(passed, own[sent], shares[sent] if branch.confidences else [])

    def _until_the_end(self, tokens: list[int]) -> list[bytes]:
        """Their bytes, up to one that has none or that ends the answer as the target would."""
        spellings = list(takewhile(bool, self._drafter.spell_each(tokens)))
        if (end := self._drafter.markers.end) in spellings:
            spellings[spellings.index(end) :] = [self._target.markers.end]
        return spellings


def _starts_within_character(text: bytes) -> bool:
    return b"\x80" <= text[:1] < b"\xc0"


def _cuts(text: bytes, tokens: set[bytes]) -> Iterator[int]:
    """About where a tokenizer would cut this text: after the longest token that fits, each time."""
    at = 0
    while True:
        at = next((end for end in range(len(text), at, -1) if text[at:end] in tokens), at + 1)
        if at >= len(text):
            return
        yield at


def _choose_tail(spellings: list[bytes]) -> list[bytes]:
    """A tail is split as the whole text is if it starts with a word. Failing that, a character."""
    starts = range(len(spellings) - SHORTEST_TAIL, 0, -1)
    words = (at for at in starts if spellings[at][:1] == b" " and spellings[at - 1][-1:].strip())
    characters = (at for at in starts if not _starts_within_character(spellings[at]))
    return spellings[next(words, 0) or next(characters, 0) :]


def _share_out(
    confidences: list[float], drafted: list[bytes], owed: int, translated: list[bytes]
) -> list[float]:
    """Each drafted token's confidence goes to the translated token that has its first new byte."""
    shares, ends = [1.0] * len(translated), list(accumulate(map(len, translated)))
    start = -owed
    for confidence, spelling in zip(confidences, drafted, strict=False):
        at = bisect_right(ends, start)
        start += len(spelling)
        if start > 0 and at < len(shares):
            shares[at] *= confidence
    return shares
