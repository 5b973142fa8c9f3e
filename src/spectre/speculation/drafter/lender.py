"""The drafter's side of the link: it greets targets, hands out their jobs, and shares time.

An engine calls `take_jobs`, does them, and calls `answer`. It sees only the drafter's own tokens:
where a target has another tokenizer, they are translated on the way in and out.
"""

import logging
import math
from collections.abc import Iterable, Sequence

import msgspec
import numpy as np

from spectre.protocol import messages as wire
from spectre.protocol.packing import Drafted, pack_reply
from spectre.speculation.drafter.asks import Asks, checked_updates
from spectre.speculation.drafter.pairing import LentTokenizer, find_tokenizer
from spectre.speculation.drafter.sessions import EXPIRY, NO_JOB, Job, Peer, SessionTable
from spectre.speculation.drafter.targets import Targets
from spectre.speculation.drafter.translating import Translating

log = logging.getLogger(__name__)

MAX_PEERS = 256
# After this many seconds with no users of its own, it lets targets fill all of its pauses.
IDLE_AFTER = 10.0
# Unused time can be saved up for this long, so that a cap is met on average and not every step.
SAVED_UP_SECONDS = 0.25


class Terms(msgspec.Struct, frozen=True):
    """What the owner lends. It can change while the server runs."""

    enabled: bool = True
    time_share: float = 1.0
    kv_share: float = 0.5


class Lender:
    def __init__(
        self,
        welcome: wire.Welcome,
        terms: Terms,
        max_sessions: int,
        kv_tokens: int,
        other_tokenizers: Sequence[LentTokenizer] = (),
    ) -> None:
        self._welcome, self._kv_tokens = welcome, kv_tokens
        self._other_tokenizers = other_tokenizers
        self.table = SessionTable(max_sessions, min(welcome.window, kv_tokens))
        self.peers: dict[bytes, Peer] = {}
        self.targets = Targets()
        self._translating = Translating(self.table)
        self._asks = Asks(self.table, self._translating)
        self._jobs: list[Job] = []
        self._answers: list[tuple[Job, Drafted]] = []
        self._to_strangers: list[tuple[bytes, wire.ToTarget]] = []
        self._warned: dict[bytes, None] = {}
        self._ticked_at = self._swept_at = self._users_at = -math.inf
        self.terms = terms
        self.set_terms(terms)

    @property
    def session_count(self) -> int:
        return len(self.table.open)

    def set_terms(self, terms: Terms) -> None:
        if terms.enabled != self.terms.enabled:
            log.info("Lending %s", "resumed" if terms.enabled else "stopped by the owner")
        self.terms = terms
        self.table.set_limits(int(self._kv_tokens * terms.kv_share), lending=terms.enabled)
        for peer in self.peers.values():
            peer.welcome_due = True

    def drop_peers(self, trust: str) -> None:
        """Forgets every peer with this key, and its sessions. It is sent nothing more."""
        for peer in [peer for peer in self.peers.values() if peer.trust == trust]:
            for row in list(peer.sessions.values()):
                self.table.close(row)
            del self.peers[peer.address]
        self._answers = [each for each in self._answers if each[0].peer.trust != trust]

    def receive(
        self, address: bytes, trust: str, frame: bytes, now: float, key_name: str = ""
    ) -> None:
        """`trust` is the sender's public link key, which has `key_name` in the key file."""
        peer = self.peers.get(address)
        if peer and peer.trust != trust:
            return  # another key has taken this routing id
        try:
            message = wire.decode_for_drafter(frame)
            if isinstance(message, wire.Hello):
                self._greet(address, trust, key_name, message, now)
                return
            updates, ids = checked_updates(message)
        except wire.MalformedError as error:
            who = _called(peer.name if peer else key_name)
            self._warn_once(address, f"Ignoring a malformed message from {who}: {error}")
            return
        if peer is None:
            ids += [opening.session for opening in message.opens]
            ended = [wire.Ended(session, wire.UNKNOWN) for session in ids]
            self._to_strangers += [(address, reply) for reply in _telling_of(ended)]
            return
        peer.heard_at = now
        peer.verdict_at = now + message.verdict_in if message.verdict_in else -math.inf
        self._offer(self._asks.take(peer, message, updates, ids))

    def _greet(
        self, address: bytes, trust: str, key_name: str, hello: wire.Hello, now: float
    ) -> None:
        offer, translator = self._welcome, None
        if not wire.same_ids(hello, offer) and (
            other := find_tokenizer(hello, self._other_tokenizers)
        ):
            offer = msgspec.structs.replace(offer, fingerprint=hello.fingerprint)
            translator = other.translator
        reason = wire.mismatch(hello, offer)
        if address not in self.peers and len(self.peers) >= MAX_PEERS:
            reason = reason or f"the drafter already has its limit of {MAX_PEERS} targets"
        if reason:
            self._warn_once(address, f"Refused {_called(key_name)}: {reason}")
            self._to_strangers.append((address, wire.Refuse(reason)))
            return
        if address not in self.peers:
            name = self.targets.name_for(key_name, hello)
            model = "" if name == hello.model else f" ({hello.model!a})"
            how = ", with translation" if translator else ""
            log.info("Lending to target %a%s%s", name, model, how)
            self.peers[address] = Peer(address, trust, name, now, translator=translator)
        peer = self.peers[address]
        while peer.translator is not translator and peer.sessions:
            # Its sessions hold tokens of the tokenizer that it named before.
            self.table.end(next(iter(peer.sessions.values())), wire.UNKNOWN)
        peer.heard_at, peer.welcome_due = now, True
        self.targets.count_drafts(peer, hello)
        peer.fingerprint, peer.translator = hello.fingerprint, translator

    def _warn_once(self, address: bytes, text: str) -> None:
        if address not in self._warned:
            log.warning("%s", text)
            self._warned[address] = None
            if len(self._warned) > MAX_PEERS:
                del self._warned[next(iter(self._warned))]

    def _offer(self, jobs: list[Job]) -> None:
        for job in jobs:
            if job.peer.translator:
                # Some ids spell nothing, and a model cannot continue an empty text.
                self.answer(job, Drafted.nothing(job.rows[self.table.committed[job.rows] == 0]))
            if job.length and not self.has_time(job.peer):
                self.answer(job, Drafted.nothing(job.rows))  # at once, so that no target waits
            else:
                self._jobs.append(job)

    def take_jobs(self) -> list[Job]:
        """The new jobs, without the sessions that have since been closed or asked again."""
        jobs, self._jobs = self._jobs, []
        jobs = [job._replace(rows=job.rows[self.table.awaiting(job, job.rows)]) for job in jobs]
        return [job for job in jobs if len(job.rows)]

    def answer(self, job: Job, drafted: Drafted) -> None:
        """Replies for some of a job's sessions, which `drafted` names by their rows."""
        awaiting = self.table.awaiting(job, drafted.sessions)
        if np.count_nonzero(awaiting) < len(awaiting):
            drafted = Drafted(*(array[awaiting] for array in drafted))
        if not len(rows := drafted.sessions):
            return
        if job.peer.translator:
            drafted = self._translating.translate_back(drafted)
        self.table.job[rows] = NO_JOB
        self._answers.append((job, Drafted(self.table.ids[rows], *drafted[1:])))

    @property
    def has_messages(self) -> bool:
        peers = self.peers.values()
        return bool(self._answers or self._to_strangers) or any(
            peer.welcome_due or peer.ended for peer in peers
        )

    def take_messages(self, now: float) -> list[tuple[bytes, wire.ToTarget]]:
        messages, self._to_strangers = self._to_strangers, []
        for job, drafted in self._answers:
            seconds = min(max(now - job.arrived_at, 0.0), EXPIRY)
            messages.append((job.peer.address, pack_reply(job.ask_id, drafted, seconds)))
            if job.length:
                stats = self.targets.stats[job.peer.name]
                stats.replies += 1
                stats.reply_seconds += seconds
        self._answers.clear()
        for peer in self.peers.values():
            if peer.welcome_due:
                messages.append((peer.address, self._status(peer)))
                peer.welcome_due = False
            if peer.ended:
                messages += [(peer.address, reply) for reply in _telling_of(peer.ended)]
                peer.ended = []
        return messages

    def _status(self, peer: Peer) -> wire.Welcome:
        table = self.table
        load = max(len(table.open) / table.max_sessions, table.total / max(table.capacity, 1))
        narrowed = peer.heard_at < peer.narrowed_until
        return msgspec.structs.replace(
            self._welcome,
            fingerprint=peer.fingerprint,  # the target cannot know that we translate for it
            window=min(table.window, peer.narrowed_window) if narrowed else table.window,
            lending=self.terms.enabled,
            load=min(load, 1.0),
            room=table.room_for(peer, len(self.peers)),
            idle=self._welcome.idle and peer.heard_at > self._users_at + IDLE_AFTER,
        )

    def serving_users(self, now: float) -> None:
        self._users_at = now

    def targets_busy(self, now: float) -> bool:
        """Whether one is verifying. A verdict can come later than was announced."""
        return any(now < peer.verdict_at + 1 for peer in self.peers.values())

    def has_time(self, peer: Peer) -> bool:
        return self.terms.time_share >= 1 or peer.credit >= 0

    def served(self, peers: Iterable[Peer], now: float) -> None:
        """Work is taken in order of `served_at`, so this puts these targets last."""
        # When a step was full, its last target got only the room that was left. The tiny
        # differences in time put that target before the others of that step.
        for rank, peer in enumerate(dict.fromkeys(peers)):
            peer.served_at = now - rank * 1e-9

    def charge(self, peer: Peer, seconds: float) -> None:
        self.targets.stats[peer.name].lent_seconds += seconds
        if self.terms.time_share < 1:
            peer.credit -= seconds

    def tick(self, now: float) -> None:
        elapsed, self._ticked_at = min(now - self._ticked_at, EXPIRY), now
        if self.terms.time_share < 1:
            active = sum(bool(peer.sessions) for peer in self.peers.values())
            rate = self.terms.time_share / max(active, 1)
            for peer in self.peers.values():
                peer.credit = min(peer.credit + elapsed * rate, SAVED_UP_SECONDS * rate)
        if self._translating.unfinished:
            self._offer(self._translating.tick(elapsed))
        self.targets.tick(self.peers.values(), now)
        if now - self._swept_at >= 1:
            self._swept_at = now
            self._expire(now - EXPIRY)

    def _expire(self, cutoff: float) -> None:
        for row in [row for row in self.table.open if self.table.heard_at[row] < cutoff]:
            self.table.end(row, wire.UNKNOWN)
        for peer in [peer for peer in self.peers.values() if peer.heard_at < cutoff]:
            del self.peers[peer.address]


def _called(name: str) -> str:
    return f"target {name!a}" if name else "a target"


def _telling_of(ended: list[wire.Ended]) -> list[wire.Reply]:
    most = wire.MAX_SESSIONS
    return [wire.Reply(ended=ended[at : at + most]) for at in range(0, len(ended), most)]
