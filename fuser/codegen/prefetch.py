"""Prefetches a kernel's weights into L2 while the launch before it still runs.

A pipelined loop starts only after the wait, and would then stall on memory at its first step. So
before the wait, each of the first programs asks for an equal share of the weights' bytes.
"""

from fuser.codegen.body import Body
from fuser.codegen.counts import Count
from fuser.fusion.group import Group
from fuser.ir.index import axes, weighted_sum
from fuser.ir.matching import Element, under_views
from fuser.ir.nodes import Gather, Node, Weight

# More than this would evict what the previous launch is using, and delay the first tiles.
_MOST_BYTES = 8 << 20
_ALIGNMENT = 16


def prefetch_weights(body: Body, programs: int) -> str:
    """The lines that prefetch each weight that the body has not loaded yet."""
    if not body.target.can_overlap:
        return ""
    printer, room, lines = body.printer, _MOST_BYTES, []
    sharing = min(programs, body.target.processors)
    sharing = Count(sharing) if isinstance(programs, Count) else sharing
    for node, (first, last) in _elements_read(body.group).items():
        first -= first % (_ALIGNMENT // node.dtype.itemsize)
        nbytes = (last + 1 - first) * node.dtype.itemsize // _ALIGNMENT * _ALIGNMENT
        if 0 < nbytes <= room and not body.has_pointer(node):
            room -= nbytes
            start = printer.sum([(1, body.pointer(node))], first)
            arguments = start, printer.size(nbytes), "pid", printer.size(sharing)
            lines.append(f"{printer.helper('prefetch')}({', '.join(arguments)})")
    return "\n".join(lines)


def _elements_read(group: Group) -> dict[Node, tuple[int, int]]:
    """The first and last offset of each aligned weight. Of a gathered table, little is read."""
    products = [*group.contractions, *filter(None, [group.inner, group.addend])]
    roots = [Element.of(operand) for node in products for operand in node.operands]
    roots += [Element(node, point) for node, point in group.outputs.items()]
    tables = {under_views(node.source) for node in group.nodes if isinstance(node, Gather)}
    ranges: dict[Node, tuple[int, int]] = {}
    for node, point in group.reads(*roots):
        if isinstance(node, Weight) and node.aligned and node not in tables:
            read, whole = (weighted_sum(at, node.strides) for at in (point, axes(node.shape)))
            first, last = ranges.get(node, (read.low, read.high))
            ranges[node] = max(0, min(first, read.low)), min(whole.high, max(last, read.high))
    return ranges
