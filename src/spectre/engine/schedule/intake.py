"""From a `Submit` to the scheduler's queue, by way of the grammar compiler if it needs that."""

from concurrent.futures import Future

from llguidance import LLMatcher

from spectre.engine.commands import Abort, Output, Submit
from spectre.engine.logits.constraints import Constraint, adjusts
from spectre.engine.logits.grammars import GrammarCompiler, error_of
from spectre.engine.logits.penalties import Penalizer
from spectre.engine.schedule.scheduler import Scheduler
from spectre.models.checkpoint import Checkpoint


class Intake:
    def __init__(self, checkpoint: Checkpoint, scheduler: Scheduler, window: int) -> None:
        self._compiler = GrammarCompiler(checkpoint)
        self._scheduler = scheduler
        self._window = window
        self._compiling: dict[int, tuple[Submit, Future[LLMatcher]]] = {}
        self._penalizer = Penalizer()
        self._eos = {token for token in checkpoint.eos if token < checkpoint.config.vocab_size}

    @property
    def busy(self) -> bool:
        return bool(self._compiling)

    def submit(self, submit: Submit) -> None:
        if submit.grammar:
            future = self._compiler.compile(submit.grammar, submit.tenant)
            self._compiling[submit.id] = submit, future
        else:
            self._queue(submit, None)

    def _queue(self, submit: Submit, matcher: LLMatcher | None) -> None:
        constraint = None
        if adjusts(submit) or submit.logprobs is not None or submit.prompt_logprobs is not None:
            ends = sorted(self._eos.union(submit.stop_tokens))
            constraint = Constraint(submit, ends, self._penalizer, matcher)
        self._scheduler.add(submit, self._window, constraint)

    def abort(self, command: Abort) -> None:
        if (key := command.id) in self._compiling:
            _, future = self._compiling.pop(key)
            if not any(other is future for _, other in self._compiling.values()):
                future.cancel()
        self._scheduler.remove(key, command.answer_tokens)

    def take_compiled(self) -> list[Output]:
        """Queues the requests whose grammars are ready, and returns those that failed."""
        failed = []
        for key in [key for key, (_, future) in self._compiling.items() if future.done()]:
            submit, future = self._compiling.pop(key)
            if error := str(future.exception() or error_of(future.result())):
                failed.append(Output(key, [], finish="error", error=error))
            else:
                self._queue(submit, future.result().deep_copy())
        return failed
