"""How a race steers a synthetic server from outside, through a folder that the two share.

A server does its imports at once, and then waits for its turn on the GPU. Later, an order makes it
start or stop timing its kernels.
"""

import json
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.rigs.servers import wait_until

VARIABLE = "RACE_FOLDER"
# By their names in Spectre, vLLM, cuBLAS and CUTLASS. FlashAttention's names mention CUTLASS too.
KINDS = {
    "attention": re.compile(r"attention|flash", re.IGNORECASE),
    "products": re.compile(r"gemm|gemv|nvjet|splitk|cutlass|product|moe_kernel", re.IGNORECASE),
    "the rest": re.compile(""),
}


class Controls:
    """The race's end."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.environment = {VARIABLE: str(folder)}
        os.mkfifo(folder / "orders")  # the server sleeps on it, so it costs nothing until used

    def let_load(self) -> None:
        (self._folder / "turn").touch()

    def _toggle(self) -> dict[str, float]:
        answer = self._folder / "kernels"
        answer.unlink(missing_ok=True)
        os.close(os.open(self._folder / "orders", os.O_WRONLY | os.O_NONBLOCK))
        wait_until(answer.exists, "the server's profiler answers", 20)
        return json.loads(answer.read_text())

    def start_timing(self) -> None:
        self._toggle()

    def stop_timing(self) -> dict[str, float]:
        """The milliseconds that the GPU spent in each kernel, by its name."""
        return self._toggle()


def by_kind(kernels: dict[str, float]) -> dict[str, float]:
    times = dict.fromkeys(KINDS, 0.0)
    for name, milliseconds in kernels.items():
        times[next(kind for kind, names in KINDS.items() if names.search(name))] += milliseconds
    return times


def wait_for_turn() -> None:
    while VARIABLE in os.environ and not Path(os.environ[VARIABLE], "turn").exists():
        time.sleep(0.2)


def timeable(tensors: Callable[[], Iterable[tuple[str, Tensor]]]) -> Iterator[tuple[str, Tensor]]:
    """The process that loads these weights is the one whose kernels a race can time."""
    if VARIABLE in os.environ:
        folder = Path(os.environ[VARIABLE])
        threading.Thread(target=_time_kernels, args=(folder,), daemon=True).start()
    return iter(tensors())


def _time_kernels(folder: Path) -> None:
    def answer(kernels: dict[str, float]) -> None:
        (unfinished := folder / "unfinished").write_text(json.dumps(kernels))
        unfinished.rename(folder / "kernels")

    while True:
        (folder / "orders").read_bytes()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            answer({})
            (folder / "orders").read_bytes()
        answer(own_times(profile))


def own_times(profile: torch.profiler.profile) -> dict[str, float]:
    """A kernel may start early and wait for the one before it, so it counts from that one's end."""
    events = profile.profiler.kineto_results.events()
    on_gpu = (each for each in events if each.device_type() == torch.autograd.DeviceType.CUDA)
    times, free_at = Counter[str](), 0
    for end, start, name in sorted(
        (each.end_ns(), each.start_ns(), each.name()) for each in on_gpu
    ):
        times[name] += (end - max(start, free_at)) / 1e6
        free_at = end
    return dict(times.most_common())
