"""Opens a model: checks that Spectre can run it, and gathers its config, tokenizer and tensors."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spectre.errors import NeedsVllm, SetupError
from spectre.models.families import support
from spectre.models.files import USUAL_ACCESS, HubAccess, ModelFiles, one_line, read_json
from spectre.models.heads import saved
from spectre.models.tensors import find_weights, read_tensors
from spectre.models.tokenizer import chosen_tokenizer, in_hub_format, load_tokenizer
from spectre.protocol import messages as wire
from spectre.protocol.fingerprint import fingerprint
from spectre.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedConfig

_NAME_CHARACTERS = 256  # of a model's name in a handshake, where a long path would not fit


@dataclass(frozen=True)
class Checkpoint:
    """All that an engine needs of a model. Nothing here has to come from a file."""

    name: str
    config: "PreTrainedConfig"  # of its decoder
    tokenizer: Any
    eos: frozenset[int]
    tensors: Callable[[], Iterable[tuple[str, "Tensor"]]]
    generation: dict[str, Any] = field(default_factory=dict)  # its generation_config.json
    fp8: bool = False  # whether its weights are stored so
    head: saved.SavedHead | None = None  # that drafts for it

    @cached_property
    def hello(self) -> wire.Hello:
        return hello_of(self.name, self.tokenizer)


def hello_of(name: str, tokenizer: Any) -> wire.Hello:
    tokenizer = in_hub_format(name, tokenizer)
    vocabulary = tokenizer.get_vocab()
    added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
    base = {token: index for token, index in vocabulary.items() if token not in added}
    return wire.Hello(
        wire.PROTOCOL_VERSION,
        name[-_NAME_CHARACTERS:],
        fingerprint(vocabulary),
        base_fingerprint=fingerprint(base),
    )


def open_models(settings: Settings) -> tuple[Checkpoint, Checkpoint | None]:
    """The model with its draft head, or else its draft model, if it is to have either."""
    from spectre.kernels.devices import find_device, is_hopper

    # What the device cannot do is refused before any download.
    device = find_device(settings.device)
    if settings.quantization and (not is_hopper(device) or settings.dtype == "float32"):
        raise SetupError(
            "--quantization fp8 needs a GPU with FP8, such as an H100 or a B200, and a 16-bit "
            "--dtype. Leave it out: a checkpoint that is stored in FP8 runs without it"
        )
    draft = settings.draft_model if settings.borrows else None
    access, tokenizer_of = HubAccess.of(settings), partial(chosen_tokenizer, settings)
    model = open_checkpoint(settings.model, access, settings.revision, tokenizer_of)
    if settings.quantization and not support.has_family(model.config.to_dict()):
        raise NeedsVllm(f"{model.name} runs through transformers' code, which takes only 16 bits")
    if settings.tokenizer:
        needed, held = model.tokenizer.vocab_size, model.config.get_text_config().vocab_size
        if needed > held:
            raise SetupError(f"--tokenizer has {needed} tokens, and {model.name} only {held}")
    if not (draft or model.head) and settings.uses_own_head and "checkpoint_head" in settings.given:
        raise SetupError(f"{model.name} has no MTP head in its checkpoint, in Qwen3.5's form")
    if not draft or (draft == settings.model and model.head):
        return (model if draft or settings.uses_own_head else replace(model, head=None)), None
    files = ModelFiles(draft, access=access)
    if saved.method_of(stored := read_json(files.folder / "config.json")):
        return replace(model, head=_open_head(files, stored, model)), None
    return replace(model, head=None), replace(open_checkpoint(draft, access), head=None)


def _open_head(files: ModelFiles, stored: dict[str, Any], target: Checkpoint) -> saved.SavedHead:
    """It is checked against its target before any of its weights are downloaded."""
    weights: list[Path] = []
    try:
        tensors = partial(read_tensors, weights)
        head = saved.separate(files.name, stored, tensors, target.name, target.config)
    except SetupError:
        raise
    except Exception as error:  # transformers raises a dozen kinds for a bad file
        raise SetupError(f"Cannot read the config of {files.name}: {one_line(error)}") from None
    if files.find("mask_embedding.pt"):
        raise NeedsVllm(f"{files.name} is a head with a mask_embedding.pt, which Spectre lacks")
    weights += find_weights(files, None)
    return head


def open_checkpoint(
    name: str,
    access: HubAccess = USUAL_ACCESS,
    revision: str | None = None,
    tokenizer_of: Callable[[ModelFiles], Any] = load_tokenizer,
) -> Checkpoint:
    """Checks the architecture, and reads the small files, before it downloads any weights."""
    from transformers import AutoConfig

    files = ModelFiles(name, access=access, revision=revision)
    stored = read_json(files.folder / "config.json")
    if saved.method_of(stored):
        raise SetupError(f"{name} is a draft head. Serve its target, and pass it as --draft-model")
    fp8 = _check_supported(files, stored)
    try:
        config = _decoder_config(AutoConfig.from_pretrained(files.folder))
    except Exception as error:  # transformers raises a dozen kinds for a bad file
        raise SetupError(f"Cannot read the config of {name}: {one_line(error)}") from None
    _check_exact(name, config)
    tokenizer = tokenizer_of(files)
    generation = read_json(path) if (path := files.find("generation_config.json")) else {}
    stated = stored.get("eos_token_id"), generation.get("eos_token_id")
    eos = _token_set(getattr(config, "eos_token_id", None), tokenizer.eos_token_id, *stated)
    weights = find_weights(files, stored.get("transformers_weights"))
    tensors = partial(read_tensors, weights)
    head = saved.built_in(name, config, partial(read_tensors, weights, saved.MTP_PREFIX))
    return Checkpoint(name, config, tokenizer, eos, tensors, generation, fp8, head)


def _token_set(*given: int | list[int] | None) -> frozenset[int]:
    lists = [each if isinstance(each, list) else [each] for each in given]
    return frozenset(token for tokens in lists for token in tokens if token is not None)


def _check_supported(files: ModelFiles, config: dict[str, Any]) -> bool:
    """Returns whether its weights are in FP8."""
    # Early releases of ModelOpt describe their weights in a file of their own.
    modelopt = read_json(path) if (path := files.find("hf_quant_config.json")) else None
    quantized = support.quantization_of(config, modelopt)
    if problem := support.problem_with(config, quantized):
        raise _refusal(f"{files.name} {problem}")
    return quantized is not None


def _check_exact(name: str, config: "PreTrainedConfig") -> None:
    if support.has_family(text := config.to_dict()):
        return
    from spectre.models.families.generic import Generic, Inexact  # slow to import

    try:
        Generic.dimensions(config)
    except Inexact as problem:
        cause = support.family_problem(text) or problem
        raise _refusal(f"{name} ({config.model_type}) {cause}") from None


def _refusal(cause: str) -> NeedsVllm:
    import torch

    if not torch.cuda.is_available():
        cause += ". This machine has no GPU, so vLLM would need its build for CPUs"
    return NeedsVllm(cause)


def _decoder_config(whole: "PreTrainedConfig") -> "PreTrainedConfig":
    """A model that also sees or hears has its decoder's config inside its own."""
    if (text := whole.get_text_config()) is not whole:
        text.dtype = text.dtype or whole.dtype
        text.tie_word_embeddings = text.tie_word_embeddings or whole.tie_word_embeddings
    return text
