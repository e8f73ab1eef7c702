"""Checks a partition against the reference evaluator's values, without running kernels.

Each group's loop is enumerated. The reference's values are stored through the group's own indices
and strides, and whatever reads that memory later must find the reference's values there. A value
that a kernel keeps in registers must be used only at the point of the loop that computes it.
"""

import math

import numpy as np
import torch

from fuser.fusion.slices import BackwardSlice, is_leaf
from fuser.ir.index import axes, axis_name
from fuser.ir.matching import Element, split_point
from fuser.ir.nodes import Attention, Contract, Opaque, Reduce


def check_partition(schedule, values):
    """`values` has the reference's value for every node of the schedule's graph."""
    memory = _Memory(schedule.layout, values)
    for step in schedule.steps:
        # Siblings run at the same time, so none may read what another stores.
        for group in step.bundle:
            for node in group.inputs:
                memory.require(node, group.strides[node])
        for group in step.bundle:
            if isinstance(group.anchor, Opaque):
                for operand in filter(schedule.held.__contains__, group.anchor.operands):
                    memory.require_view(operand, schedule.held[operand])
                for node in group.outputs:
                    memory.store(node, group.strides[node], axes(node.shape), node.shape)
                continue
            _check_reductions(group)
            _check_registers(group)
            for node, point in group.outputs.items():
                memory.store(node, group.strides[node], point, group.space)
    for node in schedule.graph.outputs:
        if node.numel:
            memory.require_view(node, schedule.held[node])


class _Memory:
    def __init__(self, layout, values):
        self._layout, self._values, self._buffers = layout, values, {}

    def _tensor(self, node, strides):
        whole, offset, _ = self._layout.aliases.get(node, (node, 0, None))
        if whole not in self._buffers:
            self._buffers[whole] = torch.full((whole.numel,), 77).to(whole.dtype)
        return self._buffers[whole].as_strided(node.shape, strides, offset)

    def store(self, node, strides, point, space):
        tensor, value = self._tensor(node, strides), self._values[node]
        if (point, space) == (axes(node.shape), node.shape):
            tensor.copy_(value)
            return
        counts = np.bincount(_offsets(point, space, node).ravel(), minlength=node.numel)
        assert counts.all(), f"storing {node} at {point} over {space} misses elements"
        at = _tensors(point, space)
        tensor[at] = value[at]

    def require(self, node, strides):
        if not is_leaf(node):
            found = self._tensor(node, strides)
            assert _same(found, self._values[node]), f"{node} is not in memory when it is read"

    def require_view(self, node, element):
        self.require(element.node, self._layout.strides(element.node))
        if element != Element.of(node):
            found = self._values[element.node][_tensors(element.point, node.shape)]
            assert _same(found.expand(node.shape), self._values[node]), f"{node} is not {element}"


def _check_reductions(group):
    """Each takes in every element once, and all that go into one result meet in one program."""
    anchor = group.anchor
    for node, point in group.reductions.items():
        if node.covers:
            continue
        taken = np.sort(_offsets(point, group.space, node.source), axis=None)
        assert np.array_equal(taken, np.arange(node.source.numel)), f"{node} reads {point}"
        results = _offsets(split_point(node, point)[0], group.space, node)
        if isinstance(anchor, Reduce):
            along = anchor.axes
        else:
            height, width = group.block
            rows, columns = math.prod(anchor.rows), anchor.shape[-1]
            results = results.reshape(-1, rows // height, height, columns // width, width)
            along = (2, 4)
        assert (results.min(along) == results.max(along)).all(), f"{node} spans programs"
        assert results.min(along).size == node.numel, f"{node} spans programs"


def _check_registers(group):
    products = [n for n in group.nodes if isinstance(n, Contract | Attention)]
    most = 1 + isinstance(group.anchor, Contract) + bool(group.inner)
    most *= isinstance(group.anchor, Contract | Attention)
    assert len(products) <= most, f"one group has the products {products}"
    held = dict.fromkeys(products, axes(group.space))
    held |= {node: split_point(node, point)[0] for node, point in group.reductions.items()}
    roots = [Element(node, point) for node, point in group.outputs.items()]
    roots += [Element(node.source, point) for node, point in group.reductions.items()]
    for node, point in BackwardSlice.of(roots, {*held, *group.inputs}.__contains__).reads:
        assert point == held.get(node, point), f"{node} is held at {held[node]}, not at {point}"


def _coordinates(point, space):
    grid = {axis_name(axis): line for axis, line in enumerate(np.indices(space, sparse=True))}
    return [np.asarray(index.evaluate(grid)) for index in point]


def _tensors(point, space):
    return tuple(map(torch.from_numpy, _coordinates(point, space)))


def _offsets(point, space, node):
    """The row-major position in `node` of each point of the loop."""
    offsets = np.zeros(space, dtype=np.int64)
    for values, size in zip(_coordinates(point, space), node.shape, strict=True):
        assert values.min() >= 0 and values.max() < size, f"{point} over {space} leaves {node}"
        offsets = offsets * size + values
    return offsets


def _same(a, b):
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())
