"""Follows DNS names as replicas come and go."""

import logging
import socket
import threading
from collections.abc import Callable, Iterable

from spectre.link.address import Address, Tcp

log = logging.getLogger(__name__)

INTERVAL = 5.0  # seconds between look-ups, which is how long a new replica may go unused
MAX_REPLICAS = 64  # for one name; each takes a socket and is pinged
Lookup = Callable[[str], list[str]]


def lookup_host(host: str) -> list[str]:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    # A replica with both kinds of address must not count twice.
    chosen = [entry for entry in found if entry[0] == socket.AF_INET] or found
    return [str(entry[4][0]) for entry in chosen]


class Resolver:
    """A look-up can block for seconds, so each name has a thread, and the engine only reads."""

    def __init__(
        self, addresses: Iterable[Address], lookup: Lookup = lookup_host, interval: float = INTERVAL
    ) -> None:
        self._lookup, self._interval = lookup, interval
        self._stop = threading.Event()
        self._lock = threading.Lock()
        names = {each for each in addresses if isinstance(each, Tcp) and each.ip is None}
        self._fixed = frozenset(str(address) for address in addresses if address not in names)
        self._found: dict[Tcp, list[str]] = {}
        self.endpoints = self._fixed
        for name in names:
            threading.Thread(target=self._follow, args=(name,), daemon=True).start()

    def _follow(self, name: Tcp) -> None:
        failing = False
        while not self._stop.is_set():
            try:
                hosts = sorted(set(self._lookup(name.host)))[:MAX_REPLICAS]
            except OSError as error:
                # The last answer stands: a DNS outage must not take healthy drafters away.
                if not failing:
                    log.warning("Cannot resolve drafter %s, and will keep trying: %s", name, error)
                failing = True
            else:
                failing = False
                with self._lock:
                    self._found[name] = [str(Tcp(host, name.port)) for host in hosts]
                    self.endpoints = self._fixed.union(*self._found.values())
            self._stop.wait(self._interval)

    def close(self) -> None:
        self._stop.set()
