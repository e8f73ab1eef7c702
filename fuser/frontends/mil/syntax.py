"""MIL text as records. Each `offset` is a position in the text."""

import math
import re
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedInput, UnexpectedToken, v_args

from fuser.errors import FuserError
from fuser.frontends.limits import (
    DEEPEST_NESTING,
    MOST_ELEMENTS,
    TENSOR_LIMIT,
    is_within_tensor_limit,
)
from fuser.frontends.partial import CutOff
from fuser.frontends.source import Source, quoted
from fuser.ir.index import Shape

_OPENING, _CLOSING = frozenset("([{<"), frozenset(")]}>")
_DESCRIBED = {"WORD": "a name", "TENSOR": "a type", "ROW": "`[`", "STRING": "a string"}


@dataclass(frozen=True, slots=True)
class Type:
    """A MIL type. A scalar is a tensor of rank 0, and any other `kind` has `parameters`."""

    kind: str
    element: str = ""
    sizes: tuple[int | None, ...] = ()
    parameters: tuple["Type", ...] = ()

    def __str__(self) -> str:
        if self.kind != "tensor":
            return f"{self.kind}<{', '.join(map(str, self.parameters))}>"
        sizes = ", ".join("?" if size is None else str(size) for size in self.sizes)
        return f"tensor<{self.element}, [{sizes}]>"


def is_shape_of(type: Type, shape: Shape) -> bool:
    pairs = zip(type.sizes, shape, strict=False)
    return (
        (type.kind, len(type.sizes)) == ("tensor", len(shape))
        and all(size in (None, given) and given >= 0 for size, given in pairs)
        and math.prod(shape) <= MOST_ELEMENTS
    )


@dataclass(frozen=True, slots=True)
class Blob:
    """A reference into a weight file: `BLOBFILE(path = ..., offset = ...)`."""

    fields: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Literal:
    """A typed constant. `value` is a word, a quoted string, a `Blob`, or nested lists of those."""

    type: Type
    value: Any


@dataclass(frozen=True, slots=True)
class Statement:
    """One op. `arguments` has its attributes too, since opsets differ on which are inputs."""

    op: str
    offset: int
    results: list[tuple[str, Type]]
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Function:
    """A MIL function."""

    name: str
    offset: int
    opset: str
    parameters: list[tuple[str, Type]]
    attributes: dict[str, Any]
    statements: list[Statement]
    outputs: list[str]


class _Refusal(Exception):
    """A syntax error, as a cause and an offset, raised where the source is not available."""


def parse(source: Source, *, partial: bool = False) -> tuple[list[Function], CutOff | None]:
    """The functions, and where the text is cut off, if `partial` lets it be.

    A function that is cut off ends with its last complete op, and has no outputs.
    """
    text, depth, completion = source.text, 0, None
    parser = _parser().parse_interactive(text)
    try:
        for token in parser.iter_parse():
            if token == ";":
                completion = token.end_pos, "} -> ();}" if depth == 2 else "}"
            depth += (token.value in _OPENING) - (token.value in _CLOSING)
            if depth > DEEPEST_NESTING:
                cause = f"brackets nest deeper than the limit of {DEEPEST_NESTING}"
                raise _Refusal(cause, token.start_pos)
        return parser.feed_eof(), None
    except _Refusal as refusal:
        raise FuserError(refusal.args[0], place=source.place(refusal.args[1])) from None
    except UnexpectedInput as error:
        ended = isinstance(error, UnexpectedToken) and error.token.type == "$END"
        offset = len(text) if ended else error.pos_in_stream or 0
        if not depth or ";" in text[offset:] or "\n" in text[offset:].rstrip():
            found = text[offset : offset + 40].split() or ["the end of the file"]
            cause = f"syntax error: expected {_expected(error)}, but found {quoted(found[0])}"
            raise FuserError(cause, place=source.place(offset)) from None
    if not (partial and completion):
        raise CutOff(source)
    return parse(Source(source.path, text[: completion[0]] + completion[1]))[0], CutOff(source)


def _expected(error: Any) -> str:
    names = error.expected if isinstance(error, UnexpectedToken) else error.allowed
    patterns = {terminal.name: terminal.pattern.value for terminal in _parser().terminals}
    described = {_DESCRIBED.get(n) or f"`{patterns[n]}`" for n in names if n in patterns}
    return " or ".join(sorted(described)) or "nothing more"


@cache
def _parser() -> Lark:
    return Lark.open("grammar.lark", rel_to=__file__, parser="lalr", transformer=_Records())


@lru_cache(maxsize=1 << 12)
def _tensor_type(text: str) -> Type | None:
    element, _, listed = re.sub(r"\s", "", text).removeprefix("tensor<").partition(",")
    words = listed[1:-2].split(",") if listed[1:-2] else []
    if not all(re.fullmatch(r"\?|\d{1,18}", word) for word in words):
        return None
    sizes = tuple(None if word == "?" else int(word) for word in words)
    return Type("tensor", element, sizes) if is_within_tensor_limit(sizes) else None


def _once_each(pairs: Any) -> dict[str, Any]:
    entries = {}
    for key, value in pairs:
        if key in entries:
            raise _Refusal(f"`{key}` is given twice", key.start_pos)
        entries[key] = value
    return entries


@v_args(inline=True)
class _Records(Transformer):
    """The transformer from the parse tree to the records above."""

    def start(self, version: Token, attributes: Any, *functions: Function) -> list[Function]:
        return list(functions)

    def function(
        self, name: Token, opset: Token, parameters: Any, attributes: Any, body: Any
    ) -> Function:
        return Function(name.value, name.start_pos or 0, opset.value, parameters, attributes, *body)

    def statement(self, results: Any, op: Token, inputs: Any, attributes: Any) -> Statement:
        # Both hold their names as tokens, which know where they are.
        arguments = _once_each([*inputs.items(), *attributes.items()])
        arguments = {str(key): value for key, value in arguments.items() if key != "name"}
        return Statement(op.value, op.start_pos or 0, results, arguments)

    def effect(self, *parts: Any) -> Statement:
        return self.statement([], *parts)

    def declaration(self, type: Type, name: Token) -> tuple[str, Type]:
        return name.value, type

    def attributes(self, bindings: dict[str, Any] | None = None) -> dict[str, Any]:
        return bindings or {}

    def bindings(self, *pairs: Any) -> dict[str, Any]:
        return _once_each(pairs)

    def literal(self, type: Type, value: Any = ()) -> Literal:
        return Literal(type, value)

    def blob(self, fields: dict[str, Any]) -> Blob:
        return Blob(fields)

    def row(self, text: Token) -> list[str]:
        inside = text[1:-1]
        return [word.strip() for word in inside.split(",")] if inside.strip() else []

    def tensor_type(self, text: Token) -> Type:
        if type := _tensor_type(text.value):
            return type
        raise _Refusal(f"{text[:60]} is malformed, or past {TENSOR_LIMIT}", text.start_pos)

    def scalar_type(self, name: Token) -> Type:
        return Type("tensor", name.value)

    def compound_type(self, name: Token, *parameters: Type) -> Type:
        kind = "malformed tensor" if name == "tensor" else name.value
        return Type(kind, parameters=parameters)

    def group(self, *items: Any) -> list[Any]:
        return list(items)

    body = statements = results = declarations = names = binding = group
