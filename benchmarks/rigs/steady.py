"""Runs an engine in this process at a steady batch, on the wall clock."""

import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from spectre.engine.engine import Engine
from spectre.planner.steady import SteadyLoad
from spectre.planner.trace import Trace
from spectre.speculation.journal import PRIVATE, Round
from spectre.speculation.speculator import CHORES_INTERVAL

WARM_ROUNDS = 16
SETTLE_SECONDS = 3


class Workload(NamedTuple):
    batch: int
    context: int = 512  # on average

    @property
    def long(self) -> bool:
        return self.context > 4096

    @property
    def answer(self) -> int:
        # Short answers at batch 1, so that a few seconds visit many parts of the trace.
        return 96 if self.batch == 1 else 1024 if self.long else 256

    @property
    def prompt(self) -> int:
        return self.context - self.answer // 2

    @property
    def tokens(self) -> int:
        """How many a run measures."""
        return max(768, min(192 * self.batch, 3072 + 56 * self.batch))


def _settle(engine: Engine) -> None:
    """Holds the target until its drafter has caught up, so that every run starts alike."""
    if not (engine.links and (speculator := engine.speculator)):
        return
    sessions, began = speculator.drafters.sessions, time.monotonic()
    now = unsettled_at = began
    # Sessions are opened by the chores, so those must have had their turn since the last change.
    while now < min(began + SETTLE_SECONDS, unsettled_at + 3 * CHORES_INTERVAL):
        engine.receive()
        speculator.tick(now := time.monotonic())
        for link in engine.links:
            link.send(now)
        if engine.private:
            engine.private.work()
        if sessions.owes.any() or not any(speculator.drafters_up().values()):
            unsettled_at = now = time.monotonic()


def _rounds_to_catch_up(engine: Engine, work: Workload) -> int:
    """A draft model reads the prompts that the target skipped, a step's worth in each round."""
    if not (engine.speculator and PRIVATE in engine.speculator.drafters_up()):
        return 0
    return work.batch * work.context // engine.runner.capacity.step_tokens


def run(
    engine: Engine,
    trace: Trace,
    work: Workload,
    first: int,
    *,
    tokens: int,
    drafting: bool = True,
    make_load: Callable[..., SteadyLoad] = SteadyLoad,
) -> list[Round]:
    """The rounds of one measured stretch. `first` chooses the requests."""

    def until(done: Callable[[], bool]) -> None:
        while not done():
            engine.step()
            if engine.rounds:
                load.take(report := engine.report())
                msgspec.msgpack.encode(report)  # as the engine's process does

    load = make_load(engine, trace, work.batch, work.prompt, work.answer, first)
    until(lambda: load.started)
    if drafting:
        _settle(engine)
    load.restart_count()
    warm = WARM_ROUNDS + _rounds_to_catch_up(engine, work)
    until(lambda: len(load.rounds) > warm)
    if work.batch == 1:  # every policy is to meet the same requests
        until(lambda: load.issued > first + 1)
    load.restart_count()
    until(lambda: load.committed >= tokens)
    rounds = list(load.rounds)
    load.stop()
    while not engine.idle:
        engine.step()
    engine.step()
    engine.report()
    return rounds
