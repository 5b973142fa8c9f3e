"""The drafter's end of the link: one ROUTER for all targets."""

import contextlib
import fcntl
import logging
import os
import stat
from collections.abc import Sequence
from pathlib import Path

import zmq
from zmq.auth.thread import ThreadAuthenticator

from spectre.errors import SetupError
from spectre.link.address import Address, Ipc, Tcp
from spectre.link.keys import load_key
from spectre.link.resolver import lookup_host
from spectre.link.sockets import Socket, drain, make_socket, offer
from spectre.protocol.messages import encode
from spectre.speculation.drafter.lender import Lender

log = logging.getLogger(__name__)


class _Admission:
    """Rereads the key file for each new connection, so that adding a target needs no restart."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.key = load_key(path, lending=True)
        # A target tries again several times a second, so each problem is logged only once.
        self._last_refused, self._last_problem = b"", ""

    def _reread(self) -> None:
        try:
            self.key, self._last_problem = load_key(self._path, lending=True), ""
        except SetupError as error:
            if str(error) != self._last_problem:
                log.warning("%s. The targets that it last listed are still admitted", error)
            self._last_problem = str(error)

    def callback(self, domain: str, public: bytes) -> bool:
        """Whether to admit a target with this public key. ZeroMQ's authenticator calls it."""
        self._reread()
        admitted = public.decode() in (self.key.drafter, *self.key.targets.values())
        if not admitted and public != self._last_refused:
            log.warning("Refused a target: its key %r is not in %s", public.decode(), self._path)
            self._last_refused = public
        return admitted


class Listener:
    """A bound address. It is taken before the model loads, so that a clash is reported at once."""

    def __init__(self, address: Address, key_path: str | None) -> None:
        self.keyed = key_path is not None
        self.local = address.loopback
        with contextlib.ExitStack() as stack:
            context: zmq.Context[Socket] = zmq.Context()
            stack.callback(context.term)
            admission = None if key_path is None else _Admission(key_path)
            if admission:
                # It must outlive the socket, because with no authenticator ZeroMQ admits any key.
                authenticator = ThreadAuthenticator(context)
                authenticator.start()
                stack.callback(authenticator.stop)
                authenticator.configure_curve_callback("*", admission)
            self.socket = stack.enter_context(make_socket(context, zmq.ROUTER))
            self.socket.router_handover = True  # a target that reconnects keeps its sessions
            if admission:
                self.socket.curve_secretkey = admission.key.secret.encode()
                self.socket.curve_server = True
            try:
                if isinstance(address, Ipc):
                    _claim(Path(address.path), stack)
                elif address.ip is None:
                    address = Tcp(lookup_host(address.host)[0], address.port)
                self.socket.ipv6 = isinstance(address, Tcp) and ":" in address.host
                self.socket.bind(str(address))
            except (OSError, zmq.ZMQError) as error:
                raise SetupError(f"Cannot lend on {address}: {error.strerror}") from None
            self.close = stack.pop_all().close


def _claim(path: Path, stack: contextlib.ExitStack) -> None:
    """Locks an ipc path, because ZeroMQ silently replaces any socket or file that is there."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = path.parent.stat()
    if folder.st_mode & (stat.S_IRWXG | stat.S_IRWXO) or folder.st_uid != os.getuid():
        raise SetupError(f"Other users can reach {path.parent}. Use a folder of yours, mode 0700")
    if path.exists() and not stat.S_ISSOCK(path.stat().st_mode):
        raise SetupError(f"Cannot lend on {path}: it exists and is not a socket")
    lock = stack.enter_context(open(f"{path}.lock", "w"))  # noqa: SIM115
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SetupError(f"Another drafter is lending on {path}") from None


class DrafterLink:
    def __init__(self, lender: Lender, listener: Listener) -> None:
        self._lender = lender
        self._listener = listener
        self._socket = listener.socket

    @property
    def sockets(self) -> Sequence[Socket]:
        return [self._socket]

    def receive(self, now: float) -> None:
        for address, body, *_ in drain(self._socket):
            trust = str(body.get("User-Id")) if self._listener.keyed else ""
            self._lender.receive(address.bytes, trust, body.bytes, now)

    def send(self, now: float) -> None:
        for address, message in self._lender.take_messages(now):
            offer(self._socket, address, encode(message))

    def close(self) -> None:
        self._listener.close()
