"""Lays the layers' KV out in pages, so that sliding layers can free what is behind their window.

Layers are in cache groups, each with a page table of its own, and a page holds one group's KV. All
pages have one size and come from one pool, so short and long requests share all of the memory. The
first group keeps the whole text. It has every layer with full attention, and the others slide.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from spectre.kernels.layout import KEPT_PAST_WINDOW, PAGE, Cache
from spectre.kernels.weights import Heads

# Each group adds to the host's work for a page, and to the device's tables.
MOST_GROUPS = 8
# The last group's pages may be partly empty. A short request then takes this much more memory.
MOST_PADDING = 1.15


class _Place(NamedTuple):
    """A buffer has a row for each slot of each page, and is shared by a layer of every group."""

    group: int
    buffer: int
    column: int


def _values(heads: Heads) -> int:
    """In a token's keys and values."""
    return 2 * heads.kv * heads.width


class CacheLayout:
    def __init__(self, layers: Sequence[Heads], dtype: torch.dtype, longest: int = 0) -> None:
        """Layers slide only if a sequence's `longest` is well past their window."""
        self._layers, self._dtype = layers, dtype
        self.kept = max(each.sliding_window for each in layers) + KEPT_PAST_WINDOW
        # Layers are put in a line of rows, with full attention first. Narrow ones share a row.
        row, column, widest, whole_rows = 0, 0, max(map(_values, layers)), 1
        in_line: dict[int, tuple[int, int]] = {}
        for index, heads in sorted(enumerate(layers), key=lambda pair: pair[1].sliding_window > 0):
            if column + _values(heads) > widest:
                row, column = row + 1, 0
            in_line[index], column = (row, column), column + _values(heads)
            if not heads.sliding_window or longest < 2 * self.kept:
                whole_rows = row + 1

        # The line is then cut into groups, the shortest that hold all of full attention in one.
        for buffers in range(whole_rows, (rows := row + 1) + 1):
            self.groups = -(-rows // buffers)
            if self.groups <= MOST_GROUPS and self.groups * buffers <= MOST_PADDING * rows:
                break
        self._places, self._widths = list[_Place](), [0] * buffers
        for index, heads in enumerate(layers):
            row, column = in_line[index]
            self._places.append(place := _Place(row // buffers, row % buffers, column))
            self._widths[place.buffer] = max(self._widths[place.buffer], column + _values(heads))

    @property
    def page_bytes(self) -> int:
        return PAGE * sum(self._widths) * self._dtype.itemsize

    def allocate(self, pages: int, device: torch.device) -> list[Cache]:
        # One allocation, because the allocator would round each buffer up.
        sizes = [pages * PAGE * width for width in self._widths]
        buffers = torch.empty(sum(sizes), dtype=self._dtype, device=device).split(sizes)
        caches = []
        for heads, (group, buffer, column) in zip(self._layers, self._places, strict=True):
            kv = buffers[buffer].view(pages * PAGE, -1)[:, column : column + _values(heads)]
            caches.append(Cache(kv.unflatten(1, (2, heads.kv, heads.width)), group))
        return caches
