"""The importer: from recorded ATen ops to nodes.

Each call is lowered by the op table if it can be, or else through PyTorch's decomposition of that
one call, and otherwise it is left to PyTorch.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from fuser.compat.pytorch import (
    FakeTensorMode,
    OpOverload,
    composite_of,
    decomposition_table,
    shares_storage,
)
from fuser.errors import FuserError
from fuser.frontends.aten.assertions import ASSERTIONS, Assertions
from fuser.frontends.aten.calls import Call, may_write
from fuser.frontends.aten.memory import Storage, Value, read_view
from fuser.frontends.aten.recorder import Op, Recorder, Slot, fake_like
from fuser.frontends.aten.strided import STRIDED, strided_result
from fuser.frontends.aten.table import IDEMPOTENT, lower, lowering_of, named_arguments
from fuser.frontends.fallbacks import leaves
from fuser.frontends.oplib import Unsupported
from fuser.ir import ops
from fuser.ir.nodes import Input, Node, Origin, originating
from fuser.ir.scalar import DTYPES

Examples = Sequence[Tensor | None]
Results = list[Node | None]
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_VIEW_SCATTERS = ("aten.slice_scatter", "aten.select_scatter", "aten.diagonal_scatter")
# Unrolled, these would be several kernels for each step of the sequence.
_RECURRENT = ("aten.lstm", "aten.gru", "aten.rnn_tanh", "aten.rnn_relu")


def as_traced(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Importer:
    """An importer for one graph. `concrete` puts this call's sizes into an example or a number."""

    device: torch.device
    concrete: Callable[[Any], Any] = as_traced
    # The ops whose decompositions are being imported. Inside one, nothing is left to PyTorch.
    decomposing: tuple[OpOverload, ...] = ()
    _arguments: set[Storage] = field(default_factory=set)
    _assertions: Assertions = field(default_factory=Assertions)

    def run(
        self, recorded: Sequence[Op], inputs: Mapping[Slot, Value], outputs: Sequence[Slot]
    ) -> list[Value]:
        """The values of `outputs`, and then one that keeps any assertions in the graph."""
        self._arguments.update(x.storage for x in inputs.values() if isinstance(x.read(), Input))
        return [*self._run(recorded, inputs, outputs), *self._assertions.results(self.device)]

    def _run(
        self, recorded: Sequence[Op], inputs: Mapping[Slot, Value], outputs: Sequence[Any]
    ) -> list[Any]:
        values: dict[Slot, Any] = dict(inputs)

        def value(x: Any) -> Any:
            if isinstance(x, SYMBOLIC) and isinstance(x := self.concrete(x), SYMBOLIC):
                raise _dynamic("the model turns a tensor's value into a Python number")
            if isinstance(x, Slot) and x not in values:
                if x.literal is None:
                    raise FuserError("the model uses a fake tensor that is not of this trace")
                values[x] = Value(ops.constant(x.literal), self.concrete(x.example))
            return values[x] if isinstance(x, Slot) else x

        needed, read = _backward_slice(recorded, outputs)
        for op in needed:
            with contextlib.nullcontext() if self.decomposing else _attributed_to(op):
                args, kwargs = map_aggregate((op.args, op.kwargs), value)
                if op.target in ASSERTIONS:
                    self._assertions.add(op.place, *args, **kwargs)
                    continue
                wanted = (x if isinstance(x, Slot) else None for x in op.results)
                examples = [
                    self.concrete(x.example) if x and (x in read or len(op.results) == 1) else None
                    for x in wanted
                ]
                call = Call(op.target, named_arguments(op.target, args, kwargs))
                results = zip(op.results, self.call(call, examples), strict=True)
                values.update((slot, result) for slot, result in results if result)
        return list(map(value, outputs))

    def call(self, call: Call, examples: Examples) -> list[Value | None]:
        """The results of `call` that have an example. Its in-place changes take effect."""
        for example in examples:
            if example is not None:
                _require_static(call, example)
        if call.name.startswith("aten._foreach"):
            _require_apart(call)
        if call.name in _VIEW_SCATTERS and call.operands[0].layout.interleaves:
            raise FuserError(f"{call.name} copies a tensor whose elements overlap, overlap and all")
        nodes = self._nodes(call, examples)
        for value, node in zip(call.changed, nodes[len(examples) :], strict=True):
            assert node is not None
            value.write(node, idempotent=call.name in IDEMPOTENT and len(call.operands) == 1)
        results: list[Value | None] = []
        for node, example in zip(nodes, examples, strict=False):
            if node is None or example is None:
                results.append(None)
            else:
                aliased = _aliased(call, example) if _may_alias(call.op) else None
                results.append(Value(node, example, aliased.storage if aliased else None))
        return results

    def _nodes(self, call: Call, examples: Examples) -> Results:
        """The results, then the new values of what the call changes."""
        is_strided = call.name in STRIDED and not (call.changed or self.decomposing)
        if is_strided and (node := strided_result(call, self._arguments)):
            return [node]
        changed = [value.example for value in call.changed]
        if changed and len(changed) == len(examples) and call.out_of_place():
            # An `out` argument may be resized, so the result is the better example.
            changed = [c if e is None else e for c, e in zip(changed, examples, strict=True)]
        try:
            if not changed:
                return self.unchanging(call, examples)
            # Where a random op draws its numbers depends on its form.
            if (pure := call.out_of_place()) is None or call.is_random:
                return self._generated(call, [*examples, *changed])
            written = self._generated(pure, changed, converts=True)
            return written[: len(examples)] + written
        except Unsupported as refusal:
            if self.decomposing:
                raise
            return call.as_opaque(str(refusal), [*examples, *changed], self.device)

    def unchanging(self, call: Call, examples: Examples) -> Results:
        """The results of a call that overwrites nothing. Raises `Unsupported`."""
        try:
            return self._generated(call.out_of_place() or call, examples)
        except Unsupported:
            if views := _as_views(call, examples):
                return views
            raise

    def _generated(self, call: Call, examples: Examples, *, converts: bool = False) -> Results:
        try:
            arguments = call.with_operands([value.read() for value in call.operands])
            return _conforming(leaves(lower(call.op, arguments)), examples, converts)
        except Unsupported:
            if lowering_of(call.op) or call.op in self.decomposing:  # it declined for a reason
                raise
            for decomposition in decompositions(call.op):
                # Whatever stops a decomposition, PyTorch can still run the op.
                with contextlib.suppress(Exception):
                    return _conforming(self._decomposed(call, decomposition), examples, converts)
            raise

    def _decomposed(self, call: Call, decomposition: Callable[..., Any]) -> Results:
        recorder = Recorder(FakeTensorMode(allow_non_fake_inputs=True))
        fakes = [fake_like(recorder.fake_mode, value.example) for value in call.operands]
        inputs = {
            recorder.slot(fake): Value(value.read(), fake.detach())
            for fake, value in zip(fakes, call.operands, strict=True)
        }
        with torch.no_grad(), recorder.recording():
            results = call.as_function(decomposition)(*fakes)
        outputs = [recorder.slot(x) if isinstance(x, Tensor) else None for x in results]
        inner = replace(self, concrete=as_traced, decomposing=(*self.decomposing, call.op))
        return [x and x.read() for x in inner._run(recorder.ops, inputs, outputs)]


def decompositions(op: OpOverload) -> list[Callable[..., Any]]:
    """PyTorch's ways to spell `op` in other ops, best first."""
    if str(op.overloadpacket) in _RECURRENT:
        return []
    found = (composite_of(op), decomposition_table.get(op), getattr(op, "impl_aten", None))
    return [decomposition for decomposition in found if decomposition]


def _backward_slice(recorded: Sequence[Op], outputs: Iterable[Any]) -> tuple[list[Op], set[Slot]]:
    """The ops that `outputs` and all effects depend on, and the slots that those read."""
    needed, read = [], set(outputs)
    for op in reversed(recorded):
        if any(isinstance(x, Slot) and x in read for x in op.results) or _has_effect(op):
            needed.append(op)
            read.update(op.operands)
    return needed[::-1], read


def _has_effect(op: Op) -> bool:
    is_foreign = op.target.namespace not in ("aten", "prims", "profiler")
    is_for_effect = op.target is torch.ops.aten._print.default or (is_foreign and not op.results)
    if is_for_effect and not may_write(op.target):
        raise FuserError(f"{op.target} is called only for its side effect", place=op.place)
    return may_write(op.target) or op.target in ASSERTIONS


@contextlib.contextmanager
def _attributed_to(op: Op) -> Iterator[None]:
    try:
        with originating(Origin(str(op.target.overloadpacket), op.place)):
            yield
    except FuserError as error:
        raise FuserError(error.cause, place=error.place or op.place, remedy=error.remedy) from error


def _require_static(call: Call, example: Tensor) -> None:
    if not all(isinstance(size, int) for size in example.shape):
        raise _dynamic(f"the shape that {call.name} gives depends on the values in a tensor")
    if example.layout != torch.strided:
        raise _dynamic(f"{call.name} gives a tensor that is not dense")


def _require_apart(call: Call) -> None:
    """Eager changes a list's tensors one after another, and a plan reads all the old values."""
    users = Counter(value.storage for value in call.operands)
    if any(users[value.storage] > 1 for value in call.changed):
        raise FuserError(f"{call.name} changes tensors that share memory", remedy="Use clones.")


def _dynamic(cause: str) -> FuserError:
    return FuserError(cause, remedy="Keep to dense tensors of fixed shapes, as torch.where does.")


@functools.cache
def _may_alias(op: OpOverload) -> bool:
    """A fake result may be a view where the real one never is, as `channel_shuffle`'s."""
    declared = any(result.alias_info for result in op._schema.returns)
    composite = op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    return declared or composite or "unsafe" in op.name()


def _aliased(call: Call, example: Tensor) -> Value | None:
    return next(
        (v for v in (*call.changed, *call.operands) if shares_storage(v.example, example)), None
    )


def _as_views(call: Call, examples: Examples) -> Results | None:
    """Any view is known by its strides, so it needs no lowering."""
    results: Results = []
    for example in examples:
        if example is None:
            results.append(None)
            continue
        source = _aliased(call, example)
        if source is None or source.storage.layout.interleaves:
            return None
        if not {example.dtype, source.storage.node.dtype} <= DTYPES:
            return None
        results.append(read_view(source.storage, example))
    return results


def _conforming(nodes: Results, examples: Examples, converts: bool) -> Results:
    """`nodes`, if they are what PyTorch would give. In-place ops convert to their target's type."""
    if len(nodes) != len(examples):
        raise Unsupported("its lowering gives another number of results")
    results: Results = []
    for node, example in zip(nodes, examples, strict=True):
        if example is None:
            results.append(None)
        elif node is None:
            raise Unsupported("its lowering lacks a result that the model reads")
        elif node.dtype != example.dtype and not (
            converts and {node.dtype, example.dtype} <= DTYPES
        ):
            raise Unsupported("its lowering gives another type than PyTorch")
        elif node.shape != example.shape:
            raise Unsupported("its lowering gives another shape than PyTorch")
        else:
            results.append(ops.cast(node, example.dtype))
    return results
