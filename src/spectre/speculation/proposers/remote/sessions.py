"""Which drafter holds each request: opening sessions, placing them, and closing them."""

import itertools
import math

import numpy as np

from spectre.protocol import messages as wire
from spectre.settings import FIXED_DEPTH
from spectre.speculation.arrays import Bools, Ints
from spectre.speculation.policy.kept_length import FIRST_KEPT
from spectre.speculation.proposers.remote.compression import choose_cut
from spectre.speculation.proposers.remote.connection import Connection
from spectre.speculation.requests import Requests

# The low bits of a session's id are its row, so a reply finds its rows with no look-up.
ROW_BITS = 20
# A context that holds fewer tokens than this, beside the drafts, is not worth a session.
LEAST_WINDOW = 8
# A session further behind than this many tokens needs a prefill, which no round waits for.
MAX_BACKLOG = 64


class Sessions:
    """Each array has a place for each row. A row with no session has the id 0."""

    def __init__(self, requests: Requests, context_keep: float | None) -> None:
        """`context_keep` is a share of the prompt, a number of tokens, or None for auto."""
        keep = context_keep or FIRST_KEPT
        self._requests, self._share = requests, keep if keep <= 1 else None
        # The most tokens in a session. With a share, only the drafter's context length bounds them.
        self.kept = int(min(math.inf if self._share else keep, wire.MAX_MESSAGE_TOKENS))
        self._serials = itertools.count(1)
        self.connections: dict[int, Connection] = {}  # by the number that `holder` has for each
        self.id, self.holder = np.zeros((2, requests.size.rows), np.int64)
        self.owes = np.zeros_like(self.id)  # the ask that it has yet to answer, or 0
        self.sent = np.zeros_like(self.id)  # how many of the request's tokens it has been told
        self.dropped = np.zeros_like(self.id)  # tokens of the request that it never sees
        self.longest = np.zeros_like(self.id)  # the request's length past which the cut must move
        self.count = 0

    def rows(self, holder: int | None = None) -> Ints:
        """Those that have a session, the oldest session first."""
        rows = np.flatnonzero(self.id if holder is None else self.id * (self.holder == holder))
        return np.asarray(rows[self.id[rows].argsort()])

    def find(self, holder: int, ids: Ints) -> tuple[Ints, Bools]:
        """A row for each of these ids, and whether it is that drafter's open session."""
        rows = np.minimum(ids & (1 << ROW_BITS) - 1, len(self.id) - 1)
        return rows, (self.id[rows] == ids) & (self.holder[rows] == holder) & (ids > 0)

    def can_draft(self, rows: Ints) -> Bools:
        """Whether each could be asked for drafts now. With no session, `longest` is 0."""
        reach = np.minimum(self.sent[rows] + MAX_BACKLOG, self.longest[rows])
        return np.asarray((self._requests.length[rows] <= reach) & (self.owes[rows] == 0))

    def close(self, rows: Ints) -> None:
        for holder, session in zip(self.holder[rows].tolist(), self.id[rows].tolist(), strict=True):
            self.connections[holder].close(session)
        self.count -= len(rows)
        self.id[rows] = self.owes[rows] = self.longest[rows] = 0

    def keep_at_most(self, tokens: int) -> None:
        """Every session that the old or the new length cuts is then due to be opened again."""
        np.minimum(self.longest, min(self.kept, tokens), out=self.longest)
        self.kept = tokens

    def windows(self, depth: int, now: float) -> dict[int, int]:
        """The drafters that take a session now, with the most committed tokens that each holds."""
        spare = 2 * depth + 2  # drafting needs these positions past the committed tokens
        windows = {number: each.window(now) - spare for number, each in self.connections.items()}
        return {number: window for number, window in windows.items() if window >= LEAST_WINDOW}

    def open(self, row: int, windows: dict[int, int], step_seconds: float) -> wire.Open:
        """Gives it the drafter that should serve it best."""
        requests = self._requests
        length, prompt = int(requests.length[row]), int(requests.prompt[row])
        wanted = min(length, self.kept)
        holder = min(
            windows, key=lambda each: (windows[each] < wanted, self.rank(each, step_seconds))
        )
        connection, room = self.connections[holder], min(windows[holder], self.kept)
        slow = _repair_seconds(connection) > step_seconds > 0
        head, dropped = choose_cut(prompt, length, room, self._share, slow=slow)
        session = next(self._serials) << ROW_BITS | row
        self.id[row], self.holder[row], self.sent[row] = session, holder, length
        self.dropped[row], self.longest[row] = dropped, room + dropped
        connection.sessions += 1
        self.count += 1
        tokens = requests.tokens[row, :head].tolist()
        tokens += requests.tokens[row, head + dropped : length].tolist()
        hints = requests.hints[row]
        return wire.Open(session, tokens, prompt - dropped, hints.sampling, hints.tenant, dropped)

    def rank(self, holder: int, step_seconds: float) -> tuple[float, int]:
        """The seconds for a token that one more session could expect, and then how many it has.

        A drafter that is untried is assumed to be good.
        """
        connection = self.connections[holder]
        own, load = connection.estimates, connection.welcome.load if connection.welcome else 0.0
        rate = own.calibration.acceptance_rate if own.timed else 1.0
        tokens = sum(rate**drafts for drafts in range(FIXED_DEPTH + 1))
        seconds = step_seconds + _repair_seconds(connection) * (1 + load)
        return seconds / tokens, connection.sessions


def _repair_seconds(connection: Connection) -> float:
    own = connection.estimates
    return own.round_trip.mean + float(own.job_time(FIXED_DEPTH, connection.sessions + 1))
