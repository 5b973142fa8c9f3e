"""A target's socket, for benchmarks and tests that send a drafter asks of their own."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import zmq

from spectre.protocol import messages as wire
from spectre.protocol.packing import Updates, pack_ask, unpack_reply
from spectre.speculation.arrays import TokenRows
from spectre.speculation.drafter.branches import Branch, to_lists

Result = list[Branch] | str  # a session's branches, or the cause for which it ended


class Update(NamedTuple):
    """One session's row of an ask."""

    session: int
    start: int
    committed: Sequence[int] = ()
    pending: Sequence[int] = ()


def opening(session: int, tokens: list[int], salt: bytes = b"") -> wire.Open:
    return wire.Open(session, tokens, len(tokens), wire.Sampling(), salt)


def ask_of(ask_id: int, *updates: Update, **fields: Any) -> wire.Ask:
    counts = [(u.session, u.start, len(u.committed), len(u.pending)) for u in updates]
    tokens = TokenRows.of([[*each.committed, *each.pending] for each in updates]).tokens
    return pack_ask(ask_id, Updates(*np.array(counts, np.int64).reshape(-1, 4).T, tokens), **fields)


def results_of(reply: wire.Reply) -> dict[int, Result]:
    drafted = unpack_reply(reply)
    branches = dict(zip(drafted.sessions.tolist(), to_lists(drafted), strict=True))
    return branches | {ended.session: ended.cause for ended in reply.ended}


class Peer:
    def __init__(self, socket: zmq.Socket, hello: wire.Hello) -> None:
        self._socket, self._hello, self._ids = socket, hello, itertools.count(1)

    def _next(self, kind: type) -> Any:
        while True:
            assert self._socket.poll(60_000), f"no {kind.__name__} came"
            if isinstance(message := wire.decode_for_target(self._socket.recv()), kind):
                return message

    def _results(self, ask: wire.Ask, sessions: list[int]) -> list[Result]:
        self._socket.send(wire.encode(ask))
        results: dict[int, Result] = {}
        while not results.keys() >= set(sessions):
            results |= results_of(self._next(wire.Reply))
        return [results[session] for session in sessions]

    def greet(self) -> wire.Welcome:
        self._socket.send(wire.encode(self._hello))
        return self._next(wire.Welcome)

    def open(self, *opens: wire.Open) -> list[Result]:
        ask = wire.Ask(next(self._ids), opens=list(opens))
        return self._results(ask, [each.session for each in opens])

    def ask(self, *updates: Update, **fields: Any) -> list[Result]:
        ask = ask_of(next(self._ids), *updates, **fields)
        return self._results(ask, [each.session for each in updates])

    def close(self, *sessions: int) -> None:
        self._socket.send(wire.encode(wire.Ask(0, closed=list(sessions))))


@contextlib.contextmanager
def peer_of(link: str, hello: wire.Hello) -> Iterator[Peer]:
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.connect(link)
        yield Peer(socket, hello)
