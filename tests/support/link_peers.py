"""A drafter and a target with real sockets and no model, each in a process that can be harmed."""

import multiprocessing
import os
import signal
import time

import zmq

from spectre.link.address import parse
from spectre.link.drafter import DrafterLink, Listener
from spectre.link.keys import load_key
from spectre.link.sockets import QUEUE_MESSAGES, drain, make_socket, offer
from spectre.protocol import messages as wire
from spectre.protocol.packing import NO_BRANCHES
from spectre.speculation.drafter.lender import Lender, Terms

FORK = multiprocessing.get_context("fork")
# Enough to fill the queue of a peer that is not reading.
FLOOD = 2 * QUEUE_MESSAGES
POLL_MS = 100
PATIENCE_SECONDS = 60


class Peer:
    """It starts out loading: its socket is open, and it reads nothing until `serve`."""

    def __init__(self, name, address, key):
        self.name, self._address, self._key = name, address, key
        self._process = None
        self._serving, self._stopping, self.flooded = (FORK.RawValue("b") for _ in range(3))

    def start(self):
        if self._stopping.value:
            self.wait()
        if not self._process:
            self._serving.value = self._stopping.value = self.flooded.value = False
            self._process = FORK.Process(target=self._main, args=(os.getpid(),))
            self._process.start()

    def serve(self):
        self._serving.value = True

    def freeze(self):
        self._signal(signal.SIGSTOP)

    def thaw(self):
        self._signal(signal.SIGCONT)

    def stop(self):
        self._stopping.value = True
        self.thaw()

    def kill(self):
        self._signal(signal.SIGKILL)
        self._reap(allowed=(0, -signal.SIGKILL))

    def wait(self):
        self.thaw()
        self._reap(allowed=(0,))

    def _reap(self, allowed):
        if self._process:
            self._process.join(PATIENCE_SECONDS)
            status = self._process.exitcode
            assert status in allowed, f"{self.name} has the exit status {status}"
            self._process.close()
            self._process = None

    def check_alive(self):
        if self._process and not self._stopping.value:
            assert self._process.is_alive(), f"{self.name} died with {self._process.exitcode}"

    def _signal(self, number):
        self.check_alive()
        if self._process and self._process.is_alive():
            os.kill(self._process.pid, number)

    def _main(self, parent):
        for _ in self._steps():
            if os.getppid() != parent:
                os._exit(1)


class Drafter(Peer):
    def _steps(self):
        listener = Listener(parse(self._address), self._key and str(self._key))
        lender = Lender(wire.Welcome(wire.PROTOCOL_VERSION, window=99), Terms(), 999, 1 << 20)
        link = DrafterLink(lender, listener)
        while not self._stopping.value:
            yield
            if not self._serving.value:
                time.sleep(POLL_MS / 1000)
            elif listener.socket.poll(POLL_MS):
                link.receive(time.monotonic())
                for session in lender.asked:
                    lender.answer(session, NO_BRANCHES)
                lender.asked.clear()
                link.send(time.monotonic())
        link.close()


class Target(Peer):
    """Greets its drafter all the time, and opens the session `wanted` until it is `answered`."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.wanted, self.answered = FORK.RawValue("i"), FORK.RawValue("i")

    def _steps(self):
        with zmq.Context() as context, make_socket(context, zmq.DEALER) as socket:
            self._connect(socket)
            while not self._stopping.value:
                yield
                if socket.poll(0, zmq.POLLOUT):
                    self._send(socket)
                time.sleep(POLL_MS / 1000)
                for (frame,) in drain(socket) if self._serving.value else ():
                    for reply in getattr(wire.decode_for_target(frame.bytes), "replies", ()):
                        self.answered.value = reply.session

    def _connect(self, socket):
        socket.routing_id, socket.immediate = b"t" + os.urandom(16), True
        if self._key:
            key = load_key(self._key)
            socket.curve_secretkey, socket.curve_publickey = key.secret.encode(), key.public
            socket.curve_serverkey = key.drafter.encode()
        socket.connect(self._address)

    def _send(self, socket):
        for _ in range(1 if self.flooded.value else FLOOD):
            socket.poll(POLL_MS, zmq.POLLOUT)
            offer(socket, wire.encode(wire.Hello(wire.PROTOCOL_VERSION)))
        self.flooded.value = True
        if self.wanted.value != self.answered.value:
            ask = wire.Ask(self.wanted.value, 0, [1], open=wire.Open(1, wire.Sampling()))
            offer(socket, wire.encode(wire.Asks(time.monotonic_ns(), [ask])))
