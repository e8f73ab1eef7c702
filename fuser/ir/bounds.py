"""Conditions on indices: where a view is valid, and where a load is inside its tensor."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fuser.ir.index import ZERO, Div, Index, Point, Shape, compose, memoised


@dataclass(frozen=True)
class Bound:
    """One inequality of a mask: `index < limit` if `upper`, otherwise `index >= limit`."""

    index: Index
    limit: int
    upper: bool

    def __str__(self) -> str:
        return f"{self.index} {'<' if self.upper else '>='} {self.limit}"

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        value = self.index.evaluate(values)
        return value < self.limit if self.upper else value >= self.limit


# A mask holds where all its bounds do.
Mask = frozenset[Bound]
ALWAYS: Mask = frozenset()
NEVER: Mask = frozenset({Bound(ZERO, 0, upper=True)})


def below(index: Index, limit: int) -> Mask:
    return _bound(index, limit, upper=True)


def at_least(index: Index, limit: int) -> Mask:
    return _bound(index, limit, upper=False)


def all_of(masks: Iterable[Mask]) -> Mask:
    """The conjunction, with only the tightest of the bounds on one side of one expression."""
    tightest: dict[tuple[Index, bool], int] = {}
    for mask in masks:
        if mask == NEVER:
            return NEVER
        for bound in mask:
            key, tighter = (bound.index, bound.upper), min if bound.upper else max
            tightest[key] = tighter(bound.limit, tightest.get(key, bound.limit))
    return frozenset(Bound(index, limit, upper) for (index, upper), limit in tightest.items())


@memoised
def inside(point: Point, shape: Shape) -> Mask:
    pairs = zip(point, shape, strict=True)
    return all_of(side for i, size in pairs for side in (at_least(i, 0), below(i, size)))


@memoised
def mask_at(mask: Mask, point: Point) -> Mask:
    """A mask over a node's `axes`, taken at `point`."""
    return all_of(_bound(compose((b.index,), point)[0], b.limit, b.upper) for b in mask)


def _bound(index: Index, limit: int, upper: bool) -> Mask:
    if index.high < limit:
        return ALWAYS if upper else NEVER
    if index.low >= limit:
        return NEVER if upper else ALWAYS
    index, limit = index - index.constant, limit - index.constant
    if isinstance(atom := index.atom, Div):
        return _bound(atom.inner, limit * atom.by, upper)
    if split := index.carry_free(limit):
        unit, whole, _ = split
        return _bound(whole, limit // unit, upper)
    return frozenset({Bound(index, limit, upper)})
