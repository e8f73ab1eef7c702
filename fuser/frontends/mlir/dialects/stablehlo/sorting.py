"""Sorting, by counting the elements that come before each. The work is quadratic in the length."""

from collections.abc import Callable, Sequence

import torch

from fuser.frontends.mlir.dialects.stablehlo.bits import total_order
from fuser.frontends.mlir.dialects.stablehlo.common import (
    ScalarBody,
    hlo,
    one_axis,
    require,
    require_one_shape,
)
from fuser.frontends.mlir.interpreter import Site
from fuser.frontends.mlir.records import Region
from fuser.frontends.mlir.registry import lowers
from fuser.ir import ops
from fuser.ir.nodes import Node
from fuser.ir.scalar import FLOATS


def _order(keys: Sequence[Node], precedes: Callable[..., Node], count: int) -> Node:
    """The positions, along the last axis, of the first `count` elements of a stable sort."""
    own, other = ([ops.unsqueeze(key, axis) for key in keys] for axis in (-1, -2))

    def before(first: list[Node], second: list[Node]) -> Node:
        return precedes(*(key for pair in zip(first, second, strict=True) for key in pair))

    square = (keys[0].shape[-1],) * 2
    earlier = ops.apply("lt", ops.iota(square, 1, torch.int32), ops.iota(square, 0, torch.int32))
    ahead = ops.where(earlier, ops.apply("not", before(own, other)), before(other, own))
    rank = ops.unsqueeze(ops.reduce("sum", ops.cast(ahead, torch.int32), [-1]), -2)
    lands = ops.apply("eq", rank, ops.iota((count, 1), 0, torch.int32))
    return ops.reduce("max", ops.where(lands, ops.iota(lands.shape, -1, torch.int32), 0), [-1])


def sorted_by(
    site: Site, comparator: Region, inputs: Sequence[Node], dimension: int, count: int | None = None
) -> tuple[Node, ...]:
    """The first `count` elements, or all, of each input along `dimension`."""
    require_one_shape(*inputs)
    axis = one_axis(dimension + inputs[0].rank * (dimension < 0), inputs[0].rank)
    rows, body = [ops.transpose(x, axis) for x in inputs], ScalarBody(site, comparator)
    count = rows[0].shape[-1] if count is None else count
    require(0 <= count <= rows[0].shape[-1], f"there are not {count} elements to take")
    order = _order(rows, lambda *keys: body(*keys)[0], count)
    return tuple(ops.transpose(ops.take_along(row, -1, order, clamp=True), axis) for row in rows)


@hlo("sort", ignored=["is_stable"])
def sort(site: Site, *inputs: Node, dimension: int = -1) -> tuple[Node, ...]:
    return sorted_by(site, site.op.regions[0], inputs, dimension)


@lowers("chlo.top_k", "mhlo.topk")
def top_k(site: Site, x: Node, *, k: int, largest: bool = True) -> tuple[Node, Node]:
    require(0 <= k <= x.shape[-1], f"there are not {k} elements to take")
    key = total_order(x) if x.dtype in FLOATS else x
    order = _order([key], lambda a, b: ops.apply("gt" if largest else "lt", a, b), k)
    return ops.take_along(x, -1, order, clamp=True), order
