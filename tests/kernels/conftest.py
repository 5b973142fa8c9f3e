import pytest
import torch

from spectre.kernels.weights import FP8


@pytest.fixture
def _exact_fp8_in_the_interpreter(monkeypatch):
    """Its own rounding loses the carry into the exponent, which halves some values."""
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def exact(values, old, new, rounding):
        if not new.is_fp8():
            return convert(values, old, new, rounding)
        return torch.tensor(values).to(FP8).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", exact)
