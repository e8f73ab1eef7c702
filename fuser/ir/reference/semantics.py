"""What each kind of node computes, in plain PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fuser.errors import FuserError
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
from fuser.ir.reference.boxes import Box
from fuser.ir.scalar import FLOATS, OPS, Scalar, as_element, cast_tensor, compute_type

# PyTorch has almost no kernels for these.
HELD_AS_INT64 = (torch.uint16, torch.uint32, torch.uint64)
# The ops whose results differ when the bits of a uint64 are read as an int64.
_ON_UINT64: dict[str, Callable[..., Any]] = {
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"maximum": np.maximum, "minimum": np.minimum, "abs": np.abs, "cast": np.asarray},
    **{"div": np.floor_divide, "rem": np.remainder, "shr": np.right_shift},
}

# The coordinates of some of a node's elements: a tensor for each axis, which broadcast together.
Coordinates = Sequence[Tensor]
# A node's elements at such coordinates.
Reader = Callable[[Coordinates], Tensor]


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


class Evaluator:
    """Computes one node from its operands' values. Floats are held in at least `floats`.

    An index out of range is an error if `strict`. Otherwise it reads what a kernel would.
    """

    def __init__(self, device: torch.device, floats: torch.dtype | None, strict: bool) -> None:
        self.device, self.floats, self.strict = device, floats, strict
        self.called: dict[TorchCall, Sequence[Tensor]] = {}

    def held(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype in FLOATS and self.floats:
            return value.to(torch.promote_types(dtype, self.floats))
        return value.to(dtype).long() if dtype in HELD_AS_INT64 else value.to(dtype)

    def compute(self, node: Node, operands: list[Tensor]) -> Tensor:
        match node:
            case Constant():
                return node.data.to(self.device)
            case Fill():
                return self.held(self.scalar(node.value), node.dtype).expand(node.shape)
            case Iota():
                return self.iota(node, self.grid(whole(node))).expand(node.shape)
            case Map():
                # A literal keeps fp32's digits beside fp16 operands, as it does in PyTorch.
                operands = [
                    self.scalar(o.value).to(compute_type(value.dtype)).expand(value.shape)
                    if isinstance(o, Fill)
                    else value
                    for o, value in zip(node.operands, operands, strict=True)
                ]
                return self.apply(node.op, node.dtype, operands, node.operands[-1].dtype)
            case View():
                if (aliased := strided_view(node, operands[0])) is not None:
                    return aliased
                read = partial(elements_at, operands[0])
                return self.view(node, self.grid(whole(node)), read).expand(node.shape)
            case Concat():
                return torch.cat(operands, node.axis)
            case Gather():
                read, at = partial(elements_at, operands[0]), self.grid(whole(node))
                return self.gather(node, at, read, operands[1:]).expand(node.shape)
            case Reduce():
                return reduce(node.op, operands[0], node.axes)
            case Contract():
                return contract(node, *operands)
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
        value = as_element(value, torch.int64) if type(value) is int else value
        return torch.tensor(value, dtype=dtype, device=self.device)

    def tensor(self, value: Any) -> Tensor:
        return torch.as_tensor(value, device=self.device)

    def grid(self, box: Box) -> Coordinates:
        return [
            torch.arange(side.start, side.stop, device=self.device).view(
                -1, *[1] * (len(box) - axis - 1)
            )
            for axis, side in enumerate(box)
        ]

    def iota(self, node: Iota, at: Coordinates) -> Tensor:
        return self.tensor(node.index.evaluate(_named(at)))

    def apply(
        self, op: str, dtype: torch.dtype, operands: list[Tensor], operand_type: torch.dtype
    ) -> Tensor:
        if operand_type == torch.uint64 and op in _ON_UINT64:
            with np.errstate(all="ignore"):
                result = _ON_UINT64[op](*(x.to(operand_type).numpy(force=True) for x in operands))
            return self.tensor(np.array(result)).to(dtype)
        if op == "cast":
            return cast_tensor(operands[0], dtype)
        if op == "bitcast":
            return operands[0].to(operand_type).view(dtype)
        if OPS[op].discrete:
            operands = [self.held(x.to(operand_type), operand_type) for x in operands]
        return OPS[op].function(*(x.to(compute_type(x.dtype)) for x in operands))

    def view(self, node: View, at: Coordinates, read: Reader) -> Tensor:
        grid, sizes = _named(at), node.source.shape
        point = [self.tensor(index.evaluate(grid)) for index in node.index]
        if node.mask:
            point = [i.clamp(0, size - 1) for i, size in zip(point, sizes, strict=True)]
        result = read(point)
        for bound in node.mask:
            fill = self.scalar(node.fill).to(result.dtype)
            result = torch.where(self.tensor(bound.evaluate(grid)), result, fill)
        return result

    def gather(
        self, node: Gather, at: Coordinates, read: Reader, positions: Sequence[Tensor]
    ) -> Tensor:
        grid, remaining, point, strays = _named(at), iter(positions), [], []
        for index, size in zip(node.index, node.source.shape, strict=True):
            if index is None:
                position = next(remaining).long()
                point.append(position.clamp(0, size - 1))
                if not node.clamp and not torch.equal(point[-1], position):
                    strays.append(point[-1] != position)
            else:
                point.append(self.tensor(index.evaluate(grid)))
        if strays and self.strict:
            raise index_error([node])
        result = read(point)
        for stray in strays if node.dtype in FLOATS else ():
            result = torch.where(stray, torch.nan, result)
        return result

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


def whole(node: Node) -> Box:
    return tuple(slice(0, size) for size in node.shape)


def strided_view(node: View, source: Tensor) -> Tensor | None:
    """The view as an alias of its source, if strides can express it."""
    offset = weighted_sum(node.index, source.stride())
    if node.mask or offset.depth or min(strides := steps(offset, node.rank), default=0) < 0:
        return None
    return source.as_strided(node.shape, strides, source.storage_offset() + offset.constant)


def elements_at(source: Tensor, at: Coordinates) -> Tensor:
    """By one offset: PyTorch would expand the index of every axis to the result's size."""
    if not at:
        return source
    span = sum((n - 1) * step for n, step in zip(source.shape, source.stride(), strict=True))
    terms = (i * step for i, step in zip(at, source.stride(), strict=True))
    return source.as_strided((span + 1,), (1,))[sum(sorted(terms, key=Tensor.numel))]


def reduce(op: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    kept = x.ndim - len(axes)
    rows = x.movedim(tuple(axes), tuple(range(kept, x.ndim)))
    rows = rows.reshape(*rows.shape[:kept], -1).to(compute_type(x.dtype))
    if op == "var":
        return rows.var(-1, correction=0)
    return getattr(rows, {"max": "amax", "min": "amin"}.get(op, op))(-1)


def contract(node: Contract, a: Tensor, b: Tensor) -> Tensor:
    """The operands may be blocks of the node's own."""
    device, outer = a.device, a.shape[: a.ndim - node.depth_rank]
    columns = b.shape[node.batch_rank : b.ndim - node.depth_rank]
    batch, depth = a.shape[: node.batch_rank].numel(), a.shape[len(outer) :].numel()
    if a.is_floating_point():
        wide = torch.promote_types(compute_type(a.dtype), node.dtype)
        a, b = a.to(wide), b.to(wide)
    else:  # only the CPU multiplies integer matrices
        a, b = a.long().cpu(), b.long().cpu()
    product = a.reshape(batch, -1, depth) @ b.reshape(batch, -1, depth).mT
    return product.reshape(outer + columns).to(device)


def _named(at: Coordinates) -> Mapping[str, Tensor]:
    return {axis_name(axis): values for axis, values in enumerate(at)}
