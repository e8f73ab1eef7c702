"""Has producers write straight into their slices of a concatenation, which then needs no launch."""

from collections.abc import Container
from dataclasses import replace

from fuser.fusion.group import Group
from fuser.fusion.siblings import Bundle
from fuser.ir import ops
from fuser.ir.index import axes, steps, weighted_sum
from fuser.ir.nodes import Concat, Node, Opaque, View
from fuser.passes.layout import Alias, Layout


def write_in_place(bundles: list[Bundle], layout: Layout, held: Container[Node]) -> list[Bundle]:
    """Makes each part an alias in `layout`. Those that PyTorch reads stay where they are."""
    movable = {
        node
        for bundle in bundles
        for group in bundle
        for node in group.outputs
        if node not in held and not isinstance(node, Opaque | Concat)
    }
    kept = []
    for bundle in bundles:
        aliases = _aliases(bundle[0], layout) if len(bundle) == 1 else {}
        if aliases and aliases.keys() <= movable:
            movable -= aliases.keys()
            layout.aliases |= aliases
        else:
            kept.append(bundle)
    return [tuple(_restrided(group, layout) for group in bundle) for bundle in kept]


def _aliases(group: Group, layout: Layout) -> dict[Node, Alias]:
    """Where each input of a group would lie, if all that the group does is to join them."""
    whole, *others = group.outputs
    if others or not isinstance(whole, Concat):
        return {}
    aliases = {}
    for part, start in ops.concat_parts(whole):
        stored, point = part, axes(part.shape)
        if isinstance(part, View) and part not in group.inputs and part.inverse is not None:
            stored, point = part.source, part.inverse
        strides = layout.strides(whole)
        offset, first = weighted_sum(point, strides), start * strides[whole.axis]
        aligned = first * whole.dtype.itemsize % 16 == 0
        if stored not in group.inputs or stored in aliases or offset.depth or not aligned:
            return {}
        aliases[stored] = Alias(whole, first, steps(offset, stored.rank))
    return aliases


def _restrided(group: Group, layout: Layout) -> Group:
    if layout.aliases.keys().isdisjoint(group.strides):
        return group
    return replace(group, strides={node: layout.strides(node) for node in group.strides})
