"""The drafter's end of the link: one ROUTER for all targets."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Sequence
from pathlib import Path

import zmq
from zmq.auth.thread import ThreadAuthenticator

from spectre.errors import SetupError
from spectre.link.address import Address, DrafterFile, Ipc, Tcp
from spectre.link.admission import Admission
from spectre.link.resolver import lookup_host
from spectre.link.sockets import Socket, drain, make_socket, offer
from spectre.protocol.messages import Refuse, encode
from spectre.speculation.drafter.lender import Lender

_REVOKED = Refuse("it no longer admits this --link-key")


class Listener:
    """A bound address. It is taken before the model loads, so that a clash is reported at once."""

    def __init__(self, address: Address, key_path: str | None) -> None:
        if isinstance(address, DrafterFile):
            raise SetupError(f"Cannot lend on {address}: write tcp://HOST:PORT or ipc://PATH")
        self.local = address.loopback
        with contextlib.ExitStack() as stack:
            context: zmq.Context[Socket] = zmq.Context()
            stack.callback(context.term)
            self.admission = admission = None if key_path is None else Admission(key_path)
            if admission:
                stack.callback(admission.close)
                # It must outlive the socket, because with no authenticator ZeroMQ admits any key.
                authenticator = ThreadAuthenticator(context)
                authenticator.start()
                stack.callback(authenticator.stop)
                authenticator.configure_curve_callback("*", admission)
            self.socket = stack.enter_context(make_socket(context, zmq.ROUTER))
            self.socket.router_handover = True  # a target that reconnects keeps its sessions
            if admission:
                self.socket.curve_secretkey = admission.secret.encode()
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
        # ZeroMQ cannot close one peer's connection, so a revoked target is cut off here.
        admission = self._listener.admission
        while admission and admission.revoked:
            self._lender.drop_peers(admission.revoked.popleft())
        for address, body, *_ in drain(self._socket):
            trust = str(body.get("User-Id")) if admission else ""
            key_name = admission.listed.get(trust) if admission else ""
            if key_name is None:
                offer(self._socket, address.bytes, encode(_REVOKED))
            else:
                self._lender.receive(address.bytes, trust, body.bytes, now, key_name)

    def send(self, now: float) -> None:
        for address, message in self._lender.take_messages(now):
            offer(self._socket, address, encode(message))

    def close(self) -> None:
        self._listener.close()
