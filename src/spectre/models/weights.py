"""Gives a family the weights that it names, checked and in the form that the operations take."""

import copy
import logging
import math
import re
from collections.abc import Iterable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from spectre.errors import SetupError
from spectre.kernels import Ops
from spectre.kernels.weights import FP8, SCALE_BLOCK, Fp8Linear, Linear

log = logging.getLogger(__name__)

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# A model that also sees or hears keeps its decoder under one of these. A decoder that was saved
# without its head has no prefix at all.
_PREFIX = re.compile(r"(model\.)?(language_model\.)?(model\.)?")
_DECODER = "embed_tokens", "layers.", "norm.", "per_layer_"
_OF_A_MATRIX = ".weight", ".bias", "_scale", "_scale_inv"
# Each maker of FP8 checkpoints keeps these under another part of the layer.
_KV_SCALE = re.compile(r"[^\d]*\.(\d+)\..*\.(k|v|kv)(?:_|_proj\.output_)scale")
# Encoders of images and sound, and a draft head, which is loaded apart.
_OTHER_PARTS = (
    r"(model\.)?(visual|vision_\w+|audio_\w+|embed_(vision|audio)|multi_modal_projector|mtp)\..*"
)
_NOT_NEEDED = re.compile(
    f"{_OTHER_PARTS}"
    # Spectre scales FP8 inputs as they come. The scales of KV are noted apart.
    r"|.*[._]((input|output|prob|[qkv]|kv)_scale|activation_scale|input_scale_ub|weight_zero_point)"
    # Older releases of transformers stored what `rotary_table` works out.
    r"|.*inv_freq"
)


class _Stored(NamedTuple):
    """A matrix as the checkpoint has it. An FP8 one comes with its scales."""

    name: str
    linear: Linear


class Weights:
    def __init__(
        self,
        tensors: Iterable[tuple[str, Tensor]],
        ops: Ops,
        device: torch.device,
        dtype: torch.dtype,
        *,
        narrows: bool = False,
    ) -> None:
        """With `narrows`, the layers' 16-bit matrices become FP8."""
        self._unread, self.ops, self._narrows = iter(tensors), ops, narrows
        self.device, self.dtype = device, dtype
        # Those passed over on the way to another. They are mapped files, and take no memory.
        self._waiting: dict[str, Tensor] = {}
        self._kv_scales: dict[tuple[int, str], tuple[str, Tensor]] = {}  # by layer, and k, v or kv

    def find(self, *names: str) -> str | None:
        """One of these that the checkpoint has. It reads no further than it must."""
        while not (found := next((name for name in names if name in self._waiting), None)):
            if (entry := next(self._unread, None)) is None:
                return None
            if (scale := _KV_SCALE.fullmatch(entry[0])) and not re.match(_OTHER_PARTS, entry[0]):
                self._kv_scales[int(scale[1]), scale[2]] = entry
            if not _NOT_NEEDED.fullmatch(entry[0]):
                self._waiting[_usual_name(entry[0])] = entry[1]
        return found

    def copy(self) -> "Weights":
        """One from which the same tensors can be taken again."""
        self.find()
        other = copy.copy(self)
        other._waiting = dict(self._waiting)
        return other

    def _take(self, name: str, shape: tuple[int, ...], *, floats: bool = True) -> Tensor:
        if not self.find(name):
            raise SetupError(f"The checkpoint lacks {name}")
        if (tensor := self._waiting.pop(name)).shape != shape:
            raise SetupError(
                f"{name} has shape {list(tensor.shape)}; the config says {list(shape)}"
            )
        if tensor.is_floating_point() != floats or (
            tensor.itemsize == 1 and tensor.dtype is not FP8
        ):
            raise SetupError(f"{name} is stored as {tensor.dtype}, which Spectre cannot read")
        return tensor

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=dtype or self.dtype)

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        if (stored := self._take(name, shape)).dtype is FP8:
            raise SetupError(f"{name} is in FP8, which Spectre reads only for matrix products")
        return _fill(self._empty(*shape, dtype=dtype), stored, name)

    def indices(self, name: str, size: int) -> Tensor:
        return self._take(name, (size,), floats=False).to(self.device, torch.long)

    def norm(self, name: str, size: int, *, from_one: bool = False) -> Tensor:
        """Some families store a gain as its difference `from_one`."""
        return self.tensor(f"{name}.weight", size, dtype=torch.float32) + from_one

    def _matrices(self, name: str, *shape: int) -> list[_Stored]:
        """One matrix, or one for each expert if the shape has three sides."""
        tensor = self._take(name, shape)
        matrices = tensor.unbind() if tensor.ndim == 3 else [tensor]
        if tensor.dtype is not FP8:
            return [_Stored(name, Linear(matrix)) for matrix in matrices]
        # Despite its name, the weights are multiplied by the first of these too.
        if not (found := self.find(f"{name}_scale_inv", f"{name}_scale")):
            raise SetupError(f"The checkpoint has no scales for {name}, which is in FP8")
        scales = self._waiting.pop(found).float()
        if tensor.ndim == 3 and scales.shape[:1] != tensor.shape[:1]:
            raise SetupError(f"{found} does not have a scale for each of {len(tensor)} experts")
        pairs = zip(matrices, scales.unbind() if tensor.ndim == 3 else [scales], strict=True)
        return [_Stored(name, _with_scales(matrix, own, found)) for matrix, own in pairs]

    def _stacked(self, parts: list[_Stored], *, narrows: bool) -> Linear:
        """One matrix that holds them all, one under another."""
        sizes = [len(part.linear.weight) for part in parts]
        columns = parts[0].linear.weight.shape[1]
        fp8 = [part.linear for part in parts if isinstance(part.linear, Fp8Linear)]
        forms = {linear.blocked for linear in fp8}
        aligned = forms == {False} or all(size % SCALE_BLOCK == 0 for size in sizes)
        if self.ops.has_fp8 and len(fp8) == len(parts) and len(forms) == 1 and aligned:
            weight = self._empty(sum(sizes), columns, dtype=FP8)
            for place, linear in zip(weight.split(sizes), fp8, strict=True):
                place.copy_(linear.weight)
            scales = torch.cat([linear.scales for linear in fp8]).to(self.device)
            return Fp8Linear(weight, scales=scales, blocked=forms.pop())
        whole = Linear(self._empty(sum(sizes), columns))
        for place, (name, own) in zip(whole.weight.split(sizes), parts, strict=True):
            _fill(place, own.widened() if isinstance(own, Fp8Linear) else own.weight, name)
        return Fp8Linear.narrowed(whole) if narrows and self.ops.has_fp8 else whole

    def linear(
        self, rows: list[tuple[str, int]], inputs: int, *, bias: bool = False, exact: bool = False
    ) -> Linear:
        """Several named layers as one. An `exact` one is too small or delicate to be narrowed."""
        stored = {
            name: self._matrices(f"{name}.weight", n, inputs) for name, n in dict(rows).items()
        }
        parts = [stored[name][0] for name, _ in rows]
        linear = self._stacked(parts, narrows=self._narrows and not exact)
        if bias:
            biases = {name: self.tensor(f"{name}.bias", n) for name, n in dict(rows).items()}
            linear.bias = torch.cat([biases[name] for name, _ in rows])
        self.ops.prepare(linear)
        return linear

    def will_be_fp8(self, name: str) -> bool:
        weight = self.find(f"{name}.weight")
        stored_so = weight is not None and self._waiting[weight].dtype is FP8
        return self.ops.has_fp8 and (self._narrows or stored_so)

    def experts(self, name: str, count: int, hidden: int, inner: int) -> tuple[Linear, Linear]:
        """All of a layer's gates and ups, and all of its downs. Makers store them in two ways."""
        together = f"{name}.gate_up_proj"
        if self.find(together, f"{name}.0.gate_proj.weight") == together:
            gate_up = self._matrices(together, count, 2 * inner, hidden)
            down = self._matrices(f"{name}.down_proj", count, hidden, inner)
        else:
            gate_up, down = [], []
            for index in range(count):
                gate_up += self._matrices(f"{name}.{index}.gate_proj.weight", inner, hidden)
                gate_up += self._matrices(f"{name}.{index}.up_proj.weight", inner, hidden)
                down += self._matrices(f"{name}.{index}.down_proj.weight", hidden, inner)
        first, second = (self._stacked(parts, narrows=self._narrows) for parts in (gate_up, down))
        for linear in (first, second):
            self.ops.prepare(linear, count)
        return first, second

    def ends(self, vocab: int, hidden: int, *, tied: bool) -> tuple[Tensor, Linear]:
        """The embedding and the head. Ask for them last, since looking may read to the end."""
        # Either of two tied tensors may be the one that was saved.
        name = HEAD if tied and not self.find(EMBEDDING) and self.find(HEAD) else EMBEDDING
        embedding = self.tensor(name, vocab, hidden)
        # As in transformers, a head that was stored is used even if the config ties it.
        if tied and not self.find(HEAD):
            self.ops.prepare(head := Linear(embedding))
            return embedding, head
        return embedding, self.linear([("lm_head", vocab)], hidden, exact=True)

    def rest(self) -> dict[str, Tensor]:
        """All that has not been taken, without moving it to the device. FP8 is dequantised."""
        self.find()
        rest = {}
        for name in [name for name, stored in self._waiting.items() if stored.dtype is FP8]:
            shape = self._waiting[name].shape
            parts = (cast(Fp8Linear, each.linear) for each in self._matrices(name, *shape))
            rest[name] = torch.cat([each.widened().to(self.dtype) for each in parts]).view(shape)
        for name, stored in self._waiting.items():
            if self.dtype is torch.float16 and stored.is_floating_point():
                rest[name] = _fill(torch.empty_like(stored, dtype=self.dtype), stored, name)
        rest, self._waiting = self._waiting | rest, {}
        return rest

    def discard(self, *prefixes: str) -> None:
        """For tensors that makers save though the model does not use them."""
        self.find()
        self._waiting = {k: v for k, v in self._waiting.items() if not k.startswith(prefixes)}

    def kv_scales(self, layer: int) -> tuple[float, float]:
        """Of that layer's keys and values in FP8. As in vLLM, a lone scale is for both."""
        self.find()
        found = [self._kv_scales.get((layer, kind)) for kind in ("k", "kv", "v")]
        scales = []
        for name, tensor in filter(None, found):
            # If each head has a scale, the largest keeps all of them in range.
            if not 0 < (scale := float(tensor.max())) < math.inf:
                raise SetupError(f"{name} is {scale}, and a scale must be a positive number")
            scales.append(scale)
        return (scales[0], scales[-1]) if scales else (1.0, 1.0)

    def check_none_is_left(self) -> None:
        self.find()
        for name in self._waiting:
            if name.startswith("model.layers.") and name.endswith(_OF_A_MATRIX):
                # The config is not these weights' own, so the answers would be wrong.
                raise SetupError(
                    f"The checkpoint has a tensor that its config has no use for: {name}"
                )
        if left := list(self._waiting):
            log.warning("Ignoring %d tensors that are not weights, such as %s", len(left), left[0])


def _usual_name(name: str) -> str:
    rest = _PREFIX.sub("", name, count=1)
    if rest.startswith("lm_head."):
        return rest
    return f"model.{rest}" if rest.startswith(_DECODER) or "language_model." in name else name


def _with_scales(matrix: Tensor, scales: Tensor, name: str) -> Fp8Linear:
    """The scales' shape says what each covers: a block, a row, or the whole matrix."""
    blocks = tuple(-(-side // SCALE_BLOCK) for side in matrix.shape)
    if scales.shape in (blocks, (blocks[0], 1, blocks[1], 1)):
        return Fp8Linear(matrix, scales=scales.reshape(blocks), blocked=True)
    if scales.numel() == 1 or scales.shape in ((len(matrix),), (len(matrix), 1)):
        return Fp8Linear(matrix, scales=scales.reshape(-1, 1).expand(len(matrix), 1), blocked=False)
    raise SetupError(
        f"{name} has shape {list(scales.shape)}, which is not a scale for each row or "
        f"{SCALE_BLOCK}×{SCALE_BLOCK} block of {list(matrix.shape)}"
    )


def _fill(place: Tensor, tensor: Tensor, name: str) -> Tensor:
    place.copy_(tensor)
    narrowed = place.dtype is torch.float16 and tensor.dtype is not torch.float16
    if narrowed and _reaches_infinity(place) and not _reaches_infinity(tensor):
        raise SetupError(
            f"{name} holds {float(tensor.abs().max()):g}, which is too large for float16. "
            "Pass --dtype bfloat16 or --dtype float32"
        )
    return place


def _reaches_infinity(tensor: Tensor) -> bool:
    return any(math.isinf(extreme) for extreme in tensor.aminmax())
