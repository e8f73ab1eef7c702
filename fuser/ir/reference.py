"""What a graph means, computed node by node in plain PyTorch."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fuser.errors import FuserError
from fuser.ir.graph import Graph, upstream
from fuser.ir.index import axis_name, steps, weighted_sum
from fuser.ir.nodes import (
    Attention,
    Concat,
    Constant,
    Contract,
    Fill,
    Gather,
    Iota,
    Map,
    Node,
    Opaque,
    Reduce,
    TorchCall,
    View,
)
from fuser.ir.scalar import FLOATS, OPS, Scalar, cast_tensor, compute_type

# PyTorch has almost no kernels for these.
_HELD_AS_INT64 = (torch.uint16, torch.uint32)


def evaluate(
    graph: Graph,
    inputs: Sequence[Tensor],
    weights: Mapping[str, Tensor] | None = None,
    *,
    float64: bool = False,
) -> list[Tensor]:
    """The graph's outputs. With `float64`, floats are rounded only where a cast says so."""
    known: dict[Node, Tensor] = dict(zip(graph.inputs, inputs, strict=True))
    known |= {weight: (weights or {})[weight.name] for weight in graph.weights}
    return evaluate_nodes(graph.outputs, known, floats=torch.float64 if float64 else None)


@torch.no_grad()
def evaluate_nodes(
    wanted: Sequence[Node], known: Mapping[Node, Tensor], *, floats: torch.dtype | None = None
) -> list[Tensor]:
    """The values of `wanted`, given those of `known`. Floats are held in at least `floats`."""
    device = next((tensor.device for tensor in known.values()), torch.device("cpu"))
    evaluator = _Evaluator(device, floats)
    order = upstream(wanted, stop=known.__contains__)
    uses = Counter([*wanted, *(o for node in order if node not in known for o in node.operands)])
    values: dict[Node, Tensor] = {}
    with torch.autocast(device.type, enabled=False):
        for node in order:
            if node in known:
                values[node] = evaluator.held(known[node], node.dtype)
                continue
            result = evaluator.compute(node, [values[operand] for operand in node.operands])
            values[node] = evaluator.held(result, node.dtype)
            for operand in node.operands:
                uses[operand] -= 1
                if not uses[operand]:
                    del values[operand]
    return [values[n].to(n.dtype) if n.dtype in _HELD_AS_INT64 else values[n] for n in wanted]


def index_error(suspects: Sequence[Gather]) -> FuserError:
    """For an index that is out of range in one of `suspects`. An assertion is made of one too."""

    def fault(node: Gather) -> str:
        op = node.origin.op or "a gather"
        if "assert" in op:
            return f"{op} fails"
        return f"an index is out of range in {op} of shape {list(node.source.shape)}"

    return FuserError(
        ", or ".join(dict.fromkeys(map(fault, suspects))),
        place=" or ".join(dict.fromkeys(n.origin.place for n in suspects if n.origin.place)),
        remedy="Check the values that the call was given, such as token ids.",
    )


class _Evaluator:
    def __init__(self, device: torch.device, floats: torch.dtype | None) -> None:
        self.device, self.floats = device, floats
        self.called: dict[TorchCall, Sequence[Tensor]] = {}

    def held(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype in FLOATS and self.floats:
            return value.to(torch.promote_types(dtype, self.floats))
        return value.to(dtype).long() if dtype in _HELD_AS_INT64 else value.to(dtype)

    def compute(self, node: Node, operands: list[Tensor]) -> Tensor:
        match node:
            case Constant():
                return node.data.to(self.device)
            case Fill():
                return self.held(self.scalar(node.value), node.dtype).expand(node.shape)
            case Iota():
                return self.tensor(node.index.evaluate(self.grid(node))).expand(node.shape)
            case Map():
                # A literal keeps fp32's digits beside fp16 operands, as it does in PyTorch.
                operands = [
                    self.scalar(o.value).to(compute_type(value.dtype)).expand(o.shape)
                    if isinstance(o, Fill)
                    else value
                    for o, value in zip(node.operands, operands, strict=True)
                ]
                return self.apply(node.op, node.dtype, operands, node.operands[-1].dtype)
            case View():
                return self.view(node, operands[0])
            case Concat():
                return torch.cat(operands, node.axis)
            case Gather():
                return self.gather(node, *operands)
            case Reduce():
                return _reduce(node, operands[0])
            case Contract():
                return _contract(node, *operands)
            case Attention():
                return self.attention(node, *operands)
            case Opaque():
                if node.call not in self.called:
                    typed = [v.to(o.dtype) for o, v in zip(node.operands, operands, strict=True)]
                    self.called[node.call] = node.call.run(*typed)
                return self.called[node.call][node.position]
        raise FuserError(f"{node} was given no value", place=node.origin.place)

    def scalar(self, value: Scalar) -> Tensor:
        dtype = torch.float64 if isinstance(value, float) else None
        return torch.tensor(value, dtype=dtype, device=self.device)

    def tensor(self, value: Any) -> Tensor:
        return torch.as_tensor(value, device=self.device)

    def grid(self, node: Node) -> dict[str, Tensor]:
        return {
            axis_name(axis): torch.arange(size, device=self.device).view(
                -1, *[1] * (node.rank - axis - 1)
            )
            for axis, size in enumerate(node.shape)
        }

    def apply(
        self, op: str, dtype: torch.dtype, operands: list[Tensor], operand_type: torch.dtype
    ) -> Tensor:
        if op == "cast":
            return cast_tensor(operands[0], dtype)
        if op == "bitcast":
            return operands[0].to(operand_type).view(dtype)
        if OPS[op].discrete:
            operands = [self.held(x.to(operand_type), operand_type) for x in operands]
        return OPS[op].function(*(x.to(compute_type(x.dtype)) for x in operands))

    def view(self, node: View, source: Tensor) -> Tensor:
        offset = weighted_sum(node.index, source.stride())
        if (
            not node.mask
            and not offset.depth
            and min(strides := steps(offset, node.rank), default=0) >= 0
        ):
            return source.as_strided(node.shape, strides, source.storage_offset() + offset.constant)
        grid = self.grid(node)
        point = [self.tensor(index.evaluate(grid)) for index in node.index]
        if node.mask:
            point = [i.clamp(0, size - 1) for i, size in zip(point, source.shape, strict=True)]
        result = source[tuple(point)]
        for bound in node.mask:
            fill = self.scalar(node.fill).to(result.dtype)
            result = torch.where(self.tensor(bound.evaluate(grid)), result, fill)
        return result.expand(node.shape)

    def gather(self, node: Gather, source: Tensor, *positions: Tensor) -> Tensor:
        grid, remaining, point = self.grid(node), iter(positions), []
        for index, size in zip(node.index, source.shape, strict=True):
            if index is None:
                position = next(remaining).long()
                point.append(position.clamp(0, size - 1))
                if not node.clamp and not torch.equal(point[-1], position):
                    raise index_error([node])
            else:
                point.append(self.tensor(index.evaluate(grid)))
        return source[tuple(point)].expand(node.shape)

    def attention(
        self, node: Attention, q: Tensor, k: Tensor, v: Tensor, *extras: Tensor
    ) -> Tensor:
        wide = compute_type(q.dtype)
        values = [q.to(wide) @ k.to(wide).mT, *extras]
        types = [node.product_dtype, *(extra.dtype for extra in node.operands[3:])]
        for step in node.score:
            arguments = [values[number] for number in step.arguments]
            result = self.apply(step.op, step.dtype, arguments, types[step.arguments[-1]])
            values.append(result if step.dtype in FLOATS else self.held(result, step.dtype))
            types.append(step.dtype)
        scores = values[-1 if node.score else 0].to(wide)
        if node.diagonal is not None:
            hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=self.device)
            scores = scores.masked_fill(hidden.triu(node.diagonal + 1), -torch.inf)
        weights = scores.softmax(-1)
        if node.zero_empty_rows:
            weights = weights.masked_fill(scores.amax(-1, keepdim=True) == -torch.inf, 0)
        return weights @ v.to(wide)


def _reduce(node: Reduce, x: Tensor) -> Tensor:
    rows = x.movedim(node.axes, tuple(range(-len(node.axes), 0))).reshape(*node.shape, -1)
    rows = rows.to(compute_type(x.dtype))
    if node.op == "var":
        return rows.var(-1, correction=0)
    return getattr(rows, {"max": "amax", "min": "amin"}.get(node.op, node.op))(-1)


def _contract(node: Contract, a: Tensor, b: Tensor) -> Tensor:
    batch, depth = (torch.Size(sizes).numel() for sizes in (node.batch, node.depth))
    device = a.device
    if a.is_floating_point():
        wide = torch.promote_types(compute_type(a.dtype), node.dtype)
        a, b = a.to(wide), b.to(wide)
    else:  # only the CPU multiplies integer matrices
        a, b = a.long().cpu(), b.long().cpu()
    product = a.reshape(batch, -1, depth) @ b.reshape(batch, -1, depth).mT
    return product.reshape(node.shape).to(device)
