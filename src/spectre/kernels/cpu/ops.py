"""The CPU's fast path: the C in `c/`, built on first use. With no compiler, torch does it all."""

import ctypes
import hashlib
import logging
import os
import subprocess
import tempfile
from ctypes import c_float, c_int, c_long, c_void_p
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from spectre.kernels import Attend, Memory
from spectre.kernels.layout import Batch, Rows
from spectre.kernels.reference.ops import TorchOps
from spectre.kernels.weights import Dimensions, Layer, Linear

log = logging.getLogger(__name__)

MAX_HEAD = 256  # attention keeps a page of keys and values on the stack
BUILD_SECONDS = 120
_SOURCES = sorted(Path(__file__).with_name("c").iterdir())
_FLAGS = ["-O2", "-shared", "-fPIC", "-pthread", "-fno-strict-aliasing"]


def instruction_sets() -> list[tuple[str, ...]]:
    """The compiler's flags for each build that this CPU can run, fastest first."""
    if not torch.cpu._is_avx2_supported():
        return []
    avx512, avx2 = ("-mavx512bf16",), ("-mavx2", "-mfma")
    return [avx512, avx2] if torch.cpu._is_avx512_bf16_supported() else [avx2]


def _build(library: Path, flags: list[str]) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    # Moved into place whole, because a target and its drafter may both be building it.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        built = Path(folder, library.name)
        sources = [str(source) for source in _SOURCES if source.suffix == ".c"]
        command = [os.environ.get("CC", "cc"), *flags, *sources, "-o", str(built), "-lm"]
        subprocess.run(command, check=True, capture_output=True, timeout=BUILD_SECONDS)
        built.replace(library)


@cache
def load_kernels(instructions: tuple[str, ...]) -> ctypes.CDLL | None:
    flags = [*_FLAGS, *instructions]
    try:
        source = b"".join(map(Path.read_bytes, _SOURCES)) + str(flags).encode()
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        library = home / "spectre" / f"kernels-{hashlib.sha256(source).hexdigest()[:16]}.so"
        if not library.exists():
            _build(library, flags)
        kernels = ctypes.CDLL(str(library))
    except (OSError, RuntimeError, subprocess.SubprocessError) as error:
        log.info("The CPU will be slower, as Spectre's kernels could not be built: %s", error)
        return None
    kernels.linear.argtypes = [c_void_p] * 5 + [c_long] * 3 + [c_float] + [c_int] * 3
    kernels.attention.argtypes = [ctypes.POINTER(_Step), *[c_void_p] * 4, c_long, c_int]
    return kernels


class _Step(ctypes.Structure):
    """`Step` in attention.c."""

    _fields_ = (("arrays", c_void_p * 9), ("sizes", c_long * 6), ("epsilon", c_float))


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def compiled_ops(size: Dimensions) -> "CompiledOps | None":
    """The fastest build that can take a model of this size, if there is one."""
    for kernels in filter(None, map(load_kernels, instruction_sets())):
        if (ops := CompiledOps(size, kernels)).fits:
            return ops
    return None


class CompiledOps(TorchOps):
    """Products and attention in C, for bfloat16. The embedding and sampling stay in torch."""

    def __init__(self, size: Dimensions, kernels: ctypes.CDLL) -> None:
        super().__init__(size)
        self._kernels = kernels
        self._vector = c_int.in_dll(kernels, "floats_in_vector").value
        self._panel = 2 * self._vector  # how many of a product's outputs are summed together

    @property
    def fits(self) -> bool:
        size = self._size
        widths = size.hidden, size.inner, size.vocab, size.head
        whole_panels = all(width % self._panel == 0 for width in widths)
        # Attention holds the scores of all the query heads that share a KV head in one vector.
        group_fits = size.heads <= self._vector * size.kv_heads
        return whole_panels and group_fits and size.head <= MAX_HEAD

    def tile(self, tokens: int, rows: Rows) -> int:
        return self._vector * self._size.kv_heads // self._size.heads

    def prepare(self, linear: Linear) -> None:
        """Gives a weight the layout that `linear` in linear.c describes."""
        rows, columns = linear.weight.shape
        pairs = linear.weight.view(torch.int32)
        panels = pairs.view(rows // self._panel, self._panel, -1).transpose(1, 2)
        linear.weight = panels.contiguous().view(torch.bfloat16).view(rows, columns)

    def _product(
        self, out: Tensor, x: Tensor, linear: Linear, norm: Tensor | None, *, gated: bool = False
    ) -> Tensor:
        """With a `norm`, x is normed first. With none, the product is added to `out`."""
        x, added, threads = x.contiguous(), norm is None, torch.get_num_threads()
        failed = self._kernels.linear(
            *map(_address, (out, x, linear.weight, linear.bias, norm)),
            *out.shape, x.shape[1], self._size.epsilon, gated, added, threads,
        )  # fmt: skip
        if failed:
            raise MemoryError
        return out

    def norm_linear(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor:
        return self._product(x.new_empty(x.shape[0], linear.weight.shape[0]), x, linear, norm)

    def norm_gate(self, x: Tensor, norm: Tensor, gate_up: Linear) -> Tensor:
        return self._product(
            x.new_empty(x.shape[0], self._size.inner), x, gate_up, norm, gated=True
        )

    def add_linear(self, x: Tensor, update: Tensor, linear: Linear) -> Tensor:
        return self._product(x, update, linear, None)

    def attention(self, batch: Batch, memory: Memory) -> Attend:
        size, tables, tokens = self._size, memory.tables, batch.shape.tokens
        arrays = batch.lane, batch.slot, batch.position, batch.visible, batch.stride
        tiles = batch.tile_first, batch.tile_size
        counts = tokens, int(batch.tile_size.count_nonzero())
        step = _Step(
            tuple(map(_address, (*arrays, *tiles, tables.pages, memory.rotary))),
            (tables.width, *counts, size.heads, size.kv_heads, size.head),
            size.epsilon,
        )

        def attend(qkv: Tensor, layer: Layer, cache: Tensor) -> Tensor:
            out = qkv.new_empty(tokens, size.heads * size.head)
            pointers = map(_address, (out, qkv, cache, layer.qk_norm))
            self._kernels.attention(step, *pointers, layer.sliding_window, torch.get_num_threads())
            return out

        return attend
