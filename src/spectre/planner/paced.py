"""The real engine on a device that computes nothing: it follows a trace, at measured times."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from spectre.engine.build import assemble
from spectre.engine.device.interface import Capacity, Hooks
from spectre.engine.device.sizing import STEP_SAMPLES, STEP_TOKENS
from spectre.engine.engine import Engine
from spectre.engine.sequence import NO_DECODES, Decodes, Row, Samples, describe_step
from spectre.kernels.layout import PAGE
from spectre.models.checkpoint import Checkpoint
from spectre.planner.profile import StepTimes
from spectre.planner.steady import HeadStartPool
from spectre.planner.trace import Trace
from spectre.settings import Settings
from spectre.speculation.arrays import Ints

KV_TOKENS = 1 << 22  # so many that memory never limits a run


class _Ticket(NamedTuple):
    samples: Samples
    seconds: float
    done: Callable[[], bool]


class PacedDevice:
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
        lanes = settings.max_num_seqs + settings.lend_max_sessions
        tokens = max(STEP_TOKENS["cuda" if times.queued else "cpu"], settings.max_num_seqs)
        window, samples = settings.max_model_len or 1 << 16, min(tokens, max(STEP_SAMPLES, lanes))
        self.capacity = Capacity(window, KV_TOKENS // PAGE, lanes, tokens, samples, ring)
        self.vocab_size, self.overlaps = trace.vocab_size, times.queued
        self._times, self._cost, self._trace = times, times.cost_curve(), trace
        self._clock, self._wait_until = clock, wait_until
        ids, shares = trace.candidates()
        if not settings.lend:
            ids[:, 0] = np.arange(len(trace))
        bits = shares.astype(np.float32).view(np.int32)
        self._results = np.vstack([np.zeros(len(trace)), ids.T, bits.T]).astype(np.int32)
        self._unseen: dict[int, list[int]] = {}  # each lane's last samples
        self._last = np.zeros(lanes, np.int64)  # the token that each lane decodes from
        self.ends: list[float] = []  # of the steps that have not been collected
        self.events = 0

    def launch(
        self,
        rows: list[Row],
        hooks: Hooks | None = None,
        steps: int = 1,
        decodes: Decodes = NO_DECODES,
    ) -> _Ticket:
        times, step = self._times, describe_step(rows, None, decodes)
        ready = self._clock() + times.host + times.host_per_row * step.rows
        seconds = steps * times.seconds(self._cost(step.tokens), step)
        self.ends.append(end := max([ready, *self.ends]) + seconds)
        self.events += 1
        samples = self._sample([row for row in rows if row.sampled], steps, decodes)
        self._wait_until(ready if self.overlaps else end)
        return _Ticket(samples, seconds, lambda: self._clock() >= end)

    def _sample(self, rows: list[Row], steps: int, decodes: Decodes) -> Samples:
        inputs: list[int] = []
        for sequence, start, size, sampled, drafts, *_ in rows:
            known = sequence.tokens[start + size - sampled : start + size]
            inputs += (known or self._unseen[sequence.lane]) + (drafts or [])
        fed = tokens = np.concatenate([self._feed(decodes), np.array(inputs, np.int64)])
        results = []
        for _ in range(steps):
            results.append(self._results[:, self._trace.following(tokens)])
            tokens = results[-1][1]
        results[0][0, :-1] = results[0][1, :-1] == fed[1:]
        at, last = decodes.size, tokens.tolist()
        for row in rows:
            self._unseen[row.sequence.lane] = last[at : (at := at + row.sampled)]
            self._last[row.sequence.lane] = last[at - 1]
        if decodes.size:  # each goes on from its first sample that differs from a draft
            ends = (decodes.drafts.counts + 1).cumsum() - 1
            stops = np.union1d(np.flatnonzero(results[0][0] == 0), ends)
            firsts = ends - decodes.drafts.counts
            self._last[decodes.lanes] = tokens[stops[stops.searchsorted(firsts)]]
        return Samples(np.concatenate(results, axis=1))

    def _feed(self, decodes: Decodes) -> Ints:
        tokens = np.column_stack([self._last[decodes.lanes], decodes.drafts.tokens])
        return np.asarray(tokens[np.arange(tokens.shape[1]) <= decodes.drafts.counts[:, None]])

    def rehearse(self, decodes: Decodes) -> None:
        """A paced launch has no such work."""

    def collect(self, ticket: _Ticket) -> tuple[Samples, float]:
        self.ends.pop(0)
        self.events += 1
        return ticket.samples, ticket.seconds


class _NumberedTokens(NamedTuple):
    """All that the handshake asks of a tokenizer."""

    size: int

    def get_vocab(self) -> dict[str, int]:
        return {f"t{index}": index for index in range(self.size)}


def paced_checkpoint(name: str, trace: Trace) -> Checkpoint:
    return Checkpoint(name, cast(Any, None), _NumberedTokens(len(trace)), frozenset(), list)


def paced_engine(
    settings: Settings,
    times: StepTimes,
    trace: Trace,
    clock: Callable[[], float],
    wait_until: Callable[[float], None],
    make_device: Callable[..., PacedDevice] = PacedDevice,
    **options: Any,
) -> tuple[Engine, PacedDevice]:
    """`options` go to `assemble`."""
    checkpoint = paced_checkpoint(settings.model, trace)
    device = make_device(settings, times, trace, clock, wait_until)
    options |= {"clock": clock, "make_pool": HeadStartPool}
    return assemble(settings, checkpoint, device, times.cost_curve(), **options), device
