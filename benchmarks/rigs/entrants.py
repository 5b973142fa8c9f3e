"""The servers of `benchmarks.gpu.race`, and the commands that start them."""

import argparse
import json
import math
import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import psutil

from benchmarks.rigs import heads, synthetic_server
from benchmarks.rigs.controls import Controls
from benchmarks.rigs.edits import Edits
from benchmarks.rigs.emulated import EmulatedDrafter
from benchmarks.rigs.loads import Load
from benchmarks.rigs.readings import Readings
from benchmarks.rigs.servers import Process, wait_until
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
WHOLE_CARD = 0.9  # the share of the GPU for a server that sizes its own KV cache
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
WITHOUT_A_DEPTH += "vllm-fp8kv", "spectre-fp8kv", "vllm-invariant", "plugin-invariant"
BITS_OFF = "-bits-off"
WITH_A_HEAD = tuple(f"{own}-{method}" for own in ("spectre", "plugin") for method in heads.METHODS)


def is_known(name: str) -> bool:
    kind, _, depth = name.partition(":")
    has_depth = kind in WITH_A_DEPTH and depth.isdigit() and int(depth) > 0
    if name.startswith("spectre"):
        name = name.removesuffix(BITS_OFF)
    return has_depth or name in (*WITHOUT_A_DEPTH, *WITH_A_HEAD)


class Entrant:
    """One server of the race, with its emulated drafter if it borrows one.

    It loads no weights until its `controls` let it.
    """

    def __init__(self, name: str, args: argparse.Namespace, home: Path) -> None:
        self.name, self._args, self._home = name, args, home
        self._own_drafter, self._closed = "draft" in name, False
        kind, _, depth = name.removesuffix(BITS_OFF).partition(":")
        self._depth, method = int(depth or 0), kind.partition("-")[2]
        self.head = method if method in heads.METHODS else None
        self._kv_dtype = "fp8" if method == "fp8kv" else "auto"
        self.loads = {key: load for key, load in args.loads.items() if load.is_for(name)}
        loads = self.loads.values()
        self._window = max(LEAST_WINDOW, *(load.context + CONTEXT_SPREAD for load in loads))
        self._traces_head = bool(self.head) and name.startswith("plugin")
        self._has_edits = any(load.edits for load in loads)
        self._caches = any(load.caches for load in loads)
        self.ring = Edits().trace if self._has_edits else load_trace()
        borrows = not (name.startswith("vllm") or self._own_drafter)
        self._emulated = EmulatedDrafter(caches=self._caches) if borrows else None
        self.checks_answers = not (self.head and name.startswith("vllm"))
        command = self._spectre() if name.startswith("spectre") else self._vllm()
        self.controls = Controls(Path(tempfile.mkdtemp(dir=home)))
        rig = {"edits": self._has_edits, "traced_head": self._traces_head}
        environment = LOOPBACK | PATIENT | {heads.RIG_VARIABLE: json.dumps(rig)}
        environment |= {"VLLM_BATCH_INVARIANT": "1"} if method == "invariant" else {}
        self.server = Process(args.target, command, environment | self.controls.environment)

    def _kv_bytes(self) -> int:
        args = self._args
        if args.cache_gib:
            return int(args.cache_gib * 2**30)
        shapes = [args.target, args.drafter] if self._own_drafter else [args.target]
        layers = [each for shape in shapes for each in dimensions_of(config_of(shape)).heads]
        loads = self.loads.values()
        crowds = ((max(load.batches) + 2, load.context + SPARE_KV_TOKENS) for load in loads)
        tokens = max(self._window + SPARE_KV_TOKENS, *(size * each for size, each in crowds))
        tokens *= heads.KV_FACTOR if self.head else 1
        value_bytes = 2 if self._kv_dtype == "auto" else 1
        return int(tokens * sum(2 * each.kv * each.width for each in layers) * value_bytes)

    def _spectre(self) -> list[object]:
        settings = {
            "model": self._args.target,
            "dtype": "bfloat16",  # which a CPU would not always choose
            "max_model_len": self._window,
            "max_num_seqs": MOST_REQUESTS,
            "enable_prefix_caching": self._caches,
            "kv_cache_dtype": self._kv_dtype,
            "same_bits": "off" if self.name.endswith(BITS_OFF) else "auto",
            "log_level": "warning",
        }
        if self._args.cache_gib == math.inf:
            settings |= {"gpu_memory_utilization": WHOLE_CARD, "log_level": "info"}
        else:
            settings["kv_cache_memory_bytes"] = self._kv_bytes()
        if self._emulated:
            settings["drafter"] = [self._emulated.address]
        if self._own_drafter:
            settings["draft_model"] = self._args.drafter
        command = [sys.executable, "-m", synthetic_server.__name__, json.dumps(settings)]
        return command + ["--head", self.head] * bool(self.head) + ["--edits"] * self._has_edits

    def _vllm(self) -> list[object]:
        command = [sys.executable, "-m", "spectre", "serve", self._folder("target")]
        command += ["--engine", "vllm"]
        if self._emulated:
            command += ["--drafter", self._emulated.address]
        command += ["--", "--load-format", "synthetic", "--disable-uvicorn-access-log"]
        command += ["--worker-extension-cls", "benchmarks.rigs.synthetic_vllm.Extension"]
        command += ["--max-model-len", self._window, "--max-num-seqs", MOST_REQUESTS]
        command += ["--no-enable-prefix-caching"] * (not self._caches)
        command += ["--kv-cache-dtype", self._kv_dtype]
        if self._args.cache_gib == math.inf:
            command += ["--gpu-memory-utilization", WHOLE_CARD]
        else:
            command += ["--kv-cache-memory-bytes", self._kv_bytes()]
            # vLLM will not start unless this share is free, even though it is told its KV memory.
            command += ["--gpu-memory-utilization", 0.01]
        if self.name == "vllm-fp8":
            command += ["--quantization", "fp8"]
        if self._own_drafter:
            config = {"method": "draft_model", "model": str(self._folder("drafter"))}
            config |= {"num_speculative_tokens": self._depth}
            command += ["--speculative-config", json.dumps(config)]
        if self.head:
            target, folder = synthetic(self._args.target, self.ring).config, self._home / self.head
            config = heads.speculative_config(self.head, self._depth, target, self.ring, folder)
            command += ["--speculative-config", json.dumps(config)]
        return command + shlex.split(self._args.vllm_flags)

    def _folder(self, role: str) -> Path:
        """All of a checkpoint but its weights."""
        kind = f"with-head-{self._traces_head}" if self.head else role
        folder = self._home / str(len(self.ring)) / kind / getattr(self._args, role)
        if folder.exists():
            return folder
        if self.head:
            heads.save_target(folder, self.ring, any_token=not self._traces_head)
        else:
            checkpoint = synthetic(folder.name, self.ring)
            checkpoint.config.save_pretrained(folder)
            checkpoint.tokenizer.save_pretrained(folder)
        return folder

    def readings(self) -> Readings:
        prefix = "vllm" if self.name.startswith("vllm") else "spectre"
        has_rounds = self.name.startswith("spectre")
        in_round = self._own_drafter or bool(self.head)
        return Readings(self.server, prefix, has_rounds=has_rounds, own_drafter=in_round)

    def is_drafted(self, load: Load) -> bool:
        return bool(self._own_drafter or self.head) or self.gpus(load) > 1

    def gpus(self, load: Load) -> int:
        return 2 if self._emulated and load.drafter else 1

    @contextmanager
    def under(self, load: Load) -> Iterator[None]:
        if self.head and self.checks_answers:
            self.controls.order("head_acceptance", load.head_acceptance)
        if self.head and self.name.startswith("spectre"):
            self.controls.order("trees", load.trees)
        if not (self._emulated and load.drafter):
            if self._emulated:
                wait_until(lambda: not self.server.remote_drafters_up(), "its drafter is missed")
            yield
            return
        measured = load_profile("qwen3-32b-h200").drafter
        times = msgspec.structs.replace(measured, host=DRIVER_SECONDS, host_per_row=0.0)
        with self._emulated.lending(times, self.ring):
            wait_until(self.server.remote_drafters_up, "its drafter is in use")
            yield

    def accept_as_at(self, places: np.ndarray, load: Load) -> None:
        """Stock vLLM's head gets the acceptance rates that ours has at these places of the ring."""
        if not self.checks_answers:
            ranks = heads.head_trace(self.ring, load.head_acceptance).rank[places]
            self.controls.order("acceptance_rates", heads.acceptance_rates(ranks, self._depth))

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
