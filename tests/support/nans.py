"""A NaN must reach the logits, where the sampler reports it, and not turn into a number."""

import torch

from spectre.kernels import Memory
from spectre.kernels.layout import PAGE, Cache
from spectre.kernels.weights import Attention
from tests.support.steps import WINDOW, make_step, random_tensor


def check_nan_key_is_not_hidden(ops, size, spans, dtype):
    """With a NaN in the first row's first key, that row's outputs are NaN, and no other's are."""
    batch, tables, pages, _ = make_step(spans, ops)
    [heads] = size.heads
    cache = random_tensor(pages * PAGE, 2, heads.kv, heads.width, dtype=dtype)
    cache[tables.pages[0][0, 0] * PAGE, 0, :, 0] = torch.nan
    rotary = random_tensor(WINDOW, 2, heads.width // 2)
    qkv = random_tensor(batch.shape.tokens, heads.inputs, dtype=dtype)
    out = ops.attention(batch, Memory(tables, [Cache(cache)], [rotary]))(
        qkv, Attention(heads, None, 0, 0)
    )
    assert out[batch.lane == 0].isnan().all()
    assert out[batch.lane != 0].isfinite().all()
