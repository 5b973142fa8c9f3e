"""A quicker stand-in for the function with which transformers' models rotate queries and keys.

Theirs takes ten kernels, which is half of what a layer of their code costs more than a family's.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_NAME = "apply_rotary_pos_emb"

Rotate = Callable[..., tuple[Tensor, Tensor]]


class _InFourKernels:
    """For one forward pass, whose layers mostly share their angles."""

    def __init__(self, theirs: Rotate) -> None:
        self._theirs = theirs
        self._sin = self._signed_sin = torch.empty(0)

    def __call__(self, *arguments: Any, **named: Any) -> tuple[Tensor, Tensor]:
        if named or len(arguments) != 4 or len({(a.dtype, a.shape[-1]) for a in arguments}) > 1:
            return self._theirs(*arguments, **named)
        queries, keys, cos, sin = arguments
        half = sin.shape[-1] // 2
        if sin is not self._sin:
            self._sin, self._signed_sin = sin, torch.cat([-sin[..., :half], sin[..., half:]], -1)
        both = torch.cat([queries, keys], dim=1)
        both = torch.addcmul(both * cos[:, None], both.roll(half, -1), self._signed_sin[:, None])
        return both[:, : queries.shape[1]], both[:, queries.shape[1] :]


class Rope:
    def __init__(self, code: ModuleType | None) -> None:
        """`code` has the model's classes. Its function is replaced only if it is seen to agree."""
        self._code, self._theirs = code, getattr(code, _NAME, None)
        if self._theirs is None:
            return
        generator = torch.Generator().manual_seed(0)
        heads = torch.randn(2, 3, 2, 1, 8, generator=generator)
        arguments = *heads, *torch.randn(2, 3, 1, 8, generator=generator)
        try:
            theirs, ours = self._theirs(*arguments), _InFourKernels(self._theirs)(*arguments)
            agrees = torch.allclose(torch.cat(theirs), torch.cat(ours), atol=1e-5)
        except (TypeError, RuntimeError):  # it takes other arguments, or other shapes
            agrees = False
        if not agrees:
            self._theirs = None

    @contextmanager
    def replaced(self) -> Iterator[None]:
        if self._theirs:
            setattr(self._code, _NAME, _InFourKernels(self._theirs))
        try:
            yield
        finally:
            if self._theirs:
                setattr(self._code, _NAME, self._theirs)
