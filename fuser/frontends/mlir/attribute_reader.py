"""Attributes, read into the forms that `records` lists."""

from collections.abc import Callable
from typing import Any

from fuser.errors import FuserError
from fuser.frontends.limits import require_small_constant
from fuser.frontends.mlir import literals
from fuser.frontends.mlir.affine import read_affine_map
from fuser.frontends.mlir.records import Bits, Elements, Symbol, Type, Unparsed, Value
from fuser.frontends.mlir.scanner import unquote
from fuser.frontends.mlir.type_reader import TypeReader
from fuser.frontends.source import Source
from fuser.ir.scalar import FLOATS

# Aliases made of aliases could otherwise stand for an attribute of any size.
LONGEST_EXPANSION = 1 << 20

_LONGEST_NUMBER = 400


class AttributeReader(TypeReader):
    """The layer of the parser that reads attributes and their aliases."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.aliases: dict[str, tuple[Any, int]] = {}  # with their lengths, written out
        self.expansion = 0
        self.operands: list[Value] = []  # of the op being read

    def alias_definition(self) -> None:
        kind, name = self.kind, self.advance()
        self.expect("=")
        if kind == "bang":
            self.accept("type")
            self.types[name] = self.type()
            return
        start, self.expansion = self.start, 0
        attribute = self.attribute()
        if self.expansion > LONGEST_EXPANSION:
            raise self.error(f"{name} expands past the limit of {LONGEST_EXPANSION} characters")
        self.aliases[name] = attribute, self.previous_end - start + self.expansion

    def attribute(self, *, typed: bool = True) -> Any:
        """Unless `typed`, a `:` after a number is left for the caller."""
        match self.kind:
            case "number":
                return self._typed_number() if typed else self.number()
            case "value":
                return self.value()
            case "[":
                return self._lists()
            case "{":
                return self.dictionary()
            case "string":
                return unquote(self.advance())
            case "symbol":
                return self._symbol()
            case "hash":
                return self._hashed()
            case "<":
                return self.parameters()
            case "(":
                return self.function_type()
            case "label":
                return Unparsed(self.advance())
        if self.at_type():
            return self.type()
        if self.kind != "word":
            raise self.unexpected("an operand or an attribute")
        return self._worded()

    def value(self) -> Value:
        name, _, position = self.advance().partition("#")
        self.operands.append(Value(name, int(position or 0)))
        return self.operands[-1]

    def number(self) -> int | float:
        if len(self.token) > _LONGEST_NUMBER:
            raise self.error(f"a number is longer than the limit of {_LONGEST_NUMBER} digits")
        token = self.expect("number", "a number")
        if "x" in token:
            return Bits(token, 16)
        return int(token) if token.lstrip("+-").isdigit() else float(token)

    def number_as(self, number: int | float, type: Type) -> int | float:
        if type.kind != "scalar" or type.element not in FLOATS:
            return int(number) if isinstance(number, Bits) else number
        if isinstance(number, Bits):
            return self._placed(self.previous_end, literals.float_from_bits, number, type.dtype)
        return float(str(number))  # an int too large for a float is infinite, not an error

    def dictionary(self) -> dict[str, Any]:
        self.expect("{")
        entries = {}
        for _ in self.separated("}"):
            if self.kind not in ("word", "string"):
                raise self.unexpected("an attribute's name")
            key = unquote(self.advance())
            entries[key] = self.attribute() if self.accept("=") else True
        return entries

    def parameters(self) -> Any:
        """`<a = 1, b = 2>` as a dict, and `<kind X>` or `<X>` as X."""
        start = self.start
        self.skip_brackets()
        end = self.previous_end
        self.move_to(start + 1)
        try:
            with self.nested():
                found = self._parameters()
            if self.end == end:
                self.advance()
                return found
        except FuserError:
            pass  # A dialect may put any text between the brackets.
        self.move_to(end)
        return Unparsed(self.text[start:end])

    def _parameters(self) -> Any:
        named: dict[str, Any] = {}
        last = None
        while self.kind != ">":
            last = self.attribute()
            if isinstance(last, str) and self.accept("="):
                named[last], last = self.attribute(), None
            if not self.accept(","):
                self.accept("::")
        return named if named or last is None else last

    def _typed_number(self) -> Any:
        numbers = [self.number()]
        while self.accept(":"):
            if self.kind != "number":
                return self.number_as(numbers[0], self.type())
            numbers.append(self.number())
        return numbers[0] if len(numbers) == 1 else tuple(numbers)

    def _lists(self) -> Any:
        lists = [self.bracketed()]
        while self.token == "x" or (self.kind == "->" and len(lists) == 2):
            self.advance()
            lists.append(self.bracketed())
        return lists[0] if len(lists) == 1 else tuple(lists)

    def bracketed(self) -> list[Any]:
        self.expect("[")
        return [self.attribute() for _ in self.separated("]")]

    def _symbol(self) -> Symbol:
        name = unquote(self.advance()[1:])
        while self.accept("::"):
            name += "::" + unquote(self.expect("symbol", "a symbol")[1:])
        return Symbol(name)

    def _hashed(self) -> Any:
        if self.token in self.aliases:
            attribute, length = self.aliases[self.advance()]
            self.expansion += length
            return attribute
        start, name = self.start, self.advance()
        if self.kind != "<":
            if "." in name:
                return Unparsed(name)
            if self.kind == "end":
                raise self.cut_off()
            raise self.error(f"the alias {name} is not defined", start)
        if not name.endswith(".parameter.named"):
            return self.parameters()
        self.advance()
        scope, key = "", self.expect("string", "a parameter's name")
        if self.accept("::"):
            scope, key = key, self.expect("string", "a parameter's name")
        self.expect(">")
        return Elements(self._elements_type(), parameter=unquote(key), scope=unquote(scope))

    def _worded(self) -> Any:
        start, word = self.start, self.token
        if word == "loc":
            self.location()
            return Unparsed(word)
        self.advance()
        if self.kind != "<":
            return {"true": True, "false": False}.get(word, word)
        if word == "affine_map":
            return read_affine_map(self)
        if word == "dense":
            return self._dense(start)
        if word == "array":
            self.advance()
            element = self.type()
            self.accept(":")
            items = [self.attribute() for _ in self.separated(">")]
            return [self.number_as(i, element) if isinstance(i, Bits) else i for i in items]
        if word == "dense_resource":
            self.advance()
            if self.kind not in ("word", "string"):
                raise self.unexpected("a resource's name")
            name = unquote(self.advance())
            self.expect(">")
            return Elements(self._elements_type(), resource=None if name == "__elided__" else name)
        self.skip_brackets()
        text = self.text[start : self.previous_end]
        if word in ("opaque", "sparse"):
            type = self._elements_type()
            return Elements(type) if "elided" in text[:40] else Unparsed(f"{word}<...> : {type}")
        return Unparsed(text)

    def _dense(self, start: int) -> Elements:
        opening = at = self.end
        # Megabytes of digits may follow, which `find` passes far faster than a pattern does.
        while (closing := self.text.find(">", at)) >= 0:
            line = max(self.text.rfind("\n", at, closing), at)
            if self.text.find("/", line, closing) < 0:
                break
            at = self.text.find("\n", closing) % (len(self.text) + 1)  # that one was in a comment
        else:
            raise self.unclosed(opening - 1)
        self.move_to(closing + 1)
        type = self._elements_type()
        if type.element is None:  # refused only if something reads it
            return Elements(type)
        return Elements(
            type, self._placed(start, _decode, self.text[opening:closing].strip(), type)
        )

    def _elements_type(self) -> Type:
        self.expect(":", "`:` and the constant's type")
        return self.type()

    def _placed(self, offset: int, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except FuserError as error:
            place = self.source.place(offset)
            raise FuserError(error.cause, place=place, remedy=error.remedy) from None


def _decode(body: str, type: Type) -> Any:
    require_small_constant(type, type.shape, type.dtype)
    if body.startswith('"') and body.endswith('"'):
        return literals.from_bytes(literals.from_hex(body[1:-1]), type, may_repeat=True)
    return literals.from_text(body, type)
