"""Loads the models that the settings ask for, each in the form that its role allows."""

import logging

import torch

from spectre.engine.device import sizing
from spectre.engine.device.passes import Passes
from spectre.engine.device.runner import Runner
from spectre.errors import SetupError
from spectre.kernels.devices import has_warp_groups, is_hopper
from spectre.models.checkpoint import Checkpoint
from spectre.models.decoder import Model, dimensions_of
from spectre.models.families.support import has_family
from spectre.models.heads.saved import SavedHead
from spectre.protocol import messages as wire
from spectre.settings import Settings

log = logging.getLogger(__name__)

# A narrower model's step is bound by launches. FP8 saves it little, and lowers acceptance.
FP8_DRAFTER_HIDDEN = 2048
# A narrower model's products are faster if they are split or fused, and its step is mostly those.
SAME_BITS_HIDDEN, SAME_BITS_FP8_HIDDEN = 2048, 4096


def load_runners(
    settings: Settings, checkpoint: Checkpoint, draft: Checkpoint | None = None
) -> tuple[Runner, Passes | Runner | None]:
    """The target's runner, and the draft model's passes, or its own runner if it needs one."""
    device = sizing.choose_device(settings.device)
    try:
        dtype = sizing.choose_dtype(settings.dtype, checkpoint, device)
        fp8, fp8_kv = settings.quantization == "fp8", settings.has_fp8_kv
        same_bits = _wants_same_bits(settings, checkpoint, device, dtype)
        model = Model(checkpoint, device, dtype, fp8=fp8, fp8_kv=fp8_kv, same_bits=same_bits)
        _check_same_bits(settings, model)
        if checkpoint.head:
            _load_head(settings, model, checkpoint.head)
        cheaper = _for_drafts(settings, checkpoint, device, model) if settings.lend else model
        drafter = _for_drafts(settings, draft, device) if draft else None
        # What loading has freed counts for the KV cache, or is left to another server on this GPU.
        torch.cuda.empty_cache()
        capacity = sizing.plan_capacity(settings, model, drafter)
        runner = Runner(model, capacity, cheaper=None if cheaper is model else cheaper)
        if drafter is None:
            return runner, None
        own = sizing.private_capacity(settings, capacity, drafter)
        whole_text = drafter.size.window >= capacity.window and settings.context_keep in (None, 1)
        if not (draft and whole_text and wire.same_ids(checkpoint.hello, draft.hello)):
            return runner, Runner(drafter, own)
        return runner, beside(runner, drafter, own.recent)
    except torch.OutOfMemoryError:
        raise SetupError(
            f"{checkpoint.name} and its KV cache do not fit in the free memory of {device}"
        ) from None


def _wants_same_bits(
    settings: Settings, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
) -> bool:
    """By default, only for the kinds of model in which it has been measured to cost little."""
    if settings.same_bits != "auto":
        return settings.same_bits == "on"
    size = dimensions_of(config := checkpoint.config)
    has_fp8 = settings.quantization == "fp8" or checkpoint.fp8
    is_wide = size.hidden >= (SAME_BITS_FP8_HIDDEN if has_fp8 else SAME_BITS_HIDDEN)
    is_tuned = has_warp_groups(device) and dtype.itemsize == 2 and not settings.has_fp8_kv
    # A recurrent layer has no heads here. Capped scores have no quick kernel for prompts.
    is_plain = sum(not each.softcap for each in size.heads) == config.num_hidden_layers
    # In transformers' code, torch multiplies by the experts, and adds in an order of its own.
    owns_its_sums = not size.experts or has_family(config.to_dict())
    return is_wide and is_tuned and is_plain and owns_its_sums


def _check_same_bits(settings: Settings, model: Model) -> None:
    """Logs whether the model has them. Raises if they were asked for and it does not."""
    if model.ops.same_bits:
        log.info("Logits do not depend on drafts, batches or caches, to the bit")
    elif settings.same_bits == "on":
        raise SetupError(
            "On a CPU, --same-bits on needs the C kernels, which take a model in bfloat16, "
            "and no --kv-cache-dtype fp8"
        )
    elif settings.same_bits == "auto" and model.device.type != "cpu":
        log.info("Rounding may depend on drafts and batches here. --same-bits on prevents that")


def _load_head(settings: Settings, model: Model, saved: SavedHead) -> None:
    try:
        fp8 = settings.draft_weights == "fp8"
        model.load_draft_head(saved, fp8=fp8, vocab=settings.draft_vocab)
    except SetupError as error:
        if settings.draft_model or "checkpoint_head" in settings.given:
            raise
        log.warning("%s. Serving goes on without it", error)  # no one has asked for this head


def beside(runner: Runner, drafter: Model, recent: int) -> Passes:
    """Passes that read the runner's tables, and keep their KV under the same page numbers."""
    capacity = runner.capacity
    memory = drafter.new_memory(runner.memory.tables, capacity.window, capacity.pages, recent, 0)
    return Passes(drafter, memory, capacity._replace(tree_depth=0), runner.rounds.rebase)


def _for_drafts(
    settings: Settings, checkpoint: Checkpoint, device: torch.device, loaded: Model | None = None
) -> Model:
    """`loaded` is the same model, as the server's own requests get it."""
    dtype = sizing.choose_dtype(settings.dtype, checkpoint, device)
    fp8 = settings.draft_weights == "fp8"
    # A server that lends would need memory for a second copy, so there it has to be asked for.
    if settings.draft_weights == "auto" and loaded is None:
        large = checkpoint.config.hidden_size >= FP8_DRAFTER_HIDDEN
        fp8 = large and is_hopper(device) and dtype is not torch.float32
    if loaded is None or (fp8 and loaded.ops.has_fp8):
        loaded = Model(checkpoint, device, dtype, fp8=fp8, fp8_kv=settings.has_fp8_kv, drafts=True)
    return loaded.with_likely_head(settings.draft_vocab) if settings.draft_vocab else loaded
