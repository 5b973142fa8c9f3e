"""Planted models on one GPU, and what their steps cost."""

import dataclasses
import time

import torch

from benchmarks.rigs.planted import planted
from spectre.engine.build import assemble
from spectre.engine.device.loading import load_runners
from spectre.engine.device.runner import Runner
from spectre.engine.device.warmup import warm_up
from spectre.engine.engine import Engine
from spectre.engine.schedule.pages import PagePool
from spectre.engine.sequence import Row, Sequence, Tree, describe_step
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
    pool, rows = PagePool(runner.capacity.pages, batch, caching=False), []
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


def fill_memory(runner: Runner) -> None:
    """Runs skip their first prefills, and what was never written may not be a number."""
    states = runner.memory.states
    for tensor in runner.memory.caches + ([states.matrix, states.inputs] if states else []):
        tensor.normal_()
    if runner.overlaps:
        torch.cuda.synchronize()


def time_rows(
    runner: Runner, rows: list[Row], steps: int = 1, repeats: int = 5
) -> list[tuple[float, float]]:
    """Seconds on the device and on the wall, for each repeat."""
    times = []
    for _ in range(repeats + 1):
        for row in rows if runner.capacity.recent else ():
            if row.size > 1 and not row.tree:
                # Recurrent state may have moved past the row's start, so its sequence begins anew.
                row.sequence.uploaded_pages = 0
        began = time.perf_counter()
        ticket = runner.launch(rows, None, steps)
        while not ticket.done():
            pass
        times.append((runner.collect(ticket)[1], time.perf_counter() - began))
    return times[1:]


def measure_drafter(runner: Runner, curve: dict[int, float]) -> tuple[StepTimes, float]:
    """Times the real drafter's chains, branches and prefills. Also returns the fit's mean error."""
    cases = [(b, w, 512) for b in (1, 4, 16, 32, 64, 128) for w in (1, 2, 4, 8, 16)]
    cases += [(16, w, context) for w in (1, 4, 8) for context in (800, 4000, 8000)]
    cases += [(1, 256, context) for context in (0, 256, 4000, 8000)]
    rounds, delays = [], []
    for batch, width, context in cases:
        fits = batch * pages_for(context + 300) < runner.capacity.pages
        fits &= batch <= runner.capacity.lanes
        if not fits or batch * width > runner.capacity.step_tokens:
            continue
        rows, steps = make_rows(runner, batch, width, context), 4
        if width > 16:
            rows, steps = [row._replace(sampled=0) for row in rows], 1
        elif width > 1:
            rows = [row._replace(tree=Tree([context] * width, 0)) for row in rows]
        seconds, wall = sorted(time_rows(runner, rows, steps, 3))[1]
        rounds.append(describe_step(rows, Round(seconds=seconds, steps=steps)))
        delays.append(wall - seconds)
    times = fit_steps([Round(WARM_UP, seconds=s, tokens=t) for t, s in curve.items()] + rounds)
    # The paced engine spends its own host time, but not the runner's.
    times.host = sorted(delays)[len(delays) // 2]
    cost = times.cost_curve()
    errors = [abs(times.seconds(cost(r.tokens), r) * r.steps / r.seconds - 1) for r in rounds]
    return times, sum(errors) / len(errors)


class Planted:
    """A target and perhaps a drafter, loaded once for any number of engines."""

    def __init__(
        self, trace: Trace, target: str, drafter: str | None, kv_bytes: int | None = None
    ) -> None:
        self.checkpoint = planted(target, trace)
        self._draft = planted(drafter, trace, drafter=True) if drafter else None
        self._drafter, self._trace = drafter, trace
        self.settings = Settings(
            target,
            max_model_len=WINDOW,
            enable_prefix_caching=False,
            lookup=False,  # a trace repeats itself, as real answers would not
            gpu_memory_utilization=0.96,
            kv_cache_memory_bytes=kv_bytes,
        )
        self.runner, self.draft_runner = load_runners(self.settings, self.checkpoint, self._draft)
        for runner in filter(None, (self.runner, self.draft_runner)):
            fill_memory(runner)
        self.cost = warm_up(self.runner, graphs=True)
        self.draft_cost = warm_up(self.draft_runner, graphs=True) if self.draft_runner else None

    def replant(self, trace: Trace) -> None:
        """Gives the private drafter another agreement."""
        if trace is not self._trace:
            tensors, model = (
                planted(self._drafter, trace, drafter=True).tensors(),
                self.draft_runner.model,
            )
            head = next(tensor for name, tensor in tensors if name == "lm_head.weight")
            new = Linear(head.to(model.dtype))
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
        pair = (self._draft, self.draft_runner) if private else None
        options = {"make_pool": HeadStartPool, **(options or {})}
        return assemble(settings, self.checkpoint, self.runner, self.cost, pair, **options)
