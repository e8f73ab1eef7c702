"""How Python numbers that vary get into a plan without costing a compile for each value."""

import operator
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import get_computation_dtype

from fuser.backend.steps import Kind, Step
from fuser.frontends.aten.structure import tensors_in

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


def as_size(number: Any, device: torch.device) -> Any:
    """Calls that differ only in the sizes of their tensors share a capture and its binaries."""
    is_size = type(number) is int and 0 <= number < 1 << 31
    return torch.empty((number, 0), device=device) if is_size else number


def from_size(value: Any) -> Any:
    return value.size(0) if isinstance(value, Tensor) else value


def with_numbers_in_tensors(
    run: list[Step], sizes: Container[Step], device: torch.device
) -> list[Step]:
    """The same run, but that its arithmetic reads varying numbers out of a vector.

    A tensor that is made from such numbers alone, as by `arange`, becomes an input.
    """
    later = set(run)  # what is not known before the run starts
    varying = {x for s in run for x in s.operands if not (x.is_tensor or x in later or x in sizes)}
    vectors = {
        dtype: Step("numbers", torch.empty(0), Kind.EAGER, _as_vector, [dtype, device])
        for dtype in (torch.float64, torch.int64)
    }
    kept: list[Step] = []
    for step in run:
        numbers = [x for x in step.operands if x in varying]
        is_known = later.isdisjoint(step.operands)
        if step.kind is Kind.FREE and is_known and not tensors_in(step.example):
            later.remove(step)
            varying.update([step] if numbers else [])
        elif step.kind is Kind.FUSED and numbers:
            if is_known and step.is_tensor and not any(x.is_tensor for x in step.operands):
                continue
            if all(map(_vector_type, numbers)) and (function := _on_tensors(step)):
                elements = {x: _element(vectors[_vector_type(x)], x, step) for x in numbers}  # type: ignore[index]
                kept += elements.values()
                step.become(function, elements)
        kept.append(step)
    return kept


def _element(vector: Step, number: Step, reader: Step) -> Step:
    args = vector, len(vector.args) - 2
    vector.args.append(number)
    return Step("number", torch.empty(()), Kind.FREE, operator.getitem, args, modes=reader.modes)


def _as_vector(dtype: torch.dtype, device: torch.device, *numbers: float) -> Tensor:
    return torch.tensor(numbers, dtype=dtype, device="cpu").to(device, non_blocking=True)


def _vector_type(number: Step) -> torch.dtype | None:
    if isinstance(number.example, float | torch.SymFloat):
        return torch.float64
    return torch.int64 if type(number.example) in (int, torch.SymInt) else None


def _on_tensors(step: Step) -> Callable[..., Tensor] | None:
    """The step's function for 0-d tensors in place of its numbers, if it has such a form."""
    function, name = step.function, step.name
    known = name in _COMPARISONS or name in _ARITHMETIC or name in _IN_PLACE
    if not known or not step.is_tensor or step.kwargs.keys() - {"min", "max", "value", "other"}:
        return None
    assert function
    result = step.example.dtype
    if name in _COMPARISONS:
        examples = (
            x.example if isinstance(x, Step) else x for x in (*step.args, *step.kwargs.values())
        )
        wide = torch.result_type(*map(_stand_in, examples))
    else:
        wide = get_computation_dtype(result)
    if wide.is_complex or wide == torch.bool:
        return None
    device, in_place = step.example.device, _IN_PLACE.get(name)

    def widened(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x if x.dtype == torch.bool else x.to(wide)
        return x if x is None else torch.full((), x, dtype=wide, device=device)

    def call(*args: Any, **kwargs: Any) -> Tensor:
        compute = in_place or function
        value = compute(*map(widened, args), **{k: widened(x) for k, x in kwargs.items()})
        return args[0].copy_(value) if in_place else value.to(result)

    return call


def _stand_in(example: Any) -> Any:
    """A value that promotes as the example does, and that has no symbols."""
    if isinstance(example, Tensor):
        return torch.empty([1] * example.ndim, dtype=example.dtype, device="meta")
    return 0.0 if isinstance(example, float | torch.SymFloat) else 0
