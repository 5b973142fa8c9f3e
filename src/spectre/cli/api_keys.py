"""Keeps the API keys on a command line out of errors."""

import os
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from spectre.cli.help import GroupedHelp

POSSIBLE_KEYS = "spectre.possible_keys"
_KEY_FLAG = re.compile(r"--(?:[a-z_-]*api|operator)[_-]key(=.*)?")
_HIDDEN = "[a word that follows the API key]"


class KeyedCommand(GroupedHelp):
    """Notes the words after `--api-key KEY`, which the parser takes for positional arguments."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[POSSIBLE_KEYS] = _possible_keys(args)
        return super().parse_args(ctx, args)


def _up_to_a_flag(words: Sequence[str]) -> list[str]:
    return list(takewhile(lambda word: not word.startswith("-"), words))


def _possible_keys(arguments: Sequence[str]) -> list[str]:
    """The words that may have been meant as further keys, however the command reads them."""
    words = []
    for at, argument in enumerate(arguments):
        if flag := _KEY_FLAG.fullmatch(argument):
            first_key_inline = flag[1] is not None
            words += _up_to_a_flag(arguments[at + (1 if first_key_inline else 2) :])
    return words


def without_keys(message: str, arguments: Sequence[str]) -> str:
    """Hides each word that may have been meant as a second key, but was read as something else."""
    for word in _possible_keys(arguments):
        if word and not _is_place(word):
            # A host's name comes back from a URL in lower case.
            message = re.sub(rf"(?i)(?<![\w-]){re.escape(word)}(?![\w-])", _HIDDEN, message)
    return message


def _is_place(word: str) -> bool:
    """Whether it is a URL, a host with a port or a file, which an error must be free to name."""
    return bool(re.search(r"://|:\d+(/|$)", word)) or os.path.exists(word)
