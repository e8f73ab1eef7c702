"""Types. A program repeats a few of them many times, so each spelling is read once."""

import re

import torch

from fuser.frontends.limits import TENSOR_LIMIT, is_within_tensor_limit
from fuser.frontends.mlir.records import FunctionType, Type
from fuser.frontends.mlir.scanner import Scanner
from fuser.frontends.source import Source, quoted

_ELEMENTS = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "i1": torch.bool,
    "index": torch.int64,
    **{f"{s}i{n}": getattr(torch, f"int{n}") for s in ("", "s") for n in (8, 16, 32, 64)},
    **{f"ui{n}": getattr(torch, f"uint{n}") for n in (8, 16, 32, 64)},
}
_SCALAR = re.compile(r"index|[su]?i\d+|[bt]?f\d+(?:E\w+)?")
_CONTAINERS = frozenset({"tensor", "vector", "memref", "tuple", "complex"})
_FLAT_PARAMETERS = re.compile(r'\s*+<[^<>"/\n]*+>')
_SIZE = r"(?:\d{1,18}|\?)"
_BUILTIN = re.compile(rf"(?:tensor|vector)<(\*x|(?:{_SIZE}x)*+)([a-z!][^,]*)(?:,.*)?>")
_TORCH = re.compile(rf"!torch\.v?tensor(?:<(?:\*|\[((?:{_SIZE},?)*+)\]),([^,]+)(?:,.*)?>)?")
_NOISE = re.compile(r"\s+|//[^\n]*")


class TypeReader(Scanner):
    """The layer of the parser that reads types."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.types: dict[str, Type] = {}

    def at_type(self) -> bool:
        return self.kind == "bang" or (
            self.kind == "word" and (self.token in _CONTAINERS or self.at_scalar_type())
        )

    def at_scalar_type(self) -> bool:
        return _SCALAR.fullmatch(self.token) is not None

    def type(self) -> Type:
        start = self.start
        if not (self.at_type() or self.token == "none"):
            raise self.unexpected("a type")
        if flat := _FLAT_PARAMETERS.match(self.text, self.end):
            self.move_to(flat.end())
        else:
            name = self.advance()
            if self.kind == "<":
                self.skip_brackets()
            elif name in _CONTAINERS:
                raise self.unexpected("`<`")
        spelling = self.text[start : self.previous_end]
        if spelling not in self.types:
            self.types[spelling] = self._understand(_NOISE.sub("", spelling), start)
        return self.types[spelling]

    def type_list(self) -> tuple[Type, ...]:
        """`(A, B)`, or `A, B` up to the first comma that no type follows."""
        found = []
        if self.accept("("):
            for _ in self.separated(")"):
                found.append(self.type())
                self.annotations()
            return tuple(found)
        found.append(self.type())
        while self.kind == ",":
            comma = self.start
            self.advance()
            if self.kind == "end":
                raise self.cut_off()
            if not self.at_type():
                self.move_to(comma)
                break
            found.append(self.type())
        return tuple(found)

    def function_type(self) -> FunctionType:
        inputs = self.type_list()
        self.expect("->")
        return FunctionType(inputs, self.type_list() if self.kind == "(" else (self.type(),))

    def annotations(self) -> None:
        """Passes the `{...}` and `loc(...)` of an argument or a result, which hold no meaning."""
        if self.kind == "{":
            self.skip_brackets()
        self.location()

    def location(self) -> None:
        if self.accept("loc"):
            if self.kind != "(":
                raise self.unexpected("`(`")
            self.skip_brackets()

    def _understand(self, text: str, offset: int) -> Type:
        kind = text.partition("<")[0]
        if _SCALAR.fullmatch(text):
            return Type(text, "scalar", (), _ELEMENTS.get(text))
        if kind not in ("tensor", "vector", "!torch.vtensor", "!torch.tensor"):
            return Type(text, kind)
        match = _BUILTIN.fullmatch(text) or _TORCH.fullmatch(text)
        if not match:
            raise self.error(f"syntax error: {quoted(text)} is not a tensor type", offset)
        if match[1] in (None, "*x"):
            return Type(text, kind, None, _ELEMENTS.get(match[2]))
        sizes = tuple(None if size == "?" else int(size) for size in re.findall(_SIZE, match[1]))
        if not is_within_tensor_limit(sizes):
            raise self.error(f"{text[:60]} is past {TENSOR_LIMIT}", offset)
        return Type(text, kind, sizes, _ELEMENTS.get(match[2]))
