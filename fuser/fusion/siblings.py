"""Horizontal fusion: independent groups share a launch, and are then a *bundle* of siblings."""

from collections.abc import Hashable

from fuser.fusion.geometry import TransposeShape
from fuser.fusion.group import Group
from fuser.ir.matching import under_views
from fuser.ir.nodes import Contract, Node, Weight

Bundle = tuple[Group, ...]

# A launch's arguments must fit in 4 KiB.
_MOST_POINTERS = 480
# What one launch derives from weights. It should still be in L2 when it is read, and is in the
# arena until then.
_MOST_DERIVED_BYTES = 24 << 20


def bundle_siblings(groups: list[Group]) -> list[Bundle]:
    """Moves each group up to the launch of an earlier sibling, if its inputs are ready there."""
    bundles: list[list[Group]] = []
    written_by: dict[Node, int] = {}
    latest: dict[Hashable, int] = {}
    for group in groups:
        family = _family(group)
        position = latest.get(family, -1)
        ready = max((written_by.get(node, -1) for node in group.inputs), default=-1)
        if family is None or position <= ready or not _fit_a_launch([*bundles[position], group]):
            latest[family] = position = len(bundles)
            bundles.append([])
        bundles[position].append(group)
        written_by |= dict.fromkeys(group.outputs, position)
    return [tuple(bundle) for bundle in bundles]


def _family(group: Group) -> Hashable:
    """Siblings are the contractions of one value, and the passes over weights alone."""
    anchor = group.anchor
    if (
        isinstance(anchor, Contract)
        and anchor.uses_tensor_cores
        and not (group.reductions or group.inner or group.addend)
    ):
        return (
            under_views(anchor.source),
            anchor.source.dtype,
            anchor.tf32,
            anchor.convolution,
            anchor.depth,
        )
    if anchor is None and group.inputs and all(isinstance(node, Weight) for node in group.inputs):
        return "weights", TransposeShape.of(group) is None
    return None


def _fit_a_launch(groups: list[Group]) -> bool:
    derived = sum(node.nbytes for group in groups if not group.anchor for node in group.outputs)
    return derived <= _MOST_DERIVED_BYTES and _pointers(groups) <= _MOST_POINTERS


def _pointers(groups: list[Group]) -> int:
    """Each group may also need its partial sums, their counters and its error flag."""
    tensors = {node for group in groups for node in group.tensors}
    return len(tensors) + sum(2 * bool(g.anchor) + bool(g.checked_gathers) for g in groups)
