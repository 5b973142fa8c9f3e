"""Small copies to the device that do not wait for its stream."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(
    values: Sequence[object] | NDArray[Any],
    device: torch.device,
    dtype: torch.dtype = torch.long,
) -> Tensor:
    host = torch.as_tensor(values, dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def download(tensor: Tensor) -> NDArray[Any]:
    """A copy that is filled once the stream gets this far."""
    return tensor.to("cpu", non_blocking=True, copy=True).numpy()
