"""What the routes need of a tokenizer."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, cast

import numpy as np
from tokenizers import Encoding, Tokenizer
from tokenizers.models import BPE
from transformers.convert_slow_tokenizer import bytes_to_unicode

from spectre.serving.generation.calls.formats import CALL_TAGS
from spectre.serving.generation.reasoning import THOUGHT_TAGS
from spectre.serving.generation.text import Detokenizer

# A text that may be far too long is counted in slices of this many characters: 50 ms each.
SLICE = 1 << 16
# Slices that are to be joined overlap by this many tokens, and must agree on the middle third.
OVERLAP = 192
# A text's tokens are estimated from so many samples of so many bytes, which take about 0.2 s.
SAMPLES, SAMPLE_BYTES = 1024, 128
# By chance, an estimate is too high by more than this many standard errors once in a billion times.
# As rarely, the samples all miss a part of the text that is larger than this share of it.
STANDARD_ERRORS, UNSAMPLED_SHARE = 6, 0.02
_BYTE_OF = {char: byte for byte, char in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SPACE = "▁"  # as SentencePiece writes it
_TAGS = (*CALL_TAGS, *(tag for pair in THOUGHT_TAGS for tag in (pair.opener, pair.closer)))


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
        self.spell, self.pieces_of = cache(self._spell), cache(self._pieces_of)

    def encode(self, text: str, special: bool) -> list[int]:
        # The batch form lets go of the GIL, and the fast one skips the offsets.
        [encoding] = self.backend.encode_batch_fast([text], add_special_tokens=special)
        tokens: list[int] = encoding.ids
        return tokens

    def encode_in_parts(self, text: str, special: bool) -> Iterator[list[int]]:
        """The tokens of `encode`, which takes over 100 bytes of memory for each byte of a text."""
        # Only in BPE does a token depend on nothing but the text near it.
        if len(text) <= SLICE or not isinstance(self.backend.model, BPE):
            yield self.encode(text, special)
            return
        sample = self.backend.encode("a", add_special_tokens=special)
        own = [at for at, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        yield sample.ids[: own[0]]
        yield from self._encode_slices(text)
        yield sample.ids[own[-1] + 1 :]

    def _encode_slices(self, text: str) -> Iterator[list[int]]:
        """A cut changes the tokens near it, so slices are joined only where both have the same."""

        def read(start: int, size: int) -> Encoding:
            piece = text[start : start + size]
            return self.backend.encode_batch([piece], add_special_tokens=False)[0]

        start, size, given = 0, SLICE, 0  # `given` counts the slice's tokens that have been yielded
        current = read(start, size)
        while start + size < len(text):
            if (overlap_at := len(current) - OVERLAP) > given:
                # From a word's start if one is near, since some tokenizers take digits in threes.
                near = range(overlap_at, overlap_at + OVERLAP // 6)
                cut = next((at for at in near if _starts_word(current, at)), overlap_at)
                shift = _start(current, cut)
                following = read(start + shift, SLICE)
                # How a run of white space is split depends on its end, however far away that is.
                blank = text[start + shift : start + size].isspace()
                if not blank and (seam := _seam(current, following, shift)):
                    yield current.ids[given : seam[0]]
                    current, start, size, given = following, start + shift, SLICE, seam[1]
                    continue
            size *= 4
            current = read(start, size)
        yield current.ids[given:]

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

    def low_estimate(self, text: bytes) -> int:
        """A little under a long text's tokens, in a time that does not depend on its length."""
        rng = np.random.default_rng(0)  # so that a request always gets the same reply
        # A sample's tokens are those that it adds to the text just before it. Both counts have two
        # cuts at random places, so the tokens that cuts make cancel out.
        leads = rng.integers(SAMPLE_BYTES, size=SAMPLES)
        starts = rng.integers(len(text) - 2 * SAMPLE_BYTES, size=SAMPLES)

        def count(start: int, size: int) -> int:
            return len(self.encode(text[start : start + size].decode(errors="ignore"), False))

        places = zip(starts, leads, strict=True)
        added = np.array([count(at, lead + SAMPLE_BYTES) - count(at, lead) for at, lead in places])
        # One more token is taken off, since the cuts cancel only roughly among very long tokens.
        fewest = added.mean() - STANDARD_ERRORS * added.std() / SAMPLES**0.5 - 1
        return max(0, int(fewest * len(text) / SAMPLE_BYTES * (1 - UNSAMPLED_SHARE)))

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

    def _pieces_of(self, tag: str) -> dict[int, str]:
        """Each token that can be part of a tag, with its text. The tag has no white space."""
        if tag in self.added:
            return {self.added[tag]: tag}
        starts = tuple(tag[:at] for at in range(1, len(tag)))
        ends = tuple(tag[at:] for at in range(1, len(tag)))
        return {
            token: text
            for text, token in self.backend.get_vocab().items()
            if text in tag or tag in text or text.endswith(starts) or text.startswith(ends)
        }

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


def _starts_word(encoding: Encoding, at: int) -> bool:
    return at == 0 or bool(encoding.token_to_word(at) != encoding.token_to_word(at - 1))


def _start(encoding: Encoding, at: int) -> int:
    """A token's first character. Only a token that the tokenizer adds has none."""
    return cast(tuple[int, int], encoding.token_to_chars(at))[0]


def _seam(first: Encoding, second: Encoding, shift: int) -> tuple[int, int] | None:
    """The place in each of the same run of tokens. `second` begins `shift` characters later."""

    def placed(encoding: Encoding, places: range, shift: int) -> list[tuple[int, int, bool]]:
        ids = encoding.ids
        return [(ids[i], shift + _start(encoding, i), _starts_word(encoding, i)) for i in places]

    third = OVERLAP // 3
    middle = range(len(first) - 2 * third, len(first) - third)
    run, head = placed(first, middle, 0), placed(second, range(min(OVERLAP, len(second))), shift)
    found = (at for at in range(len(head)) if head[at : at + third] == run)
    return next(((middle.start, at) for at in found), None)
