"""A drafter's sessions, as a table of numpy columns, and the room that each target may take."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple

import numpy as np

from spectre.protocol import messages as wire
from spectre.protocol.packing import Array
from spectre.speculation.arrays import Ints
from spectre.speculation.drafter.translation import Translation, Translator

# Positions that a session may use past its committed tokens, counted against the KV share.
SESSION_MARGIN = 48
# Seconds of silence after which a session, or a whole peer, is freed.
EXPIRY = 30.0
NO_JOB = 0
# The table's last row stands for every session that does not exist.
NO_ROW = -1


@dataclass(slots=True, eq=False)
class Peer:
    """A target, as its drafter knows it."""

    address: bytes
    trust: str  # names its link key
    name: str  # in the metrics and the log
    heard_at: float
    sessions: dict[int, int] = field(default_factory=dict)  # each id's row, the oldest first
    tokens: int = 0  # that its sessions count against the KV share
    credit: float = 0.0  # seconds of drafting it may still take under a cap
    served_at: float = -math.inf
    verdict_at: float = -math.inf
    fingerprint: str = ""
    totals: tuple[int, int] | None = None  # of drafts judged and accepted, in its last ping
    translator: Translator | None = None
    narrowed_window: int = 0
    narrowed_until: float = -math.inf
    welcome_due: bool = False
    ended: list[wire.Ended] = field(default_factory=list)  # that it has yet to be told of


@dataclass(slots=True, eq=False)
class Session:
    """What stays the same while a session lasts. The rest is in its row of the table."""

    peer: Peer
    sampling: wire.Sampling
    answer_start: int
    salt: bytes  # that its target gave it
    omitted: int  # tokens that its target cut out
    translation: Translation | None

    @property
    def cache_salt(self) -> bytes:
        """Sessions share cached prefixes only if they have the same link key and the same salt."""
        return hashlib.sha256(self.peer.trust.encode()).digest() + self.salt


class Job(NamedTuple):
    """The work that one ask wants for some sessions, in the drafter's own tokens."""

    serial: int
    peer: Peer
    ask_id: int
    arrived_at: float
    rows: Ints
    length: int = 0  # of a branch. With 0, the sessions are only brought up to date
    outcomes: int = 1
    least: float = 0.0


class SessionTable:
    """A row of `tokens` has a session's settled tokens, then its tail, then its pending drafts.

    Only a translation has a tail: committed text that a later ask may split into other tokens.
    """

    def __init__(self, max_sessions: int, longest: int) -> None:
        rows = max_sessions + 1
        self.max_sessions, self._longest = max_sessions, longest
        self.lending = True
        self.window = 0  # the most tokens in one session
        self.capacity = 0  # tokens that all sessions together may count
        self.total = 0  # that they count now
        self.open: dict[int, Session] = {}  # by row
        self.before_close: Callable[[int], None] = lambda row: None
        self._free = list(reversed(range(max_sessions)))

        def column() -> Ints:
            return np.zeros(rows, np.int64)

        # An ask's padding is written too. numpy's zeros take no memory until they are written.
        self.tokens = np.zeros((rows, longest + wire.MAX_ASK_TOKENS), np.int32)
        self.settled, self.committed, self.trunk = column(), column(), column()  # each part's end
        self.computed = column()  # tokens whose KV is written, or will be by a step under way
        self.ids, self.last_ask = column(), column()
        self.received = column()  # how many of its own tokens the target has committed
        self.counted = column()  # against the KV share
        self.job = column()  # the serial of the job that is still to be answered
        self.heard_at = np.zeros(rows)
        # No ask for a missing session counts as a repeat, and no 32-bit start matches its length.
        self.last_ask[NO_ROW], self.received[NO_ROW] = -1, 1 << 32

    @property
    def headroom(self) -> int:
        """Positions past its committed tokens that each session could use within the KV share."""
        return SESSION_MARGIN + max(self.capacity - self.total, 0) // max(len(self.open), 1)

    def room_for(self, peer: Peer, targets: int) -> int:
        """The tokens that its sessions could count: what the others leave, or its fair share."""
        return max(self.capacity - self.total + peer.tokens, self.capacity // targets)

    def set_limits(self, capacity: int, *, lending: bool) -> None:
        """Ends as many sessions as it must."""
        self.capacity, self.lending = capacity, lending
        self.window = max(min(self._longest, capacity - SESSION_MARGIN), 0)
        while self.open and (not lending or self.total > capacity):
            self.evict(wire.FULL if lending else wire.PAUSED)

    def rows_of(self, peer: Peer, ids: list[int]) -> Ints:
        return np.fromiter(map(peer.sessions.get, ids, repeat(NO_ROW)), np.int64, len(ids))

    def awaiting(self, job: Job, rows: Ints) -> Array:
        """Which of these rows have not been answered, closed or asked again since the job began."""
        return np.asarray(self.job[rows] == job.serial)

    def add(self, peer: Peer, opening: wire.Open) -> int:
        """Gives the session an empty row. `make_room` must have agreed to it."""
        # Noise goes by token id, so a translation cannot share it. Without the target's noise,
        # greedy drafts are accepted most often.
        shares_noise = not peer.translator and opening.sampling.noise in ("", wire.VLLM_NOISE)
        sampling = opening.sampling if shares_noise else wire.Sampling()
        translation = Translation(peer.translator) if peer.translator else None
        row = peer.sessions[opening.session] = self._free.pop()
        given = opening.answer_start, opening.salt, opening.omitted
        self.open[row] = Session(peer, sampling, *given, translation)
        self.ids[row], self.received[row] = opening.session, len(opening.tokens)
        self.settled[row] = self.committed[row] = self.trunk[row] = self.computed[row] = 0
        self.count(row, len(opening.tokens) + SESSION_MARGIN)
        return row

    def count(self, row: int, tokens: int) -> None:
        self.counted[row] += tokens
        self.open[row].peer.tokens += tokens
        self.total += tokens

    def count_all(self, peer: Peer, rows: Ints, tokens: Ints) -> bool:
        """Counts more tokens for each of a peer's rows, if all of them fit with no eviction."""
        grown = int(tokens.sum())
        if fits := self.total + grown <= self.capacity:
            self.counted[rows] += tokens
            peer.tokens += grown
            self.total += grown
        return fits

    def _places(self, rows: Ints, starts: Ints, width: int) -> Ints:
        return np.asarray((rows * self.tokens.shape[1] + starts)[:, None] + np.arange(width))

    def read(self, rows: Ints, starts: Ints, width: int) -> Array:
        return self.tokens.take(self._places(rows, starts, width))

    def text(self, row: int) -> list[int]:
        """All of a session's tokens, its pending drafts included."""
        return list(self.tokens[row, : self.trunk[row]].tolist())

    def extend(self, rows: Ints, tokens: Array, settled: Ints, tail: int, pending: Ints) -> None:
        """Replaces all that follows each row's settled tokens. The rest give each part's size.

        The KV stays valid up to the first token that differs from what was there before.
        """
        starts = self.settled[rows]
        places = self._places(rows, starts, tokens.shape[1])
        same = np.logical_and.accumulate(self.tokens.take(places) == tokens, 1).sum(1)
        self.tokens.put(places, tokens)
        self.settled[rows] = settled = starts + settled
        self.committed[rows] = committed = settled + tail
        self.trunk[rows] = trunk = committed + pending
        self.computed[rows] = np.minimum(np.minimum(self.computed[rows], trunk), starts + same)

    def extend_one(self, row: int, settled: list[int], tail: list[int], pending: list[int]) -> None:
        tokens = np.array([settled + tail + pending], np.int32)
        rows, settled_size, pending_size = np.array([[row], [len(settled)], [len(pending)]])
        self.extend(rows, tokens, settled_size, len(tail), pending_size)

    def keep_drafts(self, rows: Ints, drafts: Array) -> None:
        """Notes drafts whose KV follows each row's trunk, so that the next ask can reuse it."""
        trunk, count = self.trunk[rows], drafts.shape[1]
        self.tokens.put(self._places(rows, trunk, count), drafts)
        self.computed[rows] = trunk + count

    def close(self, row: int) -> None:
        self.before_close(row)
        self.count(row, -int(self.counted[row]))
        del self.open.pop(row).peer.sessions[int(self.ids[row])]
        self.job[row] = NO_JOB
        self._free.append(row)

    def end(self, row: int, cause: str) -> None:
        """Closes a session that its target still wants, and so must be told of."""
        self.open[row].peer.ended.append(wire.Ended(int(self.ids[row]), cause))
        self.close(row)

    def evict(self, cause: str = wire.FULL) -> bool:
        """Ends a session of the target that holds most. False if there is none."""
        if not self.open:
            return False
        self._end_newest(self._largest(lambda peer: peer.tokens), cause)
        return True

    def make_room(self, peer: Peer, tokens: int, *, new: bool = False) -> bool:
        """When all is taken, a target gets room only from one that would still hold more."""
        while new and not self._free:
            largest = self._largest(lambda other: len(other.sessions))
            if len(largest.sessions) <= len(peer.sessions) + 1:
                return False
            self._end_newest(largest, wire.FULL)
        while self.total + tokens > self.capacity:
            largest = self._largest(lambda other: other.tokens) if self.open else peer
            if largest is peer or largest.tokens <= peer.tokens + tokens:
                return False
            self._end_newest(largest, wire.FULL)
        return True

    def _largest(self, size: Callable[[Peer], int]) -> Peer:
        return max((session.peer for session in self.open.values()), key=size)

    def _end_newest(self, peer: Peer, cause: str) -> None:
        self.end(next(reversed(peer.sessions.values())), cause)
