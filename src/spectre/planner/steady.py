"""A steady batch of requests that follow a trace, on an engine in this process."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from spectre.engine import sequence as sequences
from spectre.engine.commands import Abort, Report, Submit
from spectre.engine.engine import Engine
from spectre.engine.schedule.pages import PagePool
from spectre.planner.trace import Trace
from spectre.speculation.journal import WARM_UP, Round


class Figures(NamedTuple):
    decode: float  # tokens a second, over the rounds that had no prefill
    overall: float  # over all
    round_ms: float
    length: float  # tokens that a request commits in a round
    rollback: float  # the share of requests that rolled back
    idle: float  # the share of decoding in which the device had no step of the target's


def figures(rounds: Sequence[Round]) -> Figures:
    """A step is charged with the wait that follows it, which a long prefill would have hidden."""
    timed = [
        (later.ended - later.seconds - each.ended + each.seconds, each)
        for each, later in itertools.pairwise(rounds)
    ]
    decoding = [(seconds, each) for seconds, each in timed if not each.prefill] or timed
    seconds = sum(seconds for seconds, _ in decoding)
    tokens, requests, rollbacks, busy = (
        sum(getattr(each, name) for _, each in decoding)
        for name in ("committed", "batch", "rolled_back", "seconds")
    )
    overall = sum(each.committed for each in rounds[1:]) / (rounds[-1].ended - rounds[0].ended)
    round_ms, requests = 1000 * seconds / len(decoding), max(requests, 1)
    idle = max(1 - busy / seconds, 0)
    return Figures(
        tokens / seconds, overall, round_ms, tokens / requests, rollbacks / requests, idle
    )


class HeadStartPool(PagePool):
    """Can take some prompts as computed already. That is safe where a trace decides the tokens."""

    _head_starts = 0

    def give_head_start(self, requests: int) -> None:
        self._head_starts = requests

    def admit(self, sequence: sequences.Sequence, spare: int = 0) -> bool:
        if (admitted := super().admit(sequence, spare)) and self._head_starts:
            sequence.computed = len(sequence.tokens) - 1
            self._head_starts -= 1
            self.reserve(sequence, len(sequence.tokens))
        return admitted


class SteadyLoad:
    """Replaces each request that ends, and checks that every answer follows the trace."""

    def __init__(
        self, engine: Engine, trace: Trace, batch: int, prompt: int, answer: int, first: int = 0
    ) -> None:
        self._engine, self._trace = engine, trace
        self._total, self._answer = prompt + answer, answer
        self.issued = first
        self._last: dict[int, int] = {}
        self.rounds: list[Round] = []
        self.committed = 0
        # If the first prompts were computed together, requests would end in bunches ever after.
        assert isinstance(engine.pool, HeadStartPool)
        engine.pool.give_head_start(batch)
        # The first ones start part-way through their answers, as in a server that has been running.
        for index in range(batch):
            self._submit(max(answer * (index + 1) // batch, 1))
        self._unstarted = set(self._last)

    @property
    def started(self) -> bool:
        """Whether each of the first requests has had a token."""
        return not self._unstarted

    def request(self, key: int, to_come: int) -> tuple[list[int], int]:
        """The prompt and the tokens to ask for, if so many of a whole answer's are to come."""
        return self._trace.prompt(key, self._total - to_come), to_come

    def _submit(self, to_come: int) -> None:
        key, self.issued = self.issued, self.issued + 1
        prompt, tokens = self.request(key, to_come)
        self._engine.handle(Submit(key, prompt, tokens, ignore_eos=True))
        self._last[key] = prompt[-1]

    def take(self, report: Report) -> None:
        self.rounds += (each for each in report.rounds if each.mode != WARM_UP)
        for output in report.outputs:
            expected = (self._last[output.id] + len(output.tokens)) % len(self._trace)
            if output.tokens[-1] != expected:
                raise RuntimeError("An answer left the trace")
            self._last[output.id] = expected
            self.committed += len(output.tokens)
            self._unstarted.discard(output.id)
            if output.finish:
                del self._last[output.id]
                self._submit(self._answer)

    def restart_count(self) -> None:
        self.rounds, self.committed = self.rounds[-1:], 0

    def stop(self) -> None:
        for key in self._last:
            self._engine.handle(Abort(key))
