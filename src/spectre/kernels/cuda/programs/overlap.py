"""Lets a kernel start while the one before it runs, on Hopper and later.

CUDA calls this programmatic dependent launch. Before it has waited, a kernel may read only
what no layer writes: weights, page tables and the step's description. Its launch and those loads
are then hidden, and they are most of a small model's step.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def let_next_start(OVERLAP: tl.constexpr) -> None:
    """The next kernel may start once every program of this one has come here."""
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def only_wait(OVERLAP: tl.constexpr) -> None:
    """Waits until all that the previous kernel wrote can be read."""
    if OVERLAP:
        gdc_wait()


@triton.jit
def wait_for_previous(OVERLAP: tl.constexpr) -> None:
    let_next_start(OVERLAP)
    only_wait(OVERLAP)
