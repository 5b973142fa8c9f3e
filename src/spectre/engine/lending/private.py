"""A `--draft-model` that cannot run on the target's rows, because it sees another text.

That is one with another tokenizer, or a cut context. It lends on the target's own thread instead,
through the usual messages, since translating and cutting belong to sessions.
"""

import logging
from collections.abc import Sequence

from spectre.engine.engine import Engine
from spectre.link.sockets import Socket
from spectre.protocol.messages import encode
from spectre.speculation.journal import PRIVATE
from spectre.speculation.proposers.remote.proposer import Drafters

log = logging.getLogger(__name__)

_ADDRESS = b"owner"


class PrivateLink:
    sockets: Sequence[Socket] = ()

    def __init__(self, drafters: Drafters, engine: Engine) -> None:
        assert engine.drafting is not None
        self._drafters, self._engine, self._drafting = drafters, engine, engine.drafting
        self._connection = drafters.connect(PRIVATE)
        self._failed = False

    def receive(self, now: float) -> None:
        for _, message in () if self._failed else self._drafting.lender.take_messages(now):
            self._drafters.receive(PRIVATE, encode(message), now)

    def send(self, now: float) -> None:
        for message in () if self._failed else self._connection.outgoing():
            self._drafting.lender.receive(_ADDRESS, "", encode(message), now)

    def work(self) -> bool:
        """Steps the drafter through its job, and says whether there is more to do."""
        if self._failed:
            return False
        try:
            busy = self._engine.step() == 0
            while self._drafting.has_drafts:
                self._engine.step()
        except Exception:
            log.exception("The draft model failed; serving goes on without it")
            self._failed = True
            self._drafters.disconnect(PRIVATE)
            return False
        return busy or self._drafting.lender.has_messages

    def close(self) -> None:
        self._engine.close()
