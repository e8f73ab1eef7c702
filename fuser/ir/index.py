"""Index algebra: integer expressions over bounded variables, kept in a normal form.

An `Index` is a constant plus a sum of coefficient x atom, and an atom is a variable, a floor
division or a modulo. Every rewrite here is exact for all values of the variables in their ranges.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

Shape = tuple[int, ...]
memoised = lru_cache(maxsize=1 << 11)


@dataclass(frozen=True)
class Var:
    """A variable that runs over `0..size - 1`."""

    name: str
    size: int

    @property
    def span(self) -> tuple[int, int]:
        return 0, self.size - 1

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Div:
    """A floor division by a positive constant."""

    inner: Index
    by: int

    @property
    def span(self) -> tuple[int, int]:
        return self.inner.low // self.by, self.inner.high // self.by

    def __str__(self) -> str:
        return f"({self.inner}) // {self.by}"


@dataclass(frozen=True)
class Mod:
    """A remainder by a positive constant, which is never negative."""

    inner: Index
    by: int

    @property
    def span(self) -> tuple[int, int]:
        return 0, self.by - 1

    def __str__(self) -> str:
        return f"({self.inner}) % {self.by}"


Atom = Var | Div | Mod


class Index:
    """An immutable integer expression, whose values lie in `low..high`, both included."""

    def __init__(self, terms: Mapping[Atom, int], constant: int = 0) -> None:
        kept = [(atom, factor) for atom, factor in terms.items() if factor]
        if len(kept) > 1:
            kept.sort(key=lambda term: (-abs(term[1]), str(term[0])))
        self.terms = tuple(kept)
        self.constant = self.low = self.high = constant
        for atom, factor in kept:
            low, high = atom.span
            self.low += factor * (low if factor > 0 else high)
            self.high += factor * (high if factor > 0 else low)
        self._hash = hash((self.terms, constant))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Index)
            and self.constant == other.constant
            and self.terms == other.terms
        )

    def __repr__(self) -> str:
        parts = [str(atom) if factor == 1 else f"{atom} * {factor}" for atom, factor in self.terms]
        if self.constant or not parts:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -", "- ")

    def __add__(self, other: Index | int) -> Index:
        return weighted_sum((self, as_index(other)), (1, 1))

    def __sub__(self, other: Index | int) -> Index:
        return weighted_sum((self, as_index(other)), (1, -1))

    def __rsub__(self, other: int) -> Index:
        return as_index(other) - self

    def __mul__(self, factor: int) -> Index:
        return weighted_sum((self,), (factor,))

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, by: int) -> Index:
        return _divide(self, by)

    def __mod__(self, by: int) -> Index:
        return _modulo(self, by)

    @cached_property
    def variables(self) -> frozenset[str]:
        return frozenset().union(
            *({a.name} if isinstance(a, Var) else a.inner.variables for a, _ in self.terms)
        )

    @cached_property
    def depth(self) -> int:
        """How deeply divisions nest: 0 for an affine expression."""
        return max((1 + a.inner.depth for a, _ in self.terms if not isinstance(a, Var)), default=0)

    @property
    def atom(self) -> Atom | None:
        """The atom that this expression is, if it is no more than one."""
        if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.constant:
            return self.terms[0][0]
        return None

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """The value for variables given as ints, arrays, tensors or other `Index`es."""
        total: Any = self.constant
        for atom, factor in self.terms:
            if isinstance(atom, Var):
                value = values[atom.name]
            else:
                inner = atom.inner.evaluate(values)
                value = inner // atom.by if isinstance(atom, Div) else inner % atom.by
            total = total + (value if factor == 1 else value * factor)
        return total

    def replaced(self, name: str, value: Index) -> Index:
        """The expression with `value` for one of its variables."""
        total = as_index(self.constant)
        for atom, factor in self.terms:
            if isinstance(atom, Var):
                part = value if atom.name == name else Index({atom: 1})
            else:
                inner = atom.inner.replaced(name, value)
                part = inner // atom.by if isinstance(atom, Div) else inner % atom.by
            total += part * factor
        return total

    def factored(self, unit: int) -> tuple[Index, Index]:
        """`(whole, rest)` with `self == whole * unit + rest`, split term by term."""
        whole = {atom: factor // unit for atom, factor in self.terms if factor % unit == 0}
        rest = {atom: factor for atom, factor in self.terms if factor % unit}
        return Index(whole, self.constant // unit), Index(rest, self.constant % unit)

    def carry_free(self, multiple: int) -> tuple[int, Index, Index] | None:
        """`(unit, whole, rest)` for a divisor of `multiple` above 1 with `0 <= rest < unit`."""
        unit = abs(multiple)
        for _, factor in self.terms:
            unit = math.gcd(unit, factor)
            if unit == 1:
                break
            whole, rest = self.factored(unit)
            if rest.low >= 0 and rest.high < unit:
                return unit, whole, rest
        return None


Point = tuple[Index, ...]
ZERO = Index({})


def as_index(value: Index | int) -> Index:
    return value if isinstance(value, Index) else Index({}, value)


def variable(name: str, size: int) -> Index:
    return Index({Var(name, size): 1}) if size > 1 else ZERO


def axis_name(axis: int) -> str:
    return f"i{axis}"


@memoised
def axes(shape: Shape) -> Point:
    """The variables in which a node of this shape states its index expressions."""
    return tuple(variable(axis_name(axis), size) for axis, size in enumerate(shape))


@memoised
def compose(indices: Point, point: Point) -> Point:
    """Expressions over a node's `axes`, taken at `point`."""
    values = {axis_name(axis): value for axis, value in enumerate(point)}
    return tuple(as_index(index.evaluate(values)) for index in indices)


@memoised
def weighted_sum(indices: Point, factors: Shape) -> Index:
    terms: dict[Atom, int] = {}
    constant = 0
    for index, scale in zip(indices, factors, strict=True):
        constant += index.constant * scale
        for atom, factor in index.terms:
            terms[atom] = terms.get(atom, 0) + factor * scale
    return _join_digits(Index(terms, constant))


def contiguous_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def ravel(point: Iterable[Index], shape: Sequence[int]) -> Index:
    return weighted_sum(tuple(point), contiguous_strides(shape))


@memoised
def unravel(flat: Index, shape: Shape) -> Point:
    """Row-major digits of `flat`. The leading one is not wrapped, so overruns stay visible."""
    leading = next((axis for axis, size in enumerate(shape) if size > 1), None)
    return tuple(
        flat // stride if axis == leading else flat // stride % size
        for axis, (size, stride) in enumerate(zip(shape, contiguous_strides(shape), strict=True))
    )


def steps(index: Index, rank: int) -> Shape:
    """How far `index` moves for the first step along each axis: its strides, if it is affine."""
    origin = dict.fromkeys(index.variables, 0)
    start = index.evaluate(origin)
    return tuple(index.evaluate(origin | {axis_name(axis): 1}) - start for axis in range(rank))


def _join_digits(index: Index) -> Index:
    """Undoes `unravel`: `x // m * m + x % m` is `x`, and `x // m % n * m + x % m` is `x % mn`."""
    if len(index.terms) < 2:
        return index
    terms = dict(index.terms)
    for low, factor in index.terms:
        if not isinstance(low, Mod):
            continue
        quotient, weight = low.inner // low.by, factor * low.by
        pairs = [(quotient, low.inner)] + [
            (quotient % high.by, low.inner % (low.by * high.by))
            for high, its_factor in index.terms
            if isinstance(high, Mod) and its_factor == weight
        ]
        for upper, joined in pairs:
            if upper.atom is None or terms.get(upper.atom) != weight:
                continue
            del terms[low], terms[upper.atom]
            return weighted_sum((Index(terms, index.constant), joined), (1, factor))
    return index


@memoised
def _divide(index: Index, by: int) -> Index:
    whole, rest = index.factored(by)
    if rest.low // by == rest.high // by:
        return whole + rest.low // by
    if split := rest.carry_free(by):
        unit, upper, _ = split
        return whole + upper // (by // unit)
    if isinstance(digit := rest.atom, Mod) and digit.by % by == 0:
        return whole + digit.inner // by % (digit.by // by)
    for atom, factor in rest.terms:
        if isinstance(atom, Div) and factor == 1:
            others = Index({a: f for a, f in rest.terms if a != atom}, rest.constant)
            return whole + (others * atom.by + atom.inner) // (atom.by * by)
    return whole + Index({Div(rest, by): 1})


@memoised
def _modulo(index: Index, by: int) -> Index:
    _, rest = index.factored(by)
    if rest.low // by == rest.high // by:
        return rest - rest.low // by * by
    if split := rest.carry_free(by):
        unit, upper, lower = split
        # Not `+`, which would join the digits into the expression being simplified.
        scaled = upper % (by // unit) * unit
        terms = dict(scaled.terms)
        for atom, factor in lower.terms:
            terms[atom] = terms.get(atom, 0) + factor
        return Index(terms, scaled.constant + lower.constant)
    if isinstance(digit := rest.atom, Mod) and digit.by % by == 0:
        return digit.inner % by
    return Index({Mod(rest, by): 1})
