"""What both ends of the link share: safe socket options, and the shape that an engine drives."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Protocol

import zmq

from spectre.protocol.messages import MAX_MESSAGE_BYTES

Socket = zmq.Socket[bytes]
QUEUE_MESSAGES = 64
# A peer that floods its socket gets this much attention between two steps, and no more.
RECEIVE_MESSAGES = 256
RECEIVE_BYTES = 1 << 20
# pyzmq's enums and its multipart calls cost more than a small message's own passage.
_POLLIN, _NOBLOCK, _MORE = int(zmq.POLLIN), int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)


class Link(Protocol):
    """Carries messages for one role of the core. No call blocks."""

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
