"""From a `Submit` to the scheduler's queue, by way of the grammar compiler if it needs that."""

from concurrent.futures import Future

from spectre.checkpoint import Checkpoint
from spectre.commands import Output, Submit
from spectre.engine.constraints import Compiler, Constraint
from spectre.engine.scheduler import Scheduler


class Intake:
    def __init__(self, checkpoint: Checkpoint, scheduler: Scheduler, window: int) -> None:
        self._compiler = Compiler(checkpoint)
        self._scheduler = scheduler
        self._window = window
        self._compiling: dict[int, tuple[Submit, Future[Constraint]]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._compiling)

    def submit(self, submit: Submit) -> None:
        if submit.grammar:
            self._compiling[submit.id] = submit, self._compiler.compile(submit)
        else:
            bias = Constraint(submit.logit_bias, None) if submit.logit_bias else None
            self._scheduler.add(submit, self._window, bias)

    def abort(self, key: int) -> None:
        if compiling := self._compiling.pop(key, None):
            compiling[1].cancel()
        self._scheduler.remove(key)

    def take_compiled(self) -> list[Output]:
        """Queues the requests whose grammars are ready, and returns those that failed."""
        failed = []
        for key in [key for key, (_, future) in self._compiling.items() if future.done()]:
            submit, future = self._compiling.pop(key)
            if error := str(future.exception() or future.result().error):
                failed.append(Output(key, [], finish="error", error=error))
            else:
                self._scheduler.add(submit, self._window, future.result())
        return failed
