"""What each end of the link counts about the other, for the metrics and the log."""

import logging
from copy import copy
from typing import Literal

import msgspec

log = logging.getLogger(__name__)

# A target is only ever up or dead. docs/fleet.md explains each state.
PeerState = Literal["up", "draining", "late", "refused", "dead"]
SUMMARY_SECONDS = 60.0  # between two lines in the log about one peer's work


class PeerStats(msgspec.Struct, gc=False):
    """One drafter as its target sees it, or one target as its drafter does."""

    state: PeerState = "dead"
    sessions: int = 0
    # The drafts that the target could compare with its own tokens, and those that were equal.
    judged: int = 0
    accepted: int = 0
    replies: int = 0  # to asks for drafts
    reply_seconds: float = 0.0  # that those took, in all
    lent_seconds: float = 0.0


class Summaries:
    """Logs what a peer has done in the last minute, if it has done anything."""

    def __init__(self, role: str, name: str, stats: PeerStats) -> None:
        self._role, self._name, self._stats = role, name, stats
        self._before, self._since = copy(stats), 0.0

    def tick(self, now: float) -> None:
        stats, before = self._stats, self._before
        if not (replies := stats.replies - before.replies):
            self._since = now
        elif now - self._since >= SUMMARY_SECONDS:
            judged, accepted = stats.judged - before.judged, stats.accepted - before.accepted
            fields = {
                self._role: self._name,
                "state": stats.state,
                "sessions": stats.sessions,
                "acceptance_rate": round(accepted / judged, 3) if judged else None,
                "reply_seconds": round((stats.reply_seconds - before.reply_seconds) / replies, 4),
                "lent_seconds": round(stats.lent_seconds - before.lent_seconds, 3),
            }
            log.info("In the last minute", extra={"fields": fields})
            self._before, self._since = copy(stats), now
