"""How a request's candidates grow into a tree. `kernels/cuda/programs/trees.py` is the GPU's.

The likeliest node is always added next. So a node comes after its parent, and the first few nodes
are the best tree of that size.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spectre.speculation.arrays import NO_STATE, Floats, Ints


class Choices(NamedTuple):
    """One request's part of a `Lattice`."""

    origin: int
    tokens: list[list[int]]
    chances: list[list[float]]
    leads_to: list[list[int]]

    @classmethod
    def of_chain(cls, origin: int, tokens: list[int], chances: list[float]) -> "Choices":
        following = [[place + 1] for place in range(len(tokens))]
        return cls(origin, [[token] for token in tokens], [[each] for each in chances], following)


class Node(NamedTuple):
    token: int
    chance: float  # that it and all its ancestors are accepted
    ancestors: int  # a bit for each node on its path, and for itself
    origin: int


def grow(sources: Sequence[Choices], size: int, depth: int, vocab_size: int) -> list[Node]:
    """At most `size` nodes. A token that several sources offer has the highest of their chances."""
    nodes: list[Node] = []
    frontier: list[tuple[float, int, int, Node, dict[int, int]]] = []
    parent, states = Node(0, 1.0, 0, 0), dict.fromkeys(range(len(sources)), 0)
    while len(nodes) < size:
        if parent.ancestors.bit_count() < depth:
            children = _children(sources, parent, states, vocab_size)
            for rank, (child, onward) in enumerate(children):
                heapq.heappush(frontier, (-child.chance, len(nodes), rank, child, onward))
        if not frontier:
            break
        *_, child, states = heapq.heappop(frontier)
        nodes.append(parent := child._replace(ancestors=child.ancestors | 1 << len(nodes)))
    return nodes


def _children(
    sources: Sequence[Choices], parent: Node, states: dict[int, int], vocab_size: int
) -> list[tuple[Node, dict[int, int]]]:
    """Each comes with the state that it leads to in each source that has it."""
    children: dict[int, tuple[Node, dict[int, int]]] = {}
    for index, state in states.items():
        origin, tokens, chances, leads_to = sources[index]
        if state == NO_STATE or state >= len(tokens):
            continue
        for token, chance, to in zip(tokens[state], chances[state], leads_to[state], strict=True):
            if chance > 0 and 0 <= token < vocab_size:
                new = Node(token, parent.chance * chance, parent.ancestors, origin)
                old, onward = children.get(token, (new, {}))
                onward[index] = max(to, onward.get(index, NO_STATE))
                children[token] = new if new.chance > old.chance else old, onward
    return list(children.values())


def as_arrays(trees: list[list[Node]]) -> tuple[Ints, Floats, Ints]:
    """The nodes' tokens, chances and ancestors, as [request, node]."""
    shape = len(trees), max(1, *map(len, trees))
    tokens, ancestors = np.zeros((2, *shape), np.int64)
    chances = np.zeros(shape)
    for row, nodes in enumerate(trees):
        if nodes:
            own = row, slice(len(nodes))
            tokens[own], chances[own], ancestors[own], _ = zip(*nodes, strict=True)
    return tokens, chances, ancestors


def accepted_path(tokens: list[int], ancestors: list[int], samples: list[int]) -> list[int]:
    """The nodes that agree with the target, which sampled after the root and after each node."""
    path, bits = [-1], 0
    for node, token in enumerate(tokens):
        if ancestors[node] == bits | 1 << node and token == samples[path[-1] + 1]:
            path.append(node)
            bits = ancestors[node]
    return path[1:]
