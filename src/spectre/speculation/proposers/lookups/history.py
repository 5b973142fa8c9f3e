"""Earlier answers, in one text for each tenant, so that no search can reach another's."""

from spectre.speculation.proposers.lookups.texts import Texts, Tokens

# A tenant's text takes about as much memory as this many tokens, however short it is.
TENANT_TOKENS = 256


class History:
    def __init__(self, texts: Texts, most_tokens: int) -> None:
        self._texts, self._most_tokens = texts, most_tokens
        self._tokens = 0
        self.numbers: dict[bytes, int] = {}  # of each tenant's text, the longest idle first

    def add(self, tenant: bytes, tokens: Tokens) -> list[int]:
        """Returns the texts that were removed to make room."""
        texts, removed = self._texts, []
        if (text := self.numbers.pop(tenant, None)) is None:
            text = texts.add([])
            self._tokens += TENANT_TOKENS
        texts.extend(text, tokens)
        self._tokens += len(tokens)
        while self._tokens > self._most_tokens and self.numbers:
            removed.append(oldest := self.numbers.pop(next(iter(self.numbers))))
            self._tokens -= TENANT_TOKENS + int(texts.length[oldest])
            texts.remove(oldest)
        self.numbers[tenant] = text
        if (length := int(texts.length[text])) > self._most_tokens:
            # Half goes at once, because what is kept has to be indexed again.
            dropped = length - self._most_tokens // 2
            texts.replace(text, texts.tokens_of(text)[dropped:])
            self._tokens -= dropped
        return removed
