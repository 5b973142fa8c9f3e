"""Tokens to text, one at a time, so that how they were grouped in rounds cannot matter."""

from collections.abc import Sequence

from tokenizers import Tokenizer

BROKEN = "\ufffd"
CONTEXT = 4
# Past this many tokens with no whole character at their end, the stream moves on regardless.
MAX_HELD = 16
# An unfinished character has three bytes at most.
UNFINISHED = 3


class Detokenizer:
    """Decodes new tokens after a few old ones, because a token's text depends on its neighbours."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        context = list(prompt[-CONTEXT:])
        self._restart([] if BROKEN in tokenizer.decode(context) else context)

    def _restart(self, context: list[int], held: int = 0) -> None:
        self._window, self._context = context, len(context)
        self._given = max(len(self._tokenizer.decode(context)) - held, 0)

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._tokenizer.decode(self._window)
        new = text[self._given :]
        if not text.endswith(BROKEN):
            if new or len(self._window) > MAX_HELD:
                self._restart(self._window[self._context :])
            return new
        if len(self._window) - self._context < MAX_HELD:
            return ""
        held = min(UNFINISHED, len(new) - len(new.rstrip(BROKEN)))
        self._restart(self._window[-2 * CONTEXT :], held)
        return new[: len(new) - held]

    def flush(self) -> str:
        return self._tokenizer.decode(self._window)[self._given :]


class Stopper:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._firsts = {stop[0] for stop in stops}
        self.held = ""
        self.stopped = False

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        text = self.held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.held, self.stopped = "", True
            return text[: min(found)]
        safe = next((at for at in range(len(text)) if self._may_begin(text, at)), len(text))
        self.held = text[safe:]
        return text[:safe]

    def _may_begin(self, text: str, at: int) -> bool:
        return text[at] in self._firsts and any(stop.startswith(text[at:]) for stop in self._stops)
