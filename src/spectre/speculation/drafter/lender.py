"""The drafter's side of speculation: peers, sessions, limits and fair shares.

An engine takes `asked` and `released`, does the jobs, and calls `answer` for each. It sees only
the drafter's own tokens: where a target has another tokenizer, they are translated here.
"""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import msgspec

from spectre.protocol import messages as wire
from spectre.protocol.packing import NO_BRANCHES, Branches, Finished, pack, spell_out
from spectre.speculation.drafter.pairing import LentTokenizer, find_tokenizer
from spectre.speculation.drafter.translation import SLICE, Translation, Translator

log = logging.getLogger(__name__)

# Seconds of silence after which a session, or a whole peer, is freed.
EXPIRY = 30.0
MAX_PEERS = 256
# After this many seconds with no users of its own, it lets targets fill all of its pauses.
IDLE_AFTER = 10.0
# Unused time can be saved up for this long, so that a cap is met on average and not every step.
SAVED_UP_SECONDS = 0.25
# Positions that a session may use past its committed tokens, counted against the KV share.
SESSION_MARGIN = 48
# This many of the largest possible replies still fit in one message.
REPLIES_IN_A_MESSAGE = 1024
# An ask with more tokens than this is translated a part in each tick, and not as it arrives.
TRANSLATED_AT_ONCE = 64
# A tick translates so many bytes for each second since the last, which takes about a quarter of
# that time, and at most so many, which take 10 to 20 ms.
BYTES_PER_SECOND, BYTES_PER_TICK = 400_000, 16_384
# When a session's translation outgrows the window, its target is told of a narrower one, so that it
# cuts the request to fit. That is this share of the tokens that did fit, for so many seconds.
NARROWED_SHARE, NARROWED_SECONDS = 0.9, 60.0


class Terms(msgspec.Struct, frozen=True):
    """What the owner lends. It can change while the server runs."""

    enabled: bool = True
    time_share: float = 1.0
    kv_share: float = 0.5


@dataclass(slots=True, eq=False)
class Peer:
    address: bytes
    trust: str  # peers with the same key share cached prefixes, and no others do
    heard_at: float
    sessions: dict[int, "Session"] = field(default_factory=dict)
    tokens: int = 0
    credit: float = 0.0  # seconds of drafting it may still take under a cap
    served_at: float = -math.inf
    verdict_at: float = -math.inf
    asked_at: float = 0.0  # when the ask behind the last reply arrived
    reads_packed: bool = False
    fingerprint: str = ""
    translator: Translator | None = None
    narrowed_window: int = 0
    narrowed_until: float = -math.inf
    replies: list[Finished] = field(default_factory=list)
    ended: list[wire.Ended] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Session:
    id: int
    peer: Peer
    opening: wire.Open
    heard_at: float
    tokens: list[int] = field(default_factory=list)  # committed by the target
    round: int = -1
    job: wire.Ask | None = None
    translation: Translation | None = None
    tail: list[int] = field(default_factory=list)  # follows `tokens`; a later ask may change it
    counted: int = 0  # its tokens as they stand in the KV share

    @property
    def received(self) -> int:
        """How many of its own tokens the target has committed."""
        return self.translation.received if self.translation else len(self.tokens)


class Lender:
    def __init__(
        self,
        welcome: wire.Welcome,
        terms: Terms,
        max_sessions: int,
        kv_tokens: int,
        other_tokenizers: Sequence[LentTokenizer] = (),
    ) -> None:
        self._welcome = welcome
        self._other_tokenizers = other_tokenizers
        self._translating: dict[Session, Translation] = {}
        self._max_sessions = max_sessions
        self._kv_tokens = kv_tokens
        self._outbox: list[tuple[bytes, wire.ToTarget]] = []
        self._warned: dict[bytes, None] = {}
        self._ticked_at = self._swept_at = self._users_at = -math.inf
        self._tokens = 0
        self.terms = terms
        self.peers: dict[bytes, Peer] = {}
        self.session_count = 0
        self.asked: dict[Session, None] = {}
        self.released: list[Session] = []

    @property
    def _capacity(self) -> int:
        return int(self._kv_tokens * self.terms.kv_share)

    @property
    def _window(self) -> int:
        return max(min(self._welcome.window, self._capacity - SESSION_MARGIN), 0)

    @property
    def headroom(self) -> int:
        """Positions past its committed tokens that each session could use within the KV share."""
        return SESSION_MARGIN + max(self._capacity - self._tokens, 0) // max(self.session_count, 1)

    def set_terms(self, terms: Terms) -> None:
        if terms.enabled != self.terms.enabled:
            log.info("Lending %s", "resumed" if terms.enabled else "stopped by the owner")
        self.terms = terms
        while self.session_count and (not terms.enabled or self._tokens > self._capacity):
            self.evict(wire.FULL if terms.enabled else wire.PAUSED)
        self._outbox += [(peer.address, self._status(peer)) for peer in self.peers.values()]

    def _status(self, peer: Peer) -> wire.Welcome:
        load = max(self.session_count / self._max_sessions, self._tokens / max(self._capacity, 1))
        narrowed = peer.heard_at < peer.narrowed_until
        return msgspec.structs.replace(
            self._welcome,
            fingerprint=peer.fingerprint,  # a target may know of no other way to match
            window=min(self._window, peer.narrowed_window) if narrowed else self._window,
            lending=self.terms.enabled,
            load=min(load, 1.0),
            idle=self._welcome.idle and peer.heard_at > self._users_at + IDLE_AFTER,
        )

    def receive(self, address: bytes, trust: str, frame: bytes, now: float) -> None:
        try:
            message = wire.decode_for_drafter(frame)
        except wire.MalformedError as error:
            self._warn_once(address, f"Ignoring a malformed message from a target: {error}")
            return
        peer = self.peers.get(address)
        if peer and peer.trust != trust:
            return  # another key has taken this routing id
        if isinstance(message, wire.Hello):
            self._greet(address, trust, message, now)
        elif peer:
            self._take_asks(peer, message, now)
        elif message.asks:
            ended = [wire.Ended(ask.session, wire.UNKNOWN) for ask in message.asks]
            self._outbox.append((address, wire.Drafts(ended=ended)))

    def _greet(self, address: bytes, trust: str, hello: wire.Hello, now: float) -> None:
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
            self._warn_once(address, f"Refused a target: {reason}")
            self._outbox.append((address, wire.Refuse(reason)))
            return
        if address not in self.peers:
            how = ", with translation" if translator else ""
            log.info("Lending to target %a%s", hello.model, how)
            self.peers[address] = Peer(address, trust, now)
        peer = self.peers[address]
        peer.heard_at, peer.reads_packed = now, wire.PACKED in hello.features
        peer.fingerprint, peer.translator = hello.fingerprint, translator
        self._outbox.append((address, self._status(peer)))

    def _warn_once(self, address: bytes, text: str) -> None:
        if address not in self._warned:
            log.warning("%s", text)
            self._warned[address] = None
            if len(self._warned) > MAX_PEERS:
                del self._warned[next(iter(self._warned))]

    def _take_asks(self, peer: Peer, message: wire.Asks, now: float) -> None:
        peer.heard_at = now
        peer.verdict_at = now + message.verdict_in if message.verdict_in else -math.inf
        for closed in message.closed:
            if session := peer.sessions.get(closed):
                self._release(session)
        for ask in message.asks:
            session = peer.sessions.get(ask.session)
            if session and message.round <= session.round:
                continue  # a repeat, or overtaken by a later one
            if cause := self._reason_to_end(peer, session, ask):
                if session:
                    self._release(session)
                peer.ended.append(wire.Ended(ask.session, cause))
                continue
            if session is None:
                session = self._open(peer, ask, now)
            self._account(session, len(ask.tokens))
            session.round, session.heard_at = message.round, now
            if translation := session.translation:
                translation.take(ask)
                session.job = None
                self.asked.pop(session, None)
                self._translating[session] = translation
                if translation.unread <= TRANSLATED_AT_ONCE:
                    self._translate(session, translation)
            else:
                session.tokens += ask.tokens
                self._give_job(session, ask)

    def _open(self, peer: Peer, ask: wire.Ask, now: float) -> Session:
        assert ask.open is not None
        session = peer.sessions[ask.session] = Session(ask.session, peer, ask.open, now)
        if peer.translator:
            session.translation = Translation(peer.translator)
            # Noise goes by id, so none can be shared. Greedy drafts then agree most often.
            session.opening = wire.Open(0, wire.Sampling())
        self.session_count += 1
        self._account(session, SESSION_MARGIN)
        return session

    def _give_job(self, session: Session, job: wire.Ask) -> None:
        session.job = job
        if job.depth and not self.has_time(session.peer):
            self.answer(session, NO_BRANCHES)  # at once, so that the target loses no time waiting
        self.asked[session] = None

    def _translate(self, session: Session, translation: Translation) -> int:
        """Reads a slice of what the target sent, and after the last gives the session its job.

        Returns how many bytes that took.
        """
        settled, size = translation.read()
        session.tokens += settled
        session.tail, job = ([], None) if translation.unread else translation.job()
        length = len(session.tokens) + len(session.tail)
        grown = length + translation.unread + SESSION_MARGIN - session.counted
        if (needed := length + (_positions_for(job) if job else 0)) > self._window:
            fitting = (translation.received - translation.unread) * self._window / needed
            self._narrow(session.peer, int(NARROWED_SHARE * fitting))
            self.end(session, wire.TOO_LONG)
        elif not self._make_room(session.peer, grown, new=False):
            self.end(session, wire.FULL)
        else:
            self._account(session, grown)
            del self._translating[session]
            if job is None:
                self._translating[session] = translation  # behind the others that wait
            elif length:
                self._give_job(session, job)
            else:
                self.answer(session, NO_BRANCHES)  # its ids spell nothing that a model could read
        return size

    def _narrow(self, peer: Peer, window: int) -> None:
        peer.narrowed_window, peer.narrowed_until = window, peer.heard_at + NARROWED_SECONDS
        self._outbox.append((peer.address, self._status(peer)))

    def _reason_to_end(self, peer: Peer, session: Session | None, ask: wire.Ask) -> str | None:
        if not self.terms.enabled:
            return wire.PAUSED
        held = session.received if session else 0
        if ask.start != held or not (session or (ask.open and ask.tokens)):
            return wire.UNKNOWN  # a message was lost; the target opens a new session
        if held + len(ask.tokens) + _positions_for(ask) > self._window:
            return wire.TOO_LONG
        tokens = len(ask.tokens) + (0 if session else SESSION_MARGIN)
        return None if self._make_room(peer, tokens, new=session is None) else wire.FULL

    def _make_room(self, peer: Peer, tokens: int, *, new: bool) -> bool:
        """When all is taken, a target gets room only from one that would still hold more."""
        while self.session_count + new > self._max_sessions:
            largest = max(self.peers.values(), key=lambda other: len(other.sessions))
            if len(largest.sessions) <= len(peer.sessions) + 1:
                return False
            self.end(_newest(largest), wire.FULL)
        while self._tokens + tokens > self._capacity:
            largest = max(self.peers.values(), key=lambda other: other.tokens)
            if largest.tokens <= peer.tokens + tokens:
                return False
            self.end(_newest(largest), wire.FULL)
        return True

    def _account(self, session: Session, tokens: int) -> None:
        session.counted += tokens
        session.peer.tokens += tokens
        self._tokens += tokens

    def _release(self, session: Session) -> None:
        del session.peer.sessions[session.id]
        self._account(session, -session.counted)
        self.session_count -= 1
        session.job = None
        self.asked.pop(session, None)
        self._translating.pop(session, None)
        self.released.append(session)

    def end(self, session: Session, cause: str) -> None:
        self._release(session)
        session.peer.ended.append(wire.Ended(session.id, cause))

    def evict(self, cause: str = wire.FULL) -> bool:
        """Ends a session of the target that holds most. False if there is none."""
        if not self.session_count:
            return False
        self.end(_newest(max(self.peers.values(), key=lambda peer: peer.tokens)), cause)
        return True

    def drop_peers(self, trust: str) -> None:
        """Ends the sessions of every peer that has this key, and forgets those peers."""
        for peer in [peer for peer in self.peers.values() if peer.trust == trust]:
            for session in list(peer.sessions.values()):
                self._release(session)
            del self.peers[peer.address]

    def answer(self, session: Session, branches: Branches) -> None:
        pending = session.job.pending if session.job else []
        if translation := session.translation:
            pending, branches = translation.ask.pending, translation.reply(branches)
        session.job, session.peer.asked_at = None, session.heard_at
        finished = Finished(session.id, session.round, session.received, pending, branches)
        session.peer.replies.append(finished)

    def serving_users(self, now: float) -> None:
        self._users_at = now

    def targets_busy(self, now: float) -> bool:
        """Whether one is verifying. A verdict can come later than was announced."""
        return any(now < peer.verdict_at + 1 for peer in self.peers.values())

    def has_time(self, peer: Peer) -> bool:
        return self.terms.time_share >= 1 or peer.credit >= 0

    def in_turn(self, sessions: Iterable[Session]) -> list[Session]:
        """Orders jobs so that the target that has waited longest comes first."""
        return sorted(sessions, key=lambda session: session.peer.served_at)

    def served(self, sessions: Iterable[Session], now: float) -> None:
        # When a step was full, its last target got only the room that was left. The tiny
        # differences in time put that target first in the next step.
        for rank, peer in enumerate(dict.fromkeys(session.peer for session in sessions)):
            peer.served_at = now - rank * 1e-9

    def charge(self, tokens: dict[Peer, int], seconds_per_token: float) -> None:
        if self.terms.time_share < 1:
            for peer, count in tokens.items():
                peer.credit -= count * seconds_per_token

    def tick(self, now: float) -> None:
        elapsed, self._ticked_at = min(now - self._ticked_at, EXPIRY), now
        if self.terms.time_share < 1:
            active = sum(bool(peer.sessions) for peer in self.peers.values())
            rate = self.terms.time_share / max(active, 1)
            for peer in self.peers.values():
                peer.credit = min(peer.credit + elapsed * rate, SAVED_UP_SECONDS * rate)
        budget = min(elapsed * BYTES_PER_SECOND, BYTES_PER_TICK)
        while self._translating and budget >= 0:
            # A slice counts for something even if its ids have no bytes.
            budget -= max(self._translate(*next(iter(self._translating.items()))), SLICE)
        if now - self._swept_at >= 1:
            self._swept_at = now
            self._expire(now - EXPIRY)

    def _expire(self, cutoff: float) -> None:
        for peer in list(self.peers.values()):
            for session in [s for s in peer.sessions.values() if s.heard_at < cutoff]:
                self.end(session, wire.UNKNOWN)
            if peer.heard_at < cutoff:
                del self.peers[peer.address]

    @property
    def has_messages(self) -> bool:
        return bool(self._outbox) or any(p.replies or p.ended for p in self.peers.values())

    def take_messages(self, now: float) -> list[tuple[bytes, wire.ToTarget]]:
        messages, self._outbox = self._outbox, []
        most = REPLIES_IN_A_MESSAGE
        for peer in self.peers.values():
            for at in range(0, max(len(peer.replies), len(peer.ended)), most):
                replies, ended = peer.replies[at : at + most], peer.ended[at : at + most]
                seconds = min(max(now - peer.asked_at, 0.0), EXPIRY)
                if peer.reads_packed:
                    message = wire.Drafts([], ended, seconds, pack(replies))
                else:
                    message = wire.Drafts(list(map(spell_out, replies)), ended, seconds)
                messages.append((peer.address, message))
            peer.replies, peer.ended = [], []
        return messages


def _positions_for(job: wire.Ask) -> int:
    """Those that it needs past the committed tokens."""
    return len(job.pending) + job.depth + 1


def _newest(peer: Peer) -> Session:
    return next(reversed(peer.sessions.values()))
