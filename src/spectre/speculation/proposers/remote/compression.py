"""Which part of a request the drafter sees: its first and last tokens, and none between."""

from typing import NamedTuple

# A shorter prompt costs the drafter little, and every token of it counts.
LONG_PROMPT = 256
# Keeping half of a prompt costs a few percent of the acceptance length, and keeping less costs far
# more. So `auto` cuts only to half, only where drafting is slower than verifying, and only a prompt
# so long that reading it is a large part of a draft step (docs/performance.md).
AUTO_KEEP = 0.5
AUTO_MIN_TOKENS = 1024


class Cut(NamedTuple):
    """The drafter never sees tokens[head : head + dropped]."""

    head: int
    dropped: int


def choose_cut(prompt: int, length: int, room: int, keep: float | None, *, slow: bool) -> Cut:
    """The cut for a request of `length` tokens, of which the drafter can hold `room`.

    `keep` is a share of the prompt, or None for auto. `slow` says that a repair takes longer
    than a verification.
    """
    kept = prompt
    if keep is None and slow:
        kept = min(prompt, max(round(prompt * AUTO_KEEP), AUTO_MIN_TOKENS))
    elif keep is not None and prompt > LONG_PROMPT:
        kept = max(round(prompt * keep), 2)
    if kept + length - prompt <= room:
        return Cut(kept // 2, prompt - kept)
    # Each new cut costs the drafter a prefill, so leave the answer space to grow.
    total = room * 3 // 4
    return Cut(min(kept, total) // 2, length - total)
