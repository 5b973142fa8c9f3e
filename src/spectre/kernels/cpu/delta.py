"""Calls the gated delta net in `c/delta.c`."""

import ctypes
from ctypes import c_float, c_long, c_void_p

import torch
from torch import Tensor

from spectre.kernels.layout import Batch, States
from spectre.kernels.weights import DeltaNet


class _Call(ctypes.Structure):
    """`Call` in delta.c."""

    _fields_ = (("arrays", c_void_p * 27), ("sizes", c_long * 11), ("epsilon", c_float))


def delta_net(
    kernels: ctypes.CDLL,
    inputs: Tensor,
    rates: Tensor,
    net: DeltaNet,
    batch: Batch,
    states: States,
    epsilon: float,
    threads: int,
) -> Tensor:
    assert batch.rows is not None
    heads, tokens, rows = net.heads, len(inputs), batch.rows
    keys = heads.keys * heads.key_width
    results = [
        inputs.new_empty(tokens, width) for width in (heads.outputs, 2 * keys, heads.outputs)
    ]
    results += (torch.empty(tokens, width) for width in (heads.outputs, heads.values))
    arrays = (
        *(batch.lane, batch.slot, batch.position, batch.visible, batch.stride),
        *(rows.row, rows.first, rows.size, rows.folded, rows.fold_to),
        batch.ancestors if batch.shape.trees else None,
        *(part[net.state] for part in (states.matrix, *states.rings)),
        *(net.convolution, net.decay_rate, net.decay_bias, net.norm, inputs, rates, *results),
    )
    sizes = (
        *(tokens, len(batch.spans), inputs.stride(0), rates.stride(0)),
        *(states.lane_bytes, states.recent),
        *(heads.keys, heads.values, heads.key_width, heads.value_width, heads.taps),
    )
    addresses = tuple(None if array is None else array.data_ptr() for array in arrays)
    kernels.delta_net(ctypes.byref(_Call(addresses, sizes, epsilon)), threads)
    return results[0]
