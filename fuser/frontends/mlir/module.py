"""A file's functions and globals, by name."""

from collections.abc import Iterator
from dataclasses import dataclass

from fuser.errors import FuserError
from fuser.frontends.mlir.parser import File, is_function
from fuser.frontends.mlir.records import FunctionType, Operation, Region, Symbol, Type

_GLOBALS = ("util.global", "ml_program.global")
# It names devices for sharding hints, which cannot change a result.
_MESH = "sdy.mesh"


@dataclass(frozen=True, eq=False)
class Function:
    """A function of the file. `body` is None for a declaration."""

    name: str
    place: str
    public: bool
    body: Region | None
    result_types: tuple[Type, ...]


class Module:
    """The top level of a file."""

    def __init__(self, file: File) -> None:
        self.file, self.place = file, file.source.place
        self.functions: dict[str, Function] = {}
        self.globals: dict[str, Operation] = {}
        # Ops at the top that may affect any function, such as `util.initializer`.
        self.others: list[Operation] = []
        for op in _top_level(file.body):
            if is_function(op):
                name = self._new_name(op)
                self.functions[name] = self._function(name, op)
            elif op.name in _GLOBALS:
                self.globals[self._new_name(op)] = op
            elif op.name != _MESH:
                self.others.append(op)

    def _new_name(self, op: Operation) -> str:
        symbols = (item.name for item in op.positional if isinstance(item, Symbol))
        name = op.attributes.get("sym_name") or next(symbols, None)
        if not isinstance(name, str):
            raise FuserError(f"syntax error: {op.name} needs a @name", place=self.place(op.offset))
        if name in self.functions or name in self.globals:
            raise FuserError(f"@{name} is defined twice", place=self.place(op.offset))
        return name

    def _function(self, name: str, op: Operation) -> Function:
        signature = op.attributes.get("function_type", op.attributes.get("type"))
        results = signature.results if isinstance(signature, FunctionType) else op.result_types
        public = "private" not in (op.attributes.get("sym_visibility"), *op.positional)
        body = op.regions[0] if op.regions else None
        return Function(name, self.place(op.offset), public, body, results)


def _top_level(region: Region) -> Iterator[Operation]:
    for op in region.operations:
        if op.name == "builtin.module":
            for body in op.regions:
                yield from _top_level(body)
        else:
            yield op
