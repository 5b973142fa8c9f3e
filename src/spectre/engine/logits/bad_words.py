"""Keeps a request's `bad_words` out of its answer, by forbidding the token that would end one."""

from collections import defaultdict


class BadWords:
    def __init__(self, words: list[list[int]]) -> None:
        self._single = {word[0] for word in words if len(word) == 1}
        self._longer: defaultdict[int, list[list[int]]] = defaultdict(list)  # by last token but one
        for word in words:
            if len(word) > 1:
                self._longer[word[-2]].append(word)
        self._longest = max(map(len, words))
        self._tail: list[int] = []  # the end of the answer. As in vLLM, the prompt does not count
        self.were_written = False

    def commit(self, token: int) -> None:
        self.were_written |= token in self.forbidden_after([])
        self._tail = [*self._tail, token][-self._longest :]

    def forbidden_after(self, drafts: list[int]) -> set[int]:
        before = self._tail + drafts
        begun = self._longer.get(before[-1], ()) if before else ()
        return self._single | {word[-1] for word in begun if before[1 - len(word) :] == word[:-1]}

    def narrow(self, mask: bytes, drafts: list[int]) -> bytes:
        """Clears the bits of the tokens that are forbidden after these drafts.

        A grammar may allow no other token. Its mask is then kept, because an empty one would look
        like an overflow. The request fails if that token is committed: see `were_written`.
        """
        narrowed = bytearray(mask)
        for token in self.forbidden_after(drafts):
            narrowed[token // 8] &= ~(1 << token % 8)
        return mask if narrowed.count(0) == len(narrowed) else bytes(narrowed)
