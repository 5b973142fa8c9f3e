"""The target's end of the link: one DEALER for each drafter."""

import logging
import os
from collections.abc import Sequence
from typing import NamedTuple

import zmq
from zmq.utils.monitor import recv_monitor_message

from spectre.link.keys import Key
from spectre.link.resolver import Resolver
from spectre.link.sockets import Socket, drain, make_socket, offer, readable
from spectre.protocol.messages import encode
from spectre.speculation.proposers.remote.connection import Connection
from spectre.speculation.proposers.remote.proposer import Drafters

log = logging.getLogger(__name__)

_FAILURES = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
MONITOR_INTERVAL = 0.25


class _Sockets(NamedTuple):
    socket: Socket
    monitor: Socket


class TargetLink:
    def __init__(self, drafters: Drafters, resolver: Resolver, key: Key | None) -> None:
        self._proposer = drafters
        self.resolver = resolver
        self._key = key
        self._context: zmq.Context[Socket] = zmq.Context()
        self._connections: dict[str, _Sockets] = {}
        self._drafters: dict[str, Connection] = {}
        self._next_check = 0.0

    @property
    def sockets(self) -> Sequence[Socket]:
        return [connection.socket for connection in self._connections.values()]

    def receive(self, now: float) -> None:
        if now >= self._next_check:
            self._next_check = now + MONITOR_INTERVAL
            self._follow_resolver()
            self._check_handshakes()
        for endpoint, connection in self._connections.items():
            for frames in drain(connection.socket):
                self._proposer.receive(endpoint, frames[0].bytes, now)

    def send(self, now: float) -> None:
        for endpoint, connection in self._connections.items():
            for message in self._drafters[endpoint].outgoing():
                offer(connection.socket, encode(message))

    def _follow_resolver(self) -> None:
        endpoints = {str(address): address for address in self.resolver.endpoints}
        for endpoint in sorted(endpoints.keys() - self._connections.keys()):
            log.info("Added drafter %s", endpoint)
            local = endpoints[endpoint].loopback
            self._connections[endpoint] = self._connect(endpoint)
            self._drafters[endpoint] = self._proposer.connect(endpoint, local=local)
        for endpoint in self._connections.keys() - endpoints.keys():
            log.info("Removed drafter %s", endpoint)
            self._proposer.disconnect(endpoint)
            for message in self._drafters.pop(endpoint).outgoing():  # the closes of its sessions
                offer(self._connections[endpoint].socket, encode(message))
            self._disconnect(endpoint)

    def _connect(self, endpoint: str) -> _Sockets:
        socket = make_socket(self._context, zmq.DEALER)
        socket.routing_id = b"t" + os.urandom(16)
        socket.immediate = True  # nothing queues up for a drafter that is not there
        socket.ipv6 = "[" in endpoint
        if self._key:
            socket.curve_secretkey = self._key.secret.encode()
            socket.curve_publickey = self._key.public
            socket.curve_serverkey = self._key.drafter.encode()
        monitor = socket.get_monitor_socket(_FAILURES, f"inproc://{os.urandom(8).hex()}")
        socket.connect(endpoint)
        return _Sockets(socket, monitor)

    def _check_handshakes(self) -> None:
        for endpoint, (socket, monitor) in self._connections.items():
            events = set()
            while readable(monitor):
                events.add(recv_monitor_message(monitor)["event"])
            if not events:
                continue
            drafter = self._drafters[endpoint]
            if zmq.EVENT_HANDSHAKE_FAILED_AUTH in events:
                drafter.refused("it does not admit this --link-key")
            else:
                # A drafter that cannot decrypt the greeting hangs up, as a dying one does.
                drafter.stopped(
                    "the handshake failed. Both sides need a --link-key from the same "
                    "`spectre keygen` folder, or neither"
                )
            # ZeroMQ gives up after a failed handshake, but the drafter's keys may be corrected.
            _close(socket, monitor)
            self._connections[endpoint] = self._connect(endpoint)

    def _disconnect(self, endpoint: str) -> None:
        _close(*self._connections.pop(endpoint))

    def close(self) -> None:
        self.resolver.close()
        for endpoint in list(self._connections):
            self._disconnect(endpoint)
        self._context.term()


def _close(socket: Socket, monitor: Socket) -> None:
    socket.disable_monitor()
    monitor.close(linger=0)
    socket.close(linger=100)  # long enough for the last closes of sessions to leave
