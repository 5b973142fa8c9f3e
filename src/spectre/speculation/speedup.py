"""The speed-up that a target has realised. It is for the operator, and steers no decision."""

import math

import msgspec

from spectre.speculation.policy.cost import CostCurve
from spectre.speculation.proposers.proposer import Round

RECENT_SECONDS = 60.0  # of work, over which the recent speed-up is averaged


class Speedup(msgspec.Struct, gc=False):
    """The seconds that rounds took, and those that plain decoding would have for their tokens."""

    busy_seconds: float = 0.0
    plain_seconds: float = 0.0
    recent: float = 1.0

    def add(self, ended: Round, accepted: int, busy: float, step: float, cost: CostCurve) -> None:
        """The round took `busy` seconds with its waits and drafting, and `step` without them."""
        record, plain = ended.record, busy
        if ended.speculates or ended.proposing_seconds:
            # Plain decoding would have run this step with no drafts, and then more steps for the
            # accepted tokens. The curve gives only proportions, so a slow spell slows both.
            batch = max(len(ended.rows), 1)
            steps = cost(batch + record.prefill) + accepted / batch * cost(batch)
            plain = min(step, busy) * steps / cost(record.tokens)
        self.busy_seconds += busy
        self.plain_seconds += plain
        if busy > 0:
            weight = max(busy / self.busy_seconds, -math.expm1(-busy / RECENT_SECONDS))
            self.recent += weight * (plain / busy - self.recent)
