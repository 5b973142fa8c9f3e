"""Synthetic models on one GPU, and what their steps cost."""

import copy
import dataclasses
import time

import numpy as np
import torch

from benchmarks.rigs.synthetic import synthetic
from spectre.engine.build import assemble, warm_up_both
from spectre.engine.device.loading import load_runners
from spectre.engine.device.passes import Passes
from spectre.engine.device.runner import Runner, Ticket
from spectre.engine.device.sizing import private_capacity
from spectre.engine.device.warmup import warm_up
from spectre.engine.engine import Engine
from spectre.engine.schedule.pages import PagePool
from spectre.engine.sequence import Row, Sequence
from spectre.engine.step import Kind, Spans, Step, describe_step
from spectre.kernels.layout import pages_for
from spectre.kernels.weights import Fp8Linear, Linear
from spectre.planner.fit import fit_steps
from spectre.planner.profile import StepTimes
from spectre.planner.steady import HeadStartPool
from spectre.planner.trace import Trace
from spectre.protocol.messages import Sampling
from spectre.settings import Settings
from spectre.speculation.journal import WARM_UP, Round

WINDOW = 8704
ROWS_APART = 37  # in the trace, so that no two rows choose their experts by the same token
SURVEY_TOKENS, BRANCH_STEPS = 4, 4  # of each session, in a job that is timed


def make_rows(
    runner: Runner,
    batch: int,
    width: int,
    context: int,
    sampling: Sampling | None = None,
    ahead: int = 0,
) -> list[Row]:
    """A verification. There is room after it for sixteen more steps of the same width.

    Its sequences have their tokens for this many steps `ahead`.
    """
    pool, rows = PagePool(runner.capacity, caching=False), []
    for index in range(batch):
        first, length = index * ROWS_APART, context + width * (1 + ahead)
        tokens = [(first + at) % runner.vocab_size for at in range(length)]
        sequence = Sequence(tokens, sampling or Sampling(), 0, b"")
        if not (
            pool.admit(sequence) and pool.reserve(sequence, context + min(17 * width, width + 272))
        ):
            raise MemoryError(f"{batch} requests of {context} tokens do not fit")
        rows.append(Row(sequence, context, width, width))
    return rows


def fill_memory(owner: Runner | Passes) -> None:
    """Runs skip their first prefills, and what was never written may not be a number."""
    states = owner.memory.states
    for tensor in (states.matrix, states.inputs) if states else ():
        tensor.normal_()
    for cache in owner.memory.caches:
        for part in cache.kv.split(1 << 14):  # torch cannot draw in FP8
            part.copy_(torch.randn_like(part, dtype=owner.model.dtype))
    if owner.model.device.type == "cuda":
        torch.cuda.synchronize()


def drafter_alone(settings: Settings, target: Runner, drafter: Passes | Runner) -> Runner:
    """A runner for the draft model, for use while the target is idle.

    It borrows the target's tables and stream, so it needs no memory and no graphs of its own.
    """
    if isinstance(drafter, Runner):
        return drafter
    runner, model = copy.copy(target), drafter.model
    runner.model, runner.memory, runner.passes = model, drafter.memory, drafter
    recent = private_capacity(settings, target.capacity, model).recent
    runner.capacity, runner.vocab_size = target.capacity._replace(recent=recent), model.size.vocab
    return runner


def queue(runner: Runner, step: Step) -> Ticket:
    runner.resume(ticket := runner.launch(step), None)
    return ticket


def _time(runner: Runner, step: Step) -> tuple[float, float]:
    """Seconds on the device and on the wall."""
    began, ticket = time.perf_counter(), queue(runner, step)
    while not ticket.done():
        pass
    wall = time.perf_counter() - began
    return runner.collect(ticket).seconds, wall


def time_rows(
    runner: Runner, rows: list[Row], steps: int = 1, repeats: int = 5
) -> list[tuple[float, float]]:
    """Seconds on the device and on the wall, for each repeat. Later `steps` extend each row."""
    step, times = Step(rows=rows), []
    if steps > 1:
        _time(runner, step)  # uploads the tokens and the pages
        step = Step(spans=[Spans.of(rows)], repeats=steps)
    for _ in range(repeats + 1):
        for row in step.rows if runner.capacity.recent else ():
            if row.size > 1:
                # Recurrent state may have moved past the row's start, so its sequence begins anew.
                row.sequence.uploaded = ()
        times.append(_time(runner, step))
    return times[1:]


def _job(runner: Runner, batch: int, width: int, context: int) -> list[Step]:
    """The survey and the branches of a job, for sessions that it puts on the device."""
    rows = make_rows(runner, batch, max(width, SURVEY_TOKENS), context)
    _time(runner, Step(rows=[row._replace(size=1, sampled=0) for row in rows]))
    lanes = np.array([row.sequence.lane for row in rows], np.int64)
    tokens = np.array([row.sequence.tokens[context : context + SURVEY_TOKENS] for row in rows])
    starts, sizes = np.full(batch, context), np.full(batch, SURVEY_TOKENS)
    # A lone branch assumes that every pending draft passes, so it needs only the last logits.
    sampled = sizes if width > 1 else np.ones_like(sizes)
    survey = Spans(lanes, starts, sizes, sampled, starts, Kind.SURVEY, width, 0, tokens)
    return [Step(spans=[survey]), Step(spans=[survey.following()], repeats=BRANCH_STEPS)]


def measure_drafter(runner: Runner) -> tuple[StepTimes, float]:
    """Times the real drafter's surveys, branches and prefills. Also returns the fit's mean error.

    Its graphs must have been captured.
    """
    curve, capacity = warm_up(runner, graphs=False).measured, runner.capacity
    cases = [(b, w, 512) for b in (1, 4, 16, 32, 64, 128) for w in (1, 2, 4, 8, 16)]
    cases += [(16, w, context) for w in (1, 4, 8) for context in (800, 4000, 8000)]
    cases += [(1, 256, context) for context in (0, 256, 4000, 8000)]
    rounds, delays = [], []
    for batch, width, context in cases:
        fits = batch * pages_for(context + 600) < capacity.pages and batch <= capacity.lanes
        if not fits or batch * max(width, SURVEY_TOKENS) > capacity.step_tokens:
            continue
        if width > 16:
            rows = [row._replace(sampled=0) for row in make_rows(runner, batch, width, context)]
            timed = [(Step(rows=rows), time_rows(runner, rows, repeats=3))]
        else:
            steps = _job(runner, batch, width, context)
            timed = [(step, [_time(runner, step) for _ in range(4)][1:]) for step in steps]
        for step, repeats in timed:
            seconds, wall = sorted(repeats)[1]
            rounds.append(describe_step(step, Round(seconds=seconds)))
            delays.append(wall - seconds)
    times = fit_steps([Round(WARM_UP, seconds=s, tokens=t) for t, s in curve.items()] + rounds)
    # The emulated engine spends its own host time, but not the runner's.
    times.host = sorted(delays)[len(delays) // 2]
    cost = times.cost_curve()
    errors = [abs(times.seconds(cost(r.tokens), r) * r.steps / r.seconds - 1) for r in rounds]
    return times, sum(errors) / len(errors)


class Synthetic:
    """A target and perhaps a drafter, loaded once for any number of engines."""

    def __init__(self, trace: Trace, target: str, drafter: str | None) -> None:
        self.checkpoint = synthetic(target, trace)
        self._draft = synthetic(drafter, trace, drafter=True) if drafter else None
        self._drafter, self._trace = drafter, trace
        self.settings = Settings(
            target,
            max_model_len=WINDOW,
            enable_prefix_caching=False,
            lookup=False,  # a trace repeats itself, as real answers would not
            gpu_memory_utilization=0.96,
        )
        self.runner, self._draft_model = load_runners(self.settings, self.checkpoint, self._draft)
        for owner in filter(None, (self.runner, self._draft_model)):
            fill_memory(owner)
        self.cost = warm_up_both(self.runner, self._draft_model, graphs=True)
        self.draft_runner = self._draft_model and drafter_alone(
            self.settings, self.runner, self._draft_model
        )

    def follow(self, trace: Trace) -> None:
        """Gives the private drafter another agreement."""
        if trace is not self._trace:
            tensors, model = (
                synthetic(self._drafter, trace, drafter=True).tensors(),
                self.draft_runner.model,
            )
            head = next(tensor for name, tensor in tensors if name == "lm_head.weight")
            new = Linear(head.to(model.device, model.dtype))
            model.ops.prepare(new)
            if isinstance(model.head, Fp8Linear):
                new = Fp8Linear.narrowed(new)
                model.head.scales.copy_(new.scales)
            model.head.weight.copy_(new.weight)  # in place, because graphs hold its address
            self._trace = trace
            if self.runner.overlaps:
                torch.cuda.synchronize()

    def engine(self, options: dict | None = None, *, private: bool, **changes: object) -> Engine:
        """`options` go to `assemble`, and `changes` to the settings."""
        settings = dataclasses.replace(
            self.settings, draft_model=self._drafter if private else None, **changes
        )
        pair = (self._draft, self._draft_model) if private else None
        options = {"make_pool": HeadStartPool, **(options or {})}
        return assemble(settings, self.checkpoint, self.runner, self.cost, pair, **options)
