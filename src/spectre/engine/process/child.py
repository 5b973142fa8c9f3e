"""Starts the engine's process early, so that it imports torch while the model is downloaded."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from spectre.settings import Settings

# Not multiprocessing, which would run the user's script again in the child. Ctrl-C and a service
# manager's signals reach the whole process group, and the parent decides when the engine stops.
_BOOT = """
import pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGHUP, signal.SIG_IGN)
def receive():
    try:
        return pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):
        sys.exit()
sys.path[:] = receive()
from transformers import AutoConfig, AutoTokenizer
from spectre.engine.process.loop import main
main(receive())
"""


class Child(NamedTuple):
    process: "subprocess.Popen[bytes]"
    lifeline: socket.socket  # each process learns of the other's death when this closes


@contextlib.contextmanager
def spawned(settings: Settings) -> Iterator[Child]:
    """The child waits for the pickled bytes of `main`'s arguments on the lifeline."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            command = [sys.executable, "-P", "-c", _BOOT]
            process = subprocess.Popen(command, stdin=theirs.fileno(), env=_environment(settings))
        try:
            ours.sendall(pickle.dumps(sys.path))
            yield Child(process, ours)
        finally:
            process.kill()  # it holds nothing that needs saving
            process.wait()


def _environment(settings: Settings) -> dict[str, str]:
    """torch reads these as it is imported, so they must be set before the child starts."""
    defaults = {"THP_MEM_ALLOC_ENABLE": "1"}
    if settings.lend or (settings.drafter and settings.borrows):
        # torch's idle threads spin for milliseconds, on cores that the other side may need.
        defaults["GOMP_SPINCOUNT"] = "6000"
    return defaults | dict(os.environ)
