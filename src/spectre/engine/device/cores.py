"""Sharing a CPU between a drafter and the targets on its host."""

import time
from typing import Any

import torch

from spectre.engine.device.interface import Device, Hooks
from spectre.speculation.drafter.lender import Lender


class SharedCores:
    """A device that takes half of the cores while a target is verifying.

    Two processes that each take every core are slower than two that take half.
    """

    def __init__(self, device: Device, lender: Lender) -> None:
        self._device, self._lender = device, lender
        self._all_threads = torch.get_num_threads()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def resume(self, ticket: Any, hooks: Hooks | None) -> None:
        threads = self._all_threads
        if self._lender.targets_busy(time.monotonic()):
            threads = max(threads // 2, 1)
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        self._device.resume(ticket, hooks)
