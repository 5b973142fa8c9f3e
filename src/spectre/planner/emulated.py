"""The real engine on a device that computes nothing: it follows a trace, at measured times."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from spectre.engine.build import assemble
from spectre.engine.device.interface import Capacity, Hooks
from spectre.engine.device.sizing import STEP_SAMPLES, STEP_TOKENS
from spectre.engine.engine import Engine
from spectre.engine.sequence import Sequence
from spectre.engine.step import Kind, Result, Sampled, Spans, Step, describe_step
from spectre.kernels.layout import PAGE, TAIL
from spectre.models.checkpoint import Checkpoint
from spectre.planner.profile import StepTimes
from spectre.planner.steady import HeadStartPool
from spectre.planner.trace import Trace
from spectre.protocol.messages import MAX_BRANCHES
from spectre.settings import SHORT_CONTEXT, Settings
from spectre.speculation.arrays import Branches, Ints, Proposal, Selection, TokenRows
from spectre.speculation.drafter.outcomes import CANDIDATES, likeliest_outcomes
from spectre.speculation.policy.kept_length import acceptance_left
from spectre.speculation.policy.planning import Planning
from spectre.speculation.proposers.proposer import Proposer
from spectre.speculation.requests import Requests
from spectre.speculation.selection import select

KV_TOKENS = 1 << 22  # so many that memory never limits a run


def _samples_after(trace: Trace, *, drafter: bool) -> NDArray[np.int32]:
    """[field, token]: what `Ops.sample` would give after each token."""
    return trace.samples(drafter=drafter)[:, trace.following(np.arange(trace.vocab_size))]


@dataclass(slots=True)
class _Ticket:
    step: Step
    ending: list[tuple[int, int, int]]  # the lane, length and last token of each prompt that ends
    clock: Callable[[], float]
    decode_tokens: int = 0
    selected: Selection | None = None
    result: Result | None = None
    end: float = math.inf

    def selection(self) -> Selection | None:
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
        self.vocab_size, self.awaits_branches = trace.vocab_size, False
        self.overlaps = self.has_mailbox = times.queued
        self._times, self._cost = times, times.cost_curve()
        self._clock, self._wait_until = clock, wait_until
        ids, shares = trace.candidates()
        self._guesses, self._following = (ids[:, 0].copy(), shares[:, 0]), trace.following
        self._proposing = 0.0  # the seconds that a draft model has taken of the next step
        # The tables for cut contexts are added to its right, as sessions come to need them.
        self._trace, self._after = trace, _samples_after(trace, drafter=bool(settings.lend))
        self._table_at = {100: 0}  # each one's first column, by the percentage of acceptance left
        self._tables = np.zeros(lanes, np.int64)  # the same for each lane
        self._tokens = np.zeros((lanes, window + TAIL), np.int32)  # of the server's own requests
        self._lengths = np.zeros(lanes, np.int64)
        self._tips = np.zeros((lanes, MAX_BRANCHES), np.int32)  # the last token of each branch
        self.ends: list[float] = []  # of the steps that have not been collected
        self.events = 0

    def add_pages(self, sequences: list[Sequence]) -> None:
        """It holds no KV."""

    def drafts_after(self, lanes: Ints, depth: int) -> tuple[Ints, Ints, NDArray[np.float32]]:
        """These requests' lengths, and a draft model's next tokens and confidences for each."""
        lengths, (ids, shares) = self._lengths[lanes], self._guesses
        places = [self._following(self._tokens[lanes, lengths - 1].astype(np.int64))]
        for _ in range(depth - 1):
            places.append(self._following(ids[places[-1]]))
        chains = np.column_stack(places)
        return lengths, ids[chains], shares[chains].astype(np.float32)

    def spend(self, seconds: float) -> None:
        """A proposer takes so long on this device, before the step that is being launched."""
        self._proposing += seconds

    def _table_for(self, sequence: Sequence) -> int:
        """With a long context cut, a session loses as much acceptance as real weights do."""
        seen, percent = len(sequence.tokens), 100
        if sequence.omitted and (whole := seen + sequence.omitted) > SHORT_CONTEXT:
            percent = math.floor(100 * acceptance_left(seen, whole))
        if percent not in self._table_at:
            trace = self._trace.degraded(self._trace.acceptance_rate * percent / 100)
            self._table_at[percent] = self._after.shape[1]
            self._after = np.hstack([self._after, _samples_after(trace, drafter=True)])
        return self._table_at[percent]

    def launch(self, step: Step) -> _Ticket:
        for row in step.rows:
            self._tables[row.sequence.lane] = self._table_for(row.sequence)
        times, ending = self._times, [row.sequence for row in step.rows if row.sampled]
        ticket = _Ticket(step, [(s.lane, len(s.tokens), s.tokens[-1]) for s in ending], self._clock)
        rows = len(step.decodes.lanes) + len(step.rows) + sum(len(s.lanes) for s in step.spans)
        # Working out the result is the device's part, so it counts towards the host's time.
        ready = self._clock() + times.host + times.host_per_row * rows
        if step.decodes.proposal.awaited:
            self.awaits_branches = True
        else:
            self._run(ticket, step.decodes.proposal, ready)
        self._wait_until(ready)
        self.events += 1
        return ticket

    def deliver(self, ticket: _Ticket, branches: Branches) -> None:
        self._run(ticket, ticket.step.decodes.proposal.completed_by(branches), self._clock())
        self.awaits_branches, self.events = False, self.events + 1

    def _run(self, ticket: _Ticket, proposal: Proposal, ready: float) -> None:
        step, decodes = ticket.step, ticket.step.decodes
        if proposal.offers:
            proposal = proposal.drafted(decodes.lengths)
        proposing, self._proposing = self._proposing, 0.0
        ticket.selected, committed = self._verify(decodes.lanes, proposal, ticket.ending)
        unpadded = len(decodes.lanes) + int(ticket.selected.drafts.counts.sum())
        ticket.decode_tokens = decodes.size if self.overlaps else unpadded
        record = describe_step(step, None, ticket.decode_tokens)
        sampled = [self._draft(spans, step.repeats) for spans in step.spans]
        seconds = step.repeats * self._times.seconds(self._cost(record.tokens), record)
        ticket.end = max([ready, *self.ends]) + proposing + seconds
        ticket.result = Result(
            committed, np.ones(len(committed.counts), bool), sampled, seconds, proposing
        )
        self.ends.append(ticket.end)

    def _verify(
        self, lanes: Ints, proposal: Proposal, ending: list[tuple[int, int, int]]
    ) -> tuple[Selection, TokenRows]:
        selection = select(proposal, self._tokens, lanes, self._lengths[lanes], self.vocab_size)
        for lane, length, token in ending:
            self._lengths[lane], self._tokens[lane, length - 1] = length, token
            lanes = np.append(lanes, lane)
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
        tables = self._tables[lanes, None]
        if spans.kind is Kind.SURVEY:
            assert spans.tokens is not None
            places = (spans.sizes - spans.sampled)[:, None] + np.arange(spans.sampled.max())
            fed = np.take_along_axis(spans.tokens, np.minimum(places, spans.sizes[:, None] - 1), 1)
            pending, firsts = TokenRows(spans.sampled - 1, fed[:, 1:]), np.arange(len(lanes))
            samples = self._after[:, (tables + fed).ravel()]
            passed, tokens, bits = likeliest_outcomes(
                pending, firsts * fed.shape[1], samples, width
            )
            self._tips[lanes, :width] = tokens
            return Sampled(tokens[..., None], bits.view(np.float32)[..., None], passed)
        steps: list[NDArray[np.int32]] = [self._tips[None, lanes, :width]]
        for _ in range(repeats):
            steps.append(self._after[1 : 2 + CANDIDATES : CANDIDATES, tables + steps[-1][0]])
        self._tips[lanes, :width] = steps[-1][0]
        tokens, bits = np.stack(steps[1:], axis=3)
        return Sampled(tokens, bits.view(np.float32))

    def resume(self, ticket: _Ticket, hooks: Hooks | None) -> None:
        if not self.overlaps:
            self._wait_until(ticket.end)

    def collect(self, ticket: _Ticket) -> Result:
        self.ends.pop(0)
        self.events += 1
        assert ticket.result
        return ticket.result


class _NumberedTokens(NamedTuple):
    """All that the handshake asks of a tokenizer."""

    size: int

    def get_vocab(self) -> dict[str, int]:
        return {f"t{index}": index for index in range(self.size)}


def emulated_checkpoint(name: str, trace: Trace) -> Checkpoint:
    return _checkpoint(name, len(trace))


@cache
def _checkpoint(name: str, tokens: int) -> Checkpoint:
    """It keeps its fingerprint, which takes as long to compute as hundreds of rounds."""
    return Checkpoint(name, cast(Any, None), _NumberedTokens(tokens), frozenset(), list)


def emulated_engine(
    settings: Settings,
    times: StepTimes,
    trace: Trace,
    clock: Callable[[], float],
    wait_until: Callable[[float], None],
    make_device: Callable[..., EmulatedDevice] = EmulatedDevice,
    draft_model: Callable[[EmulatedDevice, Requests, Planning], Proposer] | None = None,
    **options: Any,
) -> tuple[Engine, EmulatedDevice]:
    """`options` go to `assemble`."""
    checkpoint = emulated_checkpoint(settings.model, trace)
    device = make_device(settings, times, trace, clock, wait_until)
    options |= {"clock": clock, "make_pool": HeadStartPool}
    if draft_model:
        options["on_device"] = partial(draft_model, device)
    return assemble(settings, checkpoint, device, times.cost_curve(), **options), device
