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

MAX_HEAD = 256
_SOURCES = sorted(Path(__file__).with_name("c").iterdir())
_FLAGS = ["-O2", "-shared", "-fPIC", "-pthread", "-fno-strict-aliasing"]


def instruction_sets() -> list[tuple[str, ...]]:
    """The compiler's flags for each build that this CPU can run, fastest first."""
    if not torch.cpu._is_avx2_supported():
        return []
    return [("-mavx512bf16",)] * torch.cpu._is_avx512_bf16_supported() + [("-mavx2", "-mfma")]


def _build(library: Path, flags: list[str]) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    # Moved into place whole, because a target and its drafter may both be building it.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        built = Path(folder, library.name)
        sources = [str(source) for source in _SOURCES if source.suffix == ".c"]
        command = [os.environ.get("CC", "cc"), *flags, *sources, "-o", str(built), "-lm"]
        subprocess.run(command, check=True, capture_output=True, timeout=120)
        built.replace(library)


@cache
def load_kernels(instructions: tuple[str, ...]) -> ctypes.CDLL | None:
    flags = [*_FLAGS, *instructions]
    try:
        source = b"".join(map(Path.read_bytes, _SOURCES)) + str(flags).encode()
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        library = home / "spectre" / f"native-{hashlib.sha256(source).hexdigest()[:16]}.so"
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
    _fields_ = (("arrays", c_void_p * 9), ("sizes", c_long * 6), ("epsilon", c_float))


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def native_ops(size: Dimensions) -> "NativeOps | None":
    for kernels in filter(None, map(load_kernels, instruction_sets())):
        if (ops := NativeOps(size, kernels)).fits:
            return ops
    return None


class NativeOps(TorchOps):
    def __init__(self, size: Dimensions, kernels: ctypes.CDLL) -> None:
        super().__init__(size)
        self._kernels, self._lanes = kernels, c_int.in_dll(kernels, "lanes").value

    @property
    def fits(self) -> bool:
        size, lanes = self._size, self._lanes
        widths = size.hidden, size.inner, size.vocab, size.head
        whole = not any(width % (2 * lanes) for width in widths)
        return whole and size.head <= MAX_HEAD and size.heads <= lanes * size.kv_heads

    def tile(self, tokens: int, rows: Rows) -> int:
        return self._lanes * self._size.kv_heads // self._size.heads

    def prepare(self, linear: Linear) -> None:
        (rows, columns), panel = linear.weight.shape, 2 * self._lanes
        pairs = linear.weight.view(torch.int32).view(rows // panel, panel, -1).transpose(1, 2)
        linear.weight = pairs.contiguous().view(torch.bfloat16).view(rows, columns)

    def _run(
        self, out: Tensor, x: Tensor, linear: Linear, norm: Tensor | None, *, gated: bool = False
    ) -> Tensor:
        x, added, threads = x.contiguous(), norm is None, torch.get_num_threads()
        if self._kernels.linear(
            *map(_address, (out, x, linear.weight, linear.bias, norm)),
            *out.shape, x.shape[1], self._size.epsilon, gated, added, threads,
        ):  # fmt: skip
            raise MemoryError
        return out

    def norm_linear(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor:
        return self._run(x.new_empty(x.shape[0], linear.weight.shape[0]), x, linear, norm)

    def norm_gate(self, x: Tensor, norm: Tensor, gate_up: Linear) -> Tensor:
        return self._run(x.new_empty(x.shape[0], self._size.inner), x, gate_up, norm, gated=True)

    def add_linear(self, x: Tensor, update: Tensor, linear: Linear) -> Tensor:
        return self._run(x, update, linear, None)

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
