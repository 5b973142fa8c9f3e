"""Compiles the kernels for each supported GPU, with no GPU: `python -m tests.support.compiling`.

The real operations choose the block sizes. Each launch is compiled in place of being run, and
printed as a line of JSON. This needs a process of its own, because in the tests' process Triton is
an interpreter. Every variant would take minutes, so it takes those nearest to the limit on shared
memory. After changing a block size, pass `--all` to see whether they are still the nearest.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from spectre.engine.device.cuda_rounds import CudaRounds
from spectre.engine.device.states import TARGET_RING
from spectre.engine.step import Decodes, Spans
from spectre.kernels import Memory, devices
from spectre.kernels.cuda.ops import TritonOps
from spectre.kernels.layout import (
    BRANCHING_RING,
    PAGE,
    Cache,
    HeadStates,
    Shape,
    StateRows,
    States,
    Tables,
)
from spectre.kernels.weights import (
    FP8,
    SCALE_BLOCK,
    Attention,
    DeltaHeads,
    DeltaNet,
    Experts,
    Fp8Linear,
    Linear,
    Mlp,
)
from spectre.speculation.arrays import Awaited, Branches, Offer, Proposal
from tests.support.steps import DEVICE, WINDOW, heads_of, make_step, size_of

DTYPE = torch.bfloat16
# Those of Qwen3, Qwen3.5 and Gemma 4's global layers.
HEADS = heads_of(32, 4, 128), heads_of(16, 2, 256, rotated=64, gated=True), heads_of(8, 1, 512)
STORAGES = "16 bits", "rows", "blocks"
VERIFICATION, PREFILL = [(100, 8, None)] * 2, [(0, 256, None)]


class Driver:
    """All that Triton asks of a GPU in order to compile for it."""

    def __init__(self, major, minor):
        self.get_current_target = lambda: GPUTarget("cuda", 10 * major + minor, 32)
        self.get_current_device = lambda: (major, minor)  # Triton keeps kernels by device
        self.get_current_stream = lambda device: 0


def empty(*shape, dtype=DTYPE):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def floats(*shape):
    return empty(*shape, dtype=torch.float32)


def linear_of(rows, inputs, storage):
    if storage == "16 bits":
        return Linear(empty(rows, inputs))
    blocked = storage == "blocks"
    scales = floats(rows // SCALE_BLOCK, inputs // SCALE_BLOCK) if blocked else floats(rows, 1)
    return Fp8Linear(empty(rows, inputs, dtype=FP8), scales=scales, blocked=blocked)


def storages(ops, wanted):
    return wanted if ops.has_fp8 else ["16 bits"]


def attend(heads, spans, dtype=DTYPE, trees=False, kv_dtype=None, same_bits=False):
    ops = TritonOps(size_of(heads), DEVICE, dtype, fp8_kv=kv_dtype is FP8, same_bits=same_bits)
    batch, tables, pages, _ = make_step(spans, ops)
    cache = empty(pages * PAGE, 2, heads.kv, heads.width, dtype=kv_dtype or dtype)
    memory = Memory(tables, [Cache(cache)], [floats(WINDOW, 2, heads.rotated // 2)])
    layer = Attention(heads, floats(heads.queries + heads.kv, heads.width), 0, 0)
    batch = batch._replace(shape=batch.shape._replace(trees=trees))
    ops.attention(batch, memory)(empty(batch.shape.tokens, heads.inputs, dtype=dtype), layer)


def multiply(hidden, tokens, wanted=STORAGES, same_bits=False):
    ops = TritonOps(size_of(hidden=hidden), DEVICE, DTYPE, same_bits=same_bits)
    for storage in storages(ops, wanted):
        mlp = Mlp(linear_of(2 * hidden, hidden, storage), linear_of(hidden, hidden, storage))
        ops.add_mlp(empty(tokens, hidden), floats(hidden), mlp)


def route(tokens, wanted=STORAGES, hidden=1024, count=16):
    ops = TritonOps(size_of(hidden=hidden), DEVICE, DTYPE)
    x, real = empty(tokens, hidden), empty(tokens, dtype=torch.bool)
    for storage in storages(ops, wanted):
        gate_up, down = (linear_of(n * count * hidden, hidden, storage) for n in (2, 1))
        ops.add_experts(x, x, empty(tokens, count), Experts(count, 2, True, gate_up, down), real)


def scan_and_sample(width=128, vocab=151_936, trees=False, same_bits=False):
    ops = TritonOps(size_of(), DEVICE, DTYPE, same_bits=same_bits)
    heads = DeltaHeads(16, 48, width, width, 4)
    batch, tables, _, picks = make_step(VERIFICATION, ops)
    tokens = batch.shape.tokens
    ops.sample(empty(tokens, vocab), picks, batch, tables)
    batch = batch._replace(rows=StateRows(*[batch.lane] * len(StateRows._fields)))
    gates = floats(heads.values)
    net = DeltaNet(heads, floats(4, heads.convolved), gates, gates, floats(heads.value_width), 0)
    inputs, rates = empty(tokens, heads.convolved + heads.outputs), empty(tokens, 2 * heads.values)
    batch = batch._replace(shape=batch.shape._replace(trees=trees))
    ring = TARGET_RING if trees else BRANCHING_RING
    ops.delta_net(inputs, rates, net, batch, States(heads, 1, 2, ring, DEVICE, DTYPE))


def run_a_round():
    head = HeadStates((), None, empty(2, 8), empty(2, 8))
    memory = Memory(Tables(1, WINDOW, DEVICE), [Cache(empty(PAGE, 8))], [], None, head)
    rounds, one = CudaRounds(memory, 512), np.ones(1, np.int64)
    branches = Branches(one[None], one[None, None], np.ones((1, 1, 1)))
    offer = Offer(0 * one, one, branches, 1, None, awaited=Awaited(None, 0))
    inputs, samples = empty(64, dtype=torch.int64), empty(9, 2, dtype=torch.int32)
    batch = SimpleNamespace(shape=Shape(2, 8))
    for tree_depth in (0, 1):
        proposal = Proposal([offer], one, one, np.zeros(2), tree_depth)
        chosen = rounds.select(Decodes(0 * one, one, proposal))
        rounds.lay_out(chosen, SimpleNamespace(described=inputs, picks=inputs, batch=batch))
        rounds.commit(chosen, samples)
    rounds.fork(Spans(0 * one, one, one, one, one), 0, samples)
    rounds.rebase(inputs, 2)


def nearest_variants():
    """Every kernel. Attention and the GEMMs are in their variants with the most shared memory."""
    attend(HEADS[0], VERIFICATION, trees=True, same_bits=True)
    if devices.is_hopper(DEVICE):
        attend(HEADS[1], PREFILL)
        attend(HEADS[1], VERIFICATION, same_bits=True)
        multiply(4096, 32, ["16 bits"])
        multiply(1024, 16, ["16 bits", "blocks"])
        multiply(4096, 16, ["blocks"])
    else:
        attend(HEADS[0], VERIFICATION)
        attend(HEADS[0], PREFILL, same_bits=True)
        multiply(2048, 16, ["16 bits"], same_bits=True)
    multiply(2048, 128, ["16 bits", "blocks"])  # only some GPUs leave these blocks to the library
    route(64, ["16 bits"])
    # At real sizes these are slow to compile, and need under a third of any GPU's limit.
    scan_and_sample(width=32, vocab=512, same_bits=True)
    run_a_round()


def all_variants():
    for heads in HEADS:
        for same_bits in False, True:
            attend(heads, VERIFICATION, same_bits=same_bits)
            attend(heads, VERIFICATION, trees=True, same_bits=same_bits)
            attend(heads, PREFILL, same_bits=same_bits)
        if devices.has_fp8_casts(torch.device("cuda")):
            for spans in [(100, 1, None)], VERIFICATION, PREFILL:
                attend(heads, spans, kv_dtype=FP8)
    attend(HEADS[0], PREFILL, torch.float32)
    attend(heads_of(32, 32, 96, rotated=0), VERIFICATION)  # transformers' code has rotated these
    attend(heads_of(8, 4, 256, rotated=0, softcap=50.0), VERIFICATION)
    multiply(1024, 16)  # a small model's, which are fused
    for tokens in (8, 64, 128):
        multiply(2048, tokens)
        multiply(4096, tokens, same_bits=True)
    for tokens in (8, 64, 512):
        route(tokens)
    scan_and_sample()
    scan_and_sample(trees=True)
    run_a_round()


def main(variants):
    run = JITFunction.run

    def report(name, shared):
        print(json.dumps([devices.capability(DEVICE), name, shared]), flush=True)

    def compile_only(function, *args, warmup, **options):
        kernel = run(function, *args, warmup=True, **options)
        report(kernel.name, kernel.metadata.shared)

    def library_gemm(x, weight, x_scales, scales, **_):
        report("library GEMM by " + ("rows" if len(scales) == 1 else "blocks"), 0)

    JITFunction.run, torch._scaled_mm = compile_only, library_gemm
    for capability in devices.SUPPORTED_GPUS:
        triton.runtime.driver.set_active(Driver(*capability))
        devices.capability = lambda device, capability=capability: capability
        variants()


if __name__ == "__main__":
    main(all_variants if "--all" in sys.argv else nearest_variants)
