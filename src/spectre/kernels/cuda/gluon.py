"""Says where the kernels in Gluon, Triton's lower-level language, can run.

Gluon is experimental, and changes between releases. An unknown one might fail even on import, so
those kernels are imported where they are used. Without them, Spectre is only slower.
"""

import torch
import triton

from spectre.kernels.devices import has_warp_groups

KNOWN_RELEASES = "3.6.", "3.7.", "3.8.", "3.9."


def has_gluon(device: torch.device) -> bool:
    return has_warp_groups(device) and triton.__version__.startswith(KNOWN_RELEASES)
