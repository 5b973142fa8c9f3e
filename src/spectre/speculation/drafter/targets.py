"""A drafter's account of each target. Peers with the same name, such as replicas, share one."""

import logging
import math
from collections import Counter
from collections.abc import Iterable

from spectre.logs import printable
from spectre.protocol import messages as wire
from spectre.speculation.drafter.sessions import Peer
from spectre.speculation.peers import PeerStats, Summaries

log = logging.getLogger(__name__)

# With no link keys, targets choose their own names, and each name makes a set of metrics.
MAX_NAMES, MAX_NAME_LENGTH, OTHERS = 64, 100, "(others)"
# A target pings between its steps, and one step can take seconds on a CPU.
SILENCE_SECONDS = 10.0
REVIEW_SECONDS = 0.1


class Targets:
    def __init__(self) -> None:
        self.stats: dict[str, PeerStats] = {}
        self._summaries: dict[str, Summaries] = {}
        self._reviewed_at = -math.inf

    def name_for(self, key_name: str, hello: wire.Hello) -> str:
        """The name of its link key, or else of its model. It has an account from now on."""
        name = key_name or printable(hello.model)[-MAX_NAME_LENGTH:] or OTHERS
        if not key_name and name not in self.stats and len(self.stats) >= MAX_NAMES:
            name = OTHERS
        if name not in self.stats:
            self.stats[name] = PeerStats("up")
            self._summaries[name] = Summaries("target", name, self.stats[name])
        return name

    def count_drafts(self, peer: Peer, hello: wire.Hello) -> None:
        """Only a target knows what it accepted, so each ping has its totals."""
        # The first ping's totals may be from before this drafter started.
        last_judged, last_accepted = peer.totals or (hello.judged, hello.accepted)
        stats, judged = self.stats[peer.name], max(hello.judged - last_judged, 0)
        stats.judged += judged
        stats.accepted += min(max(hello.accepted - last_accepted, 0), judged)
        peer.totals = hello.judged, hello.accepted

    def tick(self, peers: Iterable[Peer], now: float) -> None:
        if now - self._reviewed_at < REVIEW_SECONDS:
            return
        self._reviewed_at, sessions, heard = now, Counter[str](), set()
        for peer in peers:
            sessions[peer.name] += len(peer.sessions)
            if now - peer.heard_at < SILENCE_SECONDS:
                heard.add(peer.name)
        for name, stats in self.stats.items():
            if stats.state == "up" and name not in heard:
                log.warning("Target %a has gone", name)
            elif stats.state == "dead" and name in heard:
                log.info("Target %a is back", name)
            stats.state, stats.sessions = "up" if name in heard else "dead", sessions[name]
            self._summaries[name].tick(now)
