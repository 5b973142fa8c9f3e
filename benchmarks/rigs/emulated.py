"""Emulated servers: the real engine and link on the wall clock, whose device follows a trace."""

import contextlib
import itertools
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import msgspec
import zmq

from spectre.engine.build import Connect
from spectre.engine.engine import Engine
from spectre.engine.process.loop import quiet_collector
from spectre.link.address import parse
from spectre.link.drafter import DrafterLink, Listener
from spectre.link.resolver import Resolver
from spectre.link.target import TargetLink
from spectre.planner.emulated import EmulatedDevice, emulated_engine
from spectre.planner.profile import Profile, StepTimes
from spectre.planner.trace import Trace
from spectre.settings import Settings
from spectre.speculation.drafter.lender import Lender
from spectre.speculation.journal import Round
from spectre.speculation.speculator import Speculator


def spin_until(deadline: float) -> None:
    while time.monotonic() < deadline:
        pass


def connect(addresses: Sequence[str]) -> Connect:
    def links(speculator: Speculator | None, lender: Lender | None) -> list[TargetLink]:
        if not (speculator and addresses):
            return []
        return [TargetLink(speculator.drafters, Resolver(list(map(parse, addresses))), None)]

    return links


class EmulatedPair:
    """Stands in for `Synthetic` with no GPU. The host's time is then this machine's own."""

    def __init__(self, profile: Profile, trace: Trace) -> None:
        self._times, self.draft_times = (
            msgspec.structs.replace(times, host=0.0, host_per_row=0.0)
            for times in (profile.target, profile.drafter)
        )
        self._trace, self.cost = trace, self._times.cost_curve()

    def engine(self, options: dict, *, private: bool, **changes: object) -> Engine:
        if private:
            raise SystemExit("A private drafter needs a GPU")
        changes = {"lookup": False} | changes
        settings = Settings("emulated target", enable_prefix_caching=False, **changes)
        return emulated_engine(
            settings, self._times, self._trace, time.monotonic, spin_until, **options
        )[0]


def _lend(address: str, orders: Connection, caches: bool) -> None:
    listener = Listener(parse(address), None)
    settings = Settings(
        "emulated drafter", lend=address, enable_prefix_caching=caches, lookup=False
    )

    def links(_: object, lender: Lender) -> list[DrafterLink]:
        return [DrafterLink(lender, listener)]

    while order := orders.recv():
        times, trace, ring, watch = order
        device = partial(EmulatedDevice, ring=ring)
        engine, _ = emulated_engine(
            settings, times, trace, time.monotonic, spin_until, device, connect=links
        )
        watched = watch(engine) if watch else None
        quiet_collector()
        orders.send("lending")
        rounds: list[Round] = []
        for turn in itertools.count():
            sleep = engine.step()
            if engine.rounds:
                rounds += engine.report().rounds
            if sleep:
                zmq.zmq_poll([(listener.socket, zmq.POLLIN)], 1)
            if turn % 64 == 0 and orders.poll():
                break
        orders.recv()
        orders.send((rounds, watched))
    listener.close()


class EmulatedDrafter:
    """A process that lends at `address` while `lending` lasts."""

    def __init__(self, *, caches: bool = False) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self.address, self.rounds = f"ipc://{self._folder.name}/link", list[Round]()
        self.watched: Any = None
        context = multiprocessing.get_context("spawn")
        self._orders, theirs = context.Pipe()
        self._process = context.Process(
            target=_lend, args=(self.address, theirs, caches), daemon=True
        )
        self._process.start()

    @contextlib.contextmanager
    def lending(
        self,
        times: StepTimes,
        trace: Trace,
        ring: int = 0,
        watch: Callable[[Engine], object] | None = None,
    ) -> Iterator[None]:
        """`watch` is given the drafter's engine. What it returns comes back as `watched`."""
        self._orders.send((times, trace, ring, watch))
        self._orders.recv()
        try:
            yield
        finally:
            self._orders.send("stop")
            self.rounds, self.watched = self._orders.recv()

    def close(self) -> None:
        self._orders.send(None)
        self._process.join()
        self._folder.cleanup()
