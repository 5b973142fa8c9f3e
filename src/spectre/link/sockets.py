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
    # Without heartbeats, a connection cut by a partition lingers for many minutes.
    socket.heartbeat_ivl, socket.heartbeat_timeout = 2000, 10_000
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
