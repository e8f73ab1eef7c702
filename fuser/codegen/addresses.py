"""Prints index expressions, masks and pointers in the variables of a tile."""

import re
from collections.abc import Iterable, Mapping

from fuser.codegen.body import Body
from fuser.ir.bounds import NEVER, Mask
from fuser.ir.index import Atom, Div, Index, Var

_INT32_LIMIT = 1 << 31


class Addresses:
    """Writes the integer side of a block of code into `lines`.

    `guards` names the tile's variables, scalars first, each with the test of its being in range,
    or None if it always is. The algebra assumes that they are in range, so every access is masked
    by the guards of the variables in it.
    """

    def __init__(self, body: Body, guards: Mapping[str, str | None], lines: list[str]) -> None:
        self.body, self.guards, self.lines = body, dict(guards), lines
        self.named: dict[Atom, str] = {}
        # The tile's variables that each name varies with, and so has the shape of.
        self.spans = {
            word: {name} for name, guard in guards.items() for word in (name, guard) if word
        }

    def define(self, stem: str, expression: str) -> str:
        name = self.body.fresh(stem)
        self.lines.append(f"{name} = {expression}")
        self.spans[name] = self.span(expression)
        return name

    def span(self, expression: str) -> set[str]:
        return {
            name for word in re.findall(r"\w+", expression) for name in self.spans.get(word, ())
        }

    def text(self, index: Index) -> str:
        wide = _needs_int64(index)
        return _sum(
            [self._term(atom, factor, wide) for atom, factor in index.terms], index.constant
        )

    def condition(self, mask: Mask, variables: Iterable[str] = ()) -> str | None:
        """Where the mask holds and `variables` are in range; None if that is everywhere."""
        if mask == NEVER:
            return "tl.zeros((), tl.int1)"
        guarded = set(variables)
        tests = [guard for name, guard in self.guards.items() if guard and name in guarded]
        for bound in sorted(mask, key=lambda bound: (self._rank(bound.index), str(bound))):
            tests.append(f"({self.text(bound.index)} {'<' if bound.upper else '>='} {bound.limit})")
        return " & ".join(dict.fromkeys(tests)) or None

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
        parts += [str(constant)] if constant else []
        parts += [f"0 * {name}" for name in spanning if name not in offset.variables]
        return " + ".join(parts)

    def _rank(self, index: Index) -> int:
        return max((n for n, name in enumerate(self.guards) if name in index.variables), default=-1)

    def _term(self, atom: Atom, factor: int, wide: bool) -> tuple[int, str]:
        name = atom.name if isinstance(atom, Var) else self._division(atom)
        return factor, f"tl.cast({name}, tl.int64)" if wide else name

    def _division(self, atom: Atom) -> str:
        assert not isinstance(atom, Var)
        if atom not in self.named:
            # Triton rounds toward zero, so the numerator is first lifted clear of the negatives.
            lift = max(0, -(atom.inner.low // atom.by))
            numerator = atom.inner + lift * atom.by
            text = self.text(numerator) if numerator.atom else f"({self.text(numerator)})"
            if isinstance(atom, Div):
                expression = f"{text} // {atom.by}" + (f" - {lift}" if lift else "")
            else:
                expression = f"{text} % {atom.by}"
            stem = next(name for name in reversed(self.guards) if name in atom.inner.variables)
            self.named[atom] = self.define(stem, expression)
        return self.named[atom]


def _needs_int64(index: Index) -> bool:
    extent = sum(abs(factor) * max(map(abs, atom.span)) for atom, factor in index.terms)
    return extent + abs(index.constant) >= _INT32_LIMIT


def _sum(terms: list[tuple[int, str]], constant: int) -> str:
    signed = [(f < 0, name if abs(f) == 1 else f"{name} * {abs(f)}") for f, name in terms]
    if constant or not signed:
        signed.append((constant < 0, str(abs(constant))))
    (negative, first), *rest = sorted(signed, key=lambda term: term[0])
    return "-" * negative + first + "".join(f" {'-' if minus else '+'} {t}" for minus, t in rest)
