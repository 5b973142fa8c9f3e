"""A loaded model of any family, with its operations, and the memory that its sequences need."""

import copy
import logging
import sys
from pkgutil import resolve_name

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from spectre.errors import SetupError
from spectre.kernels import Memory, Ops, ops_for
from spectre.kernels.devices import has_fp8_casts
from spectre.kernels.layout import TAIL, Batch, HeadStates, States, Tables
from spectre.kernels.weights import FP8, Dimensions, Fp8Linear
from spectre.models import families
from spectre.models.caches import CacheLayout
from spectre.models.checkpoint import Checkpoint
from spectre.models.families import support
from spectre.models.families.network import Needs, Network, Step
from spectre.models.families.rotary import rotary_table
from spectre.models.heads.head import Head, Target
from spectre.models.heads.saved import SavedHead
from spectre.models.likely import LikelyHead
from spectre.models.weights import Weights

log = logging.getLogger(__name__)


def _family_of(config: PreTrainedConfig) -> type[Network]:
    tuned = support.has_family(config.to_dict())
    name = families.FAMILIES[config.model_type].network if tuned else "generic:Generic"
    network: type[Network] = resolve_name(f"{families.__name__}.{name}")
    return network


def dimensions_of(config: PreTrainedConfig) -> Dimensions:
    return _family_of(config).dimensions(config)


class Model:
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        *,
        fp8: bool = False,
        fp8_kv: bool = False,
        drafts: bool = False,
        same_bits: bool = False,
    ) -> None:
        """With `fp8`, weights that are stored in 16 bits are narrowed as they load.

        A model that only `drafts` gives no one an answer, so it may take short cuts.
        """
        if fp8_kv and not has_fp8_casts(device):
            raise SetupError("--kv-cache-dtype fp8 needs a GPU of compute capability 8.9 or more")
        self.config = config = checkpoint.config
        family = _family_of(config)
        self.size = family.dimensions(config)
        self.device, self.dtype, self._drafts = device, dtype, drafts
        self.ops: Ops = ops_for(self.size, device, dtype, drafts, fp8_kv, same_bits)
        self.ops.has_fp8 &= family.takes_fp8
        if (fp8 or checkpoint.fp8) and not self.ops.has_fp8:
            lacks = "a Hopper GPU and a 16-bit --dtype" if family.takes_fp8 else "a family's code"
            log.warning("FP8 needs %s, so %s is held in %s", lacks, checkpoint.name, dtype)
        weights = Weights(checkpoint.tensors(), self.ops, device, dtype, narrows=fp8)
        self.needs = Needs(config)
        self.network = family(config, weights, self.needs)
        weights.check_none_is_left()
        self.kv_dtype = FP8 if fp8_kv else dtype
        self._kv_scales = self._read_kv_scales(weights) if fp8_kv else []
        self.head = self.network.head
        self.likely: LikelyHead | None = None
        self.draft_head: Head | None = None
        if fp8 and drafts and self.ops.has_fp8 and not isinstance(self.head, Fp8Linear):
            self.head = Fp8Linear.narrowed(self.head)

    def _read_kv_scales(self, weights: Weights) -> list[tuple[float, float]]:
        """For each layer that has a cache."""
        kinds = getattr(self.config, "layer_types", None) or [""] * self.config.num_hidden_layers
        layers = [index for index, kind in enumerate(kinds) if kind != "linear_attention"]
        return list(map(weights.kv_scales, layers[: len(self.needs.caches)]))

    def load_draft_head(self, saved: SavedHead, *, fp8: bool, vocab: int) -> None:
        """Its KV is kept with the model's own, under the same page numbers."""
        kind: type[Head] = resolve_name(saved.network)
        size, fp8_kv = kind.dimensions(saved), self.kv_dtype is FP8
        ops = ops_for(size, self.device, self.dtype, drafts=True, fp8_kv=fp8_kv)
        weights = Weights(saved.tensors(), ops, self.device, self.dtype, narrows=fp8)
        own = self.needs
        needs = Needs(saved.config, [*own.caches], [*own.rotaries], own.states)
        try:
            head = kind(saved, weights, needs, Target(self.network, self.ops, self.size))
            weights.check_none_is_left()
        except SetupError as error:
            raise SetupError(f"Cannot load the draft head of {saved.name}: {error}") from None
        head.keep_to_likely_tokens(vocab)
        self.draft_head, self.needs = head, needs

    def with_likely_head(self, size: int) -> "Model":
        """One that shares these weights, and gives logits for only so many tokens."""
        if not (likely := LikelyHead.of(self.network.head, size, self.ops)):
            return self
        cut = copy.copy(self)
        cut.likely, cut.head = likely, likely.linear
        return cut

    def cache_layout(self, longest: int = 0) -> CacheLayout:
        """With no `longest`, every layer keeps the whole text."""
        # A snapshot of recurrent state would be useless without the window of KV before it.
        return CacheLayout(self.needs.caches, self.kv_dtype, 0 if self.needs.states else longest)

    def _states(self, lanes: int, recent: int, device: torch.device) -> States | None:
        if not (layers := self.needs.states):
            return None
        return States(layers[0], len(layers), lanes, recent, device, self.dtype)

    def state_bytes(self, recent: int) -> int:
        """For each lane, with room for this many tokens that are not yet settled."""
        states = self._states(1, recent, torch.device("meta"))
        return states.lane_bytes if states else 0

    def _head_states(self, tokens: int, lanes: int) -> HeadStates | None:
        if not (head := self.draft_head):
            return None
        tapped = len(head.layers) * self.size.hidden
        shapes = (tokens, tapped), (tokens, head.state_size), (lanes + 1, head.state_size)
        tensors = (torch.zeros(shape, dtype=self.dtype, device=self.device) for shape in shapes)
        return HeadStates(head.layers, *tensors)

    def new_memory(
        self,
        tables: Tables,
        window: int,
        pages: int,
        recent: int,
        step_tokens: int,
        *,
        slides: bool = False,
    ) -> Memory:
        rotaries = [
            rotary_table(config, layer_type, rotated, window + TAIL, self.device)
            for config, layer_type, rotated in self.needs.rotaries
        ]
        caches = self.cache_layout(sys.maxsize if slides else 0).allocate(pages, self.device)
        for index, scales in enumerate(self._kv_scales):
            caches[index] = caches[index]._replace(scales=scales)
        lanes = tables.padding_lane
        states, head = (
            self._states(lanes, recent, self.device),
            self._head_states(step_tokens, lanes),
        )
        return Memory(tables, caches, rotaries, states, head)

    def forward(self, batch: Batch, memory: Memory) -> Tensor:
        step = Step(self.ops, batch, memory)
        if self._drafts:  # its target's embedding table may be padded further than its own
            step.tokens.clamp_(max=self.size.vocab - 1)
        step.tap(self.config.num_hidden_layers, x := self.network.forward(step))
        return x

    def absorb(self, batch: Batch, memory: Memory) -> Tensor:
        """Gives its draft head the states of a step that has been sampled."""
        head, own, tokens = self.draft_head, memory.head, batch.shape.tokens
        assert head and own
        states = head.absorb(Step(head.ops, batch, memory), own.tapped[:tokens])
        # This is right for a prompt. After drafts, it is put right as the verdict is committed.
        ends_a_row = batch.lane != F.pad(batch.lane[1:], (0, 1), value=-1)
        own.last[torch.where(ends_a_row, batch.lane, memory.tables.padding_lane)] = states
        return own.of_step[:tokens].copy_(states)

    def logits(self, x: Tensor) -> Tensor:
        return self.network.logits(self.ops, x, self.head)

    def sample(self, logits: Tensor, picks: Tensor, batch: Batch, tables: Tables) -> Tensor:
        return self.ops.sample(
            logits, picks, batch, tables, self.likely.ids if self.likely else None
        )
