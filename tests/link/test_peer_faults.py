"""Whatever happens to one end of the link, the other end's process lives, and they meet again."""

import socket
import subprocess
import sys

import zmq

from benchmarks.rigs.servers import free_port
from spectre.link.address import parse
from spectre.link.drafter import Listener
from spectre.link.sockets import make_socket

SEED = 1


def test_no_fault_of_a_peer_at_any_stage_takes_the_other_down(tmp_path_factory, pytestconfig):
    arguments = SEED, tmp_path_factory.mktemp("link"), free_port()
    command = [sys.executable, "-m", "tests.support.link_faults", *map(str, arguments)]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "80 pairs recovered\n")


def test_the_kernel_watches_both_ends_of_a_connection_for_a_partition():
    address = f"tcp://127.0.0.1:{free_port()}"
    listener = Listener(parse(address), None)
    with zmq.Context() as context, make_socket(context, zmq.DEALER) as target:
        target.connect(address)
        target.send(b"ping")
        peer, ping = listener.socket.recv_multipart(copy=False)
        listener.socket.send_multipart([peer, b"pong"])
        for frame in (ping, target.recv(copy=False)):
            with socket.fromfd(frame.get(zmq.SRCFD), socket.AF_INET, socket.SOCK_STREAM) as end:
                assert end.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
                assert end.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 2
                assert end.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 10_000
    listener.close()
