"""Keeps a target's drafters current, as DNS names, a file and the operator change them."""

import logging
import socket
import threading
from collections.abc import Callable, Iterable

from spectre.errors import SetupError
from spectre.link.address import Address, DrafterFile, Tcp

log = logging.getLogger(__name__)

INTERVAL = 5.0  # seconds between look-ups, which is how long a new replica may go unused
REREAD_SECONDS = 1.0  # between two readings of a file
MAX_REPLICAS = 64  # for one name; each takes a socket and is pinged
Lookup = Callable[[str], list[str]]


def lookup_host(host: str) -> list[str]:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    # A replica with both kinds of address must not count twice.
    chosen = [entry for entry in found if entry[0] == socket.AF_INET] or found
    return [str(entry[4][0]) for entry in chosen]


class Resolver:
    """A name or a file stands for other addresses, and reading those can block for seconds.

    So each gets a thread, which keeps a resolver of its own up to date. The engine only reads.
    """

    def __init__(
        self, addresses: Iterable[Address], lookup: Lookup = lookup_host, interval: float = INTERVAL
    ) -> None:
        self._lookup, self._interval = lookup, interval
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._direct: frozenset[Address] = frozenset()
        self._indirect: dict[Address, Resolver] = {}
        self.replace(addresses)

    @property
    def endpoints(self) -> frozenset[Address]:
        """The addresses to connect to."""
        with self._lock:
            return self._direct.union(*(each.endpoints for each in self._indirect.values()))

    def replace(self, addresses: Iterable[Address]) -> None:
        with self._lock:
            wanted = frozenset(() if self._closed.is_set() else addresses)
            self._direct = frozenset(filter(_is_direct, wanted))
            for address in self._indirect.keys() - wanted:
                self._indirect.pop(address).close()
            for address in wanted - self._direct - self._indirect.keys():
                self._indirect[address] = inner = Resolver((), self._lookup, self._interval)
                threading.Thread(target=inner._follow, args=(address,), daemon=True).start()

    def change(self, add: Iterable[Address], remove: Iterable[Address]) -> None:
        self.replace(self._direct.union(self._indirect, add).difference(remove))

    def _follow(self, source: Tcp | DrafterFile) -> None:
        last_problem = ""
        while not self._closed.is_set():
            try:
                self.replace(self._read(source))
                last_problem = ""
            except (OSError, SetupError) as error:
                # The last answer stands: an outage or a typo must not take healthy drafters away.
                if str(error) != last_problem:
                    log.warning(
                        "Cannot resolve drafter %s, and will keep trying: %s", source, error
                    )
                last_problem = str(error)
            self._closed.wait(self._interval if isinstance(source, Tcp) else REREAD_SECONDS)

    def _read(self, source: Tcp | DrafterFile) -> list[Address]:
        if isinstance(source, DrafterFile):
            return source.read()
        hosts = sorted(set(self._lookup(source.host)))[:MAX_REPLICAS]
        return [Tcp(host, source.port) for host in hosts]

    def close(self) -> None:
        self._closed.set()
        self.replace(())


def _is_direct(address: Address) -> bool:
    is_name = isinstance(address, Tcp) and address.ip is None
    return not (is_name or isinstance(address, DrafterFile))
