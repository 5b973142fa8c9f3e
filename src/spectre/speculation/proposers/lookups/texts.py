"""Texts that can be searched for a run of tokens, all of them in a few array operations.

Each text has a hash table from every short run of its tokens to the place that last followed that
run. A table may lose an entry or give a wrong one, so whoever uses a place compares the tokens.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spectre.speculation.arrays import Ints, TokenRows

Tokens = NDArray[np.int32]

# The runs that are indexed, longest first. The longest match is never twice as long as one of them,
# until it is so long that more would not change its chance.
RUNS = np.array([16, 8, 4, 2])
# A match is measured this far back. So many places before each text hold no token.
CONTEXT = 32
NO_TOKEN = -1
# A table has twice as many buckets as entries when its text is full.
BUCKETS_A_TOKEN = 2 * len(RUNS)
# A text always has room for this many more tokens, which is more than one verdict commits.
SPARE = 64
_BACK = np.arange(1, CONTEXT + 1)
_MULTIPLIERS = np.random.default_rng(0).integers(1 << 62, size=RUNS[0]) * 2 + 1
_LOW_BITS = 32  # of a product, which depend on too few of its factors' bits to choose a bucket


class Texts:
    """A text is known by its number. Each has a block of one array, whose size is a power of 2."""

    def __init__(self) -> None:
        self._tokens = np.zeros(0, np.int32)
        self._places = np.zeros(0, np.int32)  # the tables, in the same order as the blocks
        self._used = 0
        self._free_blocks: defaultdict[int, list[int]] = defaultdict(list)  # by size
        self._free_numbers: list[int] = []
        self.length, self._indexed, self._block, self._size = np.zeros((4, 0), np.int64)

    @property
    def nbytes(self) -> int:
        return self._tokens.nbytes + self._places.nbytes

    def add(self, tokens: Sequence[int] | Tokens) -> int:
        """Only copies the tokens. They can be found once `index` has reached them."""
        if not self._free_numbers:
            self._add_numbers()
        text = self._free_numbers.pop()
        self._place(text, np.asarray(tokens, np.int32))
        return text

    def remove(self, text: int) -> None:
        self._free_blocks[int(self._size[text])].append(int(self._block[text]))
        self._free_numbers.append(text)
        self.length[text] = self._indexed[text] = 0

    def tokens_of(self, text: int) -> Tokens:
        first = self._block[text] + CONTEXT
        return self._tokens[first : first + self.length[text]].copy()

    def extend(self, text: int, tokens: Sequence[int] | Tokens) -> None:
        end = CONTEXT + int(self.length[text])
        if end + len(tokens) + SPARE > self._size[text]:
            self.replace(text, np.append(self.tokens_of(text), np.asarray(tokens, np.int32)))
        else:
            self._tokens[self._block[text] + end :][: len(tokens)] = tokens
            self.length[text] += len(tokens)

    def append(self, texts: Ints, new: TokenRows) -> None:
        """As `extend`, for many texts that get at most SPARE tokens each."""
        ends = self._block[texts] + CONTEXT + self.length[texts]
        self._tokens[ends[:, None] + np.arange(new.tokens.shape[1])] = new.tokens
        self.length[texts] += new.counts
        for text in texts[CONTEXT + self.length[texts] + SPARE > self._size[texts]].tolist():
            self.replace(text, self.tokens_of(text))

    def replace(self, text: int, tokens: Tokens) -> None:
        """It is indexed afresh. Blocks double, so a growing text is indexed twice over in all."""
        self._free_blocks[int(self._size[text])].append(int(self._block[text]))
        self._place(text, tokens)

    def _place(self, text: int, tokens: Tokens) -> None:
        size = 1 << (CONTEXT + len(tokens) + 2 * SPARE).bit_length()
        block = self._free_blocks[size].pop() if self._free_blocks[size] else self._new_block(size)
        self._tokens[block : block + CONTEXT] = NO_TOKEN
        self._tokens[block + CONTEXT :][: len(tokens)] = tokens
        self._places[block * BUCKETS_A_TOKEN : (block + size) * BUCKETS_A_TOKEN] = 0
        self._block[text], self._size[text] = block, size
        self.length[text], self._indexed[text] = len(tokens), 0

    def _new_block(self, size: int) -> int:
        block, self._used = self._used, self._used + size
        if self._used > len(self._tokens):
            total = max(2 * len(self._tokens), self._used)
            self._tokens = _grown(self._tokens, total)
            self._places = _grown(self._places, total * BUCKETS_A_TOKEN)
        return block

    def _add_numbers(self) -> None:
        old = len(self.length)
        new = max(2 * old, 16)
        columns = np.array([self.length, self._indexed, self._block, self._size])
        self.length, self._indexed, self._block, self._size = np.pad(
            columns, ((0, 0), (0, new - old))
        )
        self._free_numbers += range(new - 1, old - 1, -1)

    def index(self, most: int) -> int:
        """Indexes up to so many tokens, and returns how many. A long text holds up no short one."""
        behind = self.length - self._indexed
        texts = np.flatnonzero(behind)
        if not len(texts):
            return 0
        texts = texts[behind[texts].argsort()]
        ends = np.minimum(behind[texts].cumsum(), most)
        counts = np.diff(ends, prepend=0)
        owners = texts.repeat(counts)
        places = np.arange(ends[-1]) + (self._indexed[texts] - ends + counts).repeat(counts)
        runs = self.read(owners, places[:, None] - _BACK[: RUNS[0]])
        self._places[self._buckets(owners, runs)] = places[:, None]
        self._indexed[texts] += counts
        return len(places)

    def _buckets(self, texts: Ints, runs: Tokens) -> Ints:
        # Adding 2 keeps every term from being zero, or a run would hash as its shorter self.
        hashes = ((runs[:, : RUNS[0]] + 2) * _MULTIPLIERS).cumsum(axis=1)[:, RUNS - 1]
        within = hashes >> _LOW_BITS & self._size[texts, None] * BUCKETS_A_TOKEN - 1
        return np.asarray(self._block[texts, None] * BUCKETS_A_TOKEN + within)

    def read(self, texts: Ints, places: Ints) -> Tokens:
        """`places` has a row for each text. What lies past a text's end means nothing."""
        return self._tokens.take(self._block[texts, None] + CONTEXT + places, mode="clip")

    def tails(self, texts: Ints) -> Tokens:
        """The last CONTEXT tokens of each, the newest first."""
        return self.read(texts, self.length[texts, None] - _BACK)

    def candidates(self, texts: Ints, tails: Tokens) -> Ints:
        """[text, run]: a place that may follow the run with which that text's tail ends."""
        return self._places[self._buckets(texts, tails)].astype(np.int64)

    def matched(self, texts: Ints, places: Ints, tails: Tokens) -> Ints:
        """[text, place]: how many of the tokens before that place are the tail's."""
        before = self.read(texts, (places[:, :, None] - _BACK).reshape(len(texts), -1))
        same = before.reshape(*places.shape, CONTEXT) == tails[:, None]
        return np.where(same.all(axis=2), CONTEXT, same.argmin(axis=2))


def _grown(array: Tokens, size: int) -> Tokens:
    grown = np.zeros(size, np.int32)  # zeros take no memory until they are written
    grown[: len(array)] = array
    return grown
