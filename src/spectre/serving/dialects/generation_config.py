"""Reads a model's generation_config.json. What would change an answer is done, or refused."""

from typing import Any, NamedTuple

from pydantic import ValidationError

from spectre.errors import SetupError
from spectre.models.checkpoint import Checkpoint
from spectre.serving.dialects.schemas import Defaults
from spectre.serving.dialects.schemas.fields import Count, Stops
from spectre.serving.errors import ApiError
from spectre.settings import Settings

# Settings of transformers that Spectre lacks, each with the value that asks for nothing.
_UNSUPPORTED: dict[str, object] = {
    "begin_suppress_tokens": [], "constraints": [], "dola_layers": None, "epsilon_cutoff": 0,
    "eta_cutoff": 0, "exponential_decay_length_penalty": None, "force_words_ids": [],
    "forced_bos_token_id": None, "forced_eos_token_id": None, "guidance_scale": 1,
    "max_time": None, "min_length": 0, "min_new_tokens": 0, "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1, "num_beams": 1,
    "penalty_alpha": 0, "sequence_bias": [], "token_healing": False, "top_h": None,
    "typical_p": 1, "watermarking_config": None,
}  # fmt: skip


class _File(Defaults):
    stop_strings: Stops = []
    suppress_tokens: list[Count] = []
    bad_words_ids: list[tuple[Count]] = []  # only words of one token


class ModelDefaults(NamedTuple):
    fields: dict[str, Any]  # of a request, for one that leaves them unset
    stop: list[str]  # for a request that has none of its own
    suppressed: list[int]  # tokens that are never sampled


def model_defaults(settings: Settings, checkpoint: Checkpoint) -> ModelDefaults:
    given = checkpoint.generation if settings.generation_defaults else {}

    def refusal(problem: str) -> SetupError:
        return SetupError(
            f"The generation_config.json of {checkpoint.name} {problem}. "
            "Correct it, or pass --no-generation-defaults"
        )

    for name, harmless in _UNSUPPORTED.items():
        if given.get(name) not in (None, harmless):
            raise refusal(f"sets {name}, which Spectre does not support")
    wanted = {name: given.get(name) for name in _File.model_fields}
    wanted["max_tokens"] = given.get("max_new_tokens")
    if given.get("do_sample") is False:
        wanted["temperature"] = 0
    try:
        file = _File.model_validate(wanted)
    except ValidationError as error:
        raise refusal(f"has a bad {ApiError.invalid(error)}") from None
    # As in transformers, EOS is never a bad word, and an id past the vocabulary is passed over.
    bad_words = [token for [token] in file.bad_words_ids if token not in checkpoint.eos]
    size = checkpoint.config.vocab_size
    suppressed = [token for token in (*file.suppress_tokens, *bad_words) if token < size]
    fields = file.model_dump(include=set(Defaults.model_fields), exclude_unset=True)
    return ModelDefaults(fields, file.stop_strings, suppressed)
