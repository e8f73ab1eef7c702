"""The loop nest that a structured op's indexing maps describe."""

from collections.abc import Sequence
from typing import Any

from fuser.errors import FuserError
from fuser.frontends.mlir.affine import AffineMap
from fuser.frontends.mlir.dialects.bodies import varying_shape
from fuser.frontends.mlir.interpreter import Site
from fuser.ir import ops
from fuser.ir.index import ZERO, Index, Point, Shape, as_index, axes, axis_name
from fuser.ir.inverse import invert
from fuser.ir.nodes import Node

# The custom form names the operands again. The others are notes for people and for libraries.
RESTATED = ("ins", "outs", "doc", "library_call")


def split_operands(site: Site, operands: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """`ins` and `outs`."""
    count = site.op.result_count
    if not 0 < count <= len(operands):
        raise FuserError(
            "it needs a tensor in `outs` for each result, and at least one",
            remedy="fuser reads linalg on tensors: export the program before it is bufferized.",
        )
    return list(operands[:-count]), list(operands[-count:])


def projection(rank: int, dimensions: Sequence[int]) -> AffineMap:
    return AffineMap(rank, 0, tuple(((dimension,),) for dimension in dimensions))


class Nest:
    """A loop nest. `points` has where each operand is read or written, over `axes(loops)`."""

    def __init__(self, maps: Sequence[Any], operands: Sequence[Node]) -> None:
        if len(maps) != len(operands):
            raise FuserError(f"it has {len(operands)} operands, but {len(maps)} indexing maps")
        self.operands = operands
        self.loops = _loop_sizes(maps, operands)
        self.points = [tuple(map(as_index, each(*axes(self.loops)))) for each in maps]
        self.empty = 0 in self.loops
        for point, operand in zip(self.points, operands, strict=True):
            spans = zip(point, operand.shape, strict=True)
            if not self.empty and any(i.low < 0 or i.high >= size for i, size in spans):
                raise FuserError(f"a map reaches outside a tensor of shape {list(operand.shape)}")

    def read(self, position: int) -> Node:
        point = self.points[position]
        return ops.view(self.operands[position], varying_shape(point, self.loops), point)

    def reduced(self, position: int) -> list[int]:
        """The loops along which one element of an output is written again and again."""
        kept = varying_shape(self.points[position], self.loops)
        return [loop for loop, size in enumerate(self.loops) if size != kept[loop]]

    def write(self, position: int, value: Node) -> Node:
        """The output that holds `value`, which does not vary along the reduced loops."""
        point, output = self.points[position], self.operands[position]
        kept = varying_shape(point, self.loops)
        inverse = invert(point, kept, output.shape)
        if inverse is None:
            raise FuserError("an output's map does not reach each of its elements exactly once")
        if value.dtype != output.dtype:
            raise FuserError("what the body yields is not of its output's type")
        return ops.view(ops.broadcast(value, kept), output.shape, inverse)

    def loops_of(self, index: Index) -> list[int]:
        return [loop for loop in range(len(self.loops)) if axis_name(loop) in index.variables]

    def windows(self) -> list[tuple[int, int]]:
        """`(image loop, tap loop)` for each axis that slides, as those of a convolution do."""
        reduced = self.reduced(-1)
        found = []
        for index in (index for point in self.points for index in point):
            used = self.loops_of(index)
            if len(used) == 2 and (used[0] in reduced) != (used[1] in reduced):
                image, tap = sorted(used, key=reduced.__contains__)
                found.append((image, tap))
        return found


def along(x: Node, loops: Sequence[int]) -> Node:
    """A value of a body with only the axes `loops`, in that order. A negative one is a new axis."""
    shape = tuple(x.shape[loop] if loop >= 0 else 1 for loop in loops)
    at = dict(zip(loops, axes(shape), strict=True))
    point: Point = tuple(at.get(loop, ZERO) for loop in range(x.rank))
    return ops.view(x, shape, point)


def _loop_sizes(maps: Sequence[Any], operands: Sequence[Node]) -> Shape:
    sizes: dict[int, int] = {}
    for each, operand in zip(maps, operands, strict=True):
        if len(each.results) != operand.rank:
            raise FuserError(f"a map does not fit a tensor of shape {list(operand.shape)}")
        for loop, size in zip(each.dimensions, operand.shape, strict=True):
            if loop is not None and sizes.setdefault(loop, size) != size:
                raise FuserError(f"its operands give d{loop} the sizes {sizes[loop]} and {size}")
    loops = range(maps[0].dimension_count)
    if sorted(sizes) != list(loops):
        raise FuserError("its operands do not give each loop a size")
    return tuple(sizes[loop] for loop in loops)
