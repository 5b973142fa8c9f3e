"""What the routes need of a tokenizer."""

import re
from functools import cache
from typing import Any

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from spectre.serving.generation import reasoning
from spectre.serving.generation.calls import QWEN

_BYTE_OF = {char: byte for byte, char in bytes_to_unicode().items()}
_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
_TAGS = (reasoning.OPEN, reasoning.CLOSE, QWEN.opener, QWEN.closer)


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        tokenizer("")  # clears any padding or truncation that its file has set
        self.backend: Tokenizer = tokenizer.backend_tokenizer
        self.added: dict[str, int] = tokenizer.get_added_vocab()
        # Some models mark these as special, which decoding would drop.
        self.tags = {self.added[tag]: tag for tag in _TAGS if tag in self.added}
        self.longest = max(map(len, tokenizer.get_vocab()))
        decoder = self.backend.decoder
        self._byte_level = decoder is not None and decoder.decode(["aĠa"]) == "a a"
        self.spell = cache(self._spell)

    def encode(self, text: str, special: bool) -> list[int]:
        # The batch form lets go of the GIL, and the fast one skips the offsets.
        tokens: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=special)[
            0
        ].ids
        return tokens

    def _spell(self, token: int) -> tuple[str, list[int]]:
        """A token's text and bytes. Part of a character is written as OpenAI writes it."""
        piece = self.backend.id_to_token(token) or ""
        if piece in self.added:
            raw = piece.encode()
        elif self._byte_level and _BYTE_OF.keys() >= set(piece):
            raw = bytes(map(_BYTE_OF.__getitem__, piece))
        elif fallback := _FALLBACK.fullmatch(piece):
            raw = bytes.fromhex(fallback[1])
        else:
            raw = piece.replace("▁", " ").encode()
        try:
            return raw.decode(), list(raw)
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw), list(raw)
