"""A loaded model of any family, with its operations, and the memory that its sequences need."""

import copy
import logging
from pkgutil import resolve_name

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from spectre.kernels import Memory, Ops, ops_for
from spectre.kernels.layout import PAGE, TAIL, Batch, States, Tables
from spectre.kernels.weights import Dimensions, Fp8Linear
from spectre.models import families
from spectre.models.checkpoint import Checkpoint
from spectre.models.families.network import Needs, Network, Step
from spectre.models.families.rotary import rotary_table
from spectre.models.likely import LikelyHead
from spectre.models.weights import Weights

log = logging.getLogger(__name__)

HEAD_ROUNDING = 64  # rows; every kernel takes a multiple of this


def _family_of(config: PreTrainedConfig) -> type[Network]:
    name = families.FAMILIES[config.model_type].network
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
        drafts: bool = False,
    ) -> None:
        """With `fp8`, weights that are stored in 16 bits are narrowed as they load.

        A model that only `drafts` gives no one an answer, so it may take short cuts.
        """
        self.config = config = checkpoint.config
        self.size = dimensions_of(config)
        self.device, self.dtype, self._drafts = device, dtype, drafts
        self.ops: Ops = ops_for(self.size, device, dtype, drafts)
        if (fp8 or checkpoint.fp8) and not self.ops.has_fp8:
            log.warning(
                "FP8 needs a Hopper GPU and a 16-bit --dtype, so %s is held in %s",
                checkpoint.name, dtype,
            )  # fmt: skip
        weights = Weights(checkpoint.tensors(), self.ops, device, dtype, narrows=fp8)
        self.needs = Needs()
        self.network = _family_of(config)(config, weights, self.needs)
        weights.check_none_is_left()
        self.head = self.network.head
        self.likely: LikelyHead | None = None
        if fp8 and drafts and self.ops.has_fp8 and not isinstance(self.head, Fp8Linear):
            self.head = Fp8Linear.narrowed(self.head)

    def with_likely_head(self, size: int) -> "Model":
        """One that shares these weights, and gives logits for only so many tokens."""
        size += -size % HEAD_ROUNDING
        if size >= self.size.vocab or isinstance(self.network.head, Fp8Linear):
            return self
        cut = copy.copy(self)
        cut.likely = LikelyHead(self.network.head, size, self.ops)
        cut.head = cut.likely.linear
        return cut

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(2 * heads.kv * heads.width for heads in self.needs.caches) * self.dtype.itemsize

    def _states(self, lanes: int, recent: int, device: torch.device) -> States | None:
        if not (layers := self.needs.states):
            return None
        return States(layers[0], len(layers), lanes, recent, device, self.dtype)

    def state_bytes(self, recent: int) -> int:
        """For each lane, with room for this many tokens that are not yet settled."""
        states = self._states(1, recent, torch.device("meta"))
        return states.lane_bytes if states else 0

    def new_memory(self, tables: Tables, window: int, pages: int, recent: int) -> Memory:
        rotaries = [
            rotary_table(self.config, layer_type, rotated, window + TAIL, self.device)
            for layer_type, rotated in self.needs.rotaries
        ]
        # One allocation, because the allocator would round each layer's up.
        shapes = [(pages * PAGE, 2, heads.kv, heads.width) for heads in self.needs.caches]
        sizes = [torch.Size(shape).numel() for shape in shapes]
        parts = torch.empty(sum(sizes), dtype=self.dtype, device=self.device).split(sizes)
        caches = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        return Memory(
            tables, caches, rotaries, self._states(tables.padding_lane, recent, self.device)
        )

    def forward(self, batch: Batch, memory: Memory) -> Tensor:
        step = Step(self.ops, batch, memory)
        if self._drafts:  # its target's embedding table may be padded further than its own
            step.tokens.clamp_(max=self.size.vocab - 1)
        return self.network.forward(step)

    def logits(self, x: Tensor) -> Tensor:
        network = self.network
        logits = self.ops.norm_linear(x, network.norm, self.head)
        if cap := network.logit_cap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits

    def sample(self, logits: Tensor, picks: Tensor, batch: Batch, tables: Tables) -> Tensor:
        return self.ops.sample(
            logits, picks, batch, tables, self.likely.ids if self.likely else None
        )
