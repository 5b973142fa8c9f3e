"""Launches the gated delta net."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from spectre.kernels.cuda.programs.delta import convolve, finish, scan
from spectre.kernels.cuda.programs.delta_tokens import scan_by_token
from spectre.kernels.layout import Batch, States
from spectre.kernels.weights import DeltaNet

BLOCK = 1024  # values in a program of `convolve` or `finish`
MOST_PROGRAMS = 2048  # of `scan`: several for each place that a large GPU has for one
COLUMNS = 64  # of a matrix, in a program of `scan`: the fewest that Hopper's best products take
TOKEN_COLUMNS = 16  # in a program of `scan_by_token`, which is one warp
CHUNK_LEVELS = 4  # a chunk has 16 tokens. Longer ones overflow the registers, and are slower


def delta_net(
    inputs: Tensor,
    rates: Tensor,
    net: DeltaNet,
    batch: Batch,
    states: States,
    epsilon: float,
    *,
    overlap: bool,
    same_bits: bool,
) -> Tensor:
    assert batch.rows is not None and not (same_bits and batch.shape.trees)
    heads, rows, tokens = net.heads, batch.rows, len(inputs)
    parts = states.matrix, states.inputs, states.keys, states.changes, states.decays
    matrices, *rings = (part[net.state] for part in parts)
    strides = states.keys.stride(1), states.matrix.stride(1)
    sizes = heads.keys, heads.values, heads.key_width, heads.value_width
    ancestors = batch.ancestors if batch.shape.trees else None
    places = batch.lane, batch.slot, batch.position, batch.visible, batch.stride, ancestors
    by_token = tokens, cdiv(heads.convolved, BLOCK)

    mixed = inputs.new_empty(tokens, heads.convolved)
    gates = inputs.new_empty(tokens, 2, heads.values, dtype=torch.float32)
    convolve[by_token](
        mixed, gates, inputs, rates, rings[0], net.convolution, net.decay_rate, net.decay_bias,
        *places, rows.row, rows.first, inputs.stride(0), rates.stride(0), strides[0],
        states.recent, heads.taps, *sizes, next_power_of_2(heads.values), BLOCK, overlap,
        launch_pdl=overlap,
    )  # fmt: skip

    outputs, changes = (inputs.new_empty(tokens, heads.outputs) for _ in range(2))
    tensors = outputs, changes, mixed, gates, matrices, *rings[1:]
    by_row = rows.first, rows.size, rows.folded, rows.fold_to, rows.total
    form, most_columns = (
        (*strides, states.recent, *sizes),
        min(tokens, len(states.all)) * heads.outputs,
    )
    if same_bits:
        block_v = min(TOKEN_COLUMNS, heads.value_width)
        scan_by_token[(min(most_columns // block_v, MOST_PROGRAMS),)](
            *tensors, batch.lane, batch.slot, batch.stride, *by_row, *form, block_v, overlap,
            num_warps=1, num_stages=1, launch_pdl=overlap,
        )  # fmt: skip
    if states.branches or not same_bits:
        block_v = min(COLUMNS, heads.value_width)
        scan[(min(most_columns // block_v, MOST_PROGRAMS),)](
            *tensors, *places, *by_row, *form, states.branches, not same_bits, CHUNK_LEVELS,
            block_v, overlap, num_stages=1, launch_pdl=overlap,
        )  # fmt: skip

    finish[by_token](
        outputs, changes, mixed, gates, inputs, net.norm, *rings,
        batch.lane, batch.slot, rows.row, rows.first, rows.size,
        epsilon, inputs.stride(0), *strides, states.recent, *sizes, BLOCK, overlap,
        launch_pdl=overlap,
    )  # fmt: skip
    return outputs
