"""What every frontend hands to the compiler."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fuser.ir.fingerprint import fingerprint
from fuser.ir.graph import Graph
from fuser.ir.index import Shape

# A result may span this many times its own elements, or this many elements in all.
_MOST_SPREAD, _SMALL_SPAN = 16, 1 << 16


@dataclass(frozen=True)
class Capture:
    """A model or program, bound to the shapes and types of one call.

    `graph.inputs` are the tensors among the call's arguments, in pytree order, and then
    `hidden_inputs`. `graph.outputs` are the results, and then a new value for each of `writes`.
    """

    graph: Graph
    # By `Weight.name`: the model's own tensors, never copies. Planning does not read their values.
    weights: Mapping[str, Tensor]
    # Turns the results, and the call's own tensors, into what the source returns.
    rebuild: Callable[[Sequence[Tensor], Sequence[Tensor]], Any]
    # The strides that the source gives each result, or dense ones unless those `can_be_returned`.
    result_strides: tuple[Shape, ...]
    # What the call changes in place: an input's position, or a weight's name.
    writes: tuple[int | str, ...] = ()
    # CPU tensors that a program supplies itself at every call, and that must never be folded.
    hidden_inputs: tuple[Tensor, ...] = ()

    def is_like(self, other: "Capture") -> bool:
        """Whether both compute the same result from weights of the same names."""
        ours, theirs = ((c.rebuild, c.result_strides, c.writes) for c in (self, other))
        return ours == theirs and fingerprint(self.graph) == fingerprint(other.graph)


def can_be_returned(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether no elements overlap, and the gaps between them waste little memory."""
    span = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < span:
            return 0 in shape
        span += (size - 1) * stride
    return 0 in shape or span <= max(_MOST_SPREAD * math.prod(shape), _SMALL_SPAN)
