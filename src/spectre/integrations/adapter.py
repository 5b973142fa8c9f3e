"""The core and the link, in the shape that another engine's blocking loop can drive.

    open ... drafts -> launched -> commit ... close

A request is any object of the engine's that hashes by identity.
"""

import contextlib
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import zmq

from spectre.engine.commands import Stats
from spectre.errors import SetupError
from spectre.link import address
from spectre.link.keys import load_key
from spectre.link.resolver import Resolver
from spectre.link.target import TargetLink
from spectre.logs import configure_logging
from spectre.metrics.shared import SharedMetrics
from spectre.models.checkpoint import hello_of
from spectre.protocol.messages import Sampling
from spectre.settings import Settings
from spectre.speculation.policy.estimates import CostCurve
from spectre.speculation.target.borrower import Borrower

R = TypeVar("R")
TEND_SECONDS = 0.2
# An engine samples with noise of its own, which a drafter cannot share.
GREEDY = Sampling()


class Speculation(Generic[R]):
    def __init__(
        self,
        settings: Settings,
        tokenizer: Any,
        vocab_size: int,
        ended: Callable[[R], bool],
        width: int = 0,
    ) -> None:
        """`ended` finds the requests whose end an idle engine did not report."""
        if tokenizer is None:
            raise SetupError("Spectre pairs models by tokenizer: leave out --skip-tokenizer-init")
        configure_logging()
        logging.getLogger("spectre").propagate = False  # or SGLang would log each line again
        hello = hello_of(settings.model, tokenizer)
        self._borrower = Borrower(settings, hello, vocab_size, CostCurve(width=width))
        resolver = Resolver([address.checked(text, settings) for text in settings.drafter])
        key = load_key(settings.link_key) if settings.link_key else None
        self._link = TargetLink(self._borrower, resolver, key)
        self._ended = ended
        self._serials = itertools.count()
        self._keys: dict[R, int] = {}
        self.requests = self._keys.keys()  # those that are open
        self._unstarted: set[R] = set()  # those that have no token of their answer yet
        self._verifying: Mapping[R, list[int]] = {}
        self._step = 0, 0.0  # its tokens, and when it began
        self.stats = Stats()
        # An idle engine calls nothing, so a thread keeps up pings and metrics. The lock also
        # hands the sockets from one thread to the other.
        self._lock = threading.RLock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._tend, name="spectre", daemon=True)
        self._thread.start()

    def open(self, request: R, tokens: Sequence[int], prompt: int, limit: int) -> None:
        """A request starts or resumes. It ends at `limit` tokens, its prompt included."""
        with self._lock:
            self._keys[request] = key = next(self._serials)
            self._borrower.open(key, tokens, prompt, limit, GREEDY)
            if len(tokens) == prompt:
                self._unstarted.add(request)

    def close(self, request: R) -> None:
        with self._lock:
            if (key := self._keys.pop(request, None)) is not None:
                self._borrower.close(key)

    def close_where(self, gone: Callable[[R], bool]) -> None:
        with self._lock:
            for request in list(filter(gone, self._keys)):
                self.close(request)
            self._unstarted.intersection_update(itertools.chain(self._keys, self._verifying))

    def drafts(self, requests: Iterable[R]) -> dict[R, list[int]]:
        """Waits as long as the policy says, then gives the drafts that each should verify."""
        with self._lock:
            while (deadline := self._exchange()) is not None:
                watched = [(socket, zmq.POLLIN) for socket in self._link.sockets]
                zmq.zmq_poll(watched, math.ceil(max(deadline - time.monotonic(), 0) * 1000))
            if not self._borrower.speculating:
                return {}
            keys = self._keys
            known = [request for request in requests if request in keys]
            drafts = self._borrower.drafts([keys[request] for request in known])
            return dict(zip(known, drafts, strict=True))

    def _exchange(self) -> float | None:
        now = time.monotonic()
        self._link.receive(now)
        self._borrower.tick(now)
        deadline = self._borrower.wait(now)
        self._link.send(now)
        return deadline

    def launched(self, verifying: Mapping[R, list[int]], tokens: int, began: float = 0) -> None:
        """A step of `tokens` tokens begins. `verifying` has each request that it samples for."""
        with self._lock:
            now = time.monotonic()
            self._verifying, self._step = verifying, (tokens, began or now)
            self._borrower.tick(now)  # opens sessions for the requests just admitted
            keys, drafts = self._still_open(verifying)
            if keys:
                self._borrower.launched(keys, drafts, tokens, now)
            self._link.send(now)
            self._borrower.reflect()

    def commit(self, committed: Mapping[R, list[int]]) -> None:
        """The step's new tokens, with those of the requests that it has ended."""
        with self._lock:
            now, (tokens, began) = time.monotonic(), self._step
            keys, new = self._still_open(committed)
            if keys:
                self._borrower.commit(keys, new, tokens, now - began, now)
            self._exchange()  # repairs are on the critical path, so they leave first
            self._count(committed)
            self._verifying = {}

    def _still_open(self, tokens: Mapping[R, list[int]]) -> tuple[list[int], list[list[int]]]:
        keys = self._keys
        with contextlib.suppress(KeyError):  # nearly always, all are
            return list(map(keys.__getitem__, tokens)), list(tokens.values())
        known = [request for request in tokens if request in keys]
        return [keys[request] for request in known], [tokens[request] for request in known]

    def _count(self, committed: Mapping[R, list[int]]) -> None:
        stats, first = (
            self.stats,
            self._unstarted.intersection(committed) if self._unstarted else (),
        )
        self._unstarted.difference_update(first)
        stats.request_rounds += len(committed) - len(first)
        stats.generated_tokens += sum(map(len, committed.values()))
        rounds = verified = accepted = 0
        for request, drafts in self._verifying.items():
            if drafts and (new := committed.get(request)):
                rounds += 1
                if new == drafts[: len(new)]:  # a stop came among the drafts
                    verified, accepted = verified + len(new), accepted + len(new)
                else:
                    verified += len(drafts)
                    accepted += min(len(new) - 1, len(drafts))  # padding can be accepted too
        stats.drafts += rounds
        stats.draft_tokens += verified
        stats.accepted_tokens += accepted

    def _tend(self) -> None:
        metrics = SharedMetrics(self.stats)
        while not self._stop.wait(TEND_SECONDS):
            with self._lock:
                self.close_where(self._ended)
                now = time.monotonic()
                self._link.receive(now)
                self._borrower.roster.ping(now)
                self._link.send(now)
                self.stats.follow(self._borrower)
                metrics.publish()

    def shutdown(self) -> None:
        self._stop.set()
        self._thread.join()
        self.close_where(lambda _: True)
        self._link.send(time.monotonic())
        self._link.close()
