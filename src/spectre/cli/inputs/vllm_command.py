"""Writes the `--engine vllm` command that does what a command line for Spectre's engine asked."""

import json
import os
import re
import shlex

from spectre.cli.inputs.entries import FIELDS, SECRETS, Entry, Takes
from spectre.cli.inputs.names import find
from spectre.cli.inputs.stored import CONFIG_VARIABLE, variable_of
from spectre.cli.inputs.vllm_table import ROWS
from spectre.errors import SetupError
from spectre.integrations.launch import honours
from spectre.models.families.support import Json
from spectre.models.files import HubAccess, ModelFiles, read_json
from spectre.models.heads.saved import method_of
from spectre.settings import FIXED_DEPTH, Settings, flag

# A password in a URL, or a key of a JSON object or of a URL's query whose name says that it is one.
_HOLDS_SECRET = re.compile(
    r"://[^/\s]*@|((secret|passw|credential|authorization|signature)[\w-]*|key|key_id|token)"
    r"""["']?\s*[:=]""",
    re.IGNORECASE,
)
_LINK = "tcp://127.0.0.1:7100"


def vllm_command(settings: Settings, given: dict[str, Entry]) -> str:
    """The command on a line of its own, then what to know before running it.

    It spells out the settings file too, since that may hold settings that vLLM cannot take.
    """
    method = _draft_method(settings) if settings.draft_model else None
    other_vocabulary = bool(settings.draft_model) and method is None
    entries, left_out = _for_vllm(settings, given, method)
    unset = [CONFIG_VARIABLE, *(variable_of(name) for name in given if name not in entries)]
    words = [word for name in unset if name in os.environ for word in ("-u", name)]
    variables: list[str] = []
    model = _quoted(entries.pop("model"), variables)[-1].removeprefix("--model=")
    words = [*(["env", *words] if words else []), "spectre", "serve", model, "--engine", "vllm"]
    theirs = []
    for name, entry in entries.items():
        if name not in FIELDS:
            theirs += _quoted(entry, variables)
        elif entry.where != variable_of(name):  # a variable will still be there
            words += _quoted(entry, variables)
    lines = ["", "  " + " ".join([*words, *(["--", *theirs] if theirs else [])]), ""]
    if variables:
        lines.append(f"No secret is shown, so first set {', '.join(variables)}.")
    if left_out:
        lines.append(f"It leaves out what vLLM cannot take: {', '.join(map(flag, left_out))}.")
    if other_vocabulary:
        lend = ["spectre", "serve", str(settings.draft_model), "--port", "8001", "--lend", _LINK]
        lend += ["--lend-tokenizer", settings.tokenizer or settings.model]
        lines.append(
            "vLLM takes no draft model whose vocabulary has another size. To use this one, start "
            f"`{shlex.join(lend)}`, and add `--drafter {_LINK}` after `--engine vllm`. "
            "If they share a GPU, give each a --gpu-memory-utilization."
        )
    return "\n".join(lines).rstrip()


def _draft_method(settings: Settings) -> str | None:
    """vLLM's for the --draft-model. It has none for a model with another size of vocabulary."""

    def config_of(name: str, revision: str | None) -> Json:
        files = ModelFiles(name, access=HubAccess.of(settings), revision=revision)
        return read_json(files.folder / "config.json")

    try:
        both = (
            config_of(settings.model, settings.revision),
            config_of(str(settings.draft_model), None),
        )
    except SetupError:  # vLLM will say itself why it cannot read a model
        return "draft_model"
    sizes = {(each.get("text_config") or each).get("vocab_size") for each in both}
    return method_of(both[1]) or ("draft_model" if len(sizes) == 1 else None)


def _for_vllm(
    settings: Settings, given: dict[str, Entry], draft_method: str | None
) -> tuple[dict[str, Entry], list[str]]:
    """The entries that --engine vllm takes, and the names of those whose effect is lost."""
    entries = {
        name: entry
        for name, entry in given.items()
        if name != "engine" and not (name in ROWS and ROWS[name].removed)
    }
    has_draft_model = draft_method and "draft_model" in entries and settings.borrows
    if has_draft_model and "speculative_config" not in entries:
        config = {"method": draft_method, "model": entries.pop("draft_model").value}
        depth = {"num_speculative_tokens": settings.num_speculative_tokens or FIXED_DEPTH}
        entries.pop("num_speculative_tokens", None)
        value = json.dumps(config | depth)
        entries["speculative_config"] = Entry("speculative_config", Takes.WORD, value, "")
    lost = {name for name in FIELDS if name != "model" and not honours("vllm", name)}
    if own_scheduler := "scheduler_cls" in entries:  # which takes the place of the plugin's
        lost |= {"drafter", "lookup"} if settings.lookup else {"drafter"}
    if own_scheduler or not settings.drafter:
        lost.add("link_key")
    left_out = [name for name in entries if name in lost]
    return {name: entry for name, entry in entries.items() if name not in lost}, left_out


def _quoted(entry: Entry, variables: list[str]) -> list[str]:
    """The entry's words for a shell. Each secret becomes a variable, added to `variables`."""
    if isinstance(entry.value, bool):
        return entry.words()
    words = []
    for value in [entry.value] if isinstance(entry.value, str) else entry.value:
        if _is_secret(entry, value):
            base = entry.name.upper()
            earlier = sum(name.startswith(base) for name in variables)
            variables.append(f"{base}_{earlier + 1}" if earlier else base)
            words.append(f'"${variables[-1]}"')
        else:
            words.append(shlex.quote(value))
    return entry.with_value(words).words()


def _is_secret(entry: Entry, value: str) -> bool:
    if entry.name == "model":
        # A word that was read as the model for want of another may have been meant as a key.
        source = find(entry.where)
        return source is not None and source.name in SECRETS and not os.path.isdir(value)
    return bool(value) and (entry.name in SECRETS or bool(_HOLDS_SECRET.search(value)))
