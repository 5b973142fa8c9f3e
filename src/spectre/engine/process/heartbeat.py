"""How the HTTP process tells an engine that is slow from one that is frozen."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable

# The engine looks for its own progress this many times in each --stall-timeout.
CHECKS = 10


def beat_while(progress: Callable[[], float], lifeline: int, timeout: float) -> None:
    """Runs in a thread of the engine's process, and sends a byte whenever `progress` has moved."""
    last = None
    with contextlib.suppress(OSError):  # the other end has closed
        while True:
            if (now := progress()) != last:
                os.write(lifeline, b".")
            last = now
            time.sleep(timeout / CHECKS)


async def falls_silent(
    lifeline: socket.socket, timeout: float, started: Callable[[], bool]
) -> bool:
    """Waits until the engine's beats stop for `timeout` seconds (True), or it exits (False)."""
    loop, missed = asyncio.get_running_loop(), 0
    readable = asyncio.Event()
    loop.add_reader(lifeline, readable.set)
    try:
        # Misses are counted, and not seconds, so that suspending the whole server is no stall.
        while missed < CHECKS:
            # Python 3.11's `wait_for` would lose a cancellation that came together with a beat.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout / CHECKS):
                    await readable.wait()
            readable.clear()
            try:
                if not lifeline.recv(1024):
                    return False
                missed = 0
            except BlockingIOError:
                missed += started()
            except ConnectionError:
                return False
        return True
    finally:
        loop.remove_reader(lifeline)
