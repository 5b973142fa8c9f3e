"""Runs each size of step once before any request does, and measures what it costs."""

import numpy as np
import torch
from torch import Tensor

from spectre.engine.device.batch import Room
from spectre.engine.device.graphs import cuda_recorder
from spectre.engine.device.interface import Hooks
from spectre.engine.device.passes import BUCKETS, Passes
from spectre.engine.device.runner import Runner
from spectre.engine.schedule.pages import PagePool
from spectre.engine.sequence import Row, Sequence
from spectre.engine.step import Decodes, Kind, Spans, Step
from spectre.protocol.messages import Sampling
from spectre.speculation.arrays import MAX_DRAFTS, Awaited, Branches, Offer, Proposal
from spectre.speculation.drafter.outcomes import CANDIDATES
from spectre.speculation.policy.cost import CostCurve

# A CPU takes seconds over a large step, and has nothing to compile for one.
CPU_SIZES = (1, 4, 8, 16, 32, 64)
ROW_TOKENS = 4


class _Float32Logits:
    """Hooks that only turn the logits to float32, as a bias does."""

    def adjust(self, logits: Tensor) -> Tensor:
        return logits.float()

    def observe(self, hidden: Tensor, tokens: Tensor | None, logits_of: object) -> None:
        pass


def seconds_for(runner: Runner, step: Step, hooks: Hooks | None = None) -> float:
    runner.resume(ticket := runner.launch(step._replace(hooked=hooks is not None)), hooks)
    return runner.collect(ticket).seconds


def warm_up(runner: Runner, draft_model: Passes | None = None, *, graphs: bool) -> CostCurve:
    capacity, on_gpu = runner.capacity, runner.model.device.type == "cuda"
    if graphs and on_gpu:
        with runner.on_stream():
            for passes in filter(None, (runner.passes, draft_model)):
                passes.capture(cuda_recorder())
            if runner.head_passes:
                runner.head_passes.capture(cuda_recorder(), trees=capacity.tree_depth > 0)
    sizes = (*BUCKETS, capacity.step_tokens) if on_gpu else CPU_SIZES
    measured = {}
    for tokens in sorted({size for size in sizes if size <= capacity.step_tokens}):
        # Each run has new rows, because recurrent state cannot go back to a row's start.
        if _rows(runner, tokens):
            runs = (seconds_for(runner, Step(rows=_rows(runner, tokens))) for _ in range(2))
            measured[tokens] = min(runs)
    if on_gpu:
        _compile_the_rest(runner, draft_model)
    return CostCurve(measured, runner.passes.padded_to)


def _compile_the_rest(runner: Runner, draft_model: Passes | None) -> None:
    """The kernels that a plain prefill does not use."""
    [row], one = _rows(runner, 1), np.ones(1, np.int64)
    seconds_for(runner, Step(rows=[row]), _Float32Logits())
    lanes = one * row.sequence.lane
    branches = Branches(one.reshape(1, 1), np.ones((1, 1, 2), np.int64), np.ones((1, 1, 2)))
    offer = Offer(0 * one, one, branches, 1, np.ones((1, 1)), awaited=Awaited(lambda _: None, 0))
    for depth in {0, runner.capacity.tree_depth}:
        proposal = Proposal([offer], one, 8 * one, np.zeros(2), depth)
        seconds_for(runner, Step(Decodes(lanes, 2 * one, proposal)))
    with runner.on_stream():
        spans = Spans(lanes, 0 * one, one, one, 0 * one)
        samples = torch.zeros(1 + 2 * CANDIDATES, 1, dtype=torch.int32, device=runner.model.device)
        runner.rounds.fork(spans._replace(kind=Kind.SURVEY), 0, samples)
        for candidates in (2 * MAX_DRAFTS, runner.capacity.lanes * MAX_DRAFTS):
            torch.zeros(candidates, device=samples.device).topk(MAX_DRAFTS, sorted=False)
        if draft_model:
            draft_model.forward(prepared := draft_model.prepare([spans], [], Room()))
            draft_model.sample(prepared)


def _rows(runner: Runner, tokens: int) -> list[Row]:
    """A verification of `tokens` tokens with no context, or nothing if it cannot fit."""
    capacity = runner.capacity
    pages = min(capacity.pages, 1 + tokens * capacity.groups)
    pool = PagePool(capacity._replace(pages=pages), caching=False)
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
