"""Turns a list of choices, a regex or a grammar into an llguidance rule, and tries it."""

import hashlib
import json
import re
import threading

from cachetools import LRUCache
from llguidance import regex_to_lark

from spectre.serving.generation.constraints.trials import CannotEnforceError, Result, Trials
from spectre.serving.generation.neutral import Pattern

REMEMBERED_CHARACTERS = 16 << 20
ENTRY_CHARACTERS = 1024  # added for each entry, so that short rules cannot be countless
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
# As in a JSON schema's patterns, these classes hold only ASCII.
_ASCII_CLASSES = "dw"


class PatternChecker:
    """Safe to call from several threads."""

    def __init__(self, trials: Trials) -> None:
        self._trials, self._lock = trials, threading.Lock()
        self._results: LRUCache[bytes, Result] = LRUCache(REMEMBERED_CHARACTERS, _size)

    def knows(self, pattern: Pattern, tenant: bytes = b"") -> bool:
        """Whether `rule` would return without compiling."""
        return _digest(pattern, tenant) in self._results

    def rule(self, pattern: Pattern, tenant: bytes = b"") -> str:
        digest = _digest(pattern, tenant)
        with self._lock:
            result = self._results.get(digest)
        if result is None:
            result = self._try(pattern)
            with self._lock:
                self._results[digest] = result
        if result.problem:
            raise CannotEnforceError(result.problem)
        return result.lark

    def _try(self, pattern: Pattern) -> Result:
        text = pattern.texts[0]
        if pattern.syntax == "choice":
            rule = " | ".join(map(json.dumps, pattern.texts))
        elif pattern.syntax == "regex":
            rule = f"/{regex_to_lark(text, _ASCII_CLASSES)}/"
        else:
            converted = self._trials.convert(text) if _GBNF_RULE.search(text) else Result("", text)
            if converted.problem:
                return converted
            # Nested, it has names of its own, which cannot clash with those of our rules.
            rule = f"%lark {{\n{converted.lark}\n}}"
        [problem] = self._trials.compile([f"start: {rule}"])
        return Result(problem) if problem else Result("", rule)


def _digest(pattern: Pattern, tenant: bytes) -> bytes:
    return hashlib.sha256(tenant + json.dumps(pattern).encode()).digest()


def _size(result: Result) -> int:
    return ENTRY_CHARACTERS + len(result.problem) + len(result.lark)
