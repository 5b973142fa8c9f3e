"""Ways to make a real drafter not worth having."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator

from benchmarks.rigs.servers import free_port


def save_useless(model: str, folder: str) -> str:
    """The same model with its head shuffled: as sure of itself, and seldom right."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    weights = AutoModelForCausalLM.from_pretrained(model)
    head = weights.get_output_embeddings()
    order = torch.randperm(len(head.weight), generator=torch.Generator().manual_seed(0))
    # With its embedding shuffled alike, it could still copy from its context.
    head.weight, weights.config.tie_word_embeddings = torch.nn.Parameter(head.weight[order]), False
    weights.save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


async def _carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter, seconds: float) -> None:
    loop = asyncio.get_running_loop()
    with contextlib.suppress(ConnectionError):
        while data := await source.read(1 << 16):
            loop.call_later(seconds, sink.write, data)
    loop.call_later(seconds, sink.close)


@contextlib.contextmanager
def delayed(port: int, seconds: float) -> Iterator[int]:
    """Another loopback port that leads to this one, `seconds` later in each direction."""
    own, stop = free_port(), threading.Event()

    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        back, onward = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(_carry(reader, onward, seconds), _carry(back, writer, seconds))

    async def serve() -> None:
        async with await asyncio.start_server(join, "127.0.0.1", own):
            await asyncio.to_thread(stop.wait)

    thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
    thread.start()
    try:
        yield own
    finally:
        stop.set()
