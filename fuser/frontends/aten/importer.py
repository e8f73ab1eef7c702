"""From an fx graph of ATen ops to nodes.

Each call is lowered by the op table if it can be, or else through PyTorch's decomposition of that
one call, and otherwise it is left to PyTorch.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from fuser.errors import FuserError
from fuser.frontends.aten.assertions import ASSERTIONS, Assertions
from fuser.frontends.aten.calls import Call, may_write
from fuser.frontends.aten.isolation import isolated
from fuser.frontends.aten.memory import Storage, Value, read_view, shares_storage
from fuser.frontends.aten.strided import STRIDED, strided_result
from fuser.frontends.aten.table import IDEMPOTENT, lower, lowering_of, named_arguments
from fuser.frontends.fallbacks import Autocast, leaves
from fuser.frontends.oplib import Unsupported
from fuser.ir import ops
from fuser.ir.nodes import Input, Node, Origin, originating
from fuser.ir.scalar import DTYPES, FLOATS

Examples = Sequence[Tensor | None]
Results = list[Node | None]
ExampleOf = Callable[[fx.Node], Any]
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Unrolled, these would be several kernels for each step of the sequence.
_RECURRENT = ("aten.lstm", "aten.gru", "aten.rnn_tanh", "aten.rnn_relu")


def traced_example(node: fx.Node) -> Any:
    return node.meta.get("val")


@dataclass(frozen=True)
class Importer:
    device: torch.device
    autocast: Autocast
    place_of: Callable[[fx.Node], str]
    example_of: ExampleOf = traced_example
    # The ops whose decompositions are being imported. Inside one, nothing is left to PyTorch.
    decomposing: tuple[OpOverload, ...] = ()
    _arguments: set[Storage] = field(default_factory=set)
    _assertions: Assertions = field(default_factory=Assertions)

    def run(self, module: fx.GraphModule, inputs: Sequence[Value]) -> list[Value]:
        """What `module` returns for `inputs`, and then what its assertions need to be computed."""
        self._arguments.update(x.storage for x in inputs if isinstance(x.read(), Input))
        return [*self._run(module, inputs), *self._assertions.results(self.device)]

    def _run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        """What `module` returns for `inputs`, with a `Value` for each tensor."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        needed = _needed_nodes(module.graph)
        for node in module.graph.nodes:
            if node not in needed or node.op == "placeholder":
                continue
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                is_literal = isinstance(found, Tensor)
                values[node] = (
                    Value(ops.constant(found), self.example_of(node)) if is_literal else found
                )
            elif self._follows_from_sizes(node):
                values[node] = self.example_of(node)
            elif node.target is operator.getitem:
                values[node] = args[0][args[1]]
            elif node.target in ASSERTIONS:
                self._assertions.add(self.place_of(node), *args, **kwargs)
            else:
                values[node] = self._placed(node, args, kwargs, needed)

    def _follows_from_sizes(self, node: fx.Node) -> bool:
        is_number = isinstance(traced_example(node), SYMBOLIC)
        return is_number and not isinstance(self.example_of(node), SYMBOLIC)

    def _placed(self, node: fx.Node, args: Any, kwargs: Any, needed: set[fx.Node]) -> Any:
        if self.decomposing:
            return self._step(node, args, kwargs, needed)
        name = str(getattr(node.target, "overloadpacket", node.target))
        origin = Origin(name, self.place_of(node))
        try:
            with originating(origin):
                return self._step(node, args, kwargs, needed)
        except FuserError as error:
            place = error.place or origin.place
            raise FuserError(error.cause, place=place, remedy=error.remedy) from error

    def _step(self, node: fx.Node, args: Any, kwargs: Any, needed: set[fx.Node]) -> Any:
        op = node.target
        if op is torch.ops.higher_order.wrap_with_set_grad_enabled:
            return self._run(args[1], args[2:])
        if op is torch.ops.higher_order.wrap_with_autocast:
            device, dtype, enabled, _, body, *operands = args
            state = {d: t for d, t in self.autocast.items() if d != device}
            if enabled:
                state[device] = dtype or torch.get_autocast_dtype(device)
            return replace(self, autocast=state)._run(body, operands)
        if not isinstance(op, OpOverload):
            raise FuserError(
                f"fuser cannot compile {getattr(op, '__name__', op)}",
                remedy="Compile the parts around it.",
            )
        example = self.example_of(node)
        examples = leaves(example) if op._schema.returns else []
        if isinstance(example, list | tuple) and len(example) == len(examples):
            read = {user.args[1] for user in node.users if user in needed}
            examples = [item if n in read else None for n, item in enumerate(examples)]
        call = Call(op, named_arguments(op, args, kwargs), self.autocast)
        results = iter(self.call(call, examples))
        return pytree.tree_map(lambda _: next(results, None), example)

    def call(self, call: Call, examples: Examples) -> list[Value | None]:
        """The results of `call` that have an example. Its in-place changes take effect."""
        for example in examples:
            _require_static(call, example)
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
            return _conforming(_from_table(call, examples), examples, converts)
        except Unsupported:
            # A lowering that declines has its reason, unless autocast acts inside the op.
            declined = lowering_of(call.op) and not (call.autocast and call.op._can_decompose())
            if declined or call.op in self.decomposing:
                raise
            for decomposition in decompositions(call.op):
                # Whatever stops a decomposition, PyTorch can still run the op.
                with contextlib.suppress(Exception):
                    return _conforming(self._decomposed(call, decomposition), examples, converts)
            raise

    def _decomposed(self, call: Call, decomposition: Callable[..., Any]) -> Results:
        examples = [value.example.detach() for value in call.operands]
        with torch.no_grad(), isolated():
            module = make_fx(call.as_function(decomposition), tracing_mode="fake")(*examples)
        # Autocast has left its casts in the trace.
        decomposing = (*self.decomposing, call.op)
        inner = replace(self, autocast={}, example_of=traced_example, decomposing=decomposing)
        results = inner._run(module, [Value(v.read(), v.example) for v in call.operands])
        return [value.read() if isinstance(value, Value) else None for value in results]


def decompositions(op: OpOverload) -> list[Callable[..., Any]]:
    """PyTorch's ways to spell `op` in other ops, best first."""
    if str(op.overloadpacket) in _RECURRENT:
        return []
    composite = op.decompose if op._can_decompose() else None
    found = (composite, decomposition_table.get(op), getattr(op, "impl_aten", None))
    return [decomposition for decomposition in found if decomposition]


def _needed_nodes(graph: fx.Graph) -> set[fx.Node]:
    """The output, assertions, what changes a tensor in place, and whatever those depend on."""
    needed: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.target, OpOverload):
            has_effect = may_write(node.target) or node.target in ASSERTIONS
        else:
            has_effect = isinstance(node.target, torch._ops.HigherOrderOperator)
        if has_effect or node.op == "output" or not needed.isdisjoint(node.users):
            needed.add(node)
    return needed


def _require_static(call: Call, example: object) -> None:
    if example is None:
        return
    if not isinstance(example, Tensor):
        cause = f"{call.name} turns a tensor's value into a Python number"
    elif not all(isinstance(size, int) for size in example.shape):
        cause = f"the shape that {call.name} gives depends on the values in a tensor"
    elif example.layout != torch.strided:
        cause = f"{call.name} gives a tensor that is not dense"
    else:
        return
    raise FuserError(
        cause,
        remedy="Keep to dense tensors of fixed shapes, as torch.where does, or compile the "
        "parts around this step.",
    )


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


def _from_table(call: Call, examples: Examples) -> Results:
    nodes = [value.read() for value in call.operands]
    first = next((example for example in examples if example is not None), None)
    if call.autocast and call.is_autocast and first is not None and first.dtype in FLOATS:
        # Whichever its policy for an op, autocast gives the operands the type of the result.
        eligible = FLOATS - {torch.float64}
        nodes = [ops.cast(node, first.dtype) if node.dtype in eligible else node for node in nodes]
    return leaves(lower(call.op, call.with_operands(nodes)))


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
