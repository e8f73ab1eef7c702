"""From a computation's records to a `Capture`. Nothing in them is taken on trust."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fuser.compat.pytorch import OpOverload
from fuser.errors import FuserError
from fuser.frontends.capture import Capture, can_be_returned
from fuser.frontends.fallbacks import OpCall, Operand, OperandLayout
from fuser.frontends.saved import schema
from fuser.frontends.saved.container import require
from fuser.frontends.saved.tensors import require_dense, require_sound
from fuser.frontends.saved.values import CPU, builder, dtype_named
from fuser.ir import nodes
from fuser.ir.bounds import Bound
from fuser.ir.graph import Graph
from fuser.ir.index import Atom, Div, Index, Mod, Point, Shape, Var, axis_name, ravel
from fuser.ir.nodes import Node
from fuser.ir.scalar import type_name
from fuser.ir.verify import verify_node


class Reader:
    """`tensors` has a view for each of `stored`. Use it inside `refusing_damage`."""

    def __init__(
        self,
        entry: schema.Computation,
        stored: Sequence[schema.Stored],
        tensors: Sequence[Tensor],
        ops: Sequence[OpOverload],
        device: torch.device,
    ) -> None:
        self._entry, self._stored, self._tensors = entry, stored, tensors
        self._ops, self._device = ops, device
        self._origins = [nodes.Origin(*origin) for origin in entry.origins]
        self._calls: dict[int, tuple[nodes.TorchCall, list[tuple[int, Shape]]]] = {}
        self._nodes: list[Node] = []
        for each in entry.nodes:
            require_sound(each.shape)
            self._nodes.append(_verified(self._node(each)))

    def capture(self, types: Sequence[schema.TensorType], order: Sequence[int]) -> Capture:
        """For a call whose tensors are the saved call's, of `types`, in `order`."""
        entry, count = self._entry, len(types)
        inputs: list[Any] = self._listed(entry.inputs)
        outputs = self._listed(entry.outputs)
        hidden = [self._tensors[number] for number in entry.hidden_inputs]
        declared = [node for node in self._nodes if isinstance(node, nodes.Input)]
        given = [(t.shape, t.dtype) for t in types] + [_type_of(tensor) for tensor in hidden]
        fits = inputs == declared and [*map(_type_of, inputs)] == given
        require(fits, "a graph's inputs are not those of its call")
        results = outputs[: len(entry.result_strides)]
        for node, strides in zip(results, entry.result_strides, strict=True):
            require_sound(node.shape, strides)
            require(can_be_returned(node.shape, strides), "a result's strides overlap or sprawl")
        graph = Graph([*(inputs[n] for n in order), *inputs[count:]], outputs)
        read = {weight.name for weight in graph.weights} | {*entry.writes}
        weights = {
            each.name: tensor
            for each, tensor in zip(self._stored, self._tensors, strict=True)
            if each.name is not None and each.name in read
        }
        targets = [weights[k] if isinstance(k, str) else inputs[:count][k] for k in entry.writes]
        fits = [*map(_type_of, targets)] == [*map(_type_of, outputs[len(results) :])]
        require(fits, "a change does not fit the tensor that it changes")
        places = [order.index(number) for number in range(count)]
        build = builder(entry.result, count + len(results), self._device)
        return Capture(
            graph=graph,
            weights=weights,
            rebuild=lambda made, arguments: build([*(arguments[n] for n in places), *made]),
            result_strides=entry.result_strides,
            writes=tuple(k if isinstance(k, str) else places[k] for k in entry.writes),
            hidden_inputs=tuple(tensor.cpu() for tensor in hidden),
        )

    def _listed(self, numbers: Sequence[int]) -> list[Node]:
        return [self._nodes[number] for number in numbers]

    def _node(self, entry: schema.AnyNode) -> Node:
        def made(kind: type[Node], *operands: int, **fields: Any) -> Node:
            return kind(
                shape=entry.shape,
                dtype=dtype_named(entry.dtype),
                operands=tuple(self._listed(operands)),
                origin=self._origins[entry.origin],
                **fields,
            )

        match entry:
            case schema.Input():
                return made(nodes.Input, name=entry.name)
            case schema.Weight():
                stored = self._stored[entry.tensor]
                fits = (stored.shape, stored.dtype) == (entry.shape, entry.dtype)
                require(fits and stored.name is not None, "a weight does not fit its data")
                aligned = stored.offset % 16 == 0
                return made(nodes.Weight, name=stored.name, strides=stored.strides, aligned=aligned)
            case schema.Constant():
                data = self._tensors[entry.tensor]
                require(data.is_contiguous(), "a constant is not contiguous")
                return made(nodes.Constant, data=data.cpu())
            case schema.Fill():
                return made(nodes.Fill, value=entry.value)
            case schema.Iota():
                return made(nodes.Iota, index=_index(entry.index, entry.shape))
            case schema.Map():
                return made(nodes.Map, *entry.operands, op=entry.op)
            case schema.View():
                point = tuple(_index(index, entry.shape) for index in entry.index)
                mask = frozenset(
                    Bound(_index(bound.index, entry.shape), bound.limit, upper=bound.op == "<")
                    for bound in entry.mask
                )
                if not mask and 0 not in entry.shape:
                    _require_inside(point, self._nodes[entry.source].shape)
                return made(nodes.View, entry.source, index=point, mask=mask, fill=entry.fill)
            case schema.Concat():
                return made(nodes.Concat, *entry.operands, axis=entry.axis)
            case schema.Gather():
                at = tuple(None if i is None else _index(i, entry.shape) for i in entry.index)
                operands = entry.source, *entry.positions
                return made(nodes.Gather, *operands, index=at, clamp=entry.clamp)
            case schema.Reduce():
                return made(nodes.Reduce, entry.source, op=entry.op, axes=entry.axes)
            case schema.Contract():
                return made(
                    nodes.Contract,
                    *entry.operands,
                    batch_rank=entry.batch_rank,
                    depth_rank=entry.depth_rank,
                    convolution=entry.convolution,
                )
            case schema.Opaque():
                fallback = self._entry.fallbacks[entry.fallback]
                require(entry.position < len(fallback.kept), "a fallback lacks a result")
                if entry.fallback not in self._calls:
                    declared: list[tuple[int, Shape]] = []
                    self._calls[entry.fallback] = self._call(fallback, declared), declared
                call, declared = self._calls[entry.fallback]
                declared.append((entry.position, entry.shape))
                return made(nodes.Opaque, *fallback.operands, call=call, position=entry.position)

    def _call(self, entry: schema.Fallback, declared: list[tuple[int, Shape]]) -> nodes.TorchCall:
        """`declared` will have the position and the shape of each result that the graph reads."""
        operands = [Operand(number) for number in range(len(entry.operands))]
        for node, home in zip(self._listed(entry.operands), entry.homes, strict=bool(entry.homes)):
            require_dense(node.shape, home.strides)
        call = OpCall(
            self._ops[entry.op],
            {
                name: builder(value, len(operands), self._device)(operands)
                for name, value in entry.arguments.items()
            },
            kept=entry.kept,
            changed=entry.changed,
            autocast={kind: dtype_named(name) for kind, name in entry.autocast.items()},
            layouts=tuple(
                OperandLayout(h.strides, CPU if h.on_host else self._device) for h in entry.homes
            ),
            device=self._device,
        )

        def run(*tensors: Tensor) -> list[Tensor]:
            # The op may have changed since the build was saved, and a copy would broadcast.
            results = call(*tensors)
            fit = all(results[position].shape == shape for position, shape in declared)
            require(fit, "its results have other shapes than when the build was saved")
            return results

        return nodes.TorchCall(entry.name, entry.reason, run)


def _index(entry: schema.Index, shape: Shape) -> Index:
    """A variable's range comes from the shape, so the masks that follow from it are sound."""
    terms: dict[Atom, int] = {}
    for factor, part in entry.terms:
        if isinstance(part, int):
            require(shape[part] > 1, "an index varies along an axis of one element")
            terms[Var(axis_name(part), shape[part])] = factor
        else:
            terms[(Div if part.op == "//" else Mod)(_index(part.inner, shape), part.by)] = factor
    index = Index(terms, entry.constant)
    require(-(1 << 63) <= index.low <= index.high < 1 << 63, "an index overflows")
    return index


def _require_inside(point: Point, shape: Shape) -> None:
    """Kernels mask each load by its tensor's bounds, but PyTorch is given affine views as such."""
    pairs = [*zip(point, shape, strict=True), (ravel(point, shape), torch.Size(shape).numel())]
    inside = all(index.depth or 0 <= index.low <= index.high < size for index, size in pairs)
    require(inside, "a view reaches outside its source")


def _type_of(value: Node | Tensor) -> tuple[Shape, str]:
    return tuple(value.shape), type_name(value.dtype)


def _verified(node: Node) -> Node:
    try:
        verify_node(node)
    except FuserError as error:
        raise ValueError(error.cause) from None
    return node
