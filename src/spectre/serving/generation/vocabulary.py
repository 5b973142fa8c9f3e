"""What the routes need of a tokenizer."""

import contextlib
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from spectre.serving.generation import reasoning
from spectre.serving.generation.calls import QWEN
from spectre.serving.generation.text import Detokenizer

# A text that may be far too long is counted in slices of this many characters: 50 ms each.
SLICE = 1 << 16
_BYTE_OF = {char: byte for byte, char in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SPACE = "▁"  # as SentencePiece writes it
_TAGS = (reasoning.OPEN, reasoning.CLOSE, QWEN.opener, QWEN.closer)


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        tokenizer("")  # clears any padding or truncation that its file has set
        self.backend: Tokenizer = tokenizer.backend_tokenizer
        self.added: dict[str, int] = tokenizer.get_added_vocab()
        added_tokens = self.backend.get_added_tokens_decoder().items()
        self.specials = {each.content: token for token, each in added_tokens if each.special}
        # Some models mark these as special, which decoding would drop.
        self.special_tags = {self.specials[tag]: tag for tag in _TAGS if tag in self.specials}
        self._longest = max(map(len, tokenizer.get_vocab()))
        decoder = self.backend.decoder
        self._byte_level = decoder is not None and decoder.decode(["aĠa"]) == "a a"
        self.spell = cache(self._spell)

    def encode(self, text: str, special: bool) -> list[int]:
        # The batch form lets go of the GIL, and the fast one skips the offsets.
        [encoding] = self.backend.encode_batch_fast([text], add_special_tokens=special)
        tokens: list[int] = encoding.ids
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens are included."""
        text: str = self.backend.decode_batch([tokens], skip_special_tokens=False)[0]
        return text

    def fewest_tokens(self, text: str, enough: int) -> int:
        """A lower bound on a text's tokens. It stops reading once the bound reaches `enough`."""
        if (by_length := len(text) // self._longest) >= enough:
            return by_length
        count = 0
        for start in range(0, len(text), SLICE):
            # A cut can split the longest token into one for each of its characters.
            count += len(self.encode(text[start : start + SLICE], special=False)) - self._longest
            if count >= enough:
                break
        return count

    def offsets_in_text(self, text: str, special: bool) -> list[int]:
        """Where each token of `encode` begins. Tokens that share a character share an offset."""
        [encoding] = self.backend.encode_batch([text], add_special_tokens=special)
        offsets: list[int] = []
        covered = 0
        # A token's own start is not used, because some tokenizers leave its spaces out of it.
        for start, end in encoding.offsets:
            shares_a_character = start < min(end, covered)
            offsets.append(offsets[-1] if shares_a_character else covered)
            covered = max(covered, end)
        return offsets

    def offsets_in_decoded(self, tokens: Sequence[int]) -> list[int]:
        """Where each token begins in the text of `decode`."""
        detokenizer, offsets = Detokenizer(self.backend, skip_special=False), [0]
        for token in tokens[:-1]:
            offsets.append(offsets[-1] + len(detokenizer.add(token)))
        return offsets

    def _spell(self, token: int) -> tuple[str, list[int]]:
        """A token's text and bytes. Part of a character is written as OpenAI writes it."""
        piece, has_twin = self.backend.id_to_token(token) or "", False
        if piece in self.specials or (self._byte_level and piece in self.added):
            raw = piece.encode()
        elif self._byte_level and _BYTE_OF.keys() >= set(piece):
            raw = bytes(map(_BYTE_OF.__getitem__, piece))
        elif byte := _BYTE_TOKEN.fullmatch(piece):
            raw = bytes.fromhex(byte[1])
            # Logprobs are listed by their text, so <0x41> must not be spelled as the token A is.
            has_twin = self.backend.token_to_id(chr(raw[0]).replace(" ", _SPACE)) is not None
        else:
            raw = piece.replace(_SPACE, " ").encode()
        if not has_twin:
            with contextlib.suppress(UnicodeDecodeError):
                return raw.decode(), list(raw)
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw), list(raw)
