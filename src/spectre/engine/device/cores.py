"""Sharing a CPU between a drafter and the targets on its host."""

import time
from typing import Any

import torch

from spectre.engine.device.interface import Device, Hooks, Launched
from spectre.engine.sequence import NO_DECODES, Decodes, Row, Samples
from spectre.speculation.drafter.lender import Lender


class SharedCores:
    """A device that takes half of the cores while a target is verifying.

    Two processes that each take every core are slower than two that take half.
    """

    def __init__(self, device: Device, lender: Lender) -> None:
        self._device, self._lender = device, lender
        self.capacity, self.vocab_size = device.capacity, device.vocab_size
        self.overlaps = device.overlaps
        self._all_threads = torch.get_num_threads()

    def launch(
        self,
        rows: list[Row],
        hooks: Hooks | None = None,
        steps: int = 1,
        decodes: Decodes = NO_DECODES,
    ) -> Launched:
        threads = self._all_threads
        if self._lender.targets_busy(time.monotonic()):
            threads = max(threads // 2, 1)
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        return self._device.launch(rows, hooks, steps, decodes)

    def rehearse(self, decodes: Decodes) -> None:
        self._device.rehearse(decodes)

    def collect(self, ticket: Any) -> tuple[Samples, float]:
        return self._device.collect(ticket)
