"""Has a group norm's producer write partial moments, so that nothing is read only for them.

Each tile of a convolution gives the mean and the variance of a block of its pixels. The norm is
then one pass, which merges the blocks of its groups and applies them.
"""

import math
from dataclasses import replace

from fuser.ir import ops
from fuser.ir.graph import Graph
from fuser.ir.index import axes, ravel, unravel
from fuser.ir.inverse import invert
from fuser.ir.matching import Element
from fuser.ir.nodes import Concat, Node, Reduce
from fuser.ir.scalar import compute_type
from fuser.passes.producers import Producers

# A tile holds whole blocks. A block is one channel wide or, within a wide group, several.
BLOCK_HEIGHTS, BLOCK_WIDTHS = (128, 64), (128, 64, 32, 16)
_LEAST_WIDE_GROUP = 64
# The launch that adds split-K's parts has a program for each block, so blocks narrow to be so many.
_FEWEST_BLOCKS = 128


def take_partial_moments(graph: Graph) -> Graph:
    producers = Producers()

    def rewritten(node: Node) -> Node:
        if isinstance(node, Reduce) and node.op in ("mean", "var"):
            return _from_blocks(node, producers) or node
        return node

    return graph.rewritten(rewritten)


def _from_blocks(node: Reduce, producers: Producers) -> Node | None:
    source = node.source
    if node.axes != tuple(range(node.rank, source.rank)):
        return None
    images = node.shape[0] if node.rank else 1
    parts = [_by_channel(part, images, producers) for part in _parts(source, images)]
    found = [part[0] for part in parts if part]
    if len(found) < len(parts) or len({part.shape[2] for part in found}) != 1:
        return None
    pixels, run = found[0].shape[2], math.gcd(*(part[1] for part in parts if part))
    width = math.gcd(node.count // pixels, *(part.shape[1] for part in found))
    height = next((side for side in BLOCK_HEIGHTS if run % side == 0), 0)
    if not height or node.count % pixels:
        return None
    width = _block_width(width, min(part.numel for part in found) // height)
    dtype = compute_type(source.dtype)

    def of_blocks(op: str, part: Node) -> Node:
        shape = (images, part.shape[1] // width, width, pixels // height, height)
        blocks = ops.reshape(ops.cast(part, dtype), shape)
        kept = (shape[0], shape[1], shape[3])
        return Reduce(shape=kept, dtype=dtype, operands=(blocks,), op=op, axes=(2, 4), partial=True)

    def merged(op: str, of: str) -> Node:
        joined = ops.concat([of_blocks(of, part) for part in found], 1)
        table = ops.reshape(joined, (*node.shape, joined.numel // node.numel))
        return replace(
            node, op=op, dtype=dtype, operands=(table,), axes=(node.rank,), covers=source.shape
        )

    return ops.cast(ops.from_blocks(node.op, merged), node.dtype)


def _block_width(channels: int, columns: int) -> int:
    """For groups of so many `channels`, in a tensor of so many `columns` one block high."""
    if channels % _LEAST_WIDE_GROUP:
        return 1
    fitting = [side for side in BLOCK_WIDTHS if channels % side == 0]
    return next((side for side in fitting if columns >= side * _FEWEST_BLOCKS), fitting[-1])


def _parts(source: Node, images: int) -> list[Node]:
    """The tensors whose channels were joined to make `source`, or else `source` alone."""
    base, point = Element.of(source).resolved()
    in_order = point == unravel(ravel(axes(source.shape), source.shape), base.shape)
    if isinstance(base, Concat) and in_order and base.axis == 1 and base.shape[0] == images:
        return list(base.operands) if base.numel == source.numel else [source]
    return [source]


def _by_channel(part: Node, images: int, producers: Producers) -> tuple[Node, int] | None:
    """As `[images, channels, pixels]`, if a contraction computes it with the channels as columns.

    The pixels are in the order of that contraction's rows. With it comes how many are adjacent.
    """
    if not (found := producers.product_under(Element.of(part))) or len(found[0].columns) != 1:
        return None
    product, channels = found[0], found[0].shape[-1]
    if part.numel % (images * channels):
        return None
    shape = (images, channels, part.numel // (images * channels))
    arranged = ops.reshape(part, shape)
    image, channel, _ = axes(shape)
    if (
        not (found := producers.product_under(Element.of(arranged)))
        or found[1].point[-1] != channel
    ):
        return None
    point = found[1].point
    if math.prod(product.batch) == 1:
        return arranged, shape[2]
    back = invert(point, shape, product.shape)
    if back is None or image not in point[:-1]:
        return None
    first = point.index(image)
    others = (axis for axis in range(product.rank - 1) if axis != first)
    ordered = ops.permute(ops.view(arranged, product.shape, back), (first, -1, *others))
    return ops.reshape(ordered, shape), math.prod(
        product.shape[max(first + 1, product.batch_rank) : -1]
    )
