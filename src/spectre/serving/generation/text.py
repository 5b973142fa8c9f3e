"""Tokens to text, one at a time, so that how they were grouped in rounds cannot matter."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

BROKEN = "\ufffd"
# Past this many tokens with no whole character at their end, the stream moves on regardless.
MAX_HELD = 16
# An unfinished character has three bytes at most.
UNFINISHED = 3
# When the stream moves on regardless, it keeps this many tokens, which hold any such character.
KEPT_TOKENS = 8
_SURROGATES = range(0xD800, 0xE000)
_NO_STAND_INS = dict.fromkeys(_SURROGATES)


class Detokenizer:
    """Decodes each character's tokens after a plain letter, unless they begin the text.

    SentencePiece drops the space that begins a text, and garbles a whole run of byte tokens if one
    is out of place. A letter in front prevents the first, and limits the second to one character.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int] = (), *, skip_special: bool = True
    ) -> None:
        self._tokenizer, self._skip_special = tokenizer, skip_special
        self._letter: list[int] = tokenizer.encode("a", add_special_tokens=False).ids
        self._letter_text = self._decode(self._letter)
        # The answer begins the text only if the prompt is just a few special tokens, such as <s>.
        continues = len(prompt) > MAX_HELD or self._has_text(prompt)
        self._restart(self._letter if continues else [])

    def _decode(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=self._skip_special)
        return text

    def _restart(self, context: list[int], held: int = 0) -> None:
        self._window, self._context = list(context), len(context)
        # Nearly every token restarts from the letter, so its text is not decoded again.
        text = self._letter_text if context is self._letter else self._decode(context)
        self._given = max(len(text) - held, 0)

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        new = text[self._given :]
        if not text.endswith(BROKEN):
            self._restart(self._letter if text or self._has_text([token]) else [])
            return new
        if len(self._window) - self._context < MAX_HELD:
            return ""
        held = min(UNFINISHED, len(new) - len(new.rstrip(BROKEN)))
        self._restart(self._window[-KEPT_TOKENS:], held)
        return new[: len(new) - held]

    def _has_text(self, tokens: Sequence[int]) -> bool:
        """A lone space counts, though it would be dropped at the start of a text."""
        return self._decode([*self._letter, *tokens]) != self._letter_text

    def flush(self) -> str:
        return self._decode(self._window)[self._given :]


class Stops(NamedTuple):
    """A request's stop strings, some of which may name special tokens.

    Special tokens are no part of an answer's text. So that a stop can still match one, each token
    that is named gets a stand-in: a lone surrogate, which no decoded text can hold.
    """

    strings: Mapping[str, str]  # each text to look for, and the stop as the client wrote it
    stand_ins: Mapping[int, str]

    @classmethod
    def of(cls, stops: Sequence[str], specials: Mapping[str, int]) -> "Stops":
        together = "\0".join(stops)
        named = sorted((text for text in specials if text in together), key=len, reverse=True)
        stand_ins = dict(zip(named, map(chr, _SURROGATES), strict=False))
        strings = {stop: stop for stop in stops}  # a model may also spell a special token out
        for stop in stops:
            sought = stop
            for text, stand_in in stand_ins.items():
                sought = sought.replace(text, stand_in)
            strings[sought] = stop
        return cls(strings, {specials[text]: stand_in for text, stand_in in stand_ins.items()})


class Stopper:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: Collection[str], *, shows_match: bool = False) -> None:
        self._stops, self._shows_match = stops, shows_match
        self._firsts = {stop[0] for stop in stops}
        self._held = ""
        self.stopped = False
        self.match = ""  # the stop string that was found

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            if self._shows_match:
                found = [(at + len(stop), stop) for at, stop in found]
            cut, self.match = min(found)
            self._held, self.stopped = "", True
            return text[:cut].translate(_NO_STAND_INS)
        safe = next((at for at in range(len(text)) if self._may_begin(text, at)), len(text))
        self._held = text[safe:]
        return text[:safe].translate(_NO_STAND_INS)

    def flush(self) -> str:
        return self._held.translate(_NO_STAND_INS)

    def _may_begin(self, text: str, at: int) -> bool:
        return text[at] in self._firsts and any(stop.startswith(text[at:]) for stop in self._stops)
