"""The speculator and its link, in the shape that another engine's blocking loop can drive.

    add ... propose -> launched -> [receive] -> do_chores -> commit ... remove

A step may be proposed for and launched before the last one's `commit`. The adapter turns the
engine's requests and lists into rows and arrays. A request is anything that can be hashed.
"""

import hashlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import compress, islice, repeat
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np
import zmq

from spectre.engine.commands import Stats
from spectre.errors import SetupError
from spectre.integrations.head import EngineHead, HeadShape
from spectre.integrations.predictions import Predictions
from spectre.integrations.queued import followed, without_weaker_branches
from spectre.link import address
from spectre.link.keys import load_key
from spectre.link.resolver import Resolver
from spectre.link.target import TargetLink
from spectre.logs import configure_logging
from spectre.metrics.shared import SharedMetrics
from spectre.models.checkpoint import hello_of
from spectre.protocol.messages import Sampling
from spectre.settings import Settings
from spectre.speculation.arrays import (
    NO_ORIGIN,
    NO_ROWS,
    Awaited,
    Branches,
    Ints,
    Origin,
    Proposal,
    Selection,
    TokenRows,
)
from spectre.speculation.policy.cost import CostCurve, LearnedCost
from spectre.speculation.policy.estimates import Stepping
from spectre.speculation.policy.planning import Planning
from spectre.speculation.requests import Hints, Requests, Size
from spectre.speculation.selection import select
from spectre.speculation.speculator import Speculator, Timing

R = TypeVar("R")
BACKGROUND_SECONDS = 0.2
GREEDY = Sampling()


class Proposed(NamedTuple, Generic[R]):
    """What the proposers have for the next step."""

    requests: list[R]
    rows: Ints
    proposal: Proposal
    # None if the drafts depend on a verdict that is still to come. Then the engine's device
    # chooses them, as `queued.py` says.
    selection: Selection | None

    @classmethod
    def nothing(cls) -> "Proposed[R]":
        return cls([], NO_ROWS, Proposal.nothing(0), Selection.nothing(0))

    @property
    def has_remote_branches(self) -> bool:
        """Whether the device has any of a drafter's to follow."""
        offers = self.proposal.offers
        return self.selection is None and any(o.origins[0] == Origin.DRAFTER for o in offers)


@dataclass(slots=True)
class _Step(Generic[R]):
    """One that is under way."""

    proposed: Proposed[R]
    rows: Ints  # that get a verdict
    slots: Ints  # how many drafts the engine has made room for, in each of those rows
    selection: Selection | None = None  # for those rows, once the step has started
    started_at: float = math.inf


class Adapter(Generic[R]):
    def __init__(
        self,
        settings: Settings,
        tokenizer: Any,
        size: Size,
        cost: CostCurve,
        stepping: Stepping,
        ending: Callable[[R], bool | None] | None = None,
        head: HeadShape | None = None,
    ) -> None:
        """`ending` finds the ends that an engine does not report.

        It gives None for a request that is running, and otherwise whether its answer was finished.
        An engine on a CPU sets `shares_cores`, which holds only if the drafters are on this host.
        """
        if tokenizer is None:
            raise SetupError("Spectre pairs models by tokenizer: leave out --skip-tokenizer-init")
        configure_logging()
        logging.getLogger("spectre").propagate = False  # or SGLang would log each line again
        drafters = [address.checked(text, settings) for text in settings.drafter]
        shares_cores = stepping.shares_cores and all(each.loopback for each in drafters)
        stepping = stepping._replace(selects=False, shares_cores=shares_cores)
        hello = hello_of(settings.model, tokenizer)
        self._head: EngineHead | None = None

        def make_head(requests: Requests, planning: Planning) -> EngineHead:
            self._head = EngineHead(cast(HeadShape, head), requests, planning)
            return self._head

        on_device = make_head if head else None
        self.speculator = Speculator(settings, hello, size, cost, stepping, on_device)
        key = load_key(settings.link_key) if settings.link_key else None
        self._link = TargetLink(self.speculator.drafters, Resolver(drafters), key)
        self._settings, self._ending = settings, ending
        self._predictions = Predictions(tokenizer, size.vocab)
        self._rows: dict[R, int] = {}
        self._free_rows = list(reversed(range(size.rows)))
        self.requests = self._rows.keys()  # those that have been added
        self._steps: deque[_Step[R]] = deque()
        self._uncounted: list[tuple[_Step[R], list[int | None], list[list[int]], int]] = []
        self.stats = Stats()
        self.waited_seconds = 0.0  # for drafters, in all
        # An idle engine calls nothing, so a thread keeps up pings and metrics. The lock also
        # hands the sockets from one thread to the other.
        self.lock = threading.RLock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._background, name="spectre", daemon=True)
        self._thread.start()

    def set_cost(self, cost: CostCurve) -> None:
        """For an engine whose times from start-up come only with its first verdict."""
        with self.lock:
            self.speculator.estimates.cost = LearnedCost(cost)

    # Requests

    @property
    def has_a_drafter(self) -> bool:
        with self.lock:
            return any(each.usable for each in self.speculator.drafters.connections.values())

    def add(
        self,
        request: R,
        tokens: Sequence[int],
        prompt: int,
        limit: int,
        sampling: Sampling = GREEDY,
        extras: object = None,
        cache_salt: str | None = None,
        *,
        is_text: bool = True,
    ) -> None:
        """A request starts or resumes. It ends at `limit` tokens, its prompt included.

        `extras` are the parameters that the engine passes on unread, which may hold a prediction.
        """
        prediction = self._predictions.tokens_in(extras) if self._settings.lookup else ()
        hints = Hints(sampling, prediction, _digest(cache_salt), is_text)
        with self.lock:
            if self._free_rows:  # or else the request has no drafts
                self._rows[request] = row = self._free_rows.pop()
                self.speculator.add(row, tokens, prompt, limit, hints)

    def remove(self, request: R, *, finished: bool) -> None:
        with self.lock:
            if (row := self._rows.pop(request, None)) is not None:
                table = self.speculator.requests
                answer_tokens = int(table.length[row] - table.prompt[row])
                self.speculator.remove(row, answer_tokens if finished else None)
                self._free_rows.append(row)

    def remove_ended(self) -> None:
        with self.lock:
            for request in list(self._rows):
                if self._ending and (finished := self._ending(request)) is not None:
                    self.remove(request, finished=finished)

    def _known(self, requests: list[R]) -> tuple[list[R], Ints]:
        """Those of the requests that have a row, and their rows."""
        try:
            return requests, np.fromiter(map(self._rows.__getitem__, requests), np.int64)
        except KeyError:
            return self._known(list(filter(self._rows.__contains__, requests)))

    # A round

    def propose(
        self, requests: list[R], prefill: int = 0, slots: int | None = None
    ) -> Proposed[R] | None:
        """Waits as long as the plan says. The step will also have `prefill` tokens of prompts.

        With a step under way, None means that this one should be held back until that verdict.
        If each request has so many `slots` whatever is put in them, all are filled.
        """
        with self.lock:
            speculator = self.speculator
            requests, rows = self._known(requests)
            room = speculator.requests.room(rows).clip(0, speculator.planning.lookup_depth)
            self._exchange()
            while True:
                proposal = speculator.propose(rows, room, now := time.monotonic(), prefill)
                if not isinstance(proposal, float):
                    break
                self._link.send(now)
                if not self._wait(proposal):
                    return None
            if not proposal.offers:
                return Proposed(requests, rows, proposal, Selection.nothing(len(rows)))
            if slots is not None:
                most = np.minimum(room, slots)
                proposal = proposal._replace(most=most, prices=np.zeros(most.sum() + 1))
            last = proposal.offers[-1].branches
            if callable(last) or cast(Branches, last).starts is not None:
                return Proposed(requests, rows, without_weaker_branches(proposal), None)
            table = speculator.requests
            selection = select(proposal, table.tokens, rows, table.length[rows], table.size.vocab)
            return Proposed(requests, rows, proposal, selection)

    def _wait(self, until: float) -> bool:
        """Waits for a message, or until then. Returns False if the verdict should be read first.

        A launch after `launch_by` leaves the device idle, but for less time than a step that is
        held back would. So a reply is waited for until the verdict is due.
        """
        speculator, began = self.speculator, time.monotonic()
        due = speculator.launch_by + speculator.estimates.launch.mean
        if verdict_first := bool(self._steps) and (until > due or math.isinf(due)):
            if math.isinf(due) or not speculator.drafters.sessions.owes.any():
                return False
            milliseconds = int((due - began) * 1000)
        else:
            milliseconds = math.ceil((until - began) * 1000)
        arrived = self._poll(max(milliseconds, 0))
        self.waited_seconds += time.monotonic() - began
        return arrived or not verdict_first

    def _poll(self, milliseconds: int) -> bool:
        watched = [(socket, zmq.POLLIN) for socket in self._link.sockets]
        arrived = zmq.zmq_poll(watched, milliseconds)
        self._exchange()
        return bool(arrived)

    def _exchange(self) -> float:
        """Returns the time. A reply can lead to an ask, which must leave before anything waits."""
        self._link.receive(now := time.monotonic())
        self._link.send(now)
        return now

    def launched(
        self,
        proposed: Proposed[R],
        requests: list[R],
        slots: Mapping[R, Sized],
        tokens: int,
        prefill: int,
    ) -> None:
        """A step of `tokens` tokens, of which `prefill` are prompts, samples for these requests.

        `slots` has an item for each draft that the step has room for.
        """
        with self.lock:
            requests, rows = self._known(requests)
            counts = np.fromiter(map(len, map(slots.get, requests, repeat(()))), np.int64)
            self.speculator.launched(rows, tokens, prefill)
            self._steps.append(_Step(proposed, rows, counts))
            self._start_steps()

    def receive(self, device_is_busy: Callable[[], bool]) -> Proposed[R]:
        """Waits for the branches that the last step was launched without, and gives it them.

        The verdict before that step cannot be read meanwhile, so the drafters' time runs out by the
        device's state.
        """
        with self.lock:
            step = self._steps[-1]
            proposal = step.proposed.proposal
            awaited = cast(Awaited, proposal.awaited)
            now = self._exchange()
            deadline = now + awaited.seconds
            while (branches := awaited.take(now if now < deadline else math.inf)) is None:
                if device_is_busy():
                    deadline = now + awaited.seconds
                self._poll(1)
                now = time.monotonic()
            proposal = without_weaker_branches(proposal.completed_by(branches))
            step.proposed = step.proposed._replace(proposal=proposal)
            return step.proposed

    def _start_steps(self) -> None:
        """A step's drafts are known, and drafters are told them, once its rows await no verdict."""
        for index, step in enumerate(self._steps):
            if step.selection is not None:
                continue
            awaited = (set(earlier.rows.tolist()) for earlier in islice(self._steps, index))
            if not all(rows.isdisjoint(step.rows.tolist()) for rows in awaited):
                return
            step.selection, step.started_at = self._verified_by(step), time.monotonic()
            self.speculator.started(step.selection, step.started_at)
            self._link.send(step.started_at)

    def _verified_by(self, step: _Step[R]) -> Selection:
        """The drafts that are in the step. The engine may have changed its rows, or cut it."""
        _, rows, proposal, selection = step.proposed
        if not proposal.offers:
            return Selection.nothing(len(step.rows))
        if selection is None:
            selection = followed(proposal, self.speculator.requests, rows)
        if len(rows) != len(step.rows) or (rows != step.rows).any():
            places = np.full(self.speculator.requests.size.rows, -1)
            places[rows] = np.arange(len(rows))
            selection = selection.take(places := places[step.rows])
            selection.drafts.counts[places < 0], selection.origins[places < 0] = 0, NO_ORIGIN
        counts, tokens = selection.drafts
        return Selection(TokenRows(np.minimum(counts, step.slots), tokens), selection.origins)

    def commit(self, requests: list[R], new: list[list[int]], timing: Timing | None = None) -> None:
        """The oldest step's new tokens, before the requests that they end are removed.

        The engine may still cut a list at its request's stop, for as long as it holds `lock`.
        With no `timing`, the step is taken to have lasted from its start until now.
        """
        with self.lock:
            step, now, table = self._steps.popleft(), time.monotonic(), self.speculator.requests
            self._link.receive(now)  # what came during the step was not late
            known, rows = self._known(requests)
            own = new
            if known is not requests:
                own = list(compress(new, map(self._rows.__contains__, requests)))
            committed = TokenRows.of(own)
            starting = int(((table.length == table.prompt)[rows] & (committed.counts > 0)).sum())
            self._uncounted.append((step, list(map(self._rows.get, requests)), new, starting))
            timing = timing or Timing(now - step.started_at)
            self.speculator.commit(rows, committed, timing, now)
            self._start_steps()

    # The engine's own head

    def order_head_drafts(self) -> int:
        """How deep it should draft after the last step that was launched."""
        with self.lock:
            rows = self._steps[-1].rows if self._steps else NO_ROWS
            return self._head.order(rows) if self._head else 0

    def head_drafted(self, requests: list[R], tokens: Ints, seconds: float | None) -> None:
        """The drafts for these requests' next step, before that is proposed for or starts."""
        assert self._head
        with self.lock:
            known = list(map(self._rows.__contains__, requests))
            self._head.drafted(self._known(requests)[1], tokens[known], seconds)

    # What can wait

    def do_chores(self) -> None:
        """Call it while the device is busy."""
        with self.lock:
            self._link.receive(now := time.monotonic())  # or a reply that has come would seem late
            self.speculator.tick(now)
            self._link.send(now)
            while self._uncounted:
                self._count(*self._uncounted.pop())

    def _count(
        self, step: _Step[R], rows: list[int | None], lists: list[list[int]], starting: int
    ) -> None:
        """So many answers were `starting`, which does not count as a round of theirs."""
        assert step.selection is not None
        stats, (drafts, origins, _) = self.stats, step.selection
        stats.generated_tokens += sum(map(len, lists))
        stats.request_rounds += len(lists) - lists.count([]) - starting
        new_in = dict(zip(rows, lists, strict=True))
        verified = zip(step.rows.tolist(), drafts.lists(), origins.tolist(), strict=True)
        for row, own, origin in verified if drafts.counts.any() else ():
            if own and (new := new_in.get(row)):
                if new == own[: len(new)]:  # drafts after a stop were never part of the answer
                    stats.count_drafts(origin, len(new), len(new))
                else:  # an engine that pads its drafts may accept the padding too
                    stats.count_drafts(origin, len(own), min(len(new) - 1, len(own)))

    def _background(self) -> None:
        metrics = SharedMetrics(self.stats)
        while not self._stop.wait(BACKGROUND_SECONDS):
            with self.lock:
                self.remove_ended()
                self.do_chores()
                self.stats.follow(self.speculator)
            metrics.publish()

    def shutdown(self) -> None:
        self._stop.set()
        self._thread.join()
        for request in list(self._rows):
            self.remove(request, finished=False)
        self._link.send(time.monotonic())
        self._link.close()


def _digest(cache_salt: str | None) -> bytes:
    # JSON can spell half of a character, which strict UTF-8 has no bytes for.
    return hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest() if cache_salt else b""
