"""Scalar arithmetic, which applies to whole tensors too.

Integers are signless, and each op says how it reads them. Read as signed, an i1 is 0 or -1.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fuser.errors import FuserError
from fuser.frontends.mlir.dialects import util
from fuser.frontends.mlir.dialects.sizes import fits, index_of
from fuser.frontends.mlir.dialects.stablehlo.bits import shift_right_logical
from fuser.frontends.mlir.interpreter import Site
from fuser.frontends.mlir.records import Elements, Operation
from fuser.frontends.mlir.registry import lowers
from fuser.frontends.oplib.arithmetic import floor_divide
from fuser.ir import ops
from fuser.ir.index import Index
from fuser.ir.nodes import Node
from fuser.ir.scalar import FLOATS, UNSIGNED, Scalar, highest, lowest

Binary = Callable[[Node, Node], Node]

# These only allow a compiler liberties.
HINTS = ("fastmath", "overflow", "overflowFlags", "isExact", "nonNeg")
_HINT_WORDS = ("exact", "nneg", "to_nearest_even")

# In the order of their numbers, which generic forms use.
FLOAT_PREDICATES = (
    *("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord"),
    *("ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true"),
)
INTEGER_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
OPPOSITE = {"gt": "le", "ge": "lt", "lt": "ge", "le": "gt", "eq": "ne", "ne": "eq"}


def convert(x: Node, dtype: torch.dtype, *, unsigned: bool = False) -> Node:
    """Extends, truncates or converts. `unsigned` is about whichever side is an integer."""
    if x.dtype == dtype:
        return x
    if dtype == torch.bool:
        whole = ops.cast(x, torch.int32) if x.dtype in FLOATS else x
        return ops.cast(ops.apply("and", whole, 1), dtype)
    if x.dtype == torch.bool:
        return ops.cast(x, dtype) if unsigned else ops.sub(0, ops.cast(x, dtype))
    if x.dtype in FLOATS:
        return _float_to_unsigned(x, dtype) if unsigned else ops.cast(x, dtype)
    index = index_of(x)
    if index is not None and fits(index, x.dtype) and (index.low >= 0 or not unsigned):
        if dtype not in FLOATS and fits(index, dtype):
            return ops.index_values(x.shape, index, dtype)
        return ops.cast(x, dtype)
    return _from_unsigned(x, dtype) if unsigned else ops.cast(x, dtype)


def _from_unsigned(x: Node, dtype: torch.dtype) -> Node:
    if x.dtype != torch.int64:
        mask = (1 << 8 * x.dtype.itemsize) - 1
        return ops.cast(ops.apply("and", ops.cast(x, torch.int64), mask), dtype)
    if dtype not in FLOATS:
        return ops.cast(x, dtype)
    # Keeping the lowest bit makes the half round as the whole would.
    half = ops.apply("or", _unsigned_half(x), ops.apply("and", x, 1))
    return ops.where(ops.apply("lt", x, 0), ops.mul(ops.cast(half, dtype), 2), ops.cast(x, dtype))


def _unsigned_half(x: Node) -> Node:
    return ops.apply("and", ops.apply("shr", x, 1), highest(x.dtype))


def _float_to_unsigned(x: Node, dtype: torch.dtype) -> Node:
    if dtype == torch.int64:
        wide = ops.widen(x)
        x = ops.where(ops.apply("ge", wide, 2.0**63), ops.sub(wide, 2.0**64), wide)
    return ops.cast(ops.cast(x, torch.int64), dtype)


def in_unsigned_order(x: Node) -> Node:
    """Maps unsigned order onto signed order, and back."""
    if x.dtype == torch.bool or x.dtype in UNSIGNED:
        return x
    return ops.apply("xor", x, lowest(x.dtype))


def _unsigned_extreme(op: str, a: Node, b: Node) -> Node:
    return in_unsigned_order(ops.apply(op, in_unsigned_order(a), in_unsigned_order(b)))


def _divide_unsigned(a: Node, b: Node) -> Node:
    """Half of `a` is never negative, and doubling its quotient falls short by one at most."""
    half = _unsigned_half(a)
    estimate = ops.where(ops.apply("lt", b, 0), 0, ops.mul(ops.div(half, b), 2))
    left = ops.sub(a, ops.mul(estimate, b))
    short = ops.apply("ge", in_unsigned_order(left), in_unsigned_order(b))
    return ops.add(estimate, ops.cast(short, a.dtype))


def _remainder_unsigned(a: Node, b: Node) -> Node:
    return ops.sub(a, ops.mul(_divide_unsigned(a, b), b))


def _divide_up_unsigned(a: Node, b: Node) -> Node:
    return ops.where(ops.apply("eq", a, 0), 0, ops.add(_divide_unsigned(ops.sub(a, 1), b), 1))


def _divide_up(a: Node, b: Node) -> Node:
    inexact = ops.apply("ne", ops.apply("rem", a, b), 0)
    return ops.add(floor_divide(a, b), ops.cast(inexact, a.dtype))


def _skipping_nan(op: str, a: Node, b: Node) -> Node:
    return ops.where(is_nan(a), b, ops.where(is_nan(b), a, ops.apply(op, a, b)))


def is_nan(x: Node) -> Node:
    return ops.apply("ne", x, x)


def _folded(name: str, a: Index, b: Index) -> Index | None:
    """Arithmetic on loop indices stays an expression, so that reading at it is a view."""
    if name in ("addi", "subi"):
        return a + b if name == "addi" else a - b
    if name == "muli" and not (a.terms and b.terms):
        return b * a.constant if b.terms else a * b.constant
    if a.low < 0 or b.terms or b.constant < 1:
        return None
    if name in ("divsi", "divui", "floordivsi"):
        return a // b.constant
    if name in ("ceildivsi", "ceildivui"):
        return (a + (b.constant - 1)) // b.constant
    return a % b.constant if name in ("remsi", "remui") else None


def _integer_op(name: str, function: Binary, a: Node, b: Node) -> Node:
    if a.dtype == torch.bool and name not in ("andi", "ori", "xori"):
        wide = (convert(x, torch.int8, unsigned=name.endswith("ui")) for x in (a, b))
        return convert(function(*wide), torch.bool)
    left, right = index_of(a), index_of(b)
    if left is not None and right is not None:
        index = _folded(name, left, right)
        if index is not None and all(fits(i, a.dtype) for i in (left, right, index)):
            return ops.index_values(ops.broadcast_shapes([a.shape, b.shape]), index, a.dtype)
    return function(a, b)


_INTEGER_OPS: dict[str, Binary] = {
    "addi": ops.add,
    "subi": ops.sub,
    "muli": ops.mul,
    "divsi": ops.div,
    "divui": _divide_unsigned,
    "floordivsi": floor_divide,
    "ceildivsi": _divide_up,
    "ceildivui": _divide_up_unsigned,
    "remsi": partial(ops.apply, "rem"),
    "remui": _remainder_unsigned,
    "maxsi": ops.maximum,
    "minsi": ops.minimum,
    "maxui": partial(_unsigned_extreme, "maximum"),
    "minui": partial(_unsigned_extreme, "minimum"),
    "andi": partial(ops.apply, "and"),
    "ori": partial(ops.apply, "or"),
    "xori": partial(ops.apply, "xor"),
    "shli": partial(ops.apply, "shl"),
    "shrsi": partial(ops.apply, "shr"),
    "shrui": shift_right_logical,
}
BINARY: dict[str, Binary] = {
    **{name: partial(_integer_op, name, function) for name, function in _INTEGER_OPS.items()},
    "addf": ops.add,
    "subf": ops.sub,
    "mulf": ops.mul,
    "divf": ops.div,
    "remf": partial(ops.apply, "rem"),
    **dict.fromkeys(("maximumf", "maxf"), ops.maximum),
    **dict.fromkeys(("minimumf", "minf"), ops.minimum),
    "maxnumf": partial(_skipping_nan, "maximum"),
    "minnumf": partial(_skipping_nan, "minimum"),
}


def _without_hint_words(op: Operation) -> None:
    op.positional = [word for word in op.positional if word not in _HINT_WORDS]


_HINTED: dict[str, Any] = {"ignored": HINTS, "normalise": _without_hint_words}


@lowers(*(f"arith.{name}" for name in BINARY), **_HINTED)
def binary(site: Site, a: Node, b: Node) -> Node:
    return BINARY[site.op.name.removeprefix("arith.")](a, b)


@lowers("arith.negf", **_HINTED)
def negate(site: Site, x: Node) -> Node:
    return ops.apply("neg", x)


@lowers("arith.constant", positional=["value"])
def constant(site: Site, *, value: Elements | Scalar) -> Node:
    if isinstance(value, bool):
        return ops.full((), value, torch.bool)
    if isinstance(value, float):  # the text has more digits than the type holds
        value = torch.tensor(value, dtype=site.result_type.dtype).item()
    return util.constant(site, value=value)


@lowers("arith.select")
def select(site: Site, condition: Node, chosen: Node, otherwise: Node) -> Node:
    return ops.where(condition, chosen, otherwise)


def predicate_name(op: str, predicate: str | int) -> str:
    names = FLOAT_PREDICATES if op == "arith.cmpf" else INTEGER_PREDICATES
    if isinstance(predicate, int) and not isinstance(predicate, bool):
        predicate = dict(enumerate(names)).get(predicate, predicate)
    if (name := str(predicate).lower()) not in names:
        raise FuserError(f"there is no predicate `{predicate}`")
    return name


@lowers("arith.cmpf", positional=["predicate"], ignored=HINTS)
def compare_floats(site: Site, a: Node, b: Node, *, predicate: str | int) -> Node:
    match name := predicate_name(site.op.name, predicate):
        case "true" | "false":
            return ops.full(ops.broadcast_shapes([a.shape, b.shape]), name == "true", torch.bool)
        case "uno" | "ord":
            either, negated = ops.apply("or", is_nan(a), is_nan(b)), name == "ord"
        case "one" | "ueq":
            either = ops.apply("or", ops.apply("lt", a, b), ops.apply("gt", a, b))
            negated = name == "ueq"
        case _ if name == "une" or name.startswith("o"):
            return ops.apply(name[1:], a, b)
        case _:
            either, negated = ops.apply(OPPOSITE[name[1:]], a, b), True
    return ops.apply("not", either) if negated else either


@lowers("arith.cmpi", positional=["predicate"])
def compare_integers(site: Site, a: Node, b: Node, *, predicate: str | int) -> Node:
    name = predicate_name(site.op.name, predicate)
    if a.dtype == torch.bool:
        a, b = (convert(x, torch.int8) for x in (a, b))
    if name.startswith("u"):
        a, b = in_unsigned_order(a), in_unsigned_order(b)
    return ops.apply(name[-2:], a, b)


_SIGNED_CASTS = ("extf", "truncf", "extsi", "trunci", "sitofp", "fptosi", "index_cast")
_UNSIGNED_CASTS = ("extui", "uitofp", "fptoui", "index_castui")


@lowers(*(f"arith.{name}" for name in _SIGNED_CASTS + _UNSIGNED_CASTS), **_HINTED)
def cast(site: Site, x: Node) -> Node:
    unsigned = site.op.name.endswith(_UNSIGNED_CASTS)
    return convert(x, site.result_type.dtype, unsigned=unsigned)


@lowers("arith.bitcast", "tensor.bitcast")
def bitcast(site: Site, x: Node) -> Node:
    return ops.bitcast(x, site.result_type.dtype)
