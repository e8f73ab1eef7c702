"""From a `Capture` to its records."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from fuser.errors import FuserError
from fuser.frontends.capture import Capture
from fuser.frontends.fallbacks import OpCall
from fuser.frontends.saved import schema
from fuser.frontends.saved.tensors import TensorTable
from fuser.frontends.saved.values import Encoder, Placeholder, encoded_autocast, is_host
from fuser.ir import nodes
from fuser.ir.bounds import Bound
from fuser.ir.index import Div, Index, Var, axis_name
from fuser.ir.nodes import Node
from fuser.ir.scalar import type_name


class Writer:
    """One capture, which runs on `device`. A build's captures share `tensors` and `ops`."""

    def __init__(
        self, capture: Capture, device: torch.device, tensors: TensorTable, ops: dict[str, int]
    ) -> None:
        self._capture, self._device, self._tensors, self._ops = capture, device, tensors, ops
        self._numbers = {node: number for number, node in enumerate(capture.graph)}
        self._origins: dict[nodes.Origin, int] = {}
        self._calls: dict[nodes.TorchCall, int] = {}
        self._fallbacks: list[schema.Fallback] = []

    def computation(self) -> schema.Computation:
        capture, graph = self._capture, self._capture.graph
        entries = tuple(map(self._node, graph))
        return schema.Computation(
            origins=tuple((_text(origin.op), _text(origin.place)) for origin in self._origins),
            fallbacks=tuple(self._fallbacks),
            nodes=entries,
            inputs=tuple(self._numbers[node] for node in graph.inputs),
            outputs=tuple(self._numbers[node] for node in graph.outputs),
            result=self._result(),
            result_strides=tuple(map(tuple, capture.result_strides)),
            writes=tuple(k if isinstance(k, int) else self._name(k) for k in capture.writes),
            hidden_inputs=tuple(map(self._tensors.number, capture.hidden_inputs)),
        )

    def _result(self) -> schema.Value:
        capture, graph = self._capture, self._capture.graph
        count = len(graph.inputs) - len(capture.hidden_inputs)
        values = (*graph.inputs[:count], *graph.outputs[: len(capture.result_strides)])
        given = [Placeholder.of(node, number) for number, node in enumerate(values)]
        result = capture.rebuild(given[count:], given[:count])
        return Encoder(self._device, "the result", is_result=True)(result)

    def _weight(self, name: str) -> int:
        return self._tensors.number(self._capture.weights[name], _text(name))

    def _name(self, name: str) -> Any:
        return self._tensors.names[self._weight(name)]

    def _node(self, node: Node) -> schema.AnyNode:
        operands = tuple(self._numbers[operand] for operand in node.operands)
        common: dict[str, Any] = {
            "shape": tuple(node.shape),
            "dtype": type_name(node.dtype),
            "origin": _numbered(self._origins, node.origin),
        }
        axes = {axis_name(axis): axis for axis in range(node.rank)}
        match node:
            case nodes.Input():
                return schema.Input(kind="input", name=_text(node.name), **common)
            case nodes.Weight():
                return schema.Weight(kind="weight", tensor=self._weight(node.name), **common)
            case nodes.Constant():
                number = self._tensors.number(node.data)
                return schema.Constant(kind="constant", tensor=number, **common)
            case nodes.Fill():
                return schema.Fill(kind="fill", value=node.value, **common)
            case nodes.Iota():
                return schema.Iota(kind="iota", index=_index(node.index, axes), **common)
            case nodes.Map():
                return schema.Map(kind="map", op=node.op, operands=operands, **common)
            case nodes.View():
                return schema.View(
                    kind="view",
                    source=operands[0],
                    index=tuple(_index(index, axes) for index in node.index),
                    mask=tuple(_bound(bound, axes) for bound in sorted(node.mask, key=str)),
                    fill=node.fill,
                    **common,
                )
            case nodes.Concat():
                return schema.Concat(kind="concat", operands=operands, axis=node.axis, **common)
            case nodes.Gather():
                return schema.Gather(
                    kind="gather",
                    source=operands[0],
                    positions=operands[1:],
                    index=tuple(None if i is None else _index(i, axes) for i in node.index),
                    clamp=node.clamp,
                    **common,
                )
            case nodes.Reduce():
                op: Any = node.op
                return schema.Reduce(
                    kind="reduce", op=op, source=operands[0], axes=node.axes, **common
                )
            case nodes.Contract():
                return schema.Contract(
                    kind="contract",
                    operands=(operands[0], operands[1]),
                    batch_rank=node.batch_rank,
                    depth_rank=node.depth_rank,
                    convolution=node.convolution,
                    **common,
                )
            case nodes.Opaque() if isinstance(node.call.run, OpCall):
                if node.call not in self._calls:
                    self._fallbacks.append(self._fallback(node.call, node.call.run, operands))
                number = _numbered(self._calls, node.call)
                return schema.Opaque(
                    kind="opaque", fallback=number, position=node.position, **common
                )
        raise FuserError(f"a saved build cannot hold {node.origin.op}", place=node.origin.place)

    def _fallback(
        self, call: nodes.TorchCall, run: OpCall, operands: tuple[int, ...]
    ) -> schema.Fallback:
        encode = Encoder(self._device, f"the call of {call.name}")
        return schema.Fallback(
            op=_numbered(self._ops, str(run.op)),
            name=call.name,
            reason=call.reason,
            operands=operands,
            arguments={name: encode(value, (name,)) for name, value in run.arguments.items()},
            kept=run.kept,
            changed=run.changed,
            autocast=encoded_autocast(run.autocast),
            homes=tuple(
                schema.Home(strides=tuple(strides), on_host=is_host(device, self._device))
                for strides, device in run.layouts
            ),
        )


def _index(index: Index, axes: Mapping[str, int]) -> schema.Index:
    terms: list[tuple[int, int | schema.Division]] = []
    for atom, factor in index.terms:
        if isinstance(atom, Var):
            terms.append((factor, axes[atom.name]))
        else:
            inner, divides = _index(atom.inner, axes), isinstance(atom, Div)
            terms.append(
                (factor, schema.Division(op="//" if divides else "%", inner=inner, by=atom.by))
            )
    return schema.Index(terms=tuple(terms), constant=index.constant)


def _bound(bound: Bound, axes: Mapping[str, int]) -> schema.Bound:
    index = _index(bound.index, axes)
    return schema.Bound(index=index, op="<" if bound.upper else ">=", limit=bound.limit)


def _numbered(table: dict[Any, int], item: Hashable) -> int:
    return table.setdefault(item, len(table))


def _text(name: str) -> str:
    """A file's name need not be Unicode, and JSON must."""
    return name.encode(errors="replace").decode()
