"""Affine maps, such as `affine_map<(d0, d1)[s0] -> (d0 * 2 + d1, s0)>`."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fuser.errors import FuserError
from fuser.frontends.mlir.scanner import Scanner
from fuser.ir.index import Index

# Postfix: an int is a constant, `(n,)` is the nth of the dimensions and symbols, a str an operator.
Expression = tuple[int | tuple[int] | str, ...]


@dataclass(frozen=True)
class AffineMap:
    """A map from dimensions and symbols to affine expressions of them."""

    dimension_count: int
    symbol_count: int
    results: tuple[Expression, ...]

    def __call__(self, *point: Index | int) -> tuple[Any, ...]:
        """The results at the dimensions and then the symbols. A constant result is an int."""
        if len(point) != self.dimension_count + self.symbol_count:
            wanted = self.dimension_count + self.symbol_count
            raise FuserError(f"an affine map of {wanted} variables is given {len(point)}")
        return tuple(_evaluate(result, point) for result in self.results)

    @property
    def dimensions(self) -> tuple[int | None, ...]:
        """For each result, the dimension that it is, or None if it is anything else."""
        return tuple(
            result[0][0] if len(result) == 1 and isinstance(result[0], tuple) else None
            for result in self.results
        )


def _divisor(value: Index | int) -> int:
    if not isinstance(value, int) or value < 1:
        raise FuserError("an affine map divides by something other than a positive constant")
    return value


def _multiply(a: Any, b: Any) -> Any:
    if isinstance(a, Index) and isinstance(b, Index):
        raise FuserError("an affine map multiplies two dimensions")
    return a * b


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": _multiply,
    "floordiv": lambda a, b: a // _divisor(b),
    "ceildiv": lambda a, b: (a + (_divisor(b) - 1)) // b,
    "mod": lambda a, b: a % _divisor(b),
}


def _evaluate(expression: Expression, point: Sequence[Index | int]) -> Index | int:
    stack: list[Index | int] = []
    for step in expression:
        if isinstance(step, str):
            right = stack.pop()
            stack.append(_OPERATORS[step](stack.pop(), right))
        else:
            stack.append(point[step[0]] if isinstance(step, tuple) else step)
    return stack[0]


def read_affine_map(scanner: Scanner) -> AffineMap:
    """Reads from the `<` that follows `affine_map`."""
    scanner.expect("<")
    scanner.expect("(")
    names = [scanner.expect("word", "a dimension") for _ in scanner.separated(")")]
    dimension_count = len(names)
    if scanner.accept("["):
        names += [scanner.expect("word", "a symbol") for _ in scanner.separated("]")]
    scanner.expect("->")
    scanner.expect("(")
    results = tuple(tuple(_sum(scanner, names)) for _ in scanner.separated(")"))
    scanner.expect(">")
    return AffineMap(dimension_count, len(names) - dimension_count, results)


def _sum(scanner: Scanner, names: list[str]) -> list[Any]:
    steps = _product(scanner, names)
    while scanner.token.startswith(("+", "-")) and scanner.kind != "->":
        sign = scanner.token[0]
        scanner.move_to(scanner.start + 1)  # in `d0 -1` the sign is part of the number's token
        steps += [*_product(scanner, names), sign]
    return steps


def _product(scanner: Scanner, names: list[str]) -> list[Any]:
    steps = _factor(scanner, names)
    while scanner.token in ("*", "floordiv", "ceildiv", "mod"):
        name = scanner.advance()
        steps += [*_factor(scanner, names), name]
    return steps


def _factor(scanner: Scanner, names: list[str]) -> list[Any]:
    with scanner.nested():
        if scanner.accept("-"):
            return [0, *_factor(scanner, names), "-"]
        if scanner.accept("("):
            steps = _sum(scanner, names)
            scanner.expect(")")
            return steps
    if scanner.token in names:
        return [(names.index(scanner.advance()),)]
    if not scanner.token.lstrip("-").isdecimal() or len(scanner.token) > 20:
        raise scanner.unexpected("one of the map's dimensions, or an integer")
    return [int(scanner.advance())]
