"""The rules for fusing a reduction into a kernel that another node anchors.

In each test the kernel's loop takes in the reduction's source at `point`, each element once.
"""

import math

from fuser.ir.index import Point, axes, axis_name, compose, unravel, variable
from fuser.ir.matching import split_point
from fuser.ir.nodes import Contract, Reduce
from fuser.passes.partials import BLOCK_HEIGHTS, BLOCK_WIDTHS

_WIDEST_ROW = 256
# A tile that spans the row reads all the weights, so they must be few, or the rows many.
_FEW_WEIGHT_BYTES = 128 << 10
_MANY_ROWS = 8192
_LONG_ROW = 1 << 18


def reduces_same_rows(anchor: Reduce, reduce: Reduce, point: Point) -> bool:
    if (anchor.numel, anchor.count) != (reduce.numel, reduce.count):
        return False
    along = {axis_name(axis) for axis in anchor.axes}
    kept, reduced = split_point(reduce, point)
    return all(i.variables <= along for i in reduced) and not any(i.variables & along for i in kept)


def needs_splitting(reduce: Reduce) -> bool:
    """Whether its rows are so few and long that programs must share them.

    They can then merge only reductions that do not follow from each other.
    """
    return reduce.count > _LONG_ROW * reduce.numel


def tile_block(anchor: Contract, reduce: Reduce, point: Point) -> tuple[int, int] | None:
    """The rows and columns of the contraction that go into each result, if they can be a tile's."""
    if not anchor.uses_tensor_cores or len(anchor.columns) != 1 or not anchor.rows:
        return None
    rows, columns = math.prod(anchor.rows), anchor.shape[-1]
    kept, _ = split_point(reduce, point)
    for height in (1, *BLOCK_HEIGHTS):
        width = reduce.count // height
        if height * width != reduce.count or rows % height or columns % width:
            continue
        row = variable("down", rows // height) * height + variable("within_rows", height)
        column = variable("across", columns // width) * width + variable("within_columns", width)
        at = (*axes(anchor.batch), *unravel(row, anchor.rows), column)
        used = frozenset().union(*(index.variables for index in compose(kept, at)))
        is_tile = width in (1, columns) or width in BLOCK_WIDTHS
        if is_tile and reduce.source.numel == anchor.numel and not any("within" in v for v in used):
            return height, width
    return None


def is_worth_a_whole_row(anchor: Contract, reduce: Reduce) -> bool:
    weight_bytes = reduce.count * math.prod(anchor.depth) * anchor.source.dtype.itemsize
    cheap = weight_bytes <= _FEW_WEIGHT_BYTES or reduce.numel >= _MANY_ROWS
    return reduce.count <= _WIDEST_ROW and cheap
