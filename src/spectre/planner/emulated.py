"""The real engine on a device that computes nothing: it follows a trace, at measured times."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from spectre.engine.build import assemble
from spectre.engine.device.interface import Capacity, Hooks
from spectre.engine.device.sizing import STEP_SAMPLES, STEP_TOKENS
from spectre.engine.engine import Engine
from spectre.engine.sequence import Sequence
from spectre.engine.step import Decodes, Kind, Result, Sampled, Spans, Step, describe_step
from spectre.kernels.layout import PAGE, TAIL
from spectre.models.checkpoint import Checkpoint
from spectre.planner.profile import StepTimes
from spectre.planner.steady import HeadStartPool
from spectre.planner.trace import Trace
from spectre.protocol.messages import MAX_BRANCHES
from spectre.settings import Settings
from spectre.speculation.arrays import Selection, TokenRows
from spectre.speculation.drafter.outcomes import CANDIDATES, likeliest_outcomes
from spectre.speculation.selection import select

KV_TOKENS = 1 << 22  # so many that memory never limits a run


class _Ticket(NamedTuple):
    decode_tokens: int
    selected: Selection
    result: Result
    end: float
    clock: Callable[[], float]

    def selection(self) -> Selection:
        return self.selected

    def done(self) -> bool:
        return self.clock() >= self.end


class EmulatedDevice:
    uuid = ""

    def __init__(
        self,
        settings: Settings,
        times: StepTimes,
        trace: Trace,
        clock: Callable[[], float],
        wait_until: Callable[[float], None],
        ring: int = 0,
    ) -> None:
        """It is the drafter if the settings lend, and else the target.

        A `ring` limits its branches as it would those of a model with recurrent state.
        """
        lanes = settings.max_num_seqs + (settings.lend_max_sessions if settings.lend else 0)
        tokens = max(STEP_TOKENS["cuda" if times.queued else "cpu"], settings.max_num_seqs)
        window, samples = settings.max_model_len or 1 << 16, min(tokens, max(STEP_SAMPLES, lanes))
        self.capacity = Capacity(window, KV_TOKENS // PAGE, lanes, tokens, samples, ring)
        self.vocab_size, self.overlaps = trace.vocab_size, times.queued
        self._times, self._cost = times, times.cost_curve()
        self._clock, self._wait_until = clock, wait_until
        ids, shares = trace.candidates()
        if not settings.lend:
            ids[:, 0] = np.arange(len(trace))
        bits = shares.astype(np.float32).view(np.int32)
        samples_at = np.vstack([np.zeros(len(trace)), ids.T, bits.T]).astype(np.int32)
        # [field, token]: what `Ops.sample` would give after each token.
        self._after = samples_at[:, trace.following(np.arange(trace.vocab_size))]
        self._tokens = np.zeros((lanes, window + TAIL), np.int32)  # of the server's own requests
        self._lengths = np.zeros(lanes, np.int64)
        self._tips = np.zeros((lanes, MAX_BRANCHES), np.int32)  # the last token of each branch
        self.ends: list[float] = []  # of the steps that have not been collected
        self.events = 0

    def add_pages(self, sequences: list[Sequence]) -> None:
        """It holds no KV."""

    def launch(self, step: Step) -> _Ticket:
        began, times, decodes = self._clock(), self._times, step.decodes
        selection, committed = self._verify(decodes, step)
        tokens = len(decodes.lanes) + int(selection.drafts.counts.sum())
        record = describe_step(step, None, tokens := decodes.size if self.overlaps else tokens)
        sampled = [self._draft(spans, step.repeats) for spans in step.spans]
        # Working out the result is the device's part, so it counts towards the host's time.
        ready = began + times.host + times.host_per_row * record.rows
        seconds = step.repeats * times.seconds(self._cost(record.tokens), record)
        self.ends.append(end := max([ready, *self.ends]) + seconds)
        self.events += 1
        self._wait_until(ready)
        result = Result(committed, np.ones(len(committed.counts), np.bool_), sampled, seconds)
        return _Ticket(tokens, selection, result, end, self._clock)

    def _verify(self, decodes: Decodes, step: Step) -> tuple[Selection, TokenRows]:
        lanes, lengths = decodes.lanes, self._lengths[decodes.lanes]
        selection = select(decodes.proposal, self._tokens, lanes, lengths, self.vocab_size)
        if ending := [row.sequence for row in step.rows if row.sampled]:
            for each in ending:
                self._lengths[each.lane] = len(each.tokens)
                self._tokens[each.lane, len(each.tokens) - 1] = each.tokens[-1]
            lanes = np.append(lanes, [each.lane for each in ending])
        if not len(lanes):
            return selection, TokenRows.empty(0)
        drafts, lengths = selection.padded(len(lanes)).drafts, self._lengths[lanes]
        fed = np.column_stack([self._tokens[lanes, lengths - 1], drafts.tokens * drafts.present])
        samples = self._after[1, fed]
        agreed = (samples[:, :-1] == drafts.tokens) & drafts.present
        counts = agreed.cumprod(axis=1).sum(axis=1) + 1
        self._tokens[lanes[:, None], lengths[:, None] + np.arange(fed.shape[1])] = samples
        self._lengths[lanes] += counts
        return selection, TokenRows(counts, samples)

    def _draft(self, spans: Spans, repeats: int) -> Sampled:
        lanes, width = spans.lanes, spans.width
        if spans.kind is Kind.SURVEY:
            assert spans.tokens is not None
            places = (spans.sizes - spans.sampled)[:, None] + np.arange(spans.sampled.max())
            fed = np.take_along_axis(spans.tokens, np.minimum(places, spans.sizes[:, None] - 1), 1)
            pending, firsts = TokenRows(spans.sampled - 1, fed[:, 1:]), np.arange(len(lanes))
            samples = self._after[:, fed.ravel()]
            passed, tokens, bits = likeliest_outcomes(
                pending, firsts * fed.shape[1], samples, width
            )
            self._tips[lanes, :width] = tokens
            return Sampled(tokens[..., None], bits.view(np.float32)[..., None], passed)
        steps: list[NDArray[np.int32]] = [self._tips[None, lanes, :width]]
        for _ in range(repeats):
            steps.append(self._after[1 : 2 + CANDIDATES : CANDIDATES, steps[-1][0]])
        self._tips[lanes, :width] = steps[-1][0]
        tokens, bits = np.stack(steps[1:], axis=3)
        return Sampled(tokens, bits.view(np.float32))

    def resume(self, ticket: _Ticket, hooks: Hooks | None) -> None:
        if not self.overlaps:
            self._wait_until(ticket.end)

    def collect(self, ticket: _Ticket) -> Result:
        self.ends.pop(0)
        self.events += 1
        return ticket.result


class _NumberedTokens(NamedTuple):
    """All that the handshake asks of a tokenizer."""

    size: int

    def get_vocab(self) -> dict[str, int]:
        return {f"t{index}": index for index in range(self.size)}


def emulated_checkpoint(name: str, trace: Trace) -> Checkpoint:
    return Checkpoint(name, cast(Any, None), _NumberedTokens(len(trace)), frozenset(), list)


def emulated_engine(
    settings: Settings,
    times: StepTimes,
    trace: Trace,
    clock: Callable[[], float],
    wait_until: Callable[[float], None],
    make_device: Callable[..., EmulatedDevice] = EmulatedDevice,
    **options: Any,
) -> tuple[Engine, EmulatedDevice]:
    """`options` go to `assemble`."""
    checkpoint = emulated_checkpoint(settings.model, trace)
    device = make_device(settings, times, trace, clock, wait_until)
    options |= {"clock": clock, "make_pool": HeadStartPool}
    return assemble(settings, checkpoint, device, times.cost_curve(), **options), device
