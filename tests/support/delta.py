"""A delta net's outputs over a few steps, for comparing its kernels with plain torch."""

import numpy as np
import torch

from spectre.engine.sequence import Row, Sequence
from spectre.kernels.layout import Shape, States, Tables
from spectre.kernels.weights import DeltaNet
from spectre.protocol.messages import Sampling
from tests.support.steps import DEVICE, Tree, batch_of, random_tensor


def random_net(heads):
    rates = random_tensor(heads.values).sub(4).exp(), random_tensor(heads.values)
    convolution, norm = random_tensor(4, heads.convolved), random_tensor(heads.value_width)
    return DeltaNet(heads, convolution, *rates, norm, 1)


def delta_steps(branches):
    """A prompt in chunks, a verification that is rolled back, and a session's branches."""
    long = 700 if DEVICE.type == "cuda" else 20
    own, session = (Sequence([], Sampling(), 0, b"", lane) for lane in (2, 0))
    session.settled = 12
    visible = [13, 15, 17]
    steps = [
        [(own, 0, 2, None), (session, 0, 17, None)],
        [(session, 17, 3, Tree(visible, 0)), (own, 2, long, None)],
        [(own, 2 + long, 19, None), (session, 20, 3, Tree(visible, 1))],
        [(own, 20 + long, 1, None), (session, 23, 3, Tree(visible, 2))],
        [(own, 21 + long, 1, None), (session, 14, 2, None)],
    ]
    for rows in steps:
        rows = [row for row in rows if branches or row[0] is own]
        # The row of 19 tokens is a verification, of which only the first is settled.
        own.settled = next((start + 1 for _, start, size, _ in rows if size == 19), None)
        yield [Row(*row[:3], 0) for row in rows], [tree for *_, tree in rows]


def delta_outputs(ring, ops, net, inputs, dtype, padding):
    heads = net.heads
    states = States(heads, 2, 3, ring, DEVICE, dtype)
    states.all.fill_(255)  # NaN, which is what was never written
    tables, folded = Tables(3, 1, DEVICE), np.zeros(3, np.int64)
    outputs, width = [], heads.convolved + heads.outputs
    for rows, trees in delta_steps(states.branches):
        tokens = sum(row.size for row in rows)
        shape = Shape(tokens + padding, 8, recurrent=True)
        batch, _ = batch_of(rows, trees, shape, tables, folded=folded)
        own, inputs = inputs[: shape.tokens].to(dtype), inputs[tokens:]
        outputs.append(ops.delta_net(own[:, :width], own[:, width:], net, batch, states)[:tokens])
    return torch.cat(outputs)
