"""Real `spectre serve` processes on loopback, for benchmarks and tests."""

import fcntl
import itertools
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from spectre.speculation.journal import PRIVATE

# These are below the range from which the system gives a port to any socket that names none.
PORTS = range(20_000, 32_768)


def _unclaimed_ports() -> Iterator[int]:
    """A process claims a port by locking that byte of a file, until it exits."""
    with open(Path(tempfile.gettempdir()) / f"spectre-ports-{os.getuid()}", "ab") as claims:
        for port in random.SystemRandom().sample(PORTS, len(PORTS)):
            try:
                fcntl.lockf(claims, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            yield port


_ports, _ports_lock = _unclaimed_ports(), threading.Lock()


def free_port() -> int:
    """It stays free, even if its server starts minutes later beside other tests."""
    with _ports_lock:
        return next(_ports)


def wait_until(condition: Callable[[], object], what: str, seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting until {what}")
        time.sleep(0.05)


class Streamed(NamedTuple):
    text: str
    tokens: int
    seconds: float
    gaps: list[float]


class Server:
    """Starts at once; `ready` waits for it. As a context, it stops what it started."""

    prefix = "spectre"  # of its metrics

    def __init__(self, model: str, *flags: object, env: dict[str, str] | None = None) -> None:
        self.model, port = model, free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._command = [sys.executable, "-m", "spectre", "serve", model, "--port", str(port)]
        self._command += map(str, flags)
        self._env = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"} | (env or {})
        self._log = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115
        key = self._env.get("SPECTRE_API_KEY", "unused").split(",")[0]
        self.headers = {"authorization": f"Bearer {key}"}
        self.http = httpx.Client(
            base_url=self.url, headers=self.headers, timeout=60, trust_env=False
        )
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(
            self._command, env=self._env, stdout=self._log, stderr=self._log, process_group=0
        )

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.kill()
        self.http.close()
        self.client.close()
        self._log.close()

    @property
    def log(self) -> str:
        with open(self._log.name, errors="replace") as file:
            return file.read()

    def ready(self) -> "Server":
        def answers() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(f"The server exited:\n{self.log}")
            try:
                return self.http.get("/health").is_success
            except httpx.TransportError:
                return False

        wait_until(answers, "the server is up", 600)
        return self

    def connected(self, drafters: int = 1) -> "Server":
        self.ready()
        wait_until(lambda: self.metric("drafter_up") >= drafters, "its drafter is in use")
        return self

    def remote_drafters_up(self) -> float:
        """The metric also counts a head or a draft model."""
        return self.metric("drafter_up") - self.metric("drafter_up", drafter=PRIVATE)

    def signal(self, number: int) -> None:
        """Reaches the HTTP process and the engine's."""
        os.killpg(self.process.pid, number)

    def kill(self) -> None:
        if self.process.poll() is None:
            self.signal(signal.SIGKILL)
        self.process.wait()

    def processes(self) -> list[psutil.Process]:
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children()]

    def metric(self, name: str, prefix: str | None = None, **labels: str) -> float:
        """The sum of the samples that have these labels."""
        name = f"{prefix or self.prefix}:{name}"
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def chat(
        self, prompt: str, on_chunk: Callable[[int], object] | None = None, **options: object
    ) -> Streamed:
        text, tokens, times, began = "", 0, [], time.perf_counter()
        for chunk in self.client.chat.completions.create(
            model=self.model,
            messages=[{"role": "user", "content": prompt}],
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"temperature": 0} | options,
        ):
            if chunk.usage:
                tokens = chunk.usage.completion_tokens
                continue
            text += chunk.choices[0].delta.content
            times.append(time.perf_counter())
            if on_chunk:
                on_chunk(len(times))
        gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
        return Streamed(text, tokens, times[-1] - began, gaps)


class Process(Server):
    """Any command that takes --port, before a `--` if it has one, and has a /health."""

    def __init__(
        self, model: str, command: Iterable[object], env: dict[str, str] | None = None
    ) -> None:
        self._own_command = list(map(str, command))
        super().__init__(model, env=env)

    def start(self) -> None:
        at = [*self._own_command, "--"].index("--")
        port = ["--port", self.url.rpartition(":")[2]]
        self._command = self._own_command[:at] + port + self._own_command[at:]
        super().start()
