"""Reads the values of vLLM's flags as Spectre's settings."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from spectre.cli.inputs.entries import FIELDS
from spectre.errors import SetupError
from spectre.settings import AUTO_DEPTH, flag, json_object


class Meaning(NamedTuple):
    settings: dict[str, Any]
    warning: str = ""


# It takes a flag's name and its value, and gives None if only vLLM can do what they ask.
Translate = Callable[[str, str], Meaning | None]

LOOKUP_METHODS = ("ngram", "ngram_gpu", "[ngram]", "suffix")
# With a model, they name Gemma's assistant.
OWN_HEAD_METHODS = ("mtp", "qwen3_5_mtp", "qwen3_next_mtp", "gemma4_mtp")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])")
_LEVELS = {"trace": "debug", "notset": "debug", "critical": "error"}
# These only tune how vLLM finds its drafts, so no answer depends on them.
_DRAFT_TUNING = re.compile(
    r"prompt_lookup_m(in|ax)|suffix_decoding_\w+|max_model_len|enforce_eager|draft_sample_method"
    r"|draft_tensor_parallel_size|(attention|moe)_backend"
)


def size(text: str) -> int:
    """8k is 8,000 and 8K is 8,192. Raises ValueError."""
    if not (match := _SIZE.fullmatch(text.strip())):
        return int(text)
    number, unit = match[1] or match[3], match[2] or match[4]
    base = 1024 if unit.isupper() else 1000
    return int(float(number) * base ** ("kmgt".index(unit.lower()) + 1))


def amount(name: str, text: str) -> Meaning | None:
    if name == "max_model_len" and text.strip().lower() in ("-1", "auto"):
        return Meaning({name: None})
    try:
        number = size(text)
    except ValueError:
        raise SetupError(
            f"{flag(name)} must be a whole number, or a size such as 2.5k (2,500) or 2K (2,048)"
        ) from None
    _, most = FIELDS[name].metadata["within"]
    return Meaning({name: number}) if number <= most else None


def dtype(name: str, text: str) -> Meaning:
    return Meaning({name: {"half": "float16", "float": "float32"}.get(text, text)})


def quantization(name: str, text: str) -> Meaning | None:
    if text in ("compressed-tensors", "modelopt", "fbgemm_fp8"):  # the checkpoint says so itself
        return Meaning({})
    return Meaning({name: text}) if text == "fp8" else None


def kv_cache_dtype(name: str, text: str) -> Meaning | None:
    return Meaning({name: text}) if text in ("auto", "fp8", "fp8_e4m3") else None


def log_level(_: str, text: str) -> Meaning:
    return Meaning({"log_level": _LEVELS.get(text.lower(), text.lower())})


def hf_token(name: str, text: str) -> Meaning:
    """With no token, or with true in a file, it means the one that `hf auth login` saved."""
    return Meaning({name: None if text.lower() in ("", "true") else text})


def generation_config(_: str, text: str) -> Meaning | None:
    return Meaning({"generation_defaults": text == "auto"}) if text in ("auto", "vllm") else None


def no_reasoning_parser(_: str, text: str) -> Meaning | None:
    return Meaning({"split_reasoning": False}) if text.lower() in ("", "none") else None


def no_media(name: str, text: str) -> Meaning | None:
    limits = json_object(text, flag(name)).values()
    counts = [limit.get("count") if isinstance(limit, dict) else limit for limit in limits]
    return Meaning({}) if all(count == 0 for count in counts) else None


def speculative_config(name: str, text: str) -> Meaning | None:
    config = {key.replace("-", "_"): each for key, each in json_object(text, flag(name)).items()}
    method, model = config.pop("method", None), config.pop("model", None)
    depth = config.pop("num_speculative_tokens", None)
    if depth is not None and not re.fullmatch(r"[1-9][0-9]*", str(depth)):  # quoted or not
        raise SetupError(f"{flag(name)}: num_speculative_tokens must be a whole number above 0")
    settings: dict[str, Any]
    if (method or model) in LOOKUP_METHODS:
        settings = {"lookup": True}
    elif method in OWN_HEAD_METHODS and not model:
        settings = {"checkpoint_head": True}
    elif method not in (None, "draft_model", "eagle3", "dflash", *OWN_HEAD_METHODS):
        return None
    elif isinstance(model, str) and model:
        settings = {"draft_model": model}
    else:
        raise SetupError(f'{flag(name)} needs a "model", or a "method" such as "ngram"')
    if not all(map(_DRAFT_TUNING.fullmatch, config)):
        return None
    warnings = [f"{key} has no effect on Spectre's engine" for key in config]
    if depth:
        settings["num_speculative_tokens"] = min(int(depth), AUTO_DEPTH)
        if int(depth) > AUTO_DEPTH:
            warnings.append(f"num_speculative_tokens is lowered to {AUTO_DEPTH}")
    return Meaning(settings, f"{flag(name)}: {'; '.join(warnings)}" if warnings else "")
