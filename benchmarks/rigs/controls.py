"""How a race steers a synthetic server from outside, through a folder that the two share.

A server does its imports at once, and then waits for its turn on the GPU. Later, orders change its
load, or make it time its kernels.
"""

import json
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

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
# At the server's end, by name. Each rig adds those that it can carry out.
ORDERS: dict[str, Callable[..., object]] = {}


class Controls:
    """The race's end."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.environment = {VARIABLE: str(folder)}
        os.mkfifo(folder / "orders")  # the server sleeps on it, so it costs nothing until used

    def let_load(self) -> None:
        (self._folder / "turn").touch()

    def order(self, name: str, *arguments: object) -> Any:
        answer = self._folder / "answer"
        answer.unlink(missing_ok=True)
        # Without blocking, because nothing reads it if the server has died.
        with open(os.open(self._folder / "orders", os.O_WRONLY | os.O_NONBLOCK), "w") as orders:
            print(json.dumps([name, *arguments]), file=orders)
        wait_until(answer.exists, f"the server has carried out {name}", 20)
        return json.loads(answer.read_text())

    def start_timing(self) -> None:
        self.order("start_timing")

    def stop_timing(self) -> dict[str, float]:
        """The milliseconds that the GPU spent in each kernel, by its name."""
        return self.order("stop_timing")


def by_kind(kernels: dict[str, float]) -> dict[str, float]:
    times = dict.fromkeys(KINDS, 0.0)
    for name, milliseconds in kernels.items():
        times[next(kind for kind, names in KINDS.items() if names.search(name))] += milliseconds
    return times


def wait_for_turn() -> None:
    while VARIABLE in os.environ and not Path(os.environ[VARIABLE], "turn").exists():
        time.sleep(0.2)


def steerable(tensors: Callable[[], Iterable[tuple[str, Tensor]]]) -> Iterator[tuple[str, Tensor]]:
    """The process that loads these weights is the one that takes the race's orders."""
    if VARIABLE in os.environ and "start_timing" not in ORDERS:
        ORDERS["start_timing"] = _start_timing
        threading.Thread(target=_obey, args=(Path(os.environ[VARIABLE]),), daemon=True).start()
    return iter(tensors())


@torch.inference_mode()
def _obey(folder: Path) -> None:
    # Since it also holds the pipe open for writing, the race's end may come and go.
    with open(os.open(folder / "orders", os.O_RDWR)) as orders:
        for name, *arguments in map(json.loads, orders):
            (unfinished := folder / "unfinished").write_text(json.dumps(ORDERS[name](*arguments)))
            unfinished.rename(folder / "answer")


def _start_timing() -> None:
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])

    def stop() -> dict[str, float]:
        profile.stop()
        return own_times(profile)

    ORDERS["stop_timing"] = stop
    profile.start()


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
