"""Runs steps on the device: propose, select, verify and commit, with no wait between them."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from spectre.engine.device import batch as batches
from spectre.engine.device.batch import Room
from spectre.engine.device.graphs import MOST_SAMPLED
from spectre.engine.device.head_passes import HeadPasses
from spectre.engine.device.interface import Capacity, Hooks
from spectre.engine.device.passes import Pass, Passes, bucket_for
from spectre.engine.device.rounds import Chosen, HostRounds, Rounds
from spectre.engine.device.transfer import download
from spectre.engine.sequence import Row, Sequence
from spectre.engine.step import Kind, Result, Spans, Step, read_result
from spectre.kernels import Memory
from spectre.kernels.layout import Tables
from spectre.models.decoder import Model
from spectre.speculation.arrays import Branches, Selection


class Mark:
    """A point in a stream's work. Without a stream, it is the moment at which it was made."""

    def __init__(self, stream: "torch.cuda.Stream | None") -> None:
        self._at = time.perf_counter()
        self._event = None if stream is None else torch.cuda.Event(enable_timing=True)
        if self._event:
            self._event.record(stream)

    def passed(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_until(self, later: "Mark") -> float:
        if self._event is None or later._event is None:
            return later._at - self._at
        later.wait()
        return float(self._event.elapsed_time(later._event)) / 1000


@dataclass(slots=True)
class Ticket:
    step: Step
    chosen: Chosen
    proposing: tuple[Mark, Mark] | None  # around the proposers on the device, if any ran
    selected: Mark
    prepared: Pass
    verifying: Mark | None = None
    ended: Mark | None = None
    # The host's copies, which are there once it has ended.
    verdicts: NDArray[Any] | None = None
    samples: list[NDArray[np.int32]] = field(default_factory=list)  # of each repeat
    forks: list[NDArray[np.int32]] = field(default_factory=list)  # of each survey

    @property
    def decode_tokens(self) -> int:
        return self.chosen.tokens

    def selection(self) -> Selection | None:
        if self.chosen.read is None:
            return Selection.nothing(len(self.step.decodes.lanes))
        return self.chosen.read() if self.selected.passed() else None

    def done(self) -> bool:
        return self.ended is not None and self.ended.passed()


def rounds_for(memory: Memory, vocab_size: int, *, kernels: bool) -> Rounds:
    if not kernels:
        return HostRounds(memory, vocab_size)
    from spectre.engine.device.cuda_rounds import CudaRounds  # a CPU install has no Triton

    return CudaRounds(memory, vocab_size)


class Runner:
    def __init__(
        self,
        model: Model,
        capacity: Capacity,
        *,
        cheaper: Model | None = None,
        kernels: bool | None = None,
    ) -> None:
        """A `cheaper` form of the model takes the draft steps that hold no native rows.

        With `kernels`, the default on a GPU, Triton selects and commits, and steps can be queued.
        """
        self.model, self.capacity, self.vocab_size = model, capacity, model.size.vocab
        device = model.device
        tables = Tables(capacity.lanes, capacity.window, device, capacity.groups)
        sizes = capacity.window, capacity.pages, capacity.recent, bucket_for(capacity.step_tokens)
        self.memory = model.new_memory(tables, *sizes, slides=capacity.groups > 1)
        self.overlaps = device.type == "cuda" if kernels is None else kernels
        self.rounds = rounds_for(self.memory, self.vocab_size, kernels=self.overlaps)
        self.passes = Passes(model, self.memory, capacity, self.rounds.rebase, cheaper)
        head = model.draft_head
        self.head_passes = HeadPasses(head, self.memory, self.rounds.rebase) if head else None
        self._stream, self.uuid = None, ""
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # the new stream would not wait for what is set up above
            self._stream = torch.cuda.Stream(device)
            self._outer_stream = torch.cuda.current_stream(device)
            self.uuid = str(torch.cuda.get_device_properties(device).uuid)

    @contextlib.contextmanager
    def on_stream(self) -> Iterator[None]:
        """torch's own context takes 0.1 ms to find the device and its stream."""
        if self._stream:
            torch.cuda.set_stream(self._stream)
        try:
            with torch.inference_mode():
                yield
        finally:
            if self._stream:
                torch.cuda.set_stream(self._outer_stream)

    @property
    def has_mailbox(self) -> bool:
        """With no graphs, a step's launches could fill the stream's queue while it waits."""
        return self._stream is not None and self.passes.padded_to > 0

    def mark(self) -> Mark:
        return Mark(self._stream)

    def add_pages(self, sequences: list[Sequence]) -> None:
        if known := [Row(s, 0, 0, 0) for s in sequences if s.uploaded not in ((), s.page_counts)]:
            tables = self.memory.tables
            with self.on_stream():
                batches.apply_changes(
                    tables, batches.changes_for(tables, known, self.passes.folded)
                )

    def launch(self, step: Step) -> Ticket:
        decodes, chosen, room, proposing = step.decodes, Chosen([]), Room(), None
        spans = [Spans.of(step.rows), *step.spans] if step.rows else step.spans
        with self.on_stream():
            if any(callable(offer.branches) for offer in decodes.proposal.offers):
                began = self.mark()
                decodes = decodes._replace(proposal=decodes.proposal.drafted(decodes.lengths))
                proposing = began, self.mark()
            if len(decodes.lanes):
                chosen = self.rounds.select(decodes)
                assert not (chosen.trees and spans), "a step with trees has nothing else"
                context = int(decodes.lengths.sum())
                room = Room(chosen.rows, chosen.drafts, context) if chosen.rows else room
                room = room._replace(trees=chosen.trees)
            lent = not len(decodes.lanes) and all(row.sequence.lent for row in step.rows)
            prepared = self.passes.prepare(chosen.spans + spans, step.rows, room, only_drafts=lent)
            if len(decodes.lanes):
                self.rounds.lay_out(chosen, prepared)
            # An idle device waits while the host prepares, which is no part of the step's cost.
            selected = self.mark()
            ticket = Ticket(step, chosen, proposing, selected, prepared)
            # A kernel that is not in a graph may have to be loaded, which waits for the stream.
            # Behind a mailbox that would last until the device gave up, so it is held back.
            if self.overlaps and (prepared.graph or not chosen.deliver):
                ticket.verifying = selected
                self.passes.forward(prepared)
                is_long = step.rows or prepared.batch.shape.tokens > MOST_SAMPLED
                if not (step.hooked or (chosen.deliver and is_long)):
                    self._finish(ticket, None)
        return ticket

    def deliver(self, ticket: Ticket, branches: Branches) -> None:
        assert ticket.chosen.deliver
        ticket.chosen.deliver(branches)

    def resume(self, ticket: Ticket, hooks: Hooks | None) -> None:
        if ticket.ended is None:
            with self.on_stream():
                if ticket.verifying is None:
                    ticket.verifying = self.mark()
                    self.passes.forward(ticket.prepared)
                self._finish(ticket, hooks)

    def _finish(self, ticket: Ticket, hooks: Hooks | None) -> None:
        """Queues all that follows the forward pass."""
        step, passes, spans = ticket.step, self.passes, ticket.step.spans
        samples = passes.sample(ticket.prepared, hooks)
        passes.absorb(ticket.prepared)
        if samples is not None:
            if len(step.decodes.lanes):
                ticket.verdicts = download(self.rounds.commit(ticket.chosen, samples))
            first = ticket.decode_tokens + sum(row.sampled for row in step.rows)
            for each in spans:
                if each.kind is Kind.SURVEY:
                    ticket.forks.append(download(self.rounds.fork(each, first, samples)))
                first += int(each.sampled.sum())
            if step.rows or spans:
                ticket.samples.append(download(samples))
        for _ in range(step.repeats - 1):
            spans = [each.following() for each in spans]
            passes.forward(prepared := passes.prepare(spans, [], Room(), only_drafts=True))
            samples = passes.sample(prepared)
            assert samples is not None
            ticket.samples.append(download(samples))
        ticket.ended = self.mark()

    def collect(self, ticket: Ticket) -> Result:
        assert ticket.verifying and ticket.ended
        seconds = ticket.verifying.seconds_until(ticket.ended)
        proposing = Mark.seconds_until(*ticket.proposing) if ticket.proposing else 0.0
        parts = ticket.decode_tokens, ticket.verdicts, ticket.samples, ticket.forks
        return Result(*read_result(ticket.step, *parts), seconds, proposing)
