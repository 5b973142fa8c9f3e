"""Which part of a request the drafter sees: its first and last tokens, and none between.

The drafter is sent the cut text as if it were the whole. Its KV is thus that of an ordinary prompt,
which any kind of drafter can compute, and which its prefix cache can find again by content.
"""

import math
from typing import NamedTuple

from spectre.settings import SHORT_CONTEXT

# A shorter prompt costs the drafter little, and every token of it counts.
LONG_PROMPT = 256
# Of a short context's prompt, `auto` keeps this many tokens if drafting is slower than verifying.
# That is at least half, which costs a few percent of the acceptance length (docs/performance.md).
KEPT_IF_SLOW = SHORT_CONTEXT // 2


class Cut(NamedTuple):
    """The drafter never sees tokens[head : head + dropped]."""

    head: int
    dropped: int


def choose_cut(prompt: int, length: int, room: int, share: float | None, *, slow: bool) -> Cut:
    """The cut for a request of `length` tokens, of which the drafter is to hold at most `room`.

    A `share` of the prompt is the paper's cut. `slow` says that a repair takes longer than a
    verification.
    """
    if share is None and length > SHORT_CONTEXT:
        return moving_cut(length, room)
    kept = prompt
    if share is None and slow:
        kept = min(prompt, KEPT_IF_SLOW)
    elif share is not None and prompt > LONG_PROMPT:
        kept = max(round(prompt * share), 2)
    if kept + length - prompt <= room:
        return Cut(kept // 2, prompt - kept)
    # Each new cut costs the drafter a prefill, so leave the answer space to grow.
    total = room * 3 // 4
    return Cut(min(kept, total) // 2, length - total)


def moving_cut(length: int, room: int) -> Cut:
    """The cut that leaves at most `room` tokens of a text, and more than half as many.

    A drafter has to read all that follows the head again whenever the cut moves. So the cut moves
    in long strides, at lengths that are the same for every request. A conversation's next turn is
    then cut where its last one ended up, and finds that in the drafter's cache.
    """
    stride = room // 2
    return Cut(room // 4, stride * math.ceil(max(length - room, 0) / stride))
