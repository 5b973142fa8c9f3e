"""Loads a model's tokenizer, in the same way wherever it is needed."""

from typing import Any

from spectre.errors import SetupError
from spectre.models.chat_template import set_chat_template
from spectre.models.files import USUAL_ACCESS, HubAccess, ModelFiles, one_line
from spectre.settings import Settings

TEKKEN = "tekken.json"  # Mistral's own format
# A repository that holds a tokenizer has one of these, even if it holds no model.
MARKS = ("config.json", "tokenizer_config.json", TEKKEN)
_SETTINGS = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_OLDER_FORMATS = (
    "vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model", "tiktoken.model",
)  # fmt: skip


def open_tokenizer(name: str, access: HubAccess = USUAL_ACCESS) -> Any:
    """The tokenizer of a model that is not run here, so none of its other files are needed."""
    return load_tokenizer(ModelFiles(name, MARKS, access=access))


def chosen_tokenizer(settings: Settings, files: ModelFiles) -> Any:
    """The tokenizer and chat template that the settings choose for the model in `files`."""
    if settings.tokenizer or settings.tokenizer_revision:
        name = settings.tokenizer or files.name
        revision = settings.tokenizer_revision or settings.revision
        files = ModelFiles(name, MARKS, access=files.access, revision=revision)
    tokenizer = load_tokenizer(files)
    set_chat_template(tokenizer, settings.chat_template, settings.template_variables)
    return tokenizer


def load_tokenizer(files: ModelFiles) -> Any:
    # All is fetched here, because transformers would take a failed download for an absent file.
    configured = files.find("tokenizer_config.json")
    for file in _SETTINGS:
        files.find(file)
    usual = files.find("tokenizer.json")
    tekken = None if usual else files.find(TEKKEN)
    found = usual or tekken or [file for file in _OLDER_FORMATS if files.find(file)]
    # Some of Mistral's tokenizer.json files split text by another vocabulary's pattern. Asked to
    # correct that, transformers goes by the model's type alone, so the vocabulary is checked here.
    is_mistrals = usual is not None and b'"[INST]"' in usual.read_bytes()
    try:
        if tekken and not configured:
            tokenizer = _from_tekken(str(tekken))
        else:
            by_name = bool(files.commit and not tekken)
            tokenizer = _from_pretrained(files, by_name=by_name, is_mistrals=is_mistrals)
    except Exception as error:  # transformers raises a dozen kinds for a bad file
        cause = one_line(error) if found else str(files.missing("tokenizer files"))
        if found == ["tokenizer.model"]:
            cause += ". A tokenizer.model needs `pip install sentencepiece protobuf`"
        raise SetupError(f"Cannot read the tokenizer of {files.name}: {cause}") from None
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise files.missing("tokenizer files")
    return tokenizer


def _from_pretrained(files: ModelFiles, *, by_name: bool, is_mistrals: bool) -> Any:
    """transformers corrects some tokenizers by name, but finds tekken.json only in a folder."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(
        files.name if by_name else files.folder,
        revision=files.commit,
        cache_dir=files.access.cache,
        local_files_only=True,
        # Otherwise the class, and with it the fingerprint, would depend on whether the package
        # mistral_common is installed.
        mistral_format=False,
        fix_mistral_regex=is_mistrals,
    )


def _from_tekken(path: str) -> Any:
    """With no settings file, AutoTokenizer would not know the tokens that begin and end a text."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    tokenizer: Any = convert_tekken_tokenizer(path)
    tokenizer.add_bos_token = True  # as Mistral's own tokenizer does
    return tokenizer


def in_hub_format(name: str, tokenizer: Any) -> Any:
    """An engine's tokenizer for the model `name`, with tokens spelt as a fingerprint needs them.

    vLLM and SGLang may read tekken.json with mistral_common, whose vocabulary is decoded text, in
    which all tokens that are part of a character look the same.
    """
    if not type(tokenizer).__name__.startswith(("MistralTokenizer", "MistralCommon")):
        return tokenizer
    files = ModelFiles(name, (*MARKS, "params.json"))
    return load_tokenizer(files) if files.find(TEKKEN) else tokenizer
