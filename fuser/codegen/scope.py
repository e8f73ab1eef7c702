"""The hooks that templates call: `load`, `apply` and `store`, filled in from a group."""

import copy
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial, reduce

import torch

from fuser.codegen import scalars
from fuser.codegen.addresses import Addresses, Line
from fuser.codegen.body import Body
from fuser.codegen.scalars import Value, triton_type
from fuser.codegen.tiles import Dim
from fuser.fusion.slices import arguments
from fuser.ir.bounds import ALWAYS, Mask, all_of, below, inside, mask_at
from fuser.ir.index import Index, Point, as_index, axis_name, compose, ravel, variable, weighted_sum
from fuser.ir.matching import Element
from fuser.ir.nodes import Concat, Fill, Gather, Iota, Map, Node, Reduce, Step, View, Weight
from fuser.ir.scalar import FLOATS, FP8, HALVES, OPS, Scalar, compute_type, holds_exactly

COMBINE = {
    "sum": "add",
    "mean": "add",
    "var": "add",
    "prod": "mul",
    "max": "maximum",
    "min": "minimum",
}


class Scope:
    """One block of a kernel, in which each value is computed once.

    `binding` gives the tile's expression for each of the axes that points are stated over. Every
    hook returns the lines of source that it needs.
    """

    def __init__(self, body: Body, binding: Point, dims: Sequence[Dim]) -> None:
        self.body, self.lines, self._printer = body, list[Line](), body.printer
        self.binding = {axis_name(axis): index for axis, index in enumerate(binding)}
        self.addresses = Addresses(body, dims, self.lines)
        # By element, and for loads by their address and mask too.
        self.values: dict[Hashable, Value] = {}
        self._inputs = set(body.group.inputs)

    def load(
        self,
        name: str,
        element: Element,
        dtype: torch.dtype,
        tile: Sequence[Dim] = (),
        fill: Scalar = 0,
        masking: Sequence[Dim] = (),
        for_dot: bool = False,
    ) -> str:
        """Assigns the element to `name`, as a whole `tile` that is `fill` past `masking`'s ends."""
        masked = tuple(dim.name for dim in masking if dim.guard)
        value = self._selected(element, ALWAYS, masked, fill) if masked else self._value(element)
        text = self._printer.typed(self._printer.converted(value, dtype))
        missing = {dim.name for dim in tile} - value.span
        if for_dot and len(missing) == 1:
            # Triton's prefetching fails on a dot whose operand is a vector's broadcast.
            text = f"tl.where({missing.pop()} >= 0, {text}, 0)"
        elif missing:
            text = f"tl.broadcast_to({text}, {tuple(dim.tile for dim in tile)})"
        if self.lines and self.lines[-1].name == text:
            text = self.lines.pop().expression
            renamed = [key for key, known in self.values.items() if known == value]
            self.values |= dict.fromkeys(renamed, value._replace(text=name))
        self.lines.append(Line(name, text))
        return self._flush()

    def operand(
        self,
        name: str,
        element: Element,
        dtype: torch.dtype,
        tile: Sequence[Dim],
        masking: Sequence[Dim],
    ) -> str:
        """`load`, for a tile that goes to the tensor cores."""
        return self.load(name, element, dtype, tile, 0, masking, for_dot=True)

    def preload(self, outputs: Mapping[Node, Point], along: Dim) -> str:
        """Loads, ahead of their use, the vectors of weights that the outputs need `along` a dim."""
        for read in self.body.group.reads(*itertools.starmap(Element, outputs.items())):
            if isinstance(read.node, Weight) and self._variables(read) <= {along.name}:
                self._value(read)
        return self._flush()

    def preload_tiles(self, outputs: Mapping[Node, Point], tile: Sequence[Dim], most: int) -> str:
        """Loads, ahead of their use, the `most` first whole tiles that the outputs need."""
        names = {dim.name for dim in tile}
        reads = self.body.group.reads(*itertools.starmap(Element, outputs.items()))
        for read in [read for read in reads if names <= self._variables(read)][:most]:
            self._value(read)
        return self._flush()

    def hoist(self, element: Element, *looped: Dim) -> str:
        """Computes, ahead of a loop, the statistics that the element needs and the loop keeps."""
        moving = {dim.name for dim in looped}
        for part in self.body.group.slice(element).inner:
            carried = isinstance(part.node, Reduce) and part.node.carried
            if carried and self._variables(part).isdisjoint({*moving, None}):
                self._value(part)
        return self._flush()

    def _variables(self, element: Element) -> set[str | None]:
        """The tile's variables that an element moves with; None stands for a gathered position."""
        axes = frozenset().union(*(index.variables for index in element.point))
        if not axes <= self.binding.keys():
            return {None}
        return {name for index in self.in_tile(element.point) for name in index.variables}

    def apply(self, name: str, dtype: torch.dtype, element: Element) -> str:
        """Tells the scope that the template's variable `name` holds the element."""
        self.values[element] = Value(name, dtype)
        return self._flush()

    def store(self, outputs: Mapping[Node, Point], over: Sequence[Dim], only: str = "") -> str:
        """Computes and writes outputs that vary with the variables `over`, `only` where asked."""
        names = [dim.name for dim in over]
        for node, point in outputs.items():
            value = self._printer.converted(self._value(Element(node, point)), node.dtype)
            if node.dtype == torch.bool:
                value = self._printer.converted(value, torch.int8)
            offset = weighted_sum(self.in_tile(point), self.body.group.strides[node])
            address = self.addresses.address(self.body.pointer(node), offset, names)
            inside_tile = self.addresses.condition(ALWAYS, {*names, *offset.variables})
            mask = " & ".join(filter(None, [inside_tile and inside_tile.text, only]))
            self._store(address, self._printer.typed(value), *filter(None, [mask]))
        return self._flush()

    def store_by_block(
        self, outputs: Mapping[Node, Point], tile: Sequence[Dim], firsts: Sequence[str]
    ) -> str:
        """`store`, for outputs with an element for each of the group's blocks.

        `firsts` number the tile's first block, down and across.
        """
        inner, group, over = self.nested(), self.body.group, list(tile)
        addresses, language = inner.addresses, self._printer.language
        addresses.guards = dict(addresses.guards)
        for axis, (dim, side) in enumerate(zip(tile, group.block or (), strict=True)):
            if side == 1:
                continue
            held, first = dim.tile // side if group.writes_partials else 1, firsts[axis]
            numbers = f"{language}.full((1, 1), {first}, tl.int32)"
            if held > 1:
                numbers = f"{first} + {language}.arange(0, {held})[{(':, None', 'None, :')[axis]}]"
            name = addresses.add_variable("block", Value(numbers, torch.int32), outer=True)
            over[axis] = blocks = Dim(name, dim.size // side)
            if dim.guard and group.writes_partials:
                limit = self._printer.size(blocks.size, may_align=False)
                addresses.guards[name] = addresses.define("block_ok", f"{name} < {limit}")
            start = blocks.index * side
            inner.binding = {key: i.replaced(dim.name, start) for key, i in inner.binding.items()}
        return inner.store(outputs, over)

    def store_part(self, name: str, part: str, dims: Sequence[Dim]) -> str:
        """Writes a tile of part number `part` of a sum to the scratch memory."""
        address, *mask = self._part(part, dims)
        self._store(address, name, *mask)
        return self._flush()

    def add_part(self, name: str, part: str, dims: Sequence[Dim]) -> str:
        """The load skips this processor's own cache, which another's writes do not reach."""
        load = f'tl.load({", ".join(self._part(part, dims))}, cache_modifier=".cg")'
        self.lines.append(Line("", f"{name} += {load}"))
        return self._flush()

    def _part(self, part: str, dims: Sequence[Dim]) -> list[str]:
        sizes, names = [dim.size for dim in dims], [dim.name for dim in dims]
        start = f"{self.body.scratch()} + {self._printer.times(part, math.prod(sizes))}"
        address = self.addresses.address(
            start, ravel((dim.index for dim in dims), sizes), names[-2:]
        )
        mask = self.addresses.condition(ALWAYS, names)
        return [address, mask.text] if mask else [address]

    def _store(self, *arguments: str) -> None:
        self.lines.append(Line("", f"tl.store({', '.join(arguments)})"))

    def nested(self) -> "Scope":
        """A scope for a loop's body, whose values are forgotten when the loop ends."""
        inner = copy.copy(self)
        inner.values, inner.addresses = dict(self.values), copy.copy(self.addresses)
        inner.addresses.named = dict(self.addresses.named)
        return inner

    def run(
        self, name: str, steps: Sequence[Step], dtype: torch.dtype, extras: Sequence[Element]
    ) -> str:
        """Replaces `name`, a dot's result, by the last of `steps` on it and on `extras`."""
        values = [Value(name, torch.float32), *map(self._value, extras)]
        types = [dtype, *(extra.node.dtype for extra in extras)]
        for step in steps:
            operands = [(values[number], types[number]) for number in step.arguments]
            op = step.op
            if op == "add" and 0 in step.arguments:
                # Triton would start the dot from the other term, and a mask would swallow each
                # product in turn.
                one = scalars.literal(1.0, torch.float32), torch.float32
                op, operands = "fma", [one, *operands]
            values.append(self._op(op, step.dtype, operands))
            types.append(step.dtype)
        if steps:
            result = self._printer.converted(values[-1], torch.float32)
            self.lines.append(Line(name, self._printer.typed(result)))
        return self._flush()

    def _flush(self) -> str:
        text = "\n".join(map(str, self.lines))
        self.lines.clear()
        return text

    def in_tile(self, point: Point) -> Point:
        return tuple(as_index(index.evaluate(self.binding)) for index in point)

    def _define(self, stem: str, expression: str, dtype: torch.dtype, *operands: Value) -> Value:
        span = frozenset().union(*(operand.span for operand in operands))
        return Value(self.addresses.define(stem, expression), dtype, span=span)

    def _value(self, element: Element) -> Value:
        if element not in self.values:
            self.values[element] = self._compute(element)
        return self.values[element]

    def _compute(self, element: Element) -> Value:
        node, point = element
        if node in self._inputs or isinstance(node, View):
            return self._selected(element, ALWAYS, (), 0)
        match node:
            case Fill():
                return scalars.literal(node.value, compute_type(node.dtype))
            case Iota():
                (index,) = self.in_tile(compose((node.index,), point))
                text = f"tl.cast({self.addresses.text(index)}, {triton_type(node.dtype)})"
                span = self.addresses.span(index.variables)
                return self._define("position", text, node.dtype)._replace(span=span)
            case Map():
                operands = [(self._value(a), a.node.dtype) for a in arguments(element)]
                return self._op(node.op, node.dtype, operands)
            case Concat():
                return self._concatenated(node, element)
            case Gather():
                return self._gathered(node, point)
            case Reduce() if node not in self.body.group.reductions:
                return self._pooled(node, element)
        raise AssertionError(f"{node} is wanted at {point}, where its kernel does not hold it")

    def _op(
        self, op: str, dtype: torch.dtype, operands: Sequence[tuple[Value, torch.dtype]]
    ) -> Value:
        """Halves stay in fp32 between ops, so `operands` come with the types they stand for."""
        first, first_type = operands[0]
        if op == "copy":
            return first
        if op == "bitcast":
            stored = self._printer.typed(self._printer.converted(first, first_type))
            text = f"{stored}.to({triton_type(dtype)}, bitcast=True)"
            return self._define("bits", text, dtype, first)
        if op == "cast":
            if dtype not in FLOATS:
                first = self._printer.converted(first, first_type)
            result = self._printer.converted(first, dtype)
            exact = result is first or holds_exactly(dtype, first.dtype)
            return result if exact else self._define("cast", result.text, dtype, first)
        values = [
            self._printer.converted(v, t) if OPS[op].discrete and t in HALVES else v
            for v, t in operands
        ]
        wide = [self._printer.converted(value, compute_type(value.dtype)) for value in values]
        return self._define(op, self._printer.applied(op, wide), compute_type(dtype), *wide)

    def _selected(self, element: Element, mask: Mask, masked: Sequence[str], fill: Scalar) -> Value:
        """The element where `mask` holds and the `masked` variables are in range, else `fill`.

        Masks sink through views into the load, but apply after any other op.
        """
        node, point = element
        unconditional = not mask and not masked
        if node in self._inputs:
            if element not in self.values:
                return self._loaded(element, mask, masked, fill)
        elif isinstance(node, View):
            own = mask_at(node.mask, self.in_tile(point))
            (source,) = arguments(element)
            if not own:
                return (
                    self._value(source)
                    if unconditional
                    else self._selected(source, mask, masked, fill)
                )
            if unconditional or repr(float(node.fill)) == repr(float(fill)):
                return self._selected(source, all_of([mask, own]), masked, node.fill)
        value = self._value(element)
        if unconditional:
            return value
        return self._where(self.addresses.condition(mask, masked), value, self._like(fill, value))

    def _where(self, condition: Value | None, chosen: Value, otherwise: Value) -> Value:
        if condition is None:
            return chosen
        if chosen.dtype != otherwise.dtype:
            chosen, otherwise = (
                self._printer.converted(v, torch.float32) for v in (chosen, otherwise)
            )
        text = self._printer.applied("where", [condition, chosen, otherwise])
        return self._define("chosen", text, chosen.dtype, condition, chosen, otherwise)

    def _loaded(self, element: Element, mask: Mask, masked: Sequence[str], fill: Scalar) -> Value:
        """No load relies on its context to be safe: its mask keeps it inside its own tensor."""
        node, point = element.node, self.in_tile(element.point)
        offset = weighted_sum(point, self.body.group.strides[node])
        mask = all_of([mask, inside(point, node.shape)])
        tested = {*masked, *(name for bound in mask for name in bound.index.variables)}
        variables = frozenset(tested | offset.variables)
        memory_type = torch.int8 if node.dtype == torch.bool else compute_type(node.dtype)
        other = scalars.literal(int(fill) if node.dtype == torch.bool else fill, memory_type)
        is_zero = other.text in ("0", "0.0")
        is_masked = mask or any(map(self.addresses.guards.get, variables))
        key = node, offset, mask, variables, other.text if is_masked and not is_zero else None
        if key not in self.values:
            condition = self.addresses.condition(mask, variables)
            spanning = [name for name in self.addresses.guards if name in tested]
            text = self.addresses.address(self.body.pointer(node), offset, spanning)
            if condition:
                zero = "0.0" if node.dtype in FP8 else "0"  # Triton casts no integer to fp8
                text += f", {condition.text}, {zero if is_zero else self._printer.bare(other)}"
            text = f"tl.load({text})" + " != 0" * (node.dtype == torch.bool)
            name = self.addresses.define("weight" if isinstance(node, Weight) else "loaded", text)
            self.values[key] = Value(name, node.dtype, span=self.addresses.span(variables))
        return self.values[key]

    def _concatenated(self, node: Concat, element: Element) -> Value:
        pieces = []
        for piece in arguments(element):
            end = piece.node.shape[node.axis]
            before_its_end = below(self.in_tile(piece.point)[node.axis], end)
            pieces.append((self.addresses.condition(before_its_end), self._value(piece)))
        if not pieces:  # only padding is asked for
            return scalars.literal(0, compute_type(node.dtype))
        result = pieces.pop()[1]
        for condition, value in reversed(pieces):
            result = self._where(condition, value, result)
        return result

    def _gathered(self, node: Gather, point: Point) -> Value:
        positions, at, faults = iter(node.operands[1:]), list[Index](), []
        for index, size in zip(node.index, node.source.shape, strict=True):
            if index is not None:
                at += compose((index,), point)
                continue
            asked = self._value(Element(next(positions), point))
            asked_text = self._printer.typed(self._printer.converted(asked, torch.int64))
            clamped = f"tl.minimum(tl.maximum({asked_text}, 0), {self._printer.size(size - 1)})"
            narrowed = asked._replace(text=clamped + ".to(tl.int32)" * (size < 1 << 31))
            name = self.addresses.add_variable("at", narrowed)
            self.binding[name] = variable(name, size)
            at.append(self.binding[name])
            faults.append(Value(f"({name} != {asked_text})", torch.bool, span=asked.span))
        value = self._value(Element(node.source, tuple(at)))
        if node.clamp:
            return value
        any_fault = " | ".join(each.text for each in faults)
        fault = self._define("out_of_range", any_fault, torch.bool, *faults)
        # Lanes that hold no element of the gather have positions that mean nothing.
        here = self.in_tile(point)
        variables = frozenset().union(*(index.variables for index in here))
        real = self.addresses.condition(inside(here, node.shape), variables)
        flag = (
            self.addresses.define("flagged", f"{fault.text} & {real.text}") if real else fault.text
        )
        self._store(f"{self.body.error_flag()} + 0 * {flag}.to(tl.int32)", "1", flag)
        if node.dtype not in FLOATS:
            return value
        return self._where(fault, self._like(float("nan"), value), value)

    def _pooled(self, node: Reduce, element: Element) -> Value:
        def step(op: str, *values: Value) -> Value:
            return self._op(op, node.dtype, [(value, node.dtype) for value in values])

        combine = partial(step, COMBINE[node.op])

        def mean(terms: Iterable[Value]) -> Value:
            return step(
                "div",
                reduce(combine, terms),
                scalars.literal(float(node.count), compute_type(node.dtype)),
            )

        taps = [self._value(tap) for tap in arguments(element)]
        if node.op == "var":
            centre = mean(taps)
            return mean(step("mul", *[step("sub", tap, centre)] * 2) for tap in taps)
        return mean(taps) if node.op == "mean" else reduce(combine, taps)

    def _like(self, number: Scalar, value: Value) -> Value:
        """A constant to stand beside `value`."""
        constant = scalars.literal(number, compute_type(value.dtype))
        return self._printer.converted(constant, value.dtype)
