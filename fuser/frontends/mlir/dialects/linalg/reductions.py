"""Turns a body that updates its outputs step by step into reductions.

The ops that do not depend on an output are run as they are. What remains must be one of: an
arithmetic op of the output and a term; a choice between the two by comparing them; or the choice of
a companion, such as a position, by the comparison that another output makes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fuser.errors import FuserError
from fuser.frontends.mlir.dialects import arith
from fuser.frontends.mlir.dialects.bodies import run_body
from fuser.frontends.mlir.dialects.linalg.contractions import accumulated, sum_of_products
from fuser.frontends.mlir.dialects.linalg.nest import Nest
from fuser.frontends.mlir.interpreter import Site
from fuser.frontends.mlir.records import Operation, Region, Value
from fuser.ir import ops
from fuser.ir.index import axes, ravel
from fuser.ir.nodes import Fill, Node
from fuser.ir.scalar import INTEGERS, lowest, reduction_identity

_SUMS = ("addf", "addi")
_EXTREMES = {
    op + suffix: op for op in ("max", "min") for suffix in ("f", "imumf", "numf", "si", "ui")
}
_ON_NUMBERS = dict.fromkeys(_SUMS, "sum") | dict.fromkeys(("mulf", "muli"), "prod") | _EXTREMES
_ON_BITS = {"andi": "min", "muli": "min", "minui": "min", "ori": "max", "maxui": "max"}
# What each does to one bit of every term.
_BITWISE = {"andi": "min", "ori": "max", "xori": "sum"}
_MIRRORED = {"gt": "lt", "ge": "le", "lt": "gt", "le": "ge"}


def reduce_by(combiner: str, initial: Node, terms: Node, over: Sequence[int]) -> Node:
    """`initial` and then `terms` along `over`, combined by the `arith` op of that name."""
    op = (_ON_BITS if terms.dtype == torch.bool else _ON_NUMBERS).get(combiner)
    if terms.dtype == torch.bool and combiner in ("xori", "addi"):
        count = ops.reduce("sum", ops.cast(terms, torch.int32), over, keepdim=True)
        return ops.apply("xor", initial, arith.convert(count, torch.bool))
    if terms.dtype in INTEGERS and combiner in _BITWISE:
        places = ops.iota((8 * terms.dtype.itemsize,), 0, terms.dtype)
        bits = ops.apply("and", ops.apply("shr", ops.unsqueeze(terms, -1), places), 1)
        kept = ops.apply("and", ops.reduce(_BITWISE[combiner], bits, over, keepdim=True), 1)
        return arith.BINARY[combiner](
            ops.reduce("sum", ops.apply("shl", kept, places), [-1]), initial
        )
    if op is None:
        raise _unrecognised()
    if combiner.endswith("numf"):
        best = ops.reduce(op, _without_nans(op, terms), over, keepdim=True)
        if isinstance(initial, Fill) and not math.isnan(initial.value):
            return ops.apply(f"{op}imum", best, initial)
        nothing = ops.reduce("min", arith.is_nan(terms), over, keepdim=True)
        total = ops.where(nothing, math.nan, best)
    elif combiner.endswith("ui"):
        ordered = ops.reduce(op, arith.in_unsigned_order(terms), over, keepdim=True)
        total = arith.in_unsigned_order(ordered)
    else:
        total = ops.reduce(op, terms, over, keepdim=True)
    return accumulated(initial, total) if op == "sum" else arith.BINARY[combiner](total, initial)


@dataclass(frozen=True)
class _Selection:
    """A compare-and-select. It takes `taken` if `term` beats the output `best`, as `op` says."""

    term: Value
    best: Value
    taken: Value
    op: str
    wins_ties: bool
    # The suffix of the `arith` op that compares in the same way.
    kind: str


class Accumulation:
    """The body of an op that has reduction loops."""

    def __init__(self, site: Site, nest: Nest, region: Region) -> None:
        self.site, self.nest = site, nest
        *operations, terminator = region.operations
        first_output = len(nest.operands) - site.op.result_count
        outputs = [Value(name) for name, _ in region.arguments[first_output:]]
        self.positions = {output: first_output + n for n, output in enumerate(outputs)}
        self.yielded = dict(zip(outputs, terminator.operands, strict=True))
        self.definitions = {Value(op.results[0][0]): op for op in operations if op.results}
        self.carried = {output.name for output in outputs}
        free: list[Operation] = []
        for op in operations:
            if not any(operand.name in self.carried for operand in op.operands):
                free.append(op)
            elif op.results:
                self.carried.update(name for name, _ in op.results)
            else:
                raise _unrecognised()
        used = dict.fromkeys(operand for op in region.operations for operand in op.operands)
        wanted = [value for value in used if value.name not in self.carried]
        ending = Operation(terminator.name, terminator.offset, operands=wanted)
        arguments = [nest.read(position) for position in range(len(nest.operands))]
        values = run_body(site, Region(region.arguments, [*free, ending]), nest.loops, arguments)
        self.values = dict(zip(wanted, values, strict=True))

    def results(self) -> list[Node]:
        return [self.nest.write(at, self._final(output)) for output, at in self.positions.items()]

    def _final(self, output: Value) -> Node:
        at = self.positions[output]
        initial, over = self.nest.read(at), self.nest.reduced(at)
        step = self._definition(self.yielded[output])
        name = step.name.partition(".")[2]
        if name == "select":
            return self._chosen(output, self._selection(step, output))
        if name == "fma" and step.operands[2] == output:
            return accumulated(initial, self._products(at, step.operands[:2]))
        term = self._other(step, output)
        if name in ("subf", "subi") and step.operands[0] == output:
            total = ops.reduce("sum", self._spread(term, over), over, keepdim=True)
            return arith.BINARY[name](initial, total)
        product = self.definitions.get(term)
        is_product = product and product.name in ("arith.mulf", "arith.muli")
        if product and is_product and name in _SUMS and initial.dtype != torch.bool:
            return accumulated(initial, self._products(at, product.operands))
        return reduce_by(name, initial, self._spread(term, over), over)

    def _products(self, at: int, factors: Sequence[Value]) -> Node:
        a, b = map(self._value, factors)
        return sum_of_products(self.nest, at, a, b)

    def _chosen(self, output: Value, selection: _Selection) -> Node:
        at = self.positions[output]
        initial, over = self.nest.read(at), self.nest.reduced(at)
        terms = self._spread(selection.term, over)
        if selection.best != output:
            return self._companion(selection, initial, terms, over)
        if selection.taken != selection.term:
            raise _unrecognised()
        if selection.kind != "numf":
            return reduce_by(selection.op + selection.kind, initial, terms, over)
        best = ops.reduce(selection.op, _without_nans(selection.op, terms), over, keepdim=True)
        return ops.apply(f"{selection.op}imum", best, initial)

    def _companion(
        self, selection: _Selection, initial: Node, terms: Node, over: list[int]
    ) -> Node:
        """What was taken at the last step that won, or `initial` if none did."""
        op, leader = selection.op, self.positions[selection.best]
        if self.nest.reduced(leader) != over:
            raise _unrecognised()
        start, sizes = self.nest.read(leader), [self.nest.loops[loop] for loop in over]
        count = math.prod(sizes)
        step = ops.index_values(terms.shape, ravel([axes(terms.shape)[a] for a in over], sizes))
        if selection.kind == "ui":
            terms, start = arith.in_unsigned_order(terms), arith.in_unsigned_order(start)
        eligible = ops.apply("eq", terms, terms)
        if self._leader_kind(selection) in ("imumf", "f"):  # nothing beats a NaN once it is held
            poisoned = ops.reduce("min", ops.where(eligible, count, step), over, keepdim=True)
            eligible = ops.apply("lt", step, poisoned)
        competing = ops.where(eligible, terms, reduction_identity(op, terms.dtype))
        best = ops.reduce(op, competing, over, keepdim=True)
        beats = ("g" if op == "max" else "l") + ("e" if selection.wins_ties else "t")
        won = ops.apply("and", ops.apply("eq", terms, best), ops.apply(beats, terms, start))
        end, never = ("max", -1) if selection.wins_ties else ("min", count)
        winners = ops.where(ops.apply("and", won, eligible), step, never)
        winner = ops.reduce(end, winners, over, keepdim=True)
        offered = self._value(selection.taken)
        taken = ops.where(ops.apply("eq", step, winner), offered, lowest(offered.dtype))
        picked = ops.reduce("max", taken, over, keepdim=True)
        return ops.where(ops.apply("eq", winner, never), initial, picked)

    def _leader_kind(self, selection: _Selection) -> str:
        """How the output that `selection` compares with is updated, which must be by that term."""
        step = self._definition(self.yielded[selection.best])
        if step.name == "arith.select":
            own = self._selection(step, selection.best)
            term, combiner = own.taken, own.op + own.kind
        else:
            term, combiner = self._other(step, selection.best), step.name.partition(".")[2]
        kind = combiner[3:]
        comparable = ("numf", "imumf", "f") if selection.kind == "numf" else (selection.kind,)
        agrees = _EXTREMES.get(combiner) == selection.op and kind in comparable
        if term != selection.term or not agrees or selection.kind == "imumf":
            raise _unrecognised()
        return kind

    def _selection(self, select: Operation, output: Value) -> _Selection:
        condition, chosen, otherwise = select.operands
        comparison = self._definition(condition)
        if comparison.name not in ("arith.cmpf", "arith.cmpi") or output not in (chosen, otherwise):
            raise _unrecognised()
        predicate = arith.predicate_name(comparison.name, comparison.attributes["predicate"])
        family, relation = predicate[0], predicate[1:]
        term, best = comparison.operands
        if relation not in _MIRRORED or (term in self.positions) == (best in self.positions):
            raise _unrecognised()
        if term in self.positions:
            term, best, relation = best, term, _MIRRORED[relation]
        kept_if_true = chosen == output
        if kept_if_true:
            relation = arith.OPPOSITE[relation]
        kind = family + "i"
        if comparison.name == "arith.cmpf":
            # If a NaN is taken, the result depends on the order of the steps, which is free.
            kind = "numf" if (family == "o") != kept_if_true else "imumf"
        op, taken = "max" if relation[0] == "g" else "min", otherwise if kept_if_true else chosen
        return _Selection(term, best, taken, op, relation[1] == "e", kind)

    def _definition(self, value: Value) -> Operation:
        if value not in self.definitions:
            raise _unrecognised()
        return self.definitions[value]

    def _other(self, step: Operation, output: Value) -> Value:
        if len(step.operands) != 2 or output not in step.operands:
            raise _unrecognised()
        return step.operands[step.operands[0] == output]

    def _value(self, value: Value) -> Node:
        if value not in self.values:
            raise _unrecognised()
        return self.values[value]

    def _spread(self, value: Value, over: Sequence[int]) -> Node:
        """A term counts once for each step, though it may not vary."""
        x = self._value(value)
        steps = tuple(size if loop in over else 1 for loop, size in enumerate(self.nest.loops))
        return ops.broadcast(x, ops.broadcast_shapes([x.shape, steps]))


def _without_nans(op: str, x: Node) -> Node:
    return ops.where(arith.is_nan(x), reduction_identity(op, x.dtype), x)


def _unrecognised() -> FuserError:
    return FuserError(
        "its body updates an output in a way that is no reduction that fuser knows",
        remedy="It knows sums, products, extremes and their positions, and bitwise ops.",
    )
