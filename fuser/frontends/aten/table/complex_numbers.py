"""Complex numbers as pairs of reals, for the ops that rotary embeddings use.

Kernels have no complex types. A complex result is a fallback that joins its two parts, and a later
lowering takes the parts from behind it. So it runs only if the complex tensor itself is needed.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx.node import map_aggregate

from fuser.frontends.aten.table.registry import Lowered, lowers
from fuser.frontends.fallbacks import leaves
from fuser.frontends.oplib import require
from fuser.frontends.oplib.arithmetic import binary
from fuser.frontends.oplib.fallbacks import in_pytorch
from fuser.ir import ops
from fuser.ir.nodes import Node, Opaque, Weight
from fuser.ir.ops import Operand

Parts = tuple[Node, Node]
Arguments = Mapping[str, Any]

_REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}
_JOIN, _REASON = "aten.complex", "kernels have no complex numbers"
# These act on each part alike, if all their data is complex.
_PARTWISE = {
    *("alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy", "resolve_conj"),
    *("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("permute", "transpose", "slice", "narrow", "select", "split", "split_with_sizes", "chunk"),
    *("unbind", "cat", "stack", "flip", "repeat", "index", "index_select", "neg", "add", "sub"),
    *("to", "_to_copy"),
}


def is_complex(value: Any) -> bool:
    return isinstance(value, Node) and value.dtype in _REAL


def lower_complex(op: Any, arguments: Arguments, lower: Callable[[Any, Arguments], Any]) -> Lowered:
    """A call with a complex operand. `lower` lowers the same op on real ones."""
    name, values = op.overloadpacket.__name__, list(arguments.values())
    if name in _WHOLE:
        return _WHOLE[name](*values)
    data: list[Any] = [x for x in leaves(values) if isinstance(x, Node | complex)]
    data = values[:2] if name in ("add", "sub") else data[:1] if "index" in name else data
    keeps_complex = arguments.get("dtype") is None or (
        name != "view" and arguments["dtype"] in _REAL
    )
    require(name in _PARTWISE and all(map(is_complex, data)) and keeps_complex, _REASON)
    parts = {node: _parts(node) for node in data}

    def lowered(side: int) -> Any:
        def part(x: Any) -> Any:
            return parts[x][side] if is_complex(x) else x

        changed = {key: map_aggregate(value, part) for key, value in arguments.items()}
        return lower(op, changed | ({"dtype": _REAL[t]} if (t := changed.get("dtype")) else {}))

    real, imaginary = lowered(0), lowered(1)
    return join(real, imaginary) if isinstance(real, Node) else list(map(join, real, imaginary))


@lowers("complex")
def join(real: Node, imaginary: Node) -> Node:
    require(real.dtype == imaginary.dtype and real.dtype in _REAL.values(), _REASON)
    shape = ops.broadcast_shapes([real.shape, imaginary.shape])
    parts = [ops.broadcast(part, shape) for part in (real, imaginary)]
    dtype = real.dtype.to_complex()
    return in_pytorch(_JOIN, _REASON, torch.ops.aten.complex.default, parts, (shape, dtype))[0]


@lowers("polar")
def polar(length: Node, angle: Node) -> Node:
    require(length.dtype == angle.dtype, _REASON)
    return join(*(ops.mul(length, ops.apply(op, angle)) for op in ("cos", "sin")))


@lowers("view_as_complex")
def view_as_complex(pairs: Node) -> Node:
    return join(ops.select(pairs, -1, 0), ops.select(pairs, -1, 1))


def _parts(z: Node) -> Parts:
    if isinstance(z, Opaque) and z.call.name == _JOIN:
        return z.operands[0], z.operands[1]
    if z.dtype == torch.complex64 and (not isinstance(z, Weight) or z.aligned):
        pairs = ops.bitcast(ops.unpack(z, 4), torch.float32)  # both are loaded as one integer
        return ops.select(pairs, -1, 0), ops.select(pairs, -1, 1)
    real, imaginary = (
        in_pytorch(str(op), _REASON, op.default, [z], (z.shape, _REAL[z.dtype]))[0]
        for op in (torch.ops.aten.real, torch.ops.aten.imag)
    )
    return real, imaginary


def _multiply(x: Operand | complex, y: Operand | complex) -> Node:
    """A real factor counts as complex, as in PyTorch, which matters beside an inf."""

    def parts(z: Any) -> tuple[Operand, Operand]:
        if isinstance(z, Node):
            return _parts(z) if is_complex(z) else (z, ops.full(z.shape, 0, z.dtype))
        return z.real, z.imag

    (a, b), (c, d) = parts(x), parts(y)
    real = binary("sub", binary("mul", a, c), binary("mul", b, d))
    return join(real, binary("add", binary("mul", a, d), binary("mul", b, c)))


def _conjugate(z: Node) -> Node:
    real, imaginary = _parts(z)
    return join(real, ops.apply("neg", imaginary))


_WHOLE: dict[str, Callable[..., Node]] = {
    "mul": _multiply,
    "real": lambda z: _parts(z)[0],
    "imag": lambda z: _parts(z)[1],
    "view_as_real": lambda z: ops.concat([ops.unsqueeze(part, -1) for part in _parts(z)], -1),
    **dict.fromkeys(("conj", "_conj", "conj_physical"), _conjugate),
}
