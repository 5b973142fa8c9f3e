"""A drafter and a target with real sockets and no model, each in a process that can be harmed."""

import logging
import multiprocessing
import os
import signal
import time

import zmq

from benchmarks.rigs.peer import Update, ask_of, opening
from spectre.link.address import parse
from spectre.link.drafter import DrafterLink, Listener
from spectre.link.keys import load_key
from spectre.link.resolver import Resolver
from spectre.link.sockets import QUEUE_MESSAGES
from spectre.link.target import TargetLink
from spectre.protocol import messages as wire
from spectre.protocol.packing import Drafted, unpack_reply
from spectre.settings import Settings
from spectre.speculation.drafter.lender import Lender, Terms
from spectre.speculation.requests import Size
from spectre.speculation.speculator import Speculator

HELLO = wire.Hello(wire.PROTOCOL_VERSION)
SIZE = Size(4, 100, 100)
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
                for job in lender.take_jobs():
                    lender.answer(job, Drafted.nothing(job.rows))
                link.send(time.monotonic())
        link.close()


class _WatchedDrafters:
    """A target's drafters. It notes the last session that got a reply."""

    def __init__(self, drafters, answered):
        self._drafters, self._answered = drafters, answered

    def __getattr__(self, name):
        return getattr(self._drafters, name)

    def receive(self, name, frame, now):
        self._drafters.receive(name, frame, now)
        if isinstance(reply := wire.decode_for_target(frame), wire.Reply):
            for session in unpack_reply(reply).sessions.tolist():
                self._answered.value = session


class Target(Peer):
    """Greets its drafter all the time, and opens the session `wanted` until it is `answered`."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.wanted, self.answered = FORK.RawValue("i"), FORK.RawValue("i")

    def _steps(self):
        # It warns of a drafter that has gone, and the test takes any output for a failure.
        logging.getLogger("spectre").setLevel(logging.ERROR)
        speculator = Speculator(Settings("target"), HELLO, SIZE)
        drafters = _WatchedDrafters(speculator.drafters, self.answered)
        key = self._key and load_key(self._key)
        link = TargetLink(drafters, Resolver([parse(self._address)]), key)
        link.receive(time.monotonic())  # which connects
        while not self._stopping.value:
            yield
            if self._serving.value:
                link.receive(time.monotonic())
                speculator.tick(time.monotonic())
            if link.sockets[0].poll(0, zmq.POLLOUT):
                self._send(link, speculator)
            time.sleep(POLL_MS / 1000)
        link.close()

    def _send(self, link, speculator):
        def send(message):
            speculator.drafters.connections[self._address].send(message)
            link.send(time.monotonic())

        for _ in range(1 if self.flooded.value else FLOOD):
            link.sockets[0].poll(POLL_MS, zmq.POLLOUT)
            send(HELLO)
        self.flooded.value = True
        if self.wanted.value != self.answered.value:
            # The open does nothing if it came before, and then the update gets the reply.
            session = self.wanted.value
            send(ask_of(time.monotonic_ns(), Update(session, 1), opens=[opening(session, [1])]))
