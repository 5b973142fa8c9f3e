"""The engine's process: commands in, steps, one report a round out."""

import gc
import math
import os
import pickle
import threading
import time
from functools import partial

import msgspec
import torch
import zmq

from spectre.engine.build import build_engine
from spectre.engine.commands import Command, Failed, Ready
from spectre.engine.engine import Engine
from spectre.engine.process.heartbeat import beat_while
from spectre.errors import LESS_MEMORY, SetupError
from spectre.link.sockets import Socket, offer, readable
from spectre.logs import configure_logging
from spectre.models.checkpoint import Checkpoint
from spectre.settings import Settings

LIFELINE = 0  # standard input is a socket, whose other end the parent holds
# An engine with no outputs still reports this often, so that the metrics stay current.
REPORT_SECONDS = 0.1
# An idle engine checks this often that no KV page has leaked.
AUDIT_SECONDS = 10.0
# Python's default of 700 would run the garbage collector several times in a round.
OBJECTS_BETWEEN_COLLECTIONS = 50_000


def main(arguments: bytes) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _run(*pickle.loads(arguments))


def _exit_with_parent() -> None:
    """The lifeline closes however the parent dies."""
    try:
        os.read(LIFELINE, 1)
    finally:
        os._exit(0)


def _build(settings: Settings, checkpoint: Checkpoint, draft: Checkpoint | None) -> Engine:
    try:
        return build_engine(settings, checkpoint, draft)
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch says so only in words.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "alloc" in str(error):
            raise SetupError(f"Too little memory for {checkpoint.name}. {LESS_MEMORY}") from None
        raise


def _run(settings: Settings, checkpoint: Checkpoint, draft: Checkpoint | None, path: str) -> None:
    configure_logging(settings.log_level, settings.log_format)
    with zmq.Context() as context, context.socket(zmq.PAIR) as socket:
        socket.sndhwm = socket.rcvhwm = 0
        socket.linger = 1000
        socket.connect(path)
        try:
            engine = _build(settings, checkpoint, draft)
        except SetupError as error:
            socket.send(msgspec.msgpack.encode(Failed(str(error))))
            return
        ready = Ready(engine.runner.capacity.window, engine.runner.vocab_size)
        quiet_collector()
        socket.send(msgspec.msgpack.encode(ready))
        try:
            _Loop(engine, socket).run(settings.stall_timeout)
        finally:
            engine.close()


def quiet_collector() -> None:
    """A full collection over torch's objects takes 100 ms, and a round makes few cycles."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)


class _Loop:
    def __init__(self, engine: Engine, socket: Socket) -> None:
        self._engine, self._socket = engine, socket
        self._progress = 0  # reports that showed a finished step, or nothing to do

    def run(self, stall_timeout: float) -> None:
        engine, socket = self._engine, self._socket
        self._start_heartbeat(stall_timeout)
        decode, encode = msgspec.msgpack.Decoder(Command).decode, msgspec.msgpack.Encoder().encode
        reported_at = audited_at = -math.inf
        while True:
            while readable(socket):
                engine.handle(decode(socket.recv()))
            sleep = engine.step()
            now = time.monotonic()
            if engine.has_outputs or now - reported_at > REPORT_SECONDS:
                report, reported_at = engine.report(), now
                offer(socket, encode(report))  # its queue has no limit, so none is dropped
                if report.outputs or report.rounds or engine.idle:
                    self._progress += 1
            if sleep > 0:
                quiet = engine.idle and not engine.stats.lent_sessions
                if quiet and now - audited_at > AUDIT_SECONDS:
                    engine.audit()
                    audited_at = now
                watched = [socket, *(each for link in engine.links for each in link.sockets)]
                zmq.zmq_poll([(each, zmq.POLLIN) for each in watched], math.ceil(sleep * 1000))

    def _start_heartbeat(self, timeout: float) -> None:
        """On a CPU a healthy step can take minutes, so there this thread's CPU time is progress.

        On a GPU that would prove nothing, since the thread spins while it waits for a hung device.
        """
        cpu_time = partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident()))
        progress = (lambda: self._progress) if self._engine.runner.overlaps else cpu_time
        threading.Thread(target=beat_while, args=(progress, LIFELINE, timeout), daemon=True).start()
