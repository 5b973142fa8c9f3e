"""Compiles grammars beside the engine's loop, and words their errors."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer

from spectre.errors import GRAMMAR_ERROR
from spectre.models.checkpoint import Checkpoint

# The choices of a request share a grammar, and so do an agent's turns.
KEPT_GRAMMARS = 16
# The server admits no grammar that takes much over a second, so a few threads leave none waiting.
THREADS = 4
# An optional property takes 4 items of a row, and a schema may have 1,000 in a row. Every request
# waits for a mask, so the items of one are bounded too: these take about 70 ms.
_LIMITS = LLParserLimits(max_items_in_row=5000, step_max_items=250_000)
_TOO_WIDE = ("Current row has", "Too many items")


class GrammarCompiler:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._threads = ThreadPoolExecutor(THREADS, "grammar")
        # By tenant and grammar, with the least recently used first.
        self._compiled: dict[tuple[bytes, str], Future[LLMatcher]] = {}

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        tokenizer, eos = self._checkpoint.tokenizer, sorted(self._checkpoint.eos)
        size = max(self._checkpoint.config.vocab_size, len(tokenizer))
        return from_tokenizer(tokenizer, size, eos or None)

    def compile(self, grammar: str, tenant: bytes = b"") -> Future[LLMatcher]:
        """A tenant's requests for a grammar share its future, so each must copy the matcher."""
        # A grammar that was ready at once would tell one tenant that another has used it.
        key = tenant, grammar
        future = self._compiled.pop(key, None)
        if future is None or future.cancelled():
            future = self._threads.submit(self._build, grammar)
        self._compiled[key] = future
        if len(self._compiled) > KEPT_GRAMMARS:
            del self._compiled[next(iter(self._compiled))]
        return future

    def _build(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)


def error_of(matcher: LLMatcher) -> str:
    """Empty if there is none."""
    problem = matcher.get_error().partition("\n<")[0]  # the parser's state follows it
    if any(sign in problem for sign in _TOO_WIDE):
        problem = (
            "the schema leaves too many possibilities open at one place. "
            "Give it fewer alternatives, or make more properties required"
        )
    return GRAMMAR_ERROR + problem if problem else ""
