"""The speculator and its link, in the shape that another engine's blocking loop can drive.

    add ... propose -> launched -> do_chores -> commit ... remove

For a step that queues behind the last, `propose_branches` takes the place of `propose`, and
`chosen` follows the last step's `commit`.

It only turns the engine's requests and lists into slots and arrays. A request is any object of
the engine's that hashes by identity.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import zmq

from spectre.engine.commands import Stats
from spectre.errors import SetupError
from spectre.integrations.predictions import Predictions
from spectre.link import address
from spectre.link.keys import load_key
from spectre.link.resolver import Resolver
from spectre.link.target import TargetLink
from spectre.logs import configure_logging
from spectre.metrics.shared import SharedMetrics
from spectre.models.checkpoint import hello_of
from spectre.protocol.messages import Sampling
from spectre.settings import Settings
from spectre.speculation.arrays import BranchOffer, Ints, PassedOver, StepTime, TokenRows
from spectre.speculation.policy.cost import CostCurve
from spectre.speculation.policy.estimates import ONE_STEP_AT_A_TIME, Stepping
from spectre.speculation.policy.mixing import Origin
from spectre.speculation.sources.lookups import Hints
from spectre.speculation.target.speculator import Speculator

R = TypeVar("R")
T = TypeVar("T")
BACKGROUND_SECONDS = 0.2
GREEDY = Sampling()
# Following a step takes the host about a millisecond, which a quick model would feel. So while
# nothing drafts, steps are passed over for up to so many seconds and rounds at a time.
PASSING_SECONDS, PASSING_ROUNDS = 0.05, 16


class Timing(NamedTuple):
    """What an engine has measured of a step, in seconds."""

    device: float
    lead: float  # that the host took to prepare it


class _Step(NamedTuple, Generic[R]):
    verifying: Mapping[R, list[int]]
    origins: Mapping[R, int]  # of the drafts
    tokens: int
    prefill: int
    began: float
    followed: bool = True  # whether the speculator was told of it


class Adapter(Generic[R]):
    def __init__(
        self,
        settings: Settings,
        tokenizer: Any,
        vocab_size: int,
        ending: Callable[[R], bool | None],
        depths: Mapping[int, float] | None = None,
        stepping: Stepping = ONE_STEP_AT_A_TIME,
        largest_graph: int = 0,
    ) -> None:
        """`ending` finds the ends that an engine does not report.

        It gives None for a request that is running, and otherwise whether its answer was finished.
        `depths` and `largest_graph` describe the engine's steps, as `CostCurve` takes them.
        """
        if tokenizer is None:
            raise SetupError("Spectre pairs models by tokenizer: leave out --skip-tokenizer-init")
        configure_logging()
        logging.getLogger("spectre").propagate = False  # or SGLang would log each line again
        hello = hello_of(settings.model, tokenizer)
        cost = CostCurve(depths=depths, largest_graph=largest_graph)
        self.speculator = Speculator(settings, hello, vocab_size, cost, stepping=stepping)
        resolver = Resolver([address.checked(text, settings) for text in settings.drafter])
        key = load_key(settings.link_key) if settings.link_key else None
        self._link = TargetLink(self.speculator, resolver, key)
        self._ending, self._predictions = ending, Predictions(tokenizer, vocab_size)
        self._slots: dict[R, int] = {}
        self.requests = self._slots.keys()  # those that have been added
        self._unstarted: set[R] = set()  # those that have no token of their answer yet
        self._steps: deque[_Step[R]] = deque()  # those under way
        self._uncounted: list[tuple[_Step[R], Mapping[R, list[int]]]] = []
        self._followed_at, self._passed = -math.inf, PassedOver()
        self._untold: dict[R, list[int]] = {}  # the tokens of the steps that were passed over
        self.stats = Stats()
        # An idle engine calls nothing, so a thread keeps up pings and metrics. The lock also
        # hands the sockets from one thread to the other.
        self.lock = threading.RLock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._background, name="spectre", daemon=True)
        self._thread.start()

    def add(
        self,
        request: R,
        tokens: Sequence[int],
        prompt: int,
        limit: int,
        sampling: Sampling = GREEDY,
        extras: object = None,
    ) -> None:
        """A request starts or resumes. It ends at `limit` tokens, its prompt included.

        `extras` are the parameters that the engine passes on unread, which may hold a prediction.
        """
        hints = Hints(self._predictions.tokens_in(extras) if self.speculator.lookups else ())
        with self.lock:
            self._slots[request] = self.speculator.add(list(tokens), prompt, limit, sampling, hints)
            if len(tokens) == prompt:
                self._unstarted.add(request)

    def remove(self, request: R, *, finished: bool) -> None:
        with self.lock:
            self._untold.pop(request, None)
            if (slot := self._slots.pop(request, None)) is not None:
                self.speculator.remove(slot, finished=finished)

    def remove_ended(self) -> None:
        with self.lock:
            for request in list(self._slots):
                if (finished := self._ending(request)) is not None:
                    self.remove(request, finished=finished)

    def _catch_up(self) -> None:
        if (passed := self._passed).rounds:
            untold, self._untold, self._passed = self._untold, {}, PassedOver()
            slots = np.fromiter(map(self._slots.__getitem__, untold), np.int64, len(untold))
            self.speculator.catch_up(slots, TokenRows.of(list(untold.values())), passed)

    def _known(self, requests: Iterable[R]) -> tuple[list[R], Ints]:
        """Brings the speculator up to date too, since slots are wanted only to call it."""
        self._catch_up()
        known = list(filter(self._slots.__contains__, requests))
        return known, np.fromiter(map(self._slots.__getitem__, known), np.int64, len(known))

    def propose(self, requests: Iterable[R], prefill: int = 0) -> dict[R, list[int]]:
        """Waits as long as the plan says, then gives the drafts that each should verify."""
        with self.lock:
            known, slots = self._known(requests)
            drafts = self._wait(lambda now: self.speculator.propose(slots, now, prefill))
            return dict(zip(known, drafts.lists(), strict=True))

    def propose_branches(
        self, requests: Iterable[R], prefill: int = 0
    ) -> tuple[list[R], BranchOffer | None]:
        """The request of each row, and the offer. With no offer, the step should not queue."""
        with self.lock:
            known, slots = self._known(requests)
            offer = self._wait(lambda now: self.speculator.propose_branches(slots, now, prefill))
            return known, offer

    def _wait(self, propose: Callable[[float], T | float]) -> T:
        while True:
            self._link.receive(now := time.monotonic())
            if not isinstance(proposal := propose(now), float):
                return proposal
            self._link.send(now)
            watched = [(socket, zmq.POLLIN) for socket in self._link.sockets]
            zmq.zmq_poll(watched, math.ceil(max(proposal - time.monotonic(), 0) * 1000))

    def pass_over(self, verifying: Mapping[R, list[int]], tokens: int, prefill: int) -> bool:
        """For a queued step with no drafts. If True, `chosen` and `launched` are not needed."""
        with self.lock:
            now = time.monotonic()
            due = now > self._followed_at + PASSING_SECONDS or self._passed.rounds >= PASSING_ROUNDS
            if passes := self.speculator.resting and not due:
                self._steps.append(_Step(verifying, {}, tokens, prefill, now, followed=False))
            return passes

    def chosen(self, counts: Mapping[R, int]) -> dict[R, list[int]]:
        """The drafts that a queued step found for these, which have so many places each."""
        with self.lock:
            known, slots = self._known(counts)
            places = np.fromiter(map(counts.__getitem__, known), np.int64, len(known))
            return dict(zip(known, self.speculator.chosen(slots, places).lists(), strict=True))

    def launched(
        self, verifying: Mapping[R, list[int]], tokens: int, prefill: int, began: float = 0
    ) -> None:
        """A step of `tokens` tokens begins, and `prefill` of them are prompts.

        `verifying` has each request that it samples for, with its drafts.
        """
        with self.lock:
            if not tokens:
                return
            now = self._followed_at = time.monotonic()
            known, slots = self._known(verifying)
            origins = dict(zip(known, self.speculator.table.origin[slots].tolist(), strict=True))
            self._steps.append(_Step(verifying, origins, tokens, prefill, began or now))
            drafts = TokenRows.of([verifying[request] for request in known])
            self.speculator.launched(slots, drafts, tokens, now)
            self._link.send(now)

    def commit(self, committed: Mapping[R, list[int]], timing: Timing | None = None) -> None:
        """The oldest step's new tokens, with those of the requests that it has ended.

        The engine may still cut a list at its request's stop, for as long as it holds `lock`.
        """
        with self.lock:
            if not self._steps:
                return
            now, step = time.monotonic(), self._steps.popleft()
            seconds, lead = timing or (now - step.began, 0.0)
            self._uncounted.append((step, committed))
            if not step.followed:
                for request in self._slots.keys() & committed.keys():
                    self._untold.setdefault(request, []).extend(committed[request])
                self._passed = PassedOver(
                    self._passed.rounds + 1, self._passed.seconds + seconds, now
                )
                return
            self._link.receive(now)  # what came during the step was not late
            known, slots = self._known(committed)
            new = TokenRows.of([committed[request] for request in known])
            took = StepTime(step.tokens, step.prefill, seconds, 0.0 if step.prefill else lead)
            self.speculator.commit(slots, new, took, now)

    def do_chores(self) -> None:
        """Call it while the device is busy."""
        with self.lock:
            if self._passed.rounds:
                return  # they can wait for the next step that is followed
            if self.speculator.tick(now := time.monotonic()):
                self._link.send(now)
            for step, committed in self._uncounted:
                self._count(step, committed)
            self._uncounted.clear()

    def _count(self, step: _Step[R], committed: Mapping[R, list[int]]) -> None:
        stats, starting = self.stats, self._unstarted.intersection(committed)
        self._unstarted -= starting
        stats.request_rounds += len(committed) - len(starting)
        stats.generated_tokens += sum(map(len, committed.values()))
        for request, drafts in step.verifying.items():
            if drafts and (new := committed.get(request)):
                stopped_in_drafts = new == drafts[: len(new)]
                drafted = len(new) if stopped_in_drafts else len(drafts)
                # An engine that pads its drafts may accept the padding too, which is not counted.
                accepted = min(len(new) - (not stopped_in_drafts), len(drafts))
                stats.count_drafts(step.origins.get(request, Origin.DRAFTER), drafted, accepted)

    def _background(self) -> None:
        metrics = SharedMetrics(self.stats)
        while not self._stop.wait(BACKGROUND_SECONDS):
            with self.lock:
                self.remove_ended()
                self._catch_up()
                self._link.receive(time.monotonic())
                self.do_chores()
                self._unstarted &= set(self._slots).union(*(s.verifying for s in self._steps))
                self.stats.follow(self.speculator)
                metrics.publish()

    def shutdown(self) -> None:
        self._stop.set()
        self._thread.join()
        for request in list(self._slots):
            self.remove(request, finished=False)
        self._link.send(time.monotonic())
        self._link.close()
