"""The engine's process: commands in, steps, one report a round out."""

import gc
import math
import multiprocessing
import signal
import time

import msgspec
import zmq

from spectre.checkpoint import Checkpoint
from spectre.commands import Command, Failed, Ready
from spectre.engine.build import build_engine
from spectre.engine.engine import Engine
from spectre.errors import SetupError
from spectre.link.sockets import Socket, offer, readable
from spectre.logs import configure_logging
from spectre.settings import Settings

REPORT_INTERVAL = 0.1
AUDIT_INTERVAL = 10.0
PARENT_INTERVAL = 0.5


def run(settings: Settings, checkpoint: Checkpoint, draft: Checkpoint | None, path: str) -> None:
    # Ctrl-C reaches the whole process group, and the parent decides when the engine stops.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    configure_logging()
    with zmq.Context() as context, context.socket(zmq.PAIR) as socket:
        socket.sndhwm = socket.rcvhwm = 0
        socket.linger = 1000
        socket.connect(path)
        try:
            engine = build_engine(settings, checkpoint, draft)
        except SetupError as error:
            socket.send(msgspec.msgpack.encode(Failed(str(error))))
            return
        ready = Ready(engine.runner.capacity.window, engine.runner.model.size.vocab)
        socket.send(msgspec.msgpack.encode(ready))
        gc.collect()
        gc.freeze()  # a full collection over torch's and transformers' objects takes 100 ms
        try:
            _serve(engine, socket)
        finally:
            engine.close()


def _serve(engine: Engine, socket: Socket) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    decode, encode = msgspec.msgpack.Decoder(Command).decode, msgspec.msgpack.Encoder().encode
    reported_at = audited_at = checked_at = -math.inf
    while True:
        while readable(socket):
            engine.obey(decode(socket.recv()))
        sleep = engine.step()
        now = time.monotonic()
        if engine.has_outputs or now - reported_at > REPORT_INTERVAL:
            offer(socket, encode(engine.report()))  # its queue has no limit, so none is dropped
            reported_at = now
        if now - checked_at > PARENT_INTERVAL:
            if not parent.is_alive():
                return
            checked_at = now
        if sleep > 0:
            if engine.idle and now - audited_at > AUDIT_INTERVAL and not engine.stats.lent_sessions:
                engine.audit()
                audited_at = now
            watched = [socket, *(each for link in engine.links for each in link.sockets)]
            zmq.zmq_poll([(each, zmq.POLLIN) for each in watched], math.ceil(sleep * 1000))
