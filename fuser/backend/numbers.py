"""A rewrite that gets varying Python numbers into a plan without a compile for each value."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from fuser.backend.nodes import example, function_of, name_of
from fuser.compat.pytorch import FakeTensor, pytree
from fuser.guards.structure import tensors_in

_NUMBERS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = (
    *("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "remainder", "pow"),
    *("clamp", "clip", "clamp_min", "clamp_max", "masked_fill", "where"),
)
# Those that work in place, each with the function that gives what it writes.
_IN_PLACE = {
    spelling: getattr(Tensor, name)
    for name in ("add", "sub", "mul", "div", "masked_fill")
    for spelling in (f"{name}_", "itruediv" if name == "div" else f"i{name}")
}


def examples_in(nodes: Iterable[fx.Node]) -> list[Any]:
    leaves = pytree.tree_leaves(list(map(example, nodes)))
    return [leaf for leaf in leaves if isinstance(leaf, (Tensor, *_NUMBERS))]


def varying_numbers(graph: fx.Graph) -> set[fx.Node]:
    """Those that do not follow from the sizes of the graph's inputs."""
    sizes = free_symbols(tensors_in(examples_in(graph.find_nodes(op="placeholder"))))
    numbers = (node for node in graph.nodes if type(example(node)) in _NUMBERS)
    return {node for node in numbers if free_symbols(example(node)) - sizes}


def put_numbers_in_tensors(graph: fx.Graph) -> None:
    """Makes arithmetic read each varying number from a 0-d tensor."""

    @functools.cache
    def tensor_of(number: fx.Node, device: torch.device) -> fx.Node:
        options: Any = {"dtype": _NUMBERS[type(example(number))], "device": device}
        node = graph.call_function(torch.full, ((), number), options)
        with example(reader).fake_mode:
            node.meta["example_value"] = torch.empty((), **options)
        return node

    varying = varying_numbers(graph)
    for reader in graph.nodes:
        numbers = [node for node in reader.all_input_nodes if node in varying]
        if numbers and (function := _on_tensors(reader)):
            with graph.inserting_before(reader):
                for number in numbers:
                    reader.replace_input_with(number, tensor_of(number, example(reader).device))
            reader.op, reader.target = "call_function", function


def _on_tensors(node: fx.Node) -> Callable[..., Tensor] | None:
    """The node's function for 0-d tensors in place of its numbers, if it has such a form."""
    name, result = name_of(node), example(node)
    is_known = name in _COMPARISONS or name in _ARITHMETIC or name in _IN_PLACE
    if not is_known or type(result) is not FakeTensor:
        return None
    wide = result.dtype
    if name in _COMPARISONS:
        (tensor,) = tensors_in(operands := examples_in(node.all_input_nodes))
        number = 0.0 if torch.SymFloat in map(type, operands) else 0
        wide = torch.result_type(torch.empty(1, dtype=tensor.dtype, device="meta"), number)
    elif wide.is_floating_point and wide.itemsize < 4:
        wide = torch.float32
    if wide.is_complex or wide == torch.bool or {*node.kwargs} - {"min", "max", "value", "other"}:
        return None
    function = _IN_PLACE.get(name) or function_of(node)

    def widened(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x if x.dtype == torch.bool else x.to(wide)
        return x if x is None else torch.full((), x, dtype=wide, device=result.device)

    def on_tensors(*args: Any, **kwargs: Any) -> Tensor:
        value = function(*map(widened, args), **{k: widened(x) for k, x in kwargs.items()})
        return args[0].copy_(value) if name in _IN_PLACE else value.to(result.dtype)

    return on_tensors
