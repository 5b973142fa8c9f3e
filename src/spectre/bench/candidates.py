"""Finds out what each --draft-model is, and so how it is to be served, before anything starts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from spectre.bench.pair import Pair, this_cpu
from spectre.bench.results import LOOKUPS
from spectre.errors import SetupError
from spectre.kernels.devices import find_device
from spectre.models.checkpoint import Checkpoint, hello_of, open_models
from spectre.models.files import HubAccess, ModelFiles, read_json
from spectre.models.heads.saved import method_of
from spectre.models.tokenizer import MARKS, chosen_tokenizer
from spectre.protocol.messages import Hello, same_ids
from spectre.settings import Settings

# Shares of one GPU, which leave a little for each process's own overhead.
TARGET_MEMORY = ["--gpu-memory-utilization", "0.8"]
DRAFTER_MEMORY = ["--gpu-memory-utilization", "0.15"]
OWN_HEAD = "own head"


def short_names(models: Sequence[str]) -> list[str]:
    """The last part of each name, if that tells them apart from each other and from our own."""
    short = [Path(model).name for model in models]
    distinct = len({*short, LOOKUPS, OWN_HEAD, ""}) == len(models) + 3
    return short if distinct else [f"{at}: {model}" for at, model in enumerate(models, 1)]


def pairs_to_compare(
    target: Settings,
    draft_models: Sequence[str],
    target_flags: list[str],
    drafter_flags: list[str],
    *,
    private: bool,
) -> list[Pair]:
    """One for each drafter or head, one for the checkpoint's own head, and one for lookups."""
    if target.drafter or target.draft_model:
        raise SetupError(
            "--target-flags names a drafter, which would draft beside lookups too. Give it as "
            "--draft-model, or start the servers yourself and compare their URLs"
        )
    model, pairs = target.model, []
    checkpoint, _ = open_models(target)
    headless = ["--no-checkpoint-head"] if checkpoint.head else []
    on_gpu = find_device(target.device).type == "cuda"
    for name, draft_model in zip(short_names(draft_models), draft_models, strict=True):
        _, draft = open_models(replace(target, draft_model=draft_model))
        if private or draft is None:  # a head reads the target's hidden states, so it runs there
            pairs.append(Pair(name, model, [*target_flags, "--draft-model", draft_model]))
            continue
        lending = DRAFTER_MEMORY * on_gpu + drafter_flags
        if not same_ids(checkpoint.hello, draft.hello):
            lending += ["--lend-tokenizer", target.tokenizer or model]
        # The last of two flags counts, so --checkpoint-head measures both together.
        borrowing = TARGET_MEMORY * on_gpu + headless + target_flags
        pairs.append(Pair(name, model, borrowing, draft_model, lending))
    if checkpoint.head and model not in draft_models:
        pairs.append(Pair(OWN_HEAD, model, target_flags))
    return [*pairs, Pair(LOOKUPS, model, target_flags + headless)]


def hardware(device_name: str) -> str:
    if (device := find_device(device_name)).type == "cuda":
        return str(torch.cuda.get_device_name(device))
    return this_cpu()


def tokenizer_of(target: Settings) -> tuple[Any, Hello]:
    """A log needs nothing else of its target, so no weights are downloaded."""
    files = ModelFiles(target.model, MARKS, access=HubAccess.of(target), revision=target.revision)
    tokenizer = chosen_tokenizer(target, files)
    return tokenizer, hello_of(target.model, tokenizer)


def drafter_for_a_log(settings: Settings, target: Hello) -> Checkpoint:
    files = ModelFiles(settings.model, access=HubAccess.of(settings), revision=settings.revision)
    if method_of(read_json(files.folder / "config.json")):
        raise SetupError(
            f"{settings.model} is a draft head, which reads the target's hidden states. "
            "A log has none of those, so measure it with --prompts in place of --log"
        )
    drafter, _ = open_models(replace(settings, policy="off"))
    if not same_ids(target, drafter.hello):
        raise SetupError(
            f"{settings.model} has another tokenizer than the target, so it cannot be scored "
            "token by token. Measure it with --prompts in place of --log"
        )
    return drafter
