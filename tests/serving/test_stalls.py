"""One real server with short timeouts, against slow clients and then a frozen engine."""

import contextlib
import itertools
import json
import resource
import select
import socket

import openai
import pytest

from benchmarks.rigs.servers import Server, wait_until
from spectre.serving import limits
from spectre.serving.http.connections import UPLOAD_BYTES_PER_SECOND
from tests.support.models import random_model, save

UPLOAD_SECONDS, STALL_SECONDS = 0.5, 2
HEAD = b"POST /v1/completions HTTP/1.1\r\nAuthorization: Bearer key\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = random_model(max_position_embeddings=1 << 16, num_hidden_layers=4)
    flags = ["--upload-timeout", UPLOAD_SECONDS, "--stall-timeout", STALL_SECONDS]
    flags += ["--device", "cpu", "--max-num-batched-tokens", 1 << 16, "--max-num-seqs", 2]
    folder = save(model, tmp_path_factory.mktemp("model"))
    with Server(folder, *flags, env={"SPECTRE_API_KEY": "key"}) as server:
        yield server.ready()
        assert "Traceback" not in server.log


def connect(server):
    return socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60)


def trickle(connection, byte):
    """Sends a byte at a time, and returns what the server says before it hangs up."""
    said = b""
    with contextlib.suppress(ConnectionError):
        while True:
            if not select.select([connection], [], [], 0.05)[0]:
                connection.sendall(byte)
            elif more := connection.recv(4096):
                said += more
            else:
                break
    return said


@pytest.mark.parametrize(
    ("start", "byte", "reply"),
    [
        (b"", b"", b""),
        (b"POST /v1/completions HTTP/1.1\r\nX-Slow: ", b"a", b"HTTP/1.1 408"),
        (HEAD % 100_000, b" ", b"HTTP/1.1 408"),
        (HEAD.replace(b"key", b"bad") % 100_000, b" ", b"HTTP/1.1 401"),
        (b"GET /health HTTP/1.1\r\n\r\n", b"\n", b"HTTP/1.1 200"),
        (b"GET /health HTTP/1.1\r\nX-Long: ".ljust(limits.HEAD_BYTES, b"a"), b"", b"HTTP/1.1 431"),
    ],
    ids=["silent", "head", "body", "refused body", "between requests", "long head"],
)
def test_a_request_that_never_ends_is_hung_up_on(server, start, byte, reply):
    with connect(server) as connection:
        connection.sendall(start)
        said = trickle(connection, byte)
    assert (said[:12], said.count(b"HTTP/1.1 ")) == (reply, 1 if reply else 0)


def test_a_large_body_earns_the_time_that_it_takes(server):
    padding, body = b" " * 60 * UPLOAD_BYTES_PER_SECOND, json.dumps({"prompt": "a"}).encode()
    with connect(server) as large:
        large.sendall(HEAD % len(padding + body) + padding)
        with connect(server) as later:
            assert later.recv(1) == b""  # it began later, and has run out of time
        large.sendall(body)
        assert large.recv(12) == b"HTTP/1.1 200"


def test_running_out_of_files_is_logged_with_the_limit(server):
    process = server.processes()[0]
    before, limit = process.rlimit(resource.RLIMIT_NOFILE), process.num_fds() + 40
    process.rlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    with contextlib.ExitStack() as stack:
        stack.callback(process.rlimit, resource.RLIMIT_NOFILE, before)
        for _ in range(60):
            stack.enter_context(connect(server))
        wait_until(lambda: f"limit of {limit} open files" in server.log, "it warns")
    assert server.log.count("open files") == 1
    assert server.http.get("/health").is_success


def test_a_step_longer_than_the_timeouts_is_no_stall(server):
    """The prompt grows until its one step is that long, however fast the machine is."""
    for token, length in zip(itertools.count(), [8000, 16_000, 24_000, 36_000, 50_000, 65_000]):
        body = {"prompt": [token] * length, "max_tokens": 1}
        assert server.http.post("/v1/completions", json=body).is_success
        if server.http.get("/rounds").json()["rounds"][-1]["seconds"] > 1.25 * STALL_SECONDS:
            return
    pytest.skip("this machine is too fast for a step to outlast the timeout")


def test_a_frozen_engine_fails_health_and_its_requests_then_exits(server):
    [engine] = server.processes()[1:]
    with pytest.raises(openai.APIError, match=f"no progress for {STALL_SECONDS} s"):
        server.chat("Hi", lambda count: count == 1 and engine.suspend(), ignore_eos=True)
    health = server.http.get("/health")
    assert (health.status_code, "--stall-timeout" in health.text) == (503, True)
    assert server.process.wait(60) == 1
    assert not engine.is_running()
