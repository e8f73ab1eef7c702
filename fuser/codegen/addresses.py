"""Prints index expressions, masks and pointers in the variables of a tile."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from fuser.codegen.body import Body
from fuser.codegen.printer import INT32_LIMIT
from fuser.codegen.scalars import Value
from fuser.codegen.tiles import Dim
from fuser.ir.bounds import NEVER, Mask
from fuser.ir.index import Atom, Div, Index, Var


class Line(NamedTuple):
    """A statement: `expression`, assigned to `name` if there is one."""

    name: str
    expression: str

    def __str__(self) -> str:
        return f"{self.name} = {self.expression}" if self.name else self.expression


class Addresses:
    """The integer side of a block of code, which it writes into `lines`.

    `guards` names the tile's variables, scalars first, each with the test of its being in range,
    or None if it always is. The algebra assumes that they are in range, so every access is masked
    by the guards of the variables in it.
    """

    def __init__(self, body: Body, dims: Sequence[Dim], lines: list[Line]) -> None:
        self.body, self.lines, self._printer = body, lines, body.printer
        self.guards = {dim.name: dim.guard for dim in dims}
        self.named: dict[Atom, str] = {}
        self._spans = {dim.name: frozenset([dim.name]) for dim in dims}
        self._outer = {dim.name for dim in dims if dim.outer}

    def define(self, stem: str, expression: str) -> str:
        name = self.body.fresh(stem)
        self.lines.append(Line(name, expression))
        return name

    def add_variable(self, stem: str, value: Value, *, outer: bool = False) -> str:
        """Defines a variable that is computed at run time, and is always in range."""
        name = self.define(stem, value.text)
        self.guards[name], self._spans[name] = None, value.span
        self._outer |= {name} if outer else set()
        return name

    def span(self, variables: Iterable[str]) -> frozenset[str]:
        """The dims of the tile that an expression in these variables has the shape of."""
        return frozenset().union(*(self._spans[name] for name in variables))

    def text(self, index: Index) -> str:
        wide = _needs_int64(index)
        terms = [(factor, self._name(atom, wide)) for atom, factor in index.terms]
        return self._printer.sum(terms, index.constant)

    def condition(self, mask: Mask, variables: Iterable[str] = ()) -> Value | None:
        """Where the mask holds and `variables` are in range; None if that is everywhere."""
        if mask == NEVER:
            return Value(f"{self._printer.language}.zeros((), tl.int1)", torch.bool)
        asked = set(variables)
        guards = {name: guard for name, guard in self.guards.items() if guard and name in asked}
        tests = list(guards.values())
        for bound in sorted(mask, key=lambda bound: (self._rank(bound.index), str(bound))):
            index, limit = self.text(bound.index), self._limit(bound.index, bound.limit)
            tests.append(f"({index} {'<' if bound.upper else '>='} {limit})")
        span = self.span({*guards, *(name for bound in mask for name in bound.index.variables)})
        return Value(" & ".join(tests), torch.bool, span=span) if tests else None

    def address(self, pointer: str, offset: Index, spanning: Iterable[str] = ()) -> str:
        """Adds a variable's terms at a time, so that few sums have the whole tile's shape."""
        by_rank: dict[int, dict[Atom, int]] = {}
        for atom, factor in offset.terms:
            by_rank.setdefault(self._rank(Index({atom: 1})), {})[atom] = factor
        parts, constant = [pointer], offset.constant
        for _, terms in sorted(by_rank.items()):
            part, constant = Index(terms, constant), 0
            text = self.text(part)
            parts.append(f"({text})" if len(terms) > 1 or part.constant or part.low < 0 else text)
        parts += [self._printer.size(constant)] if constant else []
        parts += [f"0 * {name}" for name in spanning if name not in offset.variables]
        return " + ".join(parts)

    def _rank(self, index: Index) -> int:
        return max((n for n, name in enumerate(self.guards) if name in index.variables), default=-1)

    def _limit(self, index: Index, limit: int) -> str:
        """A bound on `index`, or its divisor. Its factors matter only along a vector."""
        finest = Index(dict(index.terms[-1:]))
        return self._printer.size(limit, may_align=not finest.variables <= self._outer)

    def _name(self, atom: Atom, wide: bool) -> str:
        name = atom.name if isinstance(atom, Var) else self._division(atom)
        return f"tl.cast({name}, tl.int64)" if wide else name

    def _division(self, atom: Atom) -> str:
        assert not isinstance(atom, Var)
        if atom not in self.named:
            # Triton rounds toward zero, so the numerator is first lifted clear of the negatives.
            lift = max(0, -(atom.inner.low // atom.by))
            numerator = atom.inner + lift * atom.by
            text = self.text(numerator) if numerator.atom else f"({self.text(numerator)})"
            is_quotient = isinstance(atom, Div)
            expression = f"{text} {'//' if is_quotient else '%'} {self._limit(numerator, atom.by)}"
            if is_quotient and lift:
                expression += f" - {self._printer.size(lift)}"
            stem = next(name for name in reversed(self.guards) if name in atom.inner.variables)
            self.named[atom] = self.define(stem, expression)
        return self.named[atom]


def _needs_int64(index: Index) -> bool:
    extent = sum(abs(factor) * max(map(abs, atom.span)) for atom, factor in index.terms)
    return extent + abs(index.constant) >= INT32_LIMIT
