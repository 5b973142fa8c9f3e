"""`--draft-model`: a drafter on the target's own thread, driven through the usual messages.

Two processes on a GPU do not overlap, but two streams of one process do.
"""

import logging
from collections.abc import Sequence

from spectre.engine.engine import Engine
from spectre.link.sockets import Socket
from spectre.protocol.messages import encode
from spectre.speculation.sources.remote import PRIVATE
from spectre.speculation.target.speculator import Speculator

log = logging.getLogger(__name__)

_ADDRESS = b"owner"


class PrivateLink:
    sockets: Sequence[Socket] = ()

    def __init__(self, speculator: Speculator, drafter: Engine) -> None:
        assert drafter.drafting is not None
        self._speculator = speculator
        self._drafter = drafter
        self._drafting = drafter.drafting
        self._failed = False
        speculator.add_drafter(PRIVATE)

    def receive(self, now: float) -> None:
        for _, message in self._drafting.lender.take_messages(now):
            if not self._failed:
                self._speculator.receive(PRIVATE, encode(message), now)

    def send(self, now: float) -> None:
        for message in () if self._failed else self._speculator.outgoing(PRIVATE):
            self._drafting.lender.receive(_ADDRESS, "", encode(message), now)

    def work(self, *, waiting: bool) -> bool:
        """Steps the drafter, and says whether there is more to do."""
        if self._failed:
            return False
        drafter, drafting = self._drafter, self._drafting
        try:
            if drafter.runner.overlaps:
                busy = drafter.step() == 0
                # A job's first step is launched alone. The rest are queued before the target's
                # chores take the thread, which can last longer than that step.
                if drafting.has_drafts:
                    busy |= drafter.step() == 0
                return busy or drafting.lender.has_messages
            # Nothing overlaps on a CPU, so a draft is left until a round waits for it. By then
            # the verdict has replaced most of those that were going to be wrong.
            drafter.receive()
            while (waiting or drafting.has_prefill) and drafting.has_drafts:
                drafter.step()
            if drafting.has_prefill:
                drafter.step()
        except Exception:
            log.exception("The private drafter failed; serving goes on without it")
            self._failed = True
            self._speculator.remove_source(PRIVATE)
        return self._drafting.lender.has_messages

    def close(self) -> None:
        self._drafter.close()
