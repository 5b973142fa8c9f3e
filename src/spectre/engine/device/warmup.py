"""Runs each size of step once before any request does, and measures what it costs."""

from torch import Tensor

from spectre.engine.device.graphs import cuda_recorder
from spectre.engine.device.runner import BUCKETS, Runner
from spectre.engine.schedule.pages import PagePool
from spectre.engine.sequence import Row, Sequence
from spectre.protocol.messages import Sampling
from spectre.speculation.policy.cost import CostCurve

# A CPU takes seconds over a large step, and has nothing to compile for one.
CPU_SIZES = (1, 4, 8, 16, 32, 64)
ROW_TOKENS = 4


class _Float32Logits:
    """Hooks that only widen the logits, as a bias does."""

    waits = False

    def adjust(self, logits: Tensor) -> Tensor:
        return logits.float()

    def observe(self, hidden: Tensor, tokens: Tensor | None, logits_of: object) -> None:
        pass


def warm_up(runner: Runner, *, graphs: bool) -> CostCurve:
    capacity, on_gpu = runner.capacity, runner.model.device.type == "cuda"
    if graphs and on_gpu:
        runner.capture(cuda_recorder())
    sizes = (*BUCKETS, capacity.step_tokens) if on_gpu else CPU_SIZES
    measured = {}
    for tokens in sorted({size for size in sizes if size <= capacity.step_tokens}):
        if rows := _rows(runner, tokens):
            measured[tokens] = min(runner.collect(runner.launch(rows))[1] for _ in range(2))
    if on_gpu:
        # A bias turns logits to float32, which has a kernel of its own.
        runner.collect(runner.launch(_rows(runner, 1), _Float32Logits()))
    return CostCurve(measured, runner.padded_to)


def _rows(runner: Runner, tokens: int) -> list[Row]:
    """A verification of `tokens` tokens with no context, or nothing if it cannot fit."""
    capacity = runner.capacity
    pool = PagePool(min(capacity.pages, tokens + 1), capacity.lanes, caching=False)
    each = min(max(ROW_TOKENS, -(-tokens // capacity.lanes)), capacity.window)
    if each * capacity.lanes < tokens:
        return []
    rows = []
    for first in range(0, tokens, each):
        size = min(each, tokens - first)
        sequence = Sequence(
            [(first + n) % runner.model.size.vocab for n in range(size)], Sampling(), 0, b""
        )
        if not pool.admit(sequence):
            return []
        rows.append(Row(sequence, 0, size, size if first + size <= capacity.step_samples else 0))
    return rows
