"""The CPU's fast path: `native.c`, compiled on first use. With no compiler, torch does the work."""

import ctypes
import hashlib
import logging
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from spectre.engine.kernels.plain import TorchOps
from spectre.engine.weights import Dimensions, Linear

log = logging.getLogger(__name__)

COLUMNS = 32
_SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = ["-O2", "-shared", "-fPIC", "-fopenmp", "-fno-strict-aliasing", "-mavx512bf16"]


def _build(library: Path) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    # Moved into place whole, because a target and its drafter may both be building it.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        built = Path(folder, library.name)
        command = [os.environ.get("CC", "cc"), *_FLAGS, str(_SOURCE), "-o", str(built), "-lm"]
        subprocess.run(command, check=True, capture_output=True, timeout=120)
        built.replace(library)


@cache
def load_kernel() -> Callable[..., int] | None:
    if not torch.cpu._is_avx512_bf16_supported():
        return None
    try:
        digest = hashlib.sha256(_SOURCE.read_bytes() + str(_FLAGS).encode()).hexdigest()[:16]
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        if not (library := home / "spectre" / f"native-{digest}.so").exists():
            _build(library)
        kernel = ctypes.CDLL(str(library)).linear
    except (OSError, RuntimeError, subprocess.SubprocessError) as error:
        log.info("Using torch's slower CPU kernels, as Spectre's could not be built: %s", error)
        return None
    kernel.argtypes = [ctypes.c_void_p] * 5 + [ctypes.c_long] * 3 + [ctypes.c_float] + [ctypes.c_int] * 3
    return kernel


def native_ops(size: Dimensions) -> "NativeOps | None":
    widths = size.hidden, size.inner, size.vocab, size.head
    kernel = None if any(width % COLUMNS for width in widths) else load_kernel()
    return NativeOps(size, kernel) if kernel else None


class NativeOps(TorchOps):
    def __init__(self, size: Dimensions, kernel: Callable[..., int]) -> None:
        super().__init__(size)
        self._kernel = kernel

    def prepare(self, linear: Linear) -> None:
        rows, columns = linear.weight.shape
        pairs = linear.weight.view(torch.int32).view(rows // COLUMNS, COLUMNS, columns // 2)
        linear.weight = pairs.transpose(1, 2).contiguous().view(torch.bfloat16).view(rows, columns)

    def _run(
        self, out: Tensor, x: Tensor, linear: Linear, norm: Tensor | None, *, gated: bool = False
    ) -> Tensor:
        x = x.contiguous()
        bias, gain = (None if each is None else each.data_ptr() for each in (linear.bias, norm))
        if self._kernel(
            out.data_ptr(), x.data_ptr(), linear.weight.data_ptr(), bias, gain,
            *out.shape, x.shape[1], self._size.epsilon, gated, norm is None, torch.get_num_threads(),
        ):  # fmt: skip
            raise MemoryError
        return out

    def norm_linear(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor:
        return self._run(x.new_empty(x.shape[0], linear.weight.shape[0]), x, linear, norm)

    def norm_gate(self, x: Tensor, norm: Tensor, gate_up: Linear) -> Tensor:
        return self._run(x.new_empty(x.shape[0], self._size.inner), x, gate_up, norm, gated=True)

    def add_linear(self, x: Tensor, update: Tensor, linear: Linear) -> Tensor:
        return self._run(x, update, linear, None)
