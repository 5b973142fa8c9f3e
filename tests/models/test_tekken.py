"""Mistral's tekken.json gives one tokenizer and one fingerprint, whatever else is installed."""

import base64
import json
import pickle

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, MistralCommonBackend, PreTrainedTokenizerFast

from spectre.models.checkpoint import hello_of, open_checkpoint
from spectre.models.tokenizer import open_tokenizer
from spectre.protocol.fingerprint import fingerprint
from tests.support.models import random_model

SPECIALS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"]
SPECIALS += ["[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"]
SPECIALS += ["[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]"]
PIECES = [bytes([byte]) for byte in range(256)] + [b"Hi", b" t", b" th"]
TEXT = "Hi there, žluťoučký"


def write_tekken(folder):
    config = {
        "pattern": r" ?\p{L}+|[^\p{L}]",
        "version": "v3",
        "default_vocab_size": len(SPECIALS) + len(PIECES),
        "default_num_special_tokens": len(SPECIALS),
    }
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(PIECES)
    ]
    specials = [
        {"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(SPECIALS)
    ]
    content = {"config": config, "vocab": vocab, "special_tokens": specials}
    (folder / "tekken.json").write_text(json.dumps(content))


@pytest.mark.parametrize("beside", ["nothing", "tokenizer_config.json", "tokenizer.json"])
def test_it_is_served_with_mistrals_ids_and_one_fingerprint(tmp_path, beside):
    random_model("mistral", vocab_size=288, eos_token_id=2).save_pretrained(tmp_path)
    write_tekken(tmp_path)
    mistrals = AutoTokenizer.from_pretrained(tmp_path)
    assert isinstance(mistrals, MistralCommonBackend)  # as it is wherever vLLM is installed
    without_the_package = AutoTokenizer.from_pretrained(tmp_path, mistral_format=False)
    expected = fingerprint(without_the_package.get_vocab())
    assert fingerprint(mistrals.get_vocab()) != expected

    if beside == "tokenizer.json":
        open_checkpoint(str(tmp_path)).tokenizer.save_pretrained(tmp_path)
    elif beside == "tokenizer_config.json":
        settings = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
        (tmp_path / beside).write_text(json.dumps(settings))
    checkpoint = pickle.loads(pickle.dumps(open_checkpoint(str(tmp_path))))
    assert checkpoint.tokenizer.encode(TEXT) == mistrals.encode(TEXT)
    assert checkpoint.eos == {2}
    assert checkpoint.hello.fingerprint == expected
    assert hello_of(str(tmp_path), mistrals).fingerprint == expected  # as a plugin calls it


@pytest.mark.parametrize(
    ("special", "pieces"),
    [
        ("[INST]", ["get", "User", "Name", "Ġ", *"2026"]),
        ("<|eot|>", ["getUserName", "Ġ", "202", "6"]),
    ],
    ids=["Mistral's vocabulary", "another vocabulary"],
)
def test_the_wrong_pattern_is_corrected_only_in_mistrals_own_vocabulary(tmp_path, special, pieces):
    # transformers corrects only a vocabulary of over 100,000 tokens.
    backend = Tokenizer(models.BPE({f"t{at}": at for at in range(100_001)}, []))
    wrong = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s+"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([wrong, as_bytes])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=special).save_pretrained(tmp_path)
    config = {"model_type": "mistral", "transformers_version": "4.50.0"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    splitter = open_tokenizer(str(tmp_path)).backend_tokenizer.pre_tokenizer
    assert [piece for piece, _ in splitter.pre_tokenize_str("getUserName 2026")] == pieces
