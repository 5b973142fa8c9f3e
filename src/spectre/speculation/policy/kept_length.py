"""How many tokens of a long context a remote drafter should see.

More make its drafts likelier and its steps slower. Each length gets a forecast of its own, because
a quicker drafter gains most by drafting in another way, such as deeper.
"""

import copy
import itertools
import logging
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from spectre.settings import SHORT_CONTEXT
from spectre.speculation.arrays import Floats, Ints
from spectre.speculation.policy.auto import prefill_price
from spectre.speculation.policy.estimates import Estimates
from spectre.speculation.policy.forecast import Forecast
from spectre.speculation.policy.job_time import long_contexts
from spectre.speculation.policy.plan import Source

log = logging.getLogger(__name__)

KEPT_LENGTHS = SHORT_CONTEXT, 4096, 8192, 16384, 32768
# A drafter's own users wait for its draft steps. With so many tokens, a 0.6B's step for one
# session averages about a quarter longer than with a short context.
MOST_BESIDE_USERS = 8192
FIRST_KEPT = MOST_BESIDE_USERS  # until a drafter has been timed
# A moving cut leaves between half and all of the kept length, and so this share on average.
MEAN_SEEN = 0.75
# A drafter that saw next to nothing of a long text would lose this share of its acceptance rate,
# and one that sees a part loses in proportion to the rest. A server cannot count what an unseen
# text would have brought, so this is from real weights (docs/performance.md).
UNSEEN_LOSS = 0.2
# A change makes the drafter read every long context again, so it must gain this share.
LEAST_GAIN = 0.03
# For the same reason a length that has shrunk stays so for this long, as requests come and go.
REGROW_SECONDS = 30.0
# A choice takes several milliseconds, so it holds for the first of these. With nothing to choose,
# it looks again after the second.
HOLD_SECONDS, LOOK_SECONDS = 2.0, 0.1
OUTCOMES = 1, 3, 8  # fewer than a plan weighs, which makes a forecast quicker


def acceptance_left(seen: ArrayLike, whole: ArrayLike) -> float:
    """The share of its acceptance rate that a drafter keeps, if it sees so much of each text."""
    return 1 - UNSEEN_LOSS * float(np.mean(1 - np.divide(seen, whole)))


class KeptLength:
    """The choice in force, and when it is made again."""

    def __init__(self, estimates: Estimates) -> None:
        self._estimates, self.tokens = estimates, FIRST_KEPT
        self.due = self._may_grow_at = -math.inf

    def review(self, sources: Sequence[Source], lengths: Ints, depth: int, now: float) -> None:
        """`lengths` are those of the running requests."""
        sources = [source for source in sources if source.estimates.measured]
        if not sources or lengths.max(initial=0) <= SHORT_CONTEXT:
            self.due = now + LOOK_SECONDS
            return
        self.due, rates = now + HOLD_SECONDS, {}
        window = max(source.window for source in sources)
        left_now = acceptance_left(_seen(lengths, min(self.tokens, window)), lengths)
        for kept in self._options(sources, lengths, now):
            seen = _seen(lengths, min(kept, window))
            change = acceptance_left(seen, lengths) / left_now
            contexts = long_contexts(seen, lengths)
            rates[kept] = _rate(self._estimates, sources, contexts, depth, change)
        best = max(rates, key=rates.__getitem__)
        if rates[best] > (1 + LEAST_GAIN) * rates.get(self.tokens, 0):
            log.info("Drafters now see at most %d tokens of a long context", best)
            if best < self.tokens:
                self._may_grow_at = now + REGROW_SECONDS
            self.tokens = best

    def _options(self, sources: Sequence[Source], lengths: Ints, now: float) -> Iterator[int]:
        yield KEPT_LENGTHS[0]
        for shorter, kept in itertools.pairwise(KEPT_LENGTHS):
            shows_more = lengths.max() > shorter
            wanted = kept == self.tokens or shows_more
            allowed = kept <= self.tokens or now >= self._may_grow_at
            if wanted and allowed and all(_can_hold(each, lengths, kept) for each in sources):
                yield kept


def _can_hold(source: Source, lengths: Ints, kept: int) -> bool:
    fits = source.share * np.minimum(lengths, min(kept, source.window)).sum() <= source.room
    return bool(fits) and (source.idle or kept <= MOST_BESIDE_USERS)


def _seen(lengths: Ints, kept: float) -> Floats:
    return np.where(lengths > kept, MEAN_SEEN * kept, lengths)


def _rate(
    estimates: Estimates, sources: Sequence[Source], contexts: Floats, depth: int, change: float
) -> float:
    """The best way's tokens a second, if the acceptance rate were `change` times today's."""
    supposed = [source._replace(estimates=copy.copy(source.estimates)) for source in sources]
    for own in (source.estimates for source in supposed):
        own.job_time = own.job_time.with_context(float(contexts.mean()))
    batch = math.ceil(len(contexts) / estimates.stepping.stages)
    forecast = Forecast(estimates, supposed, batch, depth)
    ways = forecast.ways(OUTCOMES)
    # An acceptance length L is about 1 / (1 - rate), so it grows as the rate to the power L - 1.
    factors = change ** (ways.tokens / batch - ways.lag - 1)
    token_seconds = 1 / float((ways.rates * factors).max())
    if answer := estimates.answer_tokens.mean:
        token_seconds += prefill_price(forecast, estimates) * float(contexts.mean()) / answer
    return 1 / token_seconds
