"""The engine's process: commands in, steps, one report a round out."""

import gc
import math
import os
import pickle
import threading
import time

import msgspec
import torch
import zmq

from spectre.engine.build import build_engine
from spectre.engine.commands import Command, Failed, Ready
from spectre.engine.engine import Engine
from spectre.errors import LESS_MEMORY, SetupError
from spectre.link.sockets import Socket, offer, readable
from spectre.logs import configure_logging
from spectre.models.checkpoint import Checkpoint
from spectre.settings import Settings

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
    """The parent holds the other end of standard input, which closes however it dies."""
    try:
        os.read(0, 1)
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
        socket.send(msgspec.msgpack.encode(ready))
        quiet_collector()
        try:
            _serve(engine, socket)
        finally:
            engine.close()


def quiet_collector() -> None:
    """A full collection over torch's objects takes 100 ms, and a round makes few cycles."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)


def _serve(engine: Engine, socket: Socket) -> None:
    decode, encode = msgspec.msgpack.Decoder(Command).decode, msgspec.msgpack.Encoder().encode
    reported_at = audited_at = -math.inf
    while True:
        while readable(socket):
            engine.handle(decode(socket.recv()))
        sleep = engine.step()
        now = time.monotonic()
        if engine.has_outputs or now - reported_at > REPORT_SECONDS:
            offer(socket, encode(engine.report()))  # its queue has no limit, so none is dropped
            reported_at = now
        if sleep > 0:
            if engine.idle and now - audited_at > AUDIT_SECONDS and not engine.stats.lent_sessions:
                engine.audit()
                audited_at = now
            watched = [socket, *(each for link in engine.links for each in link.sockets)]
            zmq.zmq_poll([(each, zmq.POLLIN) for each in watched], math.ceil(sleep * 1000))
