"""Synthetic: steps and kernels on one GPU, beside the hardware's and the libraries' limits."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from benchmarks.rigs.common import spread
from benchmarks.rigs.gpu import Synthetic, make_rows, time_rows
from benchmarks.rigs.shapes import SHAPES
from benchmarks.rigs.traces import load_trace
from spectre.engine.commands import Submit
from spectre.engine.device import batch as batches
from spectre.engine.device.runner import Runner
from spectre.engine.step import Spans
from spectre.kernels.layout import pages_for
from spectre.protocol.messages import Sampling

LONG = 8000


def _seconds(work: Callable[[], object], repeats: int = 3) -> list[float]:
    work()
    times = []
    for _ in range(repeats):
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        began.record()
        work()
        ended.record()
        ended.synchronize()
        times.append(began.elapsed_time(ended) / 1000)
    return times


def copy_bandwidth() -> float:
    """Bytes read and written a second."""
    source = torch.empty(1 << 29, dtype=torch.bfloat16, device="cuda").normal_()
    target = torch.empty_like(source)
    return 4 * source.nbytes * 2 / min(_seconds(lambda: [target.copy_(source) for _ in range(4)]))


def _step_ms(
    runner: Runner, batch: int, width: int, steps: int = 1, **options: object
) -> list[float]:
    rows = make_rows(runner, batch, width, 512 - width, **options)
    return [1000 * seconds / steps for seconds, _ in time_rows(runner, rows, steps)]


def _linears(runner: Runner) -> list[torch.Tensor]:
    """Those of a dense Qwen3."""
    layers = runner.model.network.layers
    return [
        each.weight
        for _, attention, _, mlp in layers
        for each in (attention.qkv, attention.out, mlp.gate_up, mlp.down)
    ]


def _attention_rate(runner: Runner, queries: int) -> list[float]:
    """KV bytes read a second, rotation and storing included."""
    model, tables, rows = runner.model, runner.memory.tables, make_rows(runner, 16, queries, LONG)
    time_rows(runner, rows, repeats=0)  # uploads the page tables
    shape = batches.Shape(16 * queries, model.ops.tile(16 * queries, batches.Rows.SHORT))
    described, _ = batches.describe(
        [Spans.of(rows)], shape, tables.padding_lane, model.ops.workers, batches.Room()
    )
    spans = [(row.sequence.lane, row.start, row.size) for row in rows]
    batch = batches.view(torch.from_numpy(described).cuda(), shape, spans)
    attend = model.ops.attention(batch, runner.memory)
    layers = [layer.attention.attention for layer in model.network.layers]
    qkv = torch.randn(shape.tokens, layers[0].heads.inputs, device="cuda", dtype=model.dtype)
    times = _seconds(lambda: [attend(qkv, layer) for layer in layers])
    return [16 * pages_for(LONG) * model.cache_layout().page_bytes / seconds for seconds in times]


def _library_prefill(runner: Runner) -> Callable[[], None]:
    size, weights = runner.model.size.heads[0], _linears(runner)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, device="cuda", dtype=runner.model.dtype)

    inputs = {weight.shape[1]: random(LONG, weight.shape[1]) for weight in weights[:4]}
    q, k, v = (random(1, heads, LONG, size.width) for heads in (size.queries, size.kv, size.kv))

    def prefill() -> None:
        for index, weight in enumerate(weights):
            F.linear(inputs[weight.shape[1]], weight)
            if index % 4 == 0:
                F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    return prefill


def _engine_prefill(synthetic: Synthetic) -> float:
    engine, began = synthetic.engine(private=False), time.perf_counter()
    engine.handle(Submit(0, list(range(LONG)), 1))
    while not engine.idle:
        engine.step()
    return time.perf_counter() - began


def report(synthetic: Synthetic) -> None:
    runner, copy = synthetic.runner, copy_bandwidth()
    print(f"{synthetic.checkpoint.name}; copy bandwidth {copy / 1e12:.2f} TB/s")
    weights = sum(each.nbytes for each in [*_linears(runner), runner.model.head.weight])
    share = weights / statistics.median(_step_ms(runner, 1, 1)) * 1000 / copy
    print(f"batch 1 reads weights at {share:.1%} of it")
    for batch, width in ((1, 1), (32, 1), (128, 1), (1, 4), (32, 4), (128, 4)):
        print(f"batch {batch}, {width} each: {spread(_step_ms(runner, batch, width))} ms")
    sampled = _step_ms(runner, 128, 1, sampling=Sampling(0.6, top_p=0.95))
    wide = _step_ms(runner, 128, 1, sampling=Sampling(2.0, top_p=0.95))
    print(f"batch 128, top-p: {spread(sampled)} ms; at temperature 2: {spread(wide)} ms")
    for queries in (1, 4, 8):
        rates = _attention_rate(runner, queries)
        print(
            f"attention, {queries} queries: {spread(100 * rate / copy for rate in rates)}% of copy"
        )
    library = _library_prefill(runner)
    pairs = [(_engine_prefill(synthetic), _seconds(library, 1)[0]) for _ in range(3)]
    ours, ratios = spread(own for own, _ in pairs), spread(own / other for own, other in pairs)
    print(f"prefill of {LONG}: {ours} s, {ratios} of the libraries' time")
    for batch in (1, 8, 16, 32, 128) if synthetic.draft_runner else ():
        print(
            f"draft step, batch {batch}: {spread(_step_ms(synthetic.draft_runner, batch, 1, 8))} ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=("32B", "8B"), default="32B")
    parser.add_argument("--drafter", choices=SHAPES, default="0.6B")
    args = parser.parse_args()
    report(Synthetic(load_trace(), args.target, args.drafter))


if __name__ == "__main__":
    main()
