"""Starts an engine in its own process, and streams each request's outputs from it."""

import asyncio
import itertools
import multiprocessing
import os
import shutil
import tempfile
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager

import msgspec
import zmq
import zmq.asyncio

from spectre.checkpoint import Checkpoint
from spectre.commands import Abort, Command, Event, Failed, Output, Ready, Report, Stats, Submit
from spectre.core.journal import Round
from spectre.errors import SetupError
from spectre.settings import Settings

KEPT_ROUNDS = 4096


class EngineDiedError(Exception):
    def __init__(self) -> None:
        super().__init__("The engine has stopped")


def _engine_main(
    settings: Settings, checkpoint: Checkpoint, draft: Checkpoint | None, path: str
) -> None:
    from spectre.engine.process import run

    run(settings, checkpoint, draft, path)


def _tune_threads(settings: Settings) -> None:
    """The child inherits these, and reads them as it imports torch."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if settings.lend or (settings.drafter and settings.borrows):
        # torch's idle threads spin for milliseconds, on cores that the other side may need.
        os.environ.setdefault("GOMP_SPINCOUNT", "6000")


class EngineClient:
    def __init__(self, socket: zmq.asyncio.Socket) -> None:
        self._socket = socket
        self._ids = itertools.count()
        self._streams: dict[int, asyncio.Queue[Output | None]] = {}
        self.ready: asyncio.Future[Ready] = asyncio.get_running_loop().create_future()
        self.died = asyncio.Event()
        self.stats = Stats()
        self.rounds: deque[Round] = deque(maxlen=KEPT_ROUNDS)

    def send(self, command: Command) -> None:
        # The queue has no limit, so this needs no await, and works in a cancelled task too.
        if not self.died.is_set():
            self._socket.send(msgspec.msgpack.encode(command))

    def new_id(self) -> int:
        return next(self._ids)

    async def generate(self, submit: Submit) -> AsyncGenerator[Output]:
        """Yields outputs until one finishes. Closing it early aborts the request."""
        if self.died.is_set():
            raise EngineDiedError
        queue = self._streams[submit.id] = asyncio.Queue()
        self.send(submit)
        finished = False
        try:
            while not finished:
                if (output := await queue.get()) is None:
                    raise EngineDiedError
                finished = output.finish is not None
                yield output
        finally:
            del self._streams[submit.id]
            if not finished:
                self.send(Abort(submit.id))

    async def listen(self) -> None:
        decode = msgspec.msgpack.Decoder(Event).decode
        while True:
            event = decode(await self._socket.recv())
            if isinstance(event, Report):
                self.stats = event.stats
                self.rounds += event.rounds
                for output in event.outputs:
                    if queue := self._streams.get(output.id):
                        queue.put_nowait(output)
            elif isinstance(event, Failed):
                self.ready.set_exception(SetupError(event.reason))
            else:
                self.ready.set_result(event)

    def mourn(self) -> None:
        self.died.set()
        if not self.ready.done():
            self.ready.set_exception(SetupError("The engine stopped while it was starting"))
        for queue in self._streams.values():
            queue.put_nowait(None)


@asynccontextmanager
async def start_engine(
    settings: Settings, checkpoint: Checkpoint, draft: Checkpoint | None = None
) -> AsyncIterator[EngineClient]:
    """Yields once the engine is ready, and stops its process afterwards."""
    loop, folder = asyncio.get_running_loop(), tempfile.mkdtemp(prefix="spectre-")
    if len(os.fsencode(folder)) > 100:  # a socket's path has 107 bytes at most
        os.rmdir(folder)
        folder = tempfile.mkdtemp(prefix="spectre-", dir="/tmp")
    path, context = f"ipc://{folder}/engine", zmq.asyncio.Context()
    socket = context.socket(zmq.PAIR)
    socket.sndhwm = socket.rcvhwm = socket.linger = 0
    socket.bind(path)
    client = EngineClient(socket)
    _tune_threads(settings)
    process = multiprocessing.get_context("spawn").Process(
        target=_engine_main, args=(settings, checkpoint, draft, path), daemon=True
    )
    await asyncio.to_thread(process.start)

    def exited() -> None:
        loop.remove_reader(process.sentinel)
        loop.call_later(0.05, client.mourn)  # its last words may still be in the socket

    loop.add_reader(process.sentinel, exited)
    listening = asyncio.create_task(client.listen())
    try:
        await client.ready
        yield client
    finally:
        loop.remove_reader(process.sentinel)
        listening.cancel()
        client.mourn()
        process.kill()  # it holds nothing that needs saving
        process.join()
        context.destroy()
        shutil.rmtree(folder, ignore_errors=True)
