"""Synthetic: how fast a shape decodes through transformers' code, over its own family's speed.

python -m benchmarks.gpu.generic llama-8B
python -m benchmarks.gpu.generic tiny-llama --cache-gib 0.1   # tries the script on a CPU
"""

import argparse
from unittest import mock

from benchmarks.gpu.families import CONTEXT, load, step_ms
from benchmarks.rigs.common import spread
from spectre.models.families import support


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--cache-gib", type=float, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    sizes = None, int(args.cache_gib * 2**30), 2 * CONTEXT
    runners = [load(args.shape, *sizes)[1]]
    with mock.patch.object(support, "has_family", lambda _: False):
        runners.append(load(args.shape, *sizes)[1])
    for runner in runners:
        how = "in graphs" if runner.passes.padded_to else "eagerly"
        print(f"{type(runner.model.network).__name__} runs {how}")
    for batch in args.batches:
        # The first repeat compiles.
        _, *repeats = (
            [step_ms(runner, CONTEXT, batch, 1) for runner in runners]
            for _ in range(1 + args.repeats)
        )
        own, generic = map(spread, zip(*repeats, strict=True))
        ratio = spread(own_ms / generic_ms for own_ms, generic_ms in repeats)
        print(f"batch {batch}: family {own} ms, transformers' code {generic} ms, speed {ratio}")


if __name__ == "__main__":
    main()
