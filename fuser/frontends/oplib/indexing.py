"""Index tensors: negative positions and range checks."""

from collections.abc import Sequence

import torch

from fuser.ir import ops
from fuser.ir.index import axes
from fuser.ir.nodes import Iota, Node

MASK_TYPES = (torch.bool, torch.uint8)


def from_either_end(positions: Node, length: int) -> Node:
    """Python's negative positions, counted from the start."""
    if isinstance(positions, Iota) and positions.index.low >= 0:
        return positions
    return ops.where(ops.apply("lt", positions, 0), ops.add(positions, length), positions)


def first_indexed_axis(indexed: Sequence[int]) -> int:
    """Where the axes of the index tensors go: in place if they are adjacent, and else in front."""
    return indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0


def checked(positions: Node, length: int) -> Node:
    """`positions` as int64, by way of a gather, so that one out of range is an error."""
    return ops.take(ops.iota((length,), 0), 0, positions)


def gather_nd(x: Node, coordinates: Sequence[Node], batch_dims: int) -> Node:
    """The slices of `x` at `coordinates`, which index the axes after its first `batch_dims`."""
    picked = coordinates[0].shape
    shape = (*picked, *x.shape[batch_dims + len(coordinates) :])
    spread = [ops.broadcast(each, shape, range(len(picked))) for each in coordinates]
    return ops.gather(x, shape, [*axes(shape)[:batch_dims], *spread, *axes(shape)[len(picked) :]])
