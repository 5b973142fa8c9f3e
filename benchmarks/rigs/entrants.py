"""The servers of `benchmarks.gpu.race`, and the commands that start them."""

import argparse
import json
import shlex
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from benchmarks.rigs import heads, synthetic_server
from benchmarks.rigs.controls import Controls
from benchmarks.rigs.edits import Edits
from benchmarks.rigs.emulated import EmulatedDrafter
from benchmarks.rigs.readings import Readings
from benchmarks.rigs.servers import Process, free_port, wait_until
from benchmarks.rigs.shapes import config_of
from benchmarks.rigs.stock import LOOPBACK
from benchmarks.rigs.synthetic import synthetic
from benchmarks.rigs.traces import load_trace
from spectre.models.decoder import dimensions_of
from spectre.planner.profile import load_profile

# vLLM captures graphs for twice as many tokens as it may have requests, up to 512. With fewer
# requests than this, its steps that hold a prompt would go without one.
MOST_REQUESTS = 256
LEAST_WINDOW = 2048
# A request's context length stays within this many tokens of the batch's mean.
CONTEXT_SPREAD = 640
# Each server gets KV memory for this many tokens a request beyond that mean, so that none is
# preempted.
SPARE_KV_TOKENS = 168
# The emulated drafter does its own scheduling. This stands for the calls into a GPU's driver.
DRIVER_SECONDS = 2e-4
# A process that has been killed holds the GPU's memory until it has gone.
FREEING_SECONDS = 3
# vLLM would give up on an engine that waits long for its turn.
PATIENT = {"VLLM_ENGINE_READY_TIMEOUT_S": "3600"}

WITH_A_DEPTH = "vllm-draft", *(f"vllm-{method}" for method in heads.METHODS)
WITHOUT_A_DEPTH = "vllm", "vllm-fp8", "plugin", "spectre", "spectre-draft"
WITH_A_HEAD = tuple(f"{own}-{method}" for own in ("spectre", "plugin") for method in heads.METHODS)


def is_known(name: str) -> bool:
    kind, _, depth = name.partition(":")
    if kind in WITH_A_HEAD:
        return depth in ("", "remote") or (depth == "chains" and kind.startswith("spectre"))
    return name in WITHOUT_A_DEPTH or (kind in WITH_A_DEPTH and depth.isdigit() and int(depth) > 0)


class Condition(NamedTuple):
    """One row of the race."""

    name: str
    drafted: bool
    gpus: int = 1  # an emulated drafter stands for a second


class Entrant:
    """One server of the race, with its emulated drafter if it borrows one.

    It loads no weights until its `controls` let it.
    """

    def __init__(self, name: str, args: argparse.Namespace, home: Path) -> None:
        self.name, self._args, self._home = name, args, home
        self._own_drafter, self._closed = "draft" in name, False
        method = name.partition(":")[0].partition("-")[2]
        self.head = method if method in heads.METHODS else None
        self._window = max(LEAST_WINDOW, args.context + CONTEXT_SPREAD)
        borrows = name in ("plugin", "spectre") or name.endswith(":remote")
        self._traces_head = bool(self.head) and name.startswith("plugin")
        self._trace = Edits().trace if args.edits else load_trace()
        self._emulated = EmulatedDrafter() if borrows else None
        self.checks_answers = not (self.head and name.startswith("vllm"))
        command = self._spectre() if name.startswith("spectre") else self._vllm()
        self.controls = Controls(Path(tempfile.mkdtemp(dir=home)))
        rig = {"edits": args.edits, "head_acceptance": args.head_acceptance}
        rig = {heads.RIG_VARIABLE: json.dumps(rig | {"traced_head": self._traces_head})}
        environment = LOOPBACK | PATIENT | rig | self.controls.environment
        self.server = Process(args.target, command, environment)

    def _kv_bytes(self) -> int:
        args = self._args
        if args.cache_gib:
            return int(args.cache_gib * 2**30)
        shapes = [args.target, args.drafter] if self._own_drafter else [args.target]
        layers = [each for shape in shapes for each in dimensions_of(config_of(shape)).heads]
        tokens = (max(*args.batches, 2) + 2) * (args.context + SPARE_KV_TOKENS)
        tokens = max(tokens, self._window + SPARE_KV_TOKENS) * (heads.KV_FACTOR if self.head else 1)
        return int(tokens * sum(4 * each.kv * each.width for each in layers))

    def _spectre(self) -> list[object]:
        settings = {
            "model": self._args.target,
            "dtype": "bfloat16",  # which a CPU would not always choose
            "max_model_len": self._window,
            "max_num_seqs": MOST_REQUESTS,
            "enable_prefix_caching": False,
            "kv_cache_memory_bytes": self._kv_bytes(),
            "log_level": "warning",
            "trees": not self.name.endswith(":chains"),
        }
        if self._emulated:
            settings["drafter"] = [self._emulated.address]
        if self._own_drafter:
            settings["draft_model"] = self._args.drafter
        command = [sys.executable, "-m", synthetic_server.__name__, json.dumps(settings)]
        if self.head:
            command += ["--head", self.head, "--head-acceptance", self._args.head_acceptance or 0]
        return command + ["--edits"] * self._args.edits

    def _vllm(self) -> list[object]:
        command = [sys.executable, "-m", "spectre", "serve", self._folder("target")]
        command += ["--engine", "vllm"]
        if self._emulated:
            command += ["--drafter", self._emulated.address]
        elif self._traces_head:  # nothing listens there
            command += ["--drafter", f"tcp://127.0.0.1:{free_port()}"]
        command += ["--", "--load-format", "synthetic", "--disable-uvicorn-access-log"]
        command += ["--worker-extension-cls", "benchmarks.rigs.synthetic_vllm.Extension"]
        command += ["--max-model-len", self._window, "--max-num-seqs", MOST_REQUESTS]
        command += ["--no-enable-prefix-caching", "--kv-cache-memory-bytes", self._kv_bytes()]
        # vLLM will not start unless this share is free, even though it is told its KV memory.
        command += ["--gpu-memory-utilization", 0.01]
        kind, _, depth = self.name.partition(":")
        if kind == "vllm-fp8":
            command += ["--quantization", "fp8"]
        if kind == "vllm-draft":
            config = {"method": "draft_model", "model": str(self._folder("drafter"))}
            config |= {"num_speculative_tokens": int(depth)}
            command += ["--speculative-config", json.dumps(config)]
        if self.head:
            target, folder = (
                synthetic(self._args.target, self._trace).config,
                self._home / self.head,
            )
            trace = heads.head_trace(self._trace, self._args.head_acceptance)
            depth = None if self._traces_head else int(depth)
            config = heads.speculative_config(self.head, depth, target, trace, folder)
            command += ["--speculative-config", json.dumps(config)]
        return command + shlex.split(self._args.vllm_flags)

    def _folder(self, role: str) -> Path:
        """All of a checkpoint but its weights."""
        kind = f"with-head-{self._traces_head}" if self.head else role
        folder = self._home / kind / getattr(self._args, role)
        if folder.exists():
            return folder
        if self.head:
            heads.save_target(folder, self._trace, any_token=not self._traces_head)
        else:
            checkpoint = synthetic(folder.name, self._trace)
            checkpoint.config.save_pretrained(folder)
            checkpoint.tokenizer.save_pretrained(folder)
        return folder

    def readings(self) -> Readings:
        prefix = "vllm" if self.name.startswith("vllm") else "spectre"
        has_rounds = self.name.startswith("spectre")
        in_round = self._own_drafter or bool(self.head)
        return Readings(self.server, prefix, has_rounds=has_rounds, own_drafter=in_round)

    def rest(self) -> None:
        if self._emulated:
            wait_until(lambda: not self.server.metric("drafter_up"), "its drafter is missed")

    def conditions(self) -> Generator[Condition]:
        """Sets up each in turn."""
        if not self._emulated:
            yield Condition(self.name, drafted=self._own_drafter or bool(self.head))
            return
        if self._args.only != "emulated" and not self.head:
            self.rest()
            yield Condition(f"{self.name}, at rest", drafted=False)
        if self._args.only == "rest":
            return
        measured = load_profile("qwen3-32b-h200").drafter
        times = msgspec.structs.replace(measured, host=DRIVER_SECONDS, host_per_row=0.0)
        with self._emulated.lending(times, load_trace(), 0):
            self.server.connected()
            yield Condition(f"{self.name}, emulated drafter", drafted=True, gpus=2)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._args.logs:
            (self._args.logs / f"{self.name}.log".replace(":", "-")).write_text(self.server.log)
        processes = self.server.processes() if self.server.process.poll() is None else []
        self.server.close()
        psutil.wait_procs(processes, FREEING_SECONDS)
        if self._emulated:
            self._emulated.close()
