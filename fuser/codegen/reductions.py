"""The reductions of a group, as templates take them."""

import math
from dataclasses import dataclass, replace

import torch

from fuser.codegen import scalars
from fuser.codegen.body import Body
from fuser.codegen.scalars import ScalarPrinter, Value
from fuser.codegen.scope import COMBINE
from fuser.fusion.group import Group
from fuser.ir.index import Point
from fuser.ir.matching import Element, split_point
from fuser.ir.nodes import Node
from fuser.ir.scalar import Scalar, compute_type, reduction_identity


@dataclass(frozen=True)
class Reduction:
    """One reduction of `source` into the variable `name`. A variance is taken about `mean`."""

    name: str
    op: str
    count: int
    source: Element
    result: Element | None
    printer: ScalarPrinter
    # Whether `count` is a power of two at every size, so that its reciprocal is exact.
    is_block: bool
    mean: str = ""

    @property
    def dtype(self) -> torch.dtype:
        return compute_type(self.source.node.dtype)

    @property
    def type(self) -> str:
        return scalars.triton_type(self.dtype)

    @property
    def fill(self) -> Scalar:
        return reduction_identity(self.op, self.dtype)

    @property
    def identity(self) -> str:
        return scalars.literal(self.fill, self.dtype).text

    @property
    def typed_identity(self) -> str:
        return self.printer.bare(scalars.literal(self.fill, self.dtype))

    def combined(self, *texts: str) -> str:
        return self.printer.applied(COMBINE[self.op], [Value(text, self.dtype) for text in texts])

    def finished(self, total: str) -> str:
        if self.op not in ("mean", "var"):
            return total
        op, by = ("mul", 1 / self.count) if self.is_block else ("div", float(self.count))
        return self.printer.applied(op, [Value(total, self.dtype), scalars.literal(by, self.dtype)])


def split_outputs(group: Group) -> dict[str, dict[Node, Point]]:
    """The outputs with an element for each point of the loop, and those with one for each row."""
    per_row = {n: at for n, at in group.outputs.items() if n.numel < math.prod(group.space)}
    whole = {node: at for node, at in group.outputs.items() if node not in per_row}
    return {"row_outputs": per_row, "outputs": whole}


def reductions_of(body: Body) -> list[Reduction]:
    return [
        Reduction(
            body.fresh(node.op),
            node.op,
            node.count,
            Element(node.source, point),
            Element(node, split_point(node, point)[0]),
            body.printer,
            body.group.writes_partials,
        )
        for node, point in body.group.reductions.items()
    ]


def two_pass_reductions(body: Body) -> list[Reduction]:
    """Puts before each variance the mean of its source, whether or not the program wants it."""
    reductions = reductions_of(body)
    means = {reduction.source: reduction for reduction in reductions if reduction.op == "mean"}
    ordered: dict[str, Reduction] = {}
    for reduction in reductions:
        if reduction.op == "var":
            mean = means.get(reduction.source) or replace(
                reduction, name=body.fresh("mean"), op="mean", result=None
            )
            ordered.setdefault(mean.name, mean)
            reduction = replace(reduction, mean=mean.name)
        ordered.setdefault(reduction.name, reduction)
    return list(ordered.values())
