"""Finds a model on the hub or in a folder, and reads its config, tokenizer and tensors."""

import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spectre.errors import SetupError
from spectre.protocol import messages as wire
from spectre.protocol.fingerprint import fingerprint
from spectre.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedConfig

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")
_INDEX = "model.safetensors.index.json"
_DOWNLOADS_AT_ONCE = 8


@dataclass(frozen=True)
class Checkpoint:
    """All that an engine needs of a model. Nothing here has to come from a file."""

    name: str
    config: "PreTrainedConfig"
    tokenizer: Any
    eos: frozenset[int]
    tensors: Callable[[], Iterable[tuple[str, "Tensor"]]]
    generation: dict[str, Any] = field(default_factory=dict)  # its generation_config.json

    @cached_property
    def hello(self) -> wire.Hello:
        return hello_of(self.name, self.tokenizer)


def hello_of(name: str, tokenizer: Any) -> wire.Hello:
    return wire.Hello(wire.PROTOCOL_VERSION, name[-256:], fingerprint(tokenizer.get_vocab()))


def open_models(settings: Settings) -> tuple[Checkpoint, Checkpoint | None]:
    """The model, and its private drafter if it is to have one."""
    draft = settings.draft_model if settings.borrows else None
    return open_checkpoint(settings.model), open_checkpoint(draft) if draft else None


def open_checkpoint(name: str) -> Checkpoint:
    """Checks the architecture before it downloads any weights."""
    from transformers import AutoConfig, AutoTokenizer

    _check_supported(name, _read_json(_fetch(name, "config.json")))
    files = _weight_files(name)
    source = folder if (folder := Path(name).expanduser()).is_dir() else name
    try:
        config = AutoConfig.from_pretrained(source)
        tokenizer = AutoTokenizer.from_pretrained(source)
    except Exception as error:  # transformers raises a dozen kinds for a bad file
        raise SetupError(f"Cannot read the config or tokenizer of {name}: {error}") from None
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise SetupError(f"{name} has no tokenizer files")
    generation = _read_json(path) if (path := _find(name, "generation_config.json")) else {}
    ends: list[Any] = [config.eos_token_id, tokenizer.eos_token_id, generation.get("eos_token_id")]
    eos = {token for end in ends for token in (end if isinstance(end, list) else [end])}
    tensors = partial(_read, files)
    return Checkpoint(name, config, tokenizer, frozenset(eos - {None}), tensors, generation)


def _find(name: str, file: str) -> Path | None:
    """A file that the model need not have."""
    from huggingface_hub import errors

    try:
        path = _fetch(name, file)
    except SetupError as error:
        if isinstance(error.__context__, errors.EntryNotFoundError):
            return None
        raise
    return path if path.exists() else None


def _fetch(name: str, file: str) -> Path:
    """Asks for the file by name, because a mirror or an offline cache cannot list a model."""
    from huggingface_hub import errors, hf_hub_download

    if (folder := Path(name).expanduser()).is_dir():
        return folder / file
    try:
        return Path(hf_hub_download(name, file))
    except errors.GatedRepoError:
        raise SetupError(
            f"{name} is gated: accept its terms on huggingface.co, then run `hf auth login`"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise SetupError(
            f"{name} is neither a folder nor a model on huggingface.co. Check the name, "
            "and run `hf auth login` if the model is private"
        ) from None
    except (OSError, errors.HfHubHTTPError) as error:
        raise SetupError(
            f"{name} is not a folder, and cannot be downloaded. Check the name and the network, "
            f"and run `hf auth login` if the model is gated. The hub said: {str(error).strip()}"
        ) from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} does not hold a JSON object")
    return content


def _check_supported(name: str, config: dict[str, Any]) -> None:
    expected = ARCHITECTURES.get(config.get("model_type", ""))
    found = (config.get("architectures") or [expected or config.get("model_type")])[0]
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if expected is None or found != expected:
        problem = f"is a {found}; Spectre runs {', '.join(ARCHITECTURES.values())}"
    elif quantized := config.get("quantization_config"):
        problem = f"is quantised ({quantized.get('quant_method')}); Spectre runs dense weights"
    elif rope_type not in ROPE_TYPES:
        problem = f"uses {rope_type} rope scaling; Spectre has {', '.join(ROPE_TYPES)}"
    elif rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        problem = "uses partial_rotary_factor, which Spectre does not have"
    elif (activation := config.get("hidden_act", "silu")) != "silu":
        problem = f"uses the activation {activation}; Spectre has silu"
    else:
        return
    raise SetupError(f"{name} {problem}")


def _weight_files(name: str) -> list[Path]:
    names = ["model.safetensors"]
    if index := _find(name, _INDEX):
        names = sorted(set(_read_json(index).get("weight_map", {}).values()))
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        paths = list(pool.map(partial(_find, name), names))
    if None in paths:
        missing = names[paths.index(None)]
        raise SetupError(f"{name} lacks {missing}; Spectre reads safetensors weights")
    return list(filter(None, paths))


def _read(files: list[Path]) -> Iterator[tuple[str, "Tensor"]]:
    from safetensors import SafetensorError, safe_open

    for file in files:
        try:
            with safe_open(file, "pt") as tensors:
                for key in tensors.keys():  # noqa: SIM118 - not a dict
                    yield key, tensors.get_tensor(key)
        except SafetensorError as error:
            raise SetupError(f"{file} is damaged: {error}") from None
