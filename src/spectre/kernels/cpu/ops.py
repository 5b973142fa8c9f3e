"""The CPU's fast path: the C in `c/`, built on first use. With no compiler, torch does it all."""

import ctypes
import hashlib
import logging
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_float, c_int, c_long, c_void_p
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from spectre.kernels import Attend, Memory
from spectre.kernels.cpu.delta import delta_net
from spectre.kernels.layout import Batch, Rows, States
from spectre.kernels.reference.ops import TorchOps
from spectre.kernels.weights import FP8, Attention, DeltaNet, Dimensions, Heads, Linear

log = logging.getLogger(__name__)

MAX_HEAD = 512  # attention keeps a page of keys and values on the stack
BUILD_SECONDS = 120
NO_GATE, SILU, GELU = range(3)  # as in linear.c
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
    structures = map(ctypes.POINTER, (_Step, _Heads))
    kernels.attention.argtypes = [*structures, *[c_void_p] * 6, c_long, c_int]
    return kernels


class _Step(ctypes.Structure):
    """`Step` in attention.c."""

    _fields_ = (("arrays", c_void_p * 8), ("sizes", c_long * 3), ("epsilon", c_float))


class _Heads(ctypes.Structure):
    """`Heads` in attention.c."""

    _fields_ = (("sizes", c_long * 10), ("scale", c_float), ("softcap", c_float))


@cache
def _for_c(heads: Heads) -> _Heads:
    sizes = heads.queries, heads.kv, heads.width, heads.rotated, heads.query_stride, heads.inputs
    options = heads.sliding_window, heads.gated, heads.normed_values, heads.stores
    return _Heads((*sizes, *options), heads.scale, heads.softcap)


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def compiled_ops(size: Dimensions) -> "CompiledOps | None":
    """The fastest build that can take a model of this size, if there is one."""
    for kernels in filter(None, map(load_kernels, instruction_sets())):
        if (ops := CompiledOps(size, kernels)).fits:
            return ops
    return None


class CompiledOps(TorchOps):
    """Products, attention and delta nets in C, for bfloat16. The rest stays in torch."""

    same_bits = True

    def __init__(self, size: Dimensions, kernels: ctypes.CDLL) -> None:
        super().__init__(size)
        self._kernels = kernels
        self._vector = c_int.in_dll(kernels, "floats_in_vector").value
        self._panel = 2 * self._vector  # how many of a product's outputs are summed together
        self._threads = 0  # of the kernels, while that is not torch's number

    @contextmanager
    def torch_on_one_thread(self) -> Iterator[None]:
        """For torch's small operations between the kernels.

        After each, torch's other threads would spin on the cores that the kernels need.
        """
        self._threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(self._threads)
            self._threads = 0

    @property
    def fits(self) -> bool:
        size = self._size
        widths = [size.hidden, size.inner, size.vocab]
        widths += [width for heads in size.heads for width in (heads.width, heads.rotated)]
        whole_panels = all(width % self._panel == 0 for width in widths)
        # Attention holds the scores of all the query heads that share a KV head in one vector.
        return whole_panels and all(
            heads.group <= self._vector and heads.width <= MAX_HEAD for heads in size.heads
        )

    def tile(self, tokens: int, rows: Rows) -> int:
        return self._vector // max(heads.group for heads in self._size.heads)

    def prepare(self, linear: Linear, experts: int = 1) -> None:
        """Gives a weight the layout that `linear` in linear.c describes, if it can have it."""
        rows, columns = linear.weight.shape
        if rows % (self._panel * experts) or columns % self._vector:
            return
        pairs = linear.weight.view(torch.int32)
        panels = pairs.view(rows // self._panel, self._panel, -1).transpose(1, 2)
        linear.weight = panels.contiguous().view(torch.bfloat16).view(rows, columns)
        linear.panel = self._panel

    def _product(
        self,
        x: Tensor,
        linear: Linear,
        norm: Tensor | None = None,
        gate: int = NO_GATE,
        onto: Tensor | None = None,
    ) -> Tensor:
        x, columns = x.contiguous(), len(linear.weight) // (2 if gate else 1)
        out = x.new_empty(len(x), columns) if onto is None else onto
        failed = self._kernels.linear(
            *map(_address, (out, x, linear.weight, linear.bias, norm)),
            *out.shape, x.shape[1], self._size.epsilon, gate, onto is not None,
            self._threads or torch.get_num_threads(),
        )  # fmt: skip
        if failed:
            raise MemoryError
        return out

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return self._product(x, linear) if linear.panel else super().linear(x, linear)

    def norm_linear(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor:
        if not linear.panel:
            return super().norm_linear(x, norm, linear)
        return self._product(x, linear, norm)

    def gate(self, x: Tensor, norm: Tensor | None, gate_up: Linear) -> Tensor:
        if not gate_up.panel or len(gate_up.weight) % (2 * self._panel):
            return super().gate(x, norm, gate_up)
        return self._product(x, gate_up, norm, GELU if self._size.gelu else SILU)

    def add_linear(self, x: Tensor, update: Tensor, linear: Linear) -> Tensor:
        if not linear.panel:
            return super().add_linear(x, update, linear)
        return self._product(update, linear, onto=x)

    def attention(self, batch: Batch, memory: Memory) -> Attend:
        if memory.caches[0].kv.dtype is FP8:
            return super().attention(batch, memory)
        tables, tokens, trees = memory.tables, batch.shape.tokens, batch.shape.trees
        arrays = batch.lane, batch.slot, batch.position, batch.visible, batch.stride
        tiles, ancestors = (batch.tile_first, batch.tile_size), batch.ancestors
        step = _Step(
            tuple(map(_address, (*arrays, *tiles, ancestors if trees else None))),
            (tables.width, tokens, int(batch.tile_size.count_nonzero())),
            self._size.epsilon,
        )

        def attend(qkv: Tensor, layer: Attention) -> Tensor:
            out = qkv.new_empty(tokens, layer.heads.queries * layer.heads.width)
            (kv, group, _), rotary = memory.caches[layer.cache], memory.rotaries[layer.rotary]
            pointers = map(_address, (out, qkv, kv, tables.pages[group], layer.qk_norm, rotary))
            threads = self._threads or torch.get_num_threads()
            self._kernels.attention(step, _for_c(layer.heads), *pointers, kv.stride(0), threads)
            return out

        return attend

    def delta_net(
        self, inputs: Tensor, rates: Tensor, net: DeltaNet, batch: Batch, states: States
    ) -> Tensor:
        if net.heads.key_width % self._vector or net.heads.value_width % self._vector:
            return super().delta_net(inputs, rates, net, batch, states)
        arguments = inputs, rates, net, batch, states, self._size.epsilon
        return delta_net(self._kernels, *arguments, self._threads or torch.get_num_threads())
