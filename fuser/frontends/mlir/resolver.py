"""Resolves the ops of a function and its callees to lowerings, and lists those that have none."""

from dataclasses import dataclass, field

from fuser.errors import FuserError
from fuser.frontends.limits import DEEPEST_NESTING
from fuser.frontends.mlir.module import Function, Module
from fuser.frontends.mlir.records import Elements, Operation, Region, Symbol
from fuser.frontends.mlir.registry import Lowering, lowering_for

CALLS = ("func.call", "util.call", "stablehlo.composite", "mhlo.composite")

_GENERIC_BOOKKEEPING = ("operandSegmentSizes", "operand_segment_sizes")
# What exporters and compilers note on any op, though it has no dialect's prefix: where its results
# lie, what it is called, and how to compile it.
_HINTS = frozenset(
    {
        *("layout", "operand_layouts", "result_layout", "result_layouts", "source_layout"),
        *("minor_to_major", "xla_shape", "sharding", "frontend_attributes", "device"),
        *("metadata", "op_name", "op_type", "doc", "loc_name"),
        *("compilation_info", "lowering_config", "translation_info", "root_op"),
    }
)


@dataclass
class Summary:
    """What a region needs. `size` counts ops, and `depth` regions, with every call inlined."""

    unsupported: dict[str, str] = field(default_factory=dict)
    # The named parameters that its ops, or the globals that they load, refer to.
    parameters: dict[Elements, None] = field(default_factory=dict)
    size: int = 0
    depth: int = 0

    def include(self, other: "Summary") -> None:
        for what, place in other.unsupported.items():
            self.unsupported.setdefault(what, place)
        self.parameters |= other.parameters
        self.size += other.size
        self.depth = max(self.depth, other.depth + 1)


class Resolver:
    """The lowering of each of a module's ops, and a summary of each function."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.lowerings: dict[Operation, Lowering] = {}
        self._functions: dict[Function, Summary] = {}

    def function(self, function: Function, depth: int = 0) -> Summary:
        if function not in self._functions:
            assert function.body
            self._functions[function] = self._region(function.body, depth)
        return self._functions[function]

    def _region(self, region: Region, depth: int) -> Summary:
        summary = Summary(size=len(region.operations))
        for op in region.operations:
            if op.is_terminator:
                continue
            for what in self._faults(op):
                summary.unsupported.setdefault(what, self.module.place(op.offset))
            summary.parameters |= dict.fromkeys(self._parameters(op))
            callee = self._callee(op)
            if depth < DEEPEST_NESTING:
                for inner in op.regions:
                    summary.include(self._region(inner, depth + 1))
                if callee:
                    summary.include(self.function(callee, depth + 1))
            if (callee or op.regions) and max(depth, summary.depth) >= DEEPEST_NESTING:
                raise FuserError(
                    f"calls are recursive, or nest deeper than the limit of {DEEPEST_NESTING}",
                    place=self.module.place(op.offset),
                )
        return summary

    def _parameters(self, op: Operation) -> list[Elements]:
        values = list(op.attributes.values())
        for symbol in op.attributes.values():
            if isinstance(symbol, Symbol) and (declared := self.module.globals.get(symbol.name)):
                values += [*declared.positional, *declared.attributes.values()]
        return [x for x in values if isinstance(x, Elements) and x.parameter is not None]

    def _callee(self, op: Operation) -> Function | None:
        symbol = op.attributes.get("callee") if op.name in CALLS else None
        if isinstance(called := op.attributes.get("called_computations"), list) and called:
            symbol = called[0]
        callee = self.module.functions.get(symbol.name) if isinstance(symbol, Symbol) else None
        return callee if callee and callee.body else None

    def _faults(self, op: Operation) -> list[str]:
        lowering = self.lowerings.get(op)
        if lowering is None:
            lowering = lowering_for(op)
            if lowering is None:
                return [describe(op)]
            self._normalise(op, lowering)
            self.lowerings[op] = lowering
        return [
            f"the attribute `{key}` of {op.name}"
            for key in op.attributes
            if is_inherent(key, lowering) and not lowering.handles(key)
        ]

    def _normalise(self, op: Operation, lowering: Lowering) -> None:
        if lowering.normalise and not op.generic:
            lowering.normalise(op)
        if len(op.positional) > len(lowering.positional):
            extra = op.positional[len(lowering.positional)]
            raise FuserError(
                f"syntax error: {op.name} does not take {extra!r:.60}",
                place=self.module.place(op.offset),
            )
        if op.attributes and lowering.renamed:
            op.attributes = {lowering.renamed.get(k, k): v for k, v in op.attributes.items()}
        op.attributes.update(zip(lowering.positional, op.positional, strict=False))


def is_inherent(key: str, lowering: Lowering) -> bool:
    """Whether the attribute bears on the result. A hint goes to the lowerings that ask."""
    if key in _GENERIC_BOOKKEEPING or key in _HINTS or key.startswith("_"):
        return key in lowering.signature.parameters
    return "." not in key and key not in lowering.ignored


def describe(op: Operation) -> str:
    """The op's name, with the target of a `custom_call` or a `torch.operator`."""
    if op.name.endswith((".custom_call", ".operator")):
        return f"{op.name} {target(op)}"
    return op.name


def target(op: Operation) -> str:
    """What a `custom_call` or a `torch.operator` names, in either form."""
    named = op.attributes.get("call_target_name", op.attributes.get("name"))
    found = op.positional[0] if op.positional else named
    return found.name if isinstance(found, Symbol) else str(found)
