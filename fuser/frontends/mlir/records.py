"""The records that MLIR text is parsed into.

Attributes become plain Python wherever that loses nothing:

    1 : i64    1.0    0xFF800000 : f32    true    "text"     int, float, bool, str
    GT    #stablehlo<precision HIGH>    #linalg.iterator_type<parallel>     the bare word, a str
    [1, 2]    array<i64: 1, 2>                               list
    [1] x [0]    [b, f] x [i, o] -> [b, f]    0:8:2          tuple
    {a = 1, b}    #stablehlo.gather<a = 1>                   dict; a key alone is True
    #alias                                                   what it stands for

The rest are the records below.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from fuser.errors import FuserError
from fuser.ir.index import Shape


@dataclass(frozen=True)
class Type:
    """An MLIR type. `kind` is "scalar", or the name before `<`, such as "tensor".

    `sizes` has None for `?`, is () for a scalar, and is None without a rank. `element` is None
    where fuser has no such type. Signless integers are signed, and `index` is int64.
    """

    text: str
    kind: str
    sizes: tuple[int | None, ...] | None = None
    element: torch.dtype | None = None

    def __str__(self) -> str:
        return self.text

    @property
    def dtype(self) -> torch.dtype:
        if self.element is None:
            raise FuserError(
                f"the type {self.text} is not supported",
                remedy="Use f16, bf16, f32, f64, i1, or integers of 8 to 64 bits.",
            )
        return self.element

    @property
    def shape(self) -> Shape:
        """The sizes, all of which must be written out."""
        if self.sizes is None or None in self.sizes:
            raise FuserError(f"every size must be known here, but the type is {self.text}")
        return tuple(size or 0 for size in self.sizes)


@dataclass(frozen=True)
class FunctionType:
    """The type `(inputs) -> results`."""

    inputs: tuple[Type, ...]
    results: tuple[Type, ...]


@dataclass(frozen=True)
class Symbol:
    """A reference to a function or a global: `@name`."""

    name: str


@dataclass(frozen=True)
class Value:
    """A use of `%name` or `%name#position`. `name` includes the `%`."""

    name: str
    position: int = 0


class Bits(int):
    """A hexadecimal number with no type after it, which may be meant as a float's bits."""


@dataclass(frozen=True)
class Unparsed:
    """An attribute whose own syntax the reader does not know."""

    text: str


@dataclass(frozen=True, eq=False)
class Elements:
    """A tensor attribute. `Site.tensor` makes it a node, and `integers` a list.

    `data` is None where the values are not in place; they are then in the file's `resource` of
    that name, or are the named `parameter`, or were elided. A splat's data has strides of zero.
    """

    type: Type
    data: torch.Tensor | None = None
    resource: str | None = None
    parameter: str | None = None
    scope: str = ""


@dataclass(eq=False, slots=True)
class Region:
    """A block of ops. It ends with a terminator, unless the file is `cut_off` inside it."""

    arguments: list[tuple[str, Type | None]] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    cut_off: bool = False


@dataclass(eq=False, slots=True)
class Operation:
    """One op, in generic or custom form. The same rules read every custom form:

        %r = linalg.pack %x padding_value(%p : f32) inner_tiles = [2, %n] into %y : A -> B
            operands [x, p, n, y], attributes {padding_value: [p], inner_tiles: [2, n]}
        %r = tensor.extract_slice %x[0, %i] [2, 2] [1, 1] : A to B
            operands [x, i], positional [[0, i], [2, 2], [1, 1]]
        %r = arith.cmpf ogt, %a, %b fastmath<fast> : f32
            operands [a, b], positional ["ogt"], attributes {fastmath: "fast"}

    - `operands` has every `%value`, in the order written, wherever it stands.
    - `attributes` has the entries of `{...}` and `<{...}>`, and `key = x`, `key(...)`, `key[...]`
      and `key<...>`. Types within brackets are dropped.
    - `positional` has the literals, symbols, lists and words that are left. Parentheses without a
      key are transparent, and the fillers `to`, `into`, `across` and `attributes` are dropped.
    - `(%a: f32, %b: f32) {...}` is a region with those arguments, as is `{^bb0(%a: f32): ...}`.
    - `result_types` are those after `->`, `to` or `into`, and then `states_results` is set.
      Otherwise they are the last of the types after `:`, which for an op such as `arith.cmpf`
      are really its operands'. Some ops, such as `linalg.transpose`, have none.
    """

    name: str
    offset: int
    results: list[tuple[str, int]] = field(default_factory=list)  # `%0:2` is ("%0", 2)
    operands: list[Value] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    positional: list[Any] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    result_types: tuple[Type, ...] = ()
    states_results: bool = False
    generic: bool = False
    finished: bool = True  # unless the file may be cut off inside it

    @property
    def result_count(self) -> int:
        return sum(count for _, count in self.results)

    @property
    def is_terminator(self) -> bool:
        return is_terminator(self.name)


def is_terminator(name: str) -> bool:
    return name.endswith((".return", ".yield"))


def integers(attribute: Any) -> list[Any]:
    """A list of integers, or of such lists, spelled `[1]`, `array<i64: 1>` or `dense<1>`."""
    if isinstance(attribute, Elements) and attribute.data is not None:
        if attribute.data.numel() > _LONGEST_INTEGER_LIST:
            raise FuserError(f"{attribute.type} is too long for a list of sizes or axes")
        attribute = torch.atleast_1d(attribute.data).tolist()
    if not isinstance(attribute, list | tuple):
        raise FuserError(f"a list of integers is expected, not {attribute!r:.60}")
    return [item if isinstance(item, int) else integers(item) for item in attribute]


_LONGEST_INTEGER_LIST = 4096
