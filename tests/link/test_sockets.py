"""The core of both roles over real ZeroMQ sockets."""

import json
import socket
import time
from contextlib import ExitStack

import pytest
import zmq
from typer.testing import CliRunner

from benchmarks.rigs.peer import opening
from benchmarks.rigs.servers import free_port, wait_until
from spectre.cli import app
from spectre.errors import SetupError
from spectre.link.address import checked, parse
from spectre.link.drafter import DrafterLink, Listener
from spectre.link.keys import load_key, make_keys
from spectre.link.resolver import Resolver, lookup_host
from spectre.link.target import TargetLink
from spectre.protocol import messages as wire
from spectre.settings import Settings
from spectre.speculation.drafter.lender import Lender, Terms
from spectre.speculation.requests import Hints, Size
from spectre.speculation.speculator import Speculator

HELLO = wire.Hello(wire.PROTOCOL_VERSION, "a-secret-model-name", "same")


class Fleet(ExitStack):
    def __init__(self):
        super().__init__()
        self.links = []

    def drafter(self, address, key=None):
        lender = Lender(
            wire.Welcome(wire.PROTOCOL_VERSION, "small", "same", 1 << 20), Terms(), 999, 1 << 30
        )
        lender.link = self._add(
            DrafterLink(lender, Listener(parse(address), key and str(key))), lender
        )
        return lender

    def target(self, address, key=None, **resolver):
        speculator = Speculator(Settings("big"), HELLO, Size(4, 1000, 100))
        addresses = Resolver(
            [checked(address, Settings("big", link_insecure=bool(resolver)))], **resolver
        )
        self._add(TargetLink(speculator.drafters, addresses, key and load_key(key)), speculator)
        speculator.add(0, [1, 2, 3], 3, 100, Hints())
        return speculator

    def _add(self, link, role):
        self.links.append((link, role))
        self.callback(link.close)
        return link

    def stop(self, lender):
        self.links.remove((lender.link, lender))
        lender.link.close()

    def until(self, condition):
        def pump():
            for link, role in self.links:
                now = time.monotonic()
                link.receive(now)
                role.tick(now)
                link.send(now)
            return condition()

        wait_until(pump, "the link settles", 20)


@pytest.fixture
def fleet():
    with Fleet() as fleet:
        yield fleet


@pytest.fixture
def tcp():
    return f"tcp://127.0.0.1:{free_port()}"


@pytest.fixture
def ipc(tmp_path_factory):
    return f"ipc://{tmp_path_factory.mktemp('ipc')}/private/link"


@pytest.mark.parametrize("kind", ["tcp", "ipc", "name"])
def test_a_target_finds_a_drafter_that_starts_later_and_again_after_a_restart(
    fleet, kind, tcp, ipc
):
    address = {"tcp": tcp, "ipc": ipc, "name": tcp.replace("127.0.0.1", "localhost")}[kind]
    speculator = fleet.target(address)
    fleet.until(lambda: speculator.drafters.connections)
    for _ in range(2):
        lender = fleet.drafter(address)
        fleet.until(lambda lender=lender: lender.peers)
        speculator.remove(0)
        speculator.add(0, [4], 1, 100, Hints())
        fleet.until(lambda lender=lender: lender.session_count)
        fleet.stop(lender)


def test_a_name_is_followed_as_replicas_come_and_go(fleet, caplog):
    port, hosts = free_port(), ["127.0.0.2"]

    def lookup(name):
        if not hosts:
            raise socket.gaierror("no answer")
        return hosts[:]

    old, new = (fleet.drafter(f"tcp://127.0.0.{last}:{port}") for last in (2, 3))
    speculator = fleet.target(f"tcp://drafters.test:{port}", lookup=lookup, interval=0.02)
    fleet.until(lambda: old.session_count)
    hosts.append("127.0.0.3")
    fleet.until(lambda: new.peers)
    assert (old.session_count, new.session_count) == (1, 0)
    hosts.remove("127.0.0.2")
    fleet.until(lambda: (old.session_count, new.session_count) == (0, 1))
    hosts.clear()
    fleet.until(lambda: "Cannot resolve" in caplog.text)
    assert list(speculator.drafters.connections) == [f"tcp://127.0.0.3:{port}"]


def test_a_host_with_both_kinds_of_address_counts_once():
    assert lookup_host("localhost") == ["127.0.0.1"]


def test_keys_admit_their_targets_and_tell_them_apart(fleet, tcp, tmp_path):
    drafter, *targets = make_keys(tmp_path, ["one", "two"])
    lender = fleet.drafter(tcp, drafter)
    for key in [*targets, targets[0], *make_keys(tmp_path, ["added-later"])[1:]]:
        fleet.target(tcp, key)
    fleet.until(lambda: lender.session_count == 4)
    assert len({peer.trust for peer in lender.peers.values()}) == 3
    expected, named = {"one": 2, "two": 1, "added-later": 1}, lender.targets.stats
    fleet.until(lambda: {name: stats.sessions for name, stats in named.items()} == expected)


@pytest.mark.parametrize("keyed", [False, True])
def test_a_key_hides_what_crosses_the_link(fleet, tcp, tmp_path, keyed):
    drafter, target = make_keys(tmp_path, ["one"]) if keyed else (None, None)
    lender, seen = fleet.drafter(tcp, drafter), bytearray()
    tap = fleet.enter_context(socket.create_server(("127.0.0.1", 0)))
    speculator = fleet.target(f"tcp://127.0.0.1:{tap.getsockname()[1]}", target)
    fleet.until(lambda: speculator.drafters.connections)
    near = fleet.enter_context(tap.accept()[0])
    far = fleet.enter_context(socket.create_connection(("127.0.0.1", parse(tcp).port)))

    def forward():
        for source, sink in ((near, far), (far, near)):
            try:
                data = source.recv(1 << 16, socket.MSG_DONTWAIT)
            except BlockingIOError:
                continue
            seen.extend(data)
            sink.sendall(data)
        return lender.session_count

    fleet.until(forward)
    assert (HELLO.model.encode() in seen) != keyed


@pytest.mark.parametrize("case", ["revoked", "foreign", "target has none", "drafter has none"])
def test_a_wrong_key_is_refused_with_the_cause(fleet, tcp, tmp_path, caplog, case):
    drafter, target = make_keys(tmp_path, ["one"])
    if case == "revoked":
        drafter.write_text(json.dumps(json.loads(drafter.read_text()) | {"targets": {}}))
    elif case == "foreign":
        target = make_keys(tmp_path / "elsewhere", ["one"])[1]
    lender = fleet.drafter(tcp, None if case == "drafter has none" else drafter)
    fleet.target(tcp, None if case == "target has none" else target)
    fleet.until(lambda: "--link-key" in caplog.text)
    assert not lender.peers
    assert ("is not in" in caplog.text) == (case == "revoked")


def test_a_revoked_target_is_cut_off_and_the_others_are_not(fleet, tcp, tmp_path, caplog):
    drafter, kept, revoked = make_keys(tmp_path, ["kept", "gone"])
    lender = fleet.drafter(tcp, drafter)
    for key in (kept, revoked, revoked):
        fleet.target(tcp, key)
    fleet.until(lambda: lender.session_count == 3)
    assert CliRunner().invoke(app, ["keygen", str(tmp_path), "--revoke", "gone"]).exit_code == 0
    fleet.until(lambda: caplog.text.count("no longer admits this --link-key") == 2)
    assert "Revoked the target 'gone'" in caplog.text
    assert [peer.trust for peer in lender.peers.values()] == [load_key(kept).public.decode()]
    assert lender.session_count == 1


@pytest.mark.parametrize("damage", ["a stray comma", "deleted"])
def test_a_key_file_that_cannot_be_read_admits_nobody_new(fleet, tcp, tmp_path, caplog, damage):
    drafter, target = make_keys(tmp_path, ["one"])
    lender, sound = fleet.drafter(tcp, drafter), drafter.read_text()
    fleet.target(tcp, target)
    fleet.until(lambda: lender.session_count)
    drafter.write_text(sound.replace('"\n  }', '",\n  }'))
    if damage == "deleted":
        drafter.unlink()
    fleet.target(tcp, target)
    fleet.until(lambda: "does not admit this --link-key" in caplog.text)
    assert len(lender.peers) == 1
    assert caplog.text.count("No new connection is admitted") == 1
    drafter.write_text(sound)
    fleet.until(lambda: len(lender.peers) == 2)


def test_garbage_and_oversized_frames_cost_other_targets_nothing(fleet, tcp):
    lender = fleet.drafter(tcp)
    context = fleet.enter_context(zmq.Context())
    sloppy = fleet.enter_context(context.socket(zmq.DEALER))
    sloppy.linger = 0
    sloppy.connect(tcp)
    sloppy.send_multipart([b"", b"two frames"])
    sloppy.send(
        wire.encode(
            {
                "type": "hello",
                "version": wire.PROTOCOL_VERSION,
                "fingerprint": "same",
                "pad": b"x" * wire.MAX_MESSAGE_BYTES,
            }
        )
    )
    fleet.target(tcp)
    fleet.until(lambda: lender.session_count)
    assert len(lender.peers) == 1


def test_sending_to_a_drafter_that_reads_nothing_never_blocks(fleet, tcp):
    lender, speculator = fleet.drafter(tcp), fleet.target(tcp)
    fleet.until(lambda: lender.session_count)
    link, connection = fleet.links[1][0], speculator.drafters.connections[tcp]
    for _ in range(1000):
        connection.send(wire.Ask(1, opens=[opening(1, [1 << 30] * 8192)]))
        link.send(0)
    assert not connection.outgoing()


@pytest.mark.parametrize("kind", ["tcp", "ipc"])
def test_an_address_in_use_is_not_taken_over(fleet, kind, tcp, ipc):
    address = tcp if kind == "tcp" else ipc
    fleet.drafter(address)
    with pytest.raises(SetupError, match=r"in use|Another drafter"):
        fleet.drafter(address)


def test_an_ipc_path_must_be_private_and_no_file(fleet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ipc")
    (folder / "notes").write_text("precious")
    with pytest.raises(SetupError, match="not a socket"):
        fleet.drafter(f"ipc://{folder}/notes")
    folder.chmod(0o755)
    with pytest.raises(SetupError, match="0700"):
        fleet.drafter(f"ipc://{folder}/link")


def test_a_file_adds_and_removes_drafters_and_a_mistake_in_it_changes_nothing(
    fleet, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("spectre.link.resolver.REREAD_SECONDS", 0.02)
    first, second = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))
    old, new = fleet.drafter(first), fleet.drafter(second)
    (file := tmp_path / "drafters.txt").write_text(first)
    speculator = fleet.target(f"file://{file}")
    fleet.until(lambda: old.session_count)
    # As Notepad saves it, and with a name to look up.
    named = second.replace("127.0.0.1", "localhost")
    file.write_bytes(f"\ufeff# spare\r\n\r\n  {named}  # new\r\n".encode())
    fleet.until(lambda: (old.session_count, new.session_count) == (0, 1))
    for content, cause in [
        (b"tcp://127.0.0.1", "is not a link address"),
        (b"tcp://0.0.0.0:1", "beyond loopback"),
        (f"file://{file}".encode(), "'file://"),
        (first.encode("utf-16"), "'utf-8' codec"),
        (f"{first}\n".encode() * 65, "over 64 drafters"),
    ]:
        (draft := tmp_path / "draft").write_bytes(content)
        draft.replace(file)
        fleet.until(lambda cause=cause: cause in caplog.text)
        with pytest.raises(SetupError, match=cause):
            checked(f"file://{file}", Settings("big"))
    assert list(speculator.drafters.connections) == [second]
    file.write_text("")
    fleet.until(lambda: not (new.session_count or speculator.drafters.connections))
