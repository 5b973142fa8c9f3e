"""What both ends of the link share: socket options, and sends and receives that never block."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Protocol

import zmq

from spectre.protocol.messages import MAX_MESSAGE_BYTES

Socket = zmq.Socket[bytes]
QUEUE_MESSAGES = 64  # each way for each peer, which bounds the memory that a peer can take
# No more than this is read between two steps, so that a flood cannot stall the engine.
RECEIVE_MESSAGES = 256
RECEIVE_BYTES = 1 << 20
PROBE_SECONDS = 2  # between TCP's keep-alive probes on a quiet connection
CUT_OFF_SECONDS = (
    10  # a connection is dropped when the peer's host acknowledges nothing for so long
)
# Plain integers and single frames are used here, because pyzmq's enums and multipart calls take
# longer than it takes to send a small message.
_POLLIN, _NOBLOCK, _MORE = int(zmq.POLLIN), int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)


class Link(Protocol):
    """Carries messages for a target or for a drafter. No call blocks."""

    @property
    def sockets(self) -> Sequence[Socket]:
        """What the engine should sleep on."""

    def receive(self, now: float) -> None: ...

    def send(self, now: float) -> None: ...

    def close(self) -> None: ...


def make_socket(context: zmq.Context[Socket], kind: int) -> Socket:
    socket = context.socket(kind)
    socket.linger = 0
    socket.maxmsgsize = MAX_MESSAGE_BYTES
    socket.sndhwm = socket.rcvhwm = QUEUE_MESSAGES
    # The kernel finds a connection that a partition has cut, which would otherwise linger for many
    # minutes. ZeroMQ's own heartbeats must stay off: libzmq 4.3.5 aborts the process if one falls
    # due after a peer has hung up on a full receive queue (github.com/zeromq/libzmq/issues/4364).
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = PROBE_SECONDS
    socket.tcp_maxrt = 1000 * CUT_OFF_SECONDS
    return socket


def readable(socket: Socket) -> bool:
    return bool(socket.get(zmq.EVENTS) & _POLLIN)  # type: ignore[operator]


def drain(socket: Socket) -> Iterator[list[zmq.Frame]]:
    """The messages that are waiting, each as its frames."""
    size = 0
    for _ in range(RECEIVE_MESSAGES):
        if size > RECEIVE_BYTES or not readable(socket):
            return
        frames = [socket.recv(_NOBLOCK, copy=False)]
        while frames[-1].more:
            frames.append(socket.recv(_NOBLOCK, copy=False))
        size += sum(map(len, frames))
        yield frames


def offer(socket: Socket, *frames: bytes) -> None:
    """Sends, or drops the message if the peer is not taking any. The protocol survives loss."""
    with contextlib.suppress(zmq.Again):
        for frame in frames[:-1]:
            socket.send(frame, _MORE)
        socket.send(frames[-1], _NOBLOCK)
