import asyncio
import socket

import pytest

from spectre.engine.process.heartbeat import falls_silent


@pytest.mark.parametrize("turns", range(5))
def test_the_watch_can_be_cancelled_just_as_a_beat_arrives(turns):
    async def run():
        ours, engines = socket.socketpair()
        with ours, engines:
            ours.setblocking(False)
            watch = asyncio.create_task(falls_silent(ours, 1, lambda: True))
            await asyncio.sleep(0.01)
            engines.send(b".")
            for _ in range(turns):
                await asyncio.sleep(0)
            watch.cancel()
            await asyncio.wait([watch])
            return watch.cancelled()

    assert asyncio.run(run())
