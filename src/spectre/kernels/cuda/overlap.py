"""Lets a kernel start while the one before it runs, on Hopper and later.

Before `take_over`, a kernel may read only what no layer writes: weights, page tables and the
step's description. That hides its launch and those loads, which is most of a small model's step.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def hand_over(RELAY: tl.constexpr) -> None:
    """The next kernel may start once every program of this one has come here."""
    if RELAY:
        gdc_launch_dependents()


@triton.jit
def take_over(RELAY: tl.constexpr) -> None:
    if RELAY:
        gdc_launch_dependents()
        gdc_wait()
