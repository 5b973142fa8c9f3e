"""Checks that a server gives tokens the same ids as the tokenizer that the bridge announces."""

from typing import Any

from spectre.errors import SetupError
from spectre.integrations.bridge.servers import Server
from spectre.models.checkpoint import hello_of
from spectre.models.files import ModelFiles
from spectre.models.tokenizer import MARKS, load_tokenizer

CHUNK = 4096


class Vocabulary:
    def __init__(self, name: str, tokenizer: Any) -> None:
        self.hello = hello_of(name, tokenizer)
        ids = sorted(tokenizer.get_vocab().values())
        self.size = ids[-1] + 1
        texts = tokenizer.batch_decode([[index] for index in ids])
        # Servers differ in how they show spaces, control codes and parts of a character.
        self._texts = {
            index: text
            for index, text in zip(ids, map(_squeezed, texts), strict=True)
            if text and text.isprintable() and "\ufffd" not in text
            if index != tokenizer.unk_token_id
        }

    @classmethod
    def load(cls, name: str) -> "Vocabulary":
        return cls(name, load_tokenizer(ModelFiles(name, MARKS)))

    def known(self, tokens: list[int]) -> list[int]:
        """An id past a server's embedding table can crash it."""
        if max(tokens) < self.size:
            return tokens
        return [token if token < self.size else 0 for token in tokens]

    async def check(self, server: Server) -> None:
        """No server shows its whole map, so this has it spell out every id."""
        ids = list(self._texts)
        for at in range(0, len(ids), CHUNK):
            if not await self._agree(server, part := ids[at : at + CHUNK]):
                while len(part) > 1:
                    first, second = part[: len(part) // 2], part[len(part) // 2 :]
                    part = second if await self._agree(server, first) else first
                raise SetupError(
                    f"The {server.kind} server's model {server.model!a} lacks the tokenizer "
                    f"of {self.hello.model}: its id {part[0]} is not {self._texts[part[0]]!a}"
                )

    async def _agree(self, server: Server, ids: list[int]) -> bool:
        return _squeezed(await server.text_of(ids)) == "".join(map(self._texts.__getitem__, ids))


def _squeezed(text: str) -> str:
    return "".join(text.split())
