"""Any other decoder, through transformers' own model code and Spectre's paged attention.

The model is called as if it decoded a batch: each of a step's tokens is a row of length one, with
its own position. So only attention can pass anything between tokens, and that is Spectre's.

That is exact only for some models, and no list could keep up with which. So each config gets a
trial before its weights are downloaded. The model is built with stand-in weights that take no
memory, and its logits when it is called in this way must equal those of an ordinary call.
"""

import copy
import inspect
import logging
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from spectre.errors import SetupError
from spectre.kernels import Ops
from spectre.kernels.cpu.ops import CompiledOps
from spectre.kernels.reference.attention import attention_of
from spectre.kernels.reference.ops import TorchOps
from spectre.kernels.weights import Attention, Dimensions, Heads, Linear
from spectre.models.families.generic_rope import Rope
from spectre.models.families.network import Needs, Network, Step
from spectre.models.families.rotary import window_of
from spectre.models.files import one_line
from spectre.models.weights import Weights

log = logging.getLogger(__name__)

_NAME = "spectre"  # of our attention, among transformers' implementations
_WIDEST_HEAD = 512  # that the kernels take
_SMALL_STEP = 128  # tokens, for which torch has too little to do on a CPU to share it out
_TRIAL_TOKENS = 12
_TRIAL_ERROR = 2e-4  # the most, relative to a token's logits. Rounding stays under 1e-5
_TRIAL_COLUMNS = 24  # of each stand-in matrix are multiplied, and the rest repeat them
_STARTS = 1 << 16  # places among the random values at which a stand-in may start
# Arguments of attention that are either honoured or of no effect. The mask decides the window.
_KNOWN_ARGUMENTS = {
    *("scaling", "softcap", "sliding_window", "dropout", "position_ids"),
    *("use_cache", "output_attentions", "output_router_logits", "cache_position"),
}
_OWN_MASKS = "makes its own masks for attention, as for ALiBi or sparse keys"
_FEATURES = {"s_aux": "sinks", "position_bias": "a bias by position", "indices": "sparse keys"}


class Inexact(Exception):
    """Why a model cannot be run exactly, as the rest of a sentence that begins with its name."""


class _Mask(NamedTuple):
    """Takes the place of a mask's tensor, so a model that does more than pass it on fails."""

    sees: Callable[..., Tensor]  # of a row, a head, the queries' positions and the keys'


class _Call(NamedTuple):
    """What a layer passes to attention. The tensors are [token, head, 1, value]."""

    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    named: dict[str, Any]


_Attend = Callable[[_Call], Tensor]  # gives [token, 1, head, value]
_attend: ContextVar[_Attend] = ContextVar("attend")  # of the forward pass that is under way


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **named: Any
) -> tuple[Tensor, None]:
    return _attend.get()(_Call(module, query, key, value, attention_mask, named)), None


transformers.AttentionInterface.register(_NAME, _attention)
transformers.AttentionMaskInterface.register(_NAME, lambda mask_function, **_: _Mask(mask_function))


class Generic(Network):
    takes_fp8 = False

    @staticmethod
    def dimensions(config: PreTrainedConfig) -> Dimensions:
        """Raises `Inexact`."""
        return _trial_of(config).size

    def __init__(self, config: PreTrainedConfig, weights: Weights, needs: Needs) -> None:
        size, linears = _trial_of(config)
        model = _load(config, weights.rest(), weights.dtype)
        device, self._dtype, self._last_position = weights.device, weights.dtype, size.window - 1
        # Even a CPU gets copies, because a mapped file may be overwritten while it is served.
        place = partial(Tensor.to, device=device, copy=True)
        self._model = _Adapted(model, linears, weights.ops, size, self._dtype, place)
        self.embedding = cast(Tensor, model.get_input_embeddings().weight)
        self.head = self._model.head
        self._attentions = [
            Attention(heads, None, needs.cache(heads), needs.rotary(heads, None))
            for heads in size.heads
        ]
        self._small_step = 0 if size.experts else _SMALL_STEP  # torch multiplies by experts
        # Draft heads read the layers' inputs.
        self._layers = next(
            (each for each in model.modules() if isinstance(each, nn.ModuleList)), nn.ModuleList()
        )
        if size.window < config.max_position_embeddings:
            log.warning(
                "The context length is %d. Past that, this model's rope scaling changes the "
                "positions of earlier tokens, which Spectre has cached", size.window,
            )  # fmt: skip
        self.fits_graphs = not self._waits_for(device)
        if device.type == "cuda" and not self.fits_graphs:
            log.warning("%s cannot run in CUDA graphs, so it will be slower", type(model).__name__)

    @torch.inference_mode()
    def _waits_for(self, device: torch.device) -> bool:
        """Whether its code makes the host wait for the GPU, which a graph cannot record."""
        if device.type != "cuda":
            return False
        zeros = torch.zeros(2, dtype=torch.long, device=device)

        def attend(call: _Call) -> Tensor:
            return call.value.new_zeros(2, 1, call.query.shape[1], call.value.shape[3])

        def run() -> None:
            self._model.logits(self._model.hidden(zeros, zeros, attend), self.head)

        run()  # compiles, which may wait
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        except RuntimeError:
            return True
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return False

    def forward(self, step: Step) -> Tensor:
        """Unlike a family's, its result has been through the last norm."""
        attentions = iter(self._attentions)

        def attend(call: _Call) -> Tensor:
            layer, value = next(attentions), call.value
            width = layer.heads.width
            parts = [_padded(each[:, :, 0], width) for each in (call.query, call.key, value)]
            mixed = step.attend(torch.cat(parts, dim=1).flatten(1).to(self._dtype), layer)
            return mixed.view(len(mixed), 1, -1, width)[..., : value.shape[3]].to(value.dtype)

        def tap(index: int, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            step.tap(index, inputs[0][:, 0])

        # Drafts may run past the context length, where a table of positions has no row.
        positions = step.batch.position.clamp(max=self._last_position)
        with ExitStack() as stack:
            for index, module in enumerate(self._layers if step.memory.head else ()):
                stack.enter_context(module.register_forward_pre_hook(partial(tap, index)))
            if isinstance(step.ops, CompiledOps) and len(positions) <= self._small_step:
                stack.enter_context(step.ops.torch_on_one_thread())
            return self._model.hidden(step.tokens.long(), positions, attend)

    def logits(self, ops: Ops, x: Tensor, head: Linear) -> Tensor:
        return self._model.logits(x, head)


def _padded(heads: Tensor, width: int) -> Tensor:
    """The cache has one width for keys and values."""
    return heads if heads.shape[-1] == width else F.pad(heads, (0, width - heads.shape[-1]))


@contextmanager
def _quietly() -> Iterator[None]:
    """Keeps transformers' progress bars and reports out of the server's log."""
    logs = transformers.logging
    level, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(level)
        if bars:
            logs.enable_progress_bar()


def _class_of(config: PreTrainedConfig) -> type[PreTrainedModel]:
    return cast(type[PreTrainedModel], transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])


def _load(
    config: PreTrainedConfig, tensors: dict[str, Tensor], dtype: torch.dtype
) -> PreTrainedModel:
    """On the CPU. transformers would fill a missing tensor with random values, and go on."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)  # `Weights` has dequantised the tensors
    config.output_hidden_states = config.output_router_logits = False
    config.return_dict = True
    with _quietly():
        loaded: Any = _class_of(config).from_pretrained(
            None, config=config, state_dict=tensors, dtype=dtype, use_kernels=False,
            attn_implementation="eager", experts_implementation="eager",
            ignore_mismatched_sizes=True, output_loading_info=True,
        )  # fmt: skip
    model: PreTrainedModel = loaded[0]
    report = loaded[1]
    if missing := report["missing_keys"]:
        raise SetupError(f"The checkpoint lacks {min(missing)}")
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        raise SetupError(f"{name} has shape {list(stored)}; the config says {list(wanted)}")
    if unused := [name for name in report["unexpected_keys"] if name.endswith(".weight")]:
        raise SetupError(
            f"The checkpoint has a tensor that its config has no use for: {min(unused)}"
        )
    return model.requires_grad_(False)


class _Result(NamedTuple):
    """A decoder's, of which a model passes the other fields on unread."""

    last_hidden_state: Tensor

    def __getattr__(self, name: str) -> None:
        return None


class _Adapted:
    """A model of transformers' that is changed to use `ops`, and to run in two halves.

    The halves are apart because only some of a step's tokens need logits.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        linears: frozenset[str],
        ops: Ops,
        size: Dimensions,
        dtype: torch.dtype,
        place: Callable[[Tensor], Tensor],
    ) -> None:
        """`ops` takes over the layers named in `linears`. `place` puts a tensor on its device."""
        self._model, self._ops, self._dtype = model, ops, dtype
        embedding, output = model.get_input_embeddings(), model.get_output_embeddings()
        is_tied = output.weight is embedding.weight
        for name, module in model.named_modules():
            if module is output:
                continue
            if name in linears and module.weight.dtype is dtype:
                module.forward = partial(self._multiply, self._take_linear(module, place))
            elif (gain := _rms_gain(module, size.epsilon)) is not None:
                module.forward = partial(self._norm, place(gain), module.forward)
            for key, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, key, place(buffer))
        if not is_tied:
            self.head = self._take_linear(output, place)
        for parameter in model.parameters():
            if not parameter.is_meta:
                parameter.data = place(parameter.data)
        if is_tied:  # then it is in its place already, and is held once if `ops` allows
            self.head = self._take_linear(output, lambda tensor: tensor)
        output.forward = lambda x: self._multiply(self._head_in_use, x)
        model.config._attn_implementation = _NAME
        if embedding.weight.is_cuda:
            model.config._experts_implementation = "grouped_mm"
        # The second half is the whole model, with a decoder that hands over the first's result.
        parts = (each for each in model.modules() if isinstance(each, PreTrainedModel))
        *_, decoder = (each for each in parts if embedding in each.modules())
        self._rope = Rope(inspect.getmodule(type(decoder)))
        self._decode, decoder.forward = decoder.forward, self._handed_over

    def _take_linear(self, module: Any, place: Callable[[Tensor], Tensor]) -> Linear:
        weight = module.weight.data.to(self._dtype)
        if isinstance(module, Conv1D):  # GPT-2's linear layer, which is stored transposed
            # A stand-in is not contiguous, and must stay a view.
            weight = weight.T.contiguous() if weight.is_contiguous() else weight.T
        bias = None if module.bias is None else place(module.bias.data.to(self._dtype))
        self._ops.prepare(linear := Linear(weight, bias))
        if linear.weight is weight:
            linear.weight = place(weight)
        # The values may now be in another order. Code that reads them fails in the trial.
        module.weight = nn.Parameter(module.weight.to("meta"), requires_grad=False)
        return linear

    def _multiply(self, linear: Linear, x: Tensor) -> Tensor:
        if not x.numel():  # an expert that no token chose
            return x.new_empty(*x.shape[:-1], len(linear.weight))
        rows = x.reshape(-1, x.shape[-1]).to(self._dtype).contiguous()
        return self._ops.linear(rows, linear).view(*x.shape[:-1], len(linear.weight))

    def _norm(self, gain: Tensor, own: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """One kernel in place of about seven."""
        return self._ops.norm(x.contiguous(), gain) if x.dtype is self._dtype else own(x)

    def _handed_over(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return _Result(last_hidden_state=inputs_embeds)

    def hidden(self, tokens: Tensor, positions: Tensor, attend: _Attend) -> Tensor:
        # With no mask, transformers would read the positions on the host to find packed rows.
        rows, present = tokens[:, None], torch.ones_like(tokens[:, None], dtype=torch.bool)
        previous = _attend.set(attend)
        try:
            with self._rope.replaced():
                result = self._decode(
                    input_ids=rows, position_ids=positions[:, None], attention_mask=present,
                    use_cache=False,
                )  # fmt: skip
        finally:
            _attend.reset(previous)
        x: Tensor = result.last_hidden_state[:, 0]
        return x

    def logits(self, x: Tensor, head: Linear) -> Tensor:
        self._head_in_use = head
        logits: Tensor = self._model(inputs_embeds=x[:, None]).logits[:, 0]
        return logits.contiguous()


def _rms_gain(module: nn.Module, epsilon: float) -> Tensor | None:
    """Its gains, if it is seen to be an ordinary RMS norm. Some store a difference from one."""
    weight = getattr(module, "weight", None)
    if not type(module).__name__.endswith("RMSNorm") or weight is None or weight.ndim != 1:
        return None
    # With inputs this small, another epsilon would show.
    x = torch.linspace(-1, 2, len(weight))[None, None] * epsilon**0.5
    try:
        theirs = copy.deepcopy(module).float()(x)
    except (TypeError, RuntimeError):  # it takes more arguments, or another shape
        return None
    normed = F.rms_norm(x, weight.shape, eps=epsilon)
    gains = (weight.float() + offset for offset in (0, 1))
    return next((gain for gain in gains if torch.allclose(normed * gain, theirs, 1e-4)), None)


class _Trial(NamedTuple):
    size: Dimensions
    linears: frozenset[str]  # the plain linear layers that the model calls


_trials: dict[str, _Trial] = {}


def _trial_of(config: PreTrainedConfig) -> _Trial:
    if (key := config.to_json_string(use_diff=False)) not in _trials:
        kinds = set(getattr(config, "layer_types", None) or ())
        if others := kinds - {"full_attention", "sliding_attention", "attention"}:
            raise Inexact(f"has {min(others)} layers")
        try:
            with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), _quietly():
                _trials[key] = _try_out(config)
        except Inexact:
            raise
        except Exception as error:  # a model's code may raise anything
            if isinstance(error, AttributeError) and isinstance(error.obj, _Mask):
                raise Inexact(_OWN_MASKS) from error
            cause = f"{type(error).__name__}: {one_line(error)}"
            raise Inexact(f"has code that fails with paged attention ({cause})") from error
    return _trials[key]


def _try_out(config: PreTrainedConfig) -> _Trial:
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise Inexact("has a decoder that transformers cannot run on its own")
    if not hasattr(inspect.getmodule(_class_of(config)), "ALL_ATTENTION_FUNCTIONS"):
        raise Inexact("has no attention that can be replaced, as with ALiBi or recurrent layers")
    stand_ins = _StandIns(config)
    model, window = _load(config, stand_ins.tensors, torch.float32), _context_length(config)
    called: set[str] = set()
    for name, module in model.named_modules():
        if type(module) in (nn.Linear, Conv1D):
            module.register_forward_pre_hook(lambda *_, name=name: called.add(name))
    tokens = torch.arange(_TRIAL_TOKENS) * 7 % config.vocab_size
    with stand_ins:
        expected = model(input_ids=tokens[None], use_cache=False).logits[0]
    if model.get_output_embeddings() not in map(model.get_submodule, called):
        raise Inexact("has an output layer that is not a plain matrix")

    found: list[Heads] = []

    def attend(call: _Call) -> Tensor:
        found.append(heads := _heads_of(call, window))
        query, key, value = (each.transpose(0, 2) for each in (call.query, call.key, call.value))
        seen = _seen(slots, slots, heads.sliding_window)
        mixed = attention_of(query, key, value, torch.where(seen, 0.0, -torch.inf), heads)
        return mixed.permute(2, 0, 1, 3).contiguous()

    epsilon = getattr(config, "rms_norm_eps", None) or 1e-6
    size = Dimensions(config.hidden_size, 0, (), config.vocab_size, window, epsilon)
    linears = frozenset(called)
    adapted = _Adapted(model, linears, _Unpacked(size), size, torch.float32, lambda each: each)
    # The last token is as far on as another request's may be, which must not affect the rest.
    slots = torch.arange(_TRIAL_TOKENS)
    positions = torch.where(slots < _TRIAL_TOKENS - 1, slots, window - 1)
    with stand_ins:
        stand_ins.widest, stand_ins.counted_to_one = 0, False
        hidden = adapted.hidden(tokens, positions, attend)
        widest = stand_ins.widest
        logits = adapted.logits(hidden, adapted.head)
    if not found:
        raise Inexact("has no layer with attention, and Spectre needs one")
    # What a model makes of such a count may begin only after thousands of tokens.
    if stand_ins.counted_to_one:
        raise Inexact("counts positions by itself, so its tokens cannot be taken in steps")
    error = ((logits - expected).norm(dim=1) / expected.norm(dim=1))[:-1].max()
    if not error < _TRIAL_ERROR or logits.shape[1] != config.vocab_size:
        raise Inexact(
            "gives other logits with paged attention than with its own. It may mix tokens "
            "outside attention, or have another form of attention"
        )
    experts = getattr(config, "num_experts_per_tok", None) or 0
    inner = -(-widest * max(experts, 1) // 64) * 64  # a bound, for the memory that a step takes
    return _Trial(replace(size, inner=inner, heads=tuple(found), experts=experts), linears)


def _context_length(config: PreTrainedConfig) -> int:
    """Some rope scaling depends on the text's length. It is exact only until that begins."""
    stated: int | None = getattr(config, "max_position_embeddings", None)
    ropes = getattr(config, "rope_parameters", None) or {}
    lengths = [stated or 0]
    for rope in [each for each in ropes.values() if isinstance(each, dict)] or [ropes]:
        if (kind := rope.get("rope_type")) == "longrope":
            lengths.append(rope["original_max_position_embeddings"])
        elif kind in ("linear", "yarn") and rope is ropes:
            return window_of(config)
    return min(lengths)


def _seen(queries: Tensor, keys: Tensor, sliding_window: int) -> Tensor:
    back = queries[:, None] - keys
    return (back >= 0) & (back < (sliding_window or torch.inf))


def _heads_of(call: _Call, window: int) -> Heads:
    """The form of the attention that a layer asks for."""
    module, query, key, value, mask, named = call
    for name in sorted(named.keys() - _KNOWN_ARGUMENTS):
        if named[name] is not None:
            raise Inexact(f"has attention with {_FEATURES.get(name, name)}, which Spectre lacks")
    if not isinstance(mask, _Mask):
        raise Inexact(_OWN_MASKS)
    # The trial's text is short, so the mask is asked about the ends of long ones.
    queries, keys = torch.tensor([1, window // 2, window - 2, window - 1]), torch.arange(window)
    seen = mask.sees(0, 0, queries[:, None], keys).expand(len(queries), window)
    if seen[0, 2:].any() or not getattr(module, "is_causal", True):
        raise Inexact("attends in both directions, as a model for embeddings does")
    sliding_window = int(seen[-1].sum()) % window
    if not torch.equal(seen, _seen(queries, keys, sliding_window)):
        raise Inexact("has attention that is neither causal nor sliding, such as in chunks")
    if (width := max(key.shape[3], value.shape[3])) > _WIDEST_HEAD:
        raise Inexact(f"has heads of {width} values; Spectre takes up to {_WIDEST_HEAD}")
    scale = named.get("scaling") or query.shape[3] ** -0.5
    return Heads(
        query.shape[1], key.shape[1], width + width % 2, 0, float(scale), sliding_window,
        softcap=float(named.get("softcap") or 0),
    )  # fmt: skip


class _Unpacked(TorchOps):
    def prepare(self, linear: Linear, experts: int = 1) -> None:
        """Packing a stand-in would give it the memory of a real matrix."""


class _StandIns(TorchDispatchMode):
    """Weights that are all views of a few random values, and a quick way to multiply by them."""

    def __init__(self, config: PreTrainedConfig) -> None:
        TorchDispatchMode.__init__(self)
        with torch.device("meta"):
            blank = _class_of(config)(copy.deepcopy(config))
        shapes = blank.state_dict()
        count = max(sum(each.shape) for each in shapes.values()) + _STARTS
        self._values = torch.randn(count, generator=torch.Generator().manual_seed(0))
        self.tensors = {
            name: self._like(name, each)
            for name, each in shapes.items()
            if name not in blank.all_tied_weights_keys
        }
        self.widest = 0  # the most outputs of a matrix multiplication
        self.counted_to_one = False  # whether the model has made a range as long as a row

    def _like(self, name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return torch.zeros(tensor.shape, dtype=tensor.dtype)
        # Experts are all alike, so that rounding cannot matter by changing a router's choice.
        strides = [int(side >= tensor.ndim - 2) for side in range(tensor.ndim)]
        start = zlib.crc32(re.sub(r"experts\.\d+", "", name).encode()) % _STARTS
        return self._values.as_strided(tensor.shape, strides, start)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten, operation = torch.ops.aten, func.overloadpacket
        if operation in (aten.mm, aten.bmm, aten.addmm):
            *bias, x, weight = args
            if weight.untyped_storage().data_ptr() == self._values.data_ptr():
                inputs, outputs = weight.shape[-2:]
                self.widest = max(self.widest, outputs)
                some = x @ weight[..., :_TRIAL_COLUMNS] / inputs**0.5
                return sum(bias, some[..., torch.arange(outputs) % _TRIAL_COLUMNS])
        if operation in (aten._softmax, aten._safe_softmax):
            # Over many layers, a sharp softmax would make rounding errors grow without bound.
            args = args[0].asinh(), *args[1:]
        result = func(*args, **kwargs or {})
        self.counted_to_one |= operation is aten.arange and len(result) == 1
        return result
