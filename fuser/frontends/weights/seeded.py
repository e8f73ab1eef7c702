"""Seeded random weights, scaled so that activations stay finite."""

import math
import zlib

import torch
from torch import Tensor

from fuser.ir.graph import Graph
from fuser.ir.nodes import Concat, Contract, Map, Node, View, Weight


def seeded_weight(weight: Weight, graph: Graph) -> Tensor:
    if not weight.dtype.is_floating_point:
        # Integers may be indices, and zero is always in range.
        return torch.zeros(weight.shape, dtype=weight.dtype)
    generator = torch.Generator().manual_seed(zlib.crc32(weight.name.encode(errors="replace")))
    values = torch.empty(weight.shape)
    if depth := _contracted_depth(weight, graph):
        # The variance is 1 / depth, so a product is about as large as its other operand.
        bound = math.sqrt(3 / depth)
        values.uniform_(-bound, bound, generator=generator)
    else:
        # A gain, a bias or a variance: positive, and too small to compound.
        values.uniform_(0.25, 0.75, generator=generator)
    return values.to(weight.dtype)


def _contracted_depth(weight: Weight, graph: Graph) -> int:
    """The most terms that a contraction sums over the weight, or 0 if none reads it."""
    depth = 0
    pending: list[Node] = [weight]
    seen = set(pending)
    while pending:
        for user in graph.users(pending.pop()):
            if isinstance(user, Contract):
                depth = max(depth, math.prod(user.depth))
            elif user not in seen and _keeps_values(user):
                seen.add(user)
                pending.append(user)
    return depth


def _keeps_values(node: Node) -> bool:
    return isinstance(node, View | Concat) or (isinstance(node, Map) and node.op == "cast")
