"""Follows a drafter's key file, so that targets are added and revoked with no restart."""

import logging
import threading
from collections import deque

from spectre.errors import SetupError
from spectre.link.keys import DRAFTER, Key, load_key

log = logging.getLogger(__name__)

REREAD_SECONDS = 1.0


class Admission:
    """The file is read in other threads than the engine's, so a slow disk stalls no step."""

    def __init__(self, path: str) -> None:
        key = load_key(path, lending=True)
        self.secret = key.secret
        self.listed = _names_by_public_key(key)  # as the file was when it could last be read
        self.revoked: deque[str] = deque()  # public keys whose peers have yet to be dropped
        self._path, self._lock, self._closed = path, threading.Lock(), threading.Event()
        # A target tries again several times a second, so each problem is logged only once.
        self._last_refused, self._last_problem = b"", ""
        threading.Thread(target=self._follow, daemon=True).start()

    def callback(self, domain: str, public: bytes) -> bool:
        """Whether to admit a new connection with this key. ZeroMQ's authenticator calls it."""
        if not self._reread():
            return False
        admitted = public.decode() in self.listed
        if not admitted and public != self._last_refused:
            log.warning("Refused a target: its key %r is not in %s", public.decode(), self._path)
            self._last_refused = public
        return admitted

    def close(self) -> None:
        self._closed.set()

    def _follow(self) -> None:
        while not self._closed.wait(REREAD_SECONDS):
            self._reread()

    def _reread(self) -> bool:
        """Returns whether the file could be read."""
        with self._lock:
            try:
                listed = _names_by_public_key(load_key(self._path, lending=True))
            except SetupError as error:
                if str(error) != self._last_problem:
                    log.error("%s. No new connection is admitted until it can be read", error)
                self._last_problem = str(error)
                return False
            before, self.listed, self._last_problem = self.listed, listed, ""
            for public in before.keys() - listed.keys():
                log.warning(
                    "Revoked the target %a: its key has left %s", before[public], self._path
                )
                self.revoked.append(public)
            return True


def _names_by_public_key(key: Key) -> dict[str, str]:
    """A server that both lends and borrows connects with the drafters' own key."""
    return {key.drafter: DRAFTER} | {public: name for name, public in key.targets.items()}
