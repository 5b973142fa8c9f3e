"""A link in memory that drops, delays, repeats and reorders, on a clock that tests move."""

import heapq
import itertools
from dataclasses import dataclass

from spectre.protocol.messages import encode
from spectre.speculation.journal import PRIVATE


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


@dataclass
class Weather:
    drop: float = 0.0
    repeat: float = 0.0
    delay: float = 0.0
    jitter: float = 0.0  # more than the time between two messages reorders them


class Network:
    def __init__(self, clock, rng, weather=None):
        self.clock, self.rng, self.weather = clock, rng, weather or Weather()
        self.cut = set()
        self.tamper = lambda source, message: message
        self._queues = {}
        self._order = itertools.count()

    def post(self, source, destination, message):
        weather, message = self.weather, self.tamper(source, message)
        if message is None or {source, destination} & self.cut or self.rng.random() < weather.drop:
            return
        frame = message if isinstance(message, bytes) else encode(message)
        for _ in range(1 + (self.rng.random() < weather.repeat)):
            due = self.clock.now + weather.delay + weather.jitter * self.rng.random() ** 3
            entry = due, next(self._order), source, frame
            heapq.heappush(self._queues.setdefault(destination, []), entry)

    def collect(self, name):
        queue = self._queues.get(name, [])
        while queue and queue[0][0] <= self.clock.now:
            yield heapq.heappop(queue)[2:]

    def next_arrival(self, name):
        queue = self._queues.get(name)
        return queue[0][0] if queue else float("inf")


class TargetEnd:
    sockets = ()

    def __init__(self, network, name, speculator, drafters):
        self.network, self.name, self.drafters = network, name, speculator.drafters
        for drafter in drafters:
            self.drafters.connect(drafter)

    def receive(self, now):
        for source, frame in self.network.collect(self.name):
            self.drafters.receive(source, frame, now)

    def send(self, now):
        for drafter, connection in self.drafters.connections.items():
            if drafter != PRIVATE:
                for message in connection.outgoing():
                    self.network.post(self.name, drafter, message)


class DrafterEnd:
    sockets = ()

    def __init__(self, network, name, lender, trust=None):
        self.network, self.name, self.lender, self.trust = network, name, lender, trust or {}

    def receive(self, now):
        for source, frame in self.network.collect(self.name):
            self.lender.receive(source.encode(), self.trust.get(source, ""), frame, now)

    def send(self, now):
        for address, message in self.lender.take_messages(now):
            self.network.post(self.name, address.decode(), message)
