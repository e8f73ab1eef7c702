"""The printer: every number and name whose spelling depends on the kernel goes through it."""

import math
from collections.abc import Sequence
from typing import Self

from fuser.codegen.counts import Count, several
from fuser.codegen.sizes import Argument, Number, Operand, Operands
from fuser.ir.index import Atom, Div, Index, Var
from fuser.targets import Target

INT32_LIMIT = 1 << 31


class Printer:
    """The printer of one function's sizes and calls, with the `arguments` and `helpers` used.

    `language` is the module that makes tensors: `tl`, or Gluon's `gl`. The two share all else.
    """

    def __init__(self, target: Target, operands: Operands, *, gluon: bool = False) -> None:
        self.target, self.gluon, self._operands = target, gluon, operands
        self.language = "gl" if gluon else "tl"
        self.arguments: dict[Argument, None] = {}
        self.helpers: set[str] = set()

    def for_next_function(self) -> Self:
        return type(self)(self.target, self._operands, gluon=self.gluon)

    def helper(self, name: str) -> str:
        """A name that `module.py.jinja` must import or define."""
        self.helpers.add(name)
        return name

    def size(self, value: int, *, may_align: bool = True) -> str:
        """An integer that may differ at other sizes. A tile's shape is not one."""
        if abs(value) >= INT32_LIMIT:
            return str(value)
        return self._operand(Operand(int(value), "int32", isinstance(value, Count), may_align))

    def number(self, value: Number, float_type: str = "float32") -> str:
        """A finite constant of the program, which may follow from a size."""
        if isinstance(value, int):
            return self.size(value)
        return self._operand(Operand(value, float_type))

    def _operand(self, operand: Operand) -> str:
        if self.gluon:  # its warps' functions take no size arguments
            return repr(operand.value)
        text, argument = self._operands.add(operand)
        if argument:
            self.arguments[argument] = None
        return text

    def digits(self, *counts: int) -> Sequence[str]:
        """The program id as one digit for each count, the last one fastest."""

        def digit(position: int, count: int) -> str:
            text, weight = "pid", math.prod(counts[position + 1 :])
            if several(weight):
                text += f" // {self.size(weight)}"
            if several(math.prod(counts[:position])):
                text += f" % {self.size(count)}"
            return text

        return [digit(n, count) if several(count) else "0" for n, count in enumerate(counts)]

    def times(self, text: str, factor: int) -> str:
        return text if text == "0" or not several(factor) else f"{text} * {self.size(factor)}"

    def joined(self, high: str, base: int, low: str) -> str:
        """`high * base + low`, fit to stand in a product."""
        if "0" in (high, low):
            return low if high == "0" else self.times(high, base)
        return f"({self.times(high, base)} + {low})"

    def index(self, index: Index) -> str:
        """One whose numerators are never negative, so that Triton's division is the algebra's."""
        return self.sum([(f, self._atom(atom)) for atom, f in index.terms], index.constant)

    def sum(self, terms: Sequence[tuple[int, str]], constant: int) -> str:
        """The terms, each a factor and a text, and a constant. What is subtracted comes last."""
        signed = [(factor < 0, self.times(text, abs(factor))) for factor, text in terms]
        if constant or not signed:
            signed.append((constant < 0, self.size(abs(constant))))
        (negative, first), *rest = sorted(signed, key=lambda term: term[0])
        return "-" * negative + first + "".join(f" {'+-'[minus]} {text}" for minus, text in rest)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return atom.name
        inner = self.index(atom.inner)
        inner = inner if isinstance(atom.inner.atom, Var) else f"({inner})"
        return f"{inner} {'//' if isinstance(atom, Div) else '%'} {self.size(atom.by)}"
