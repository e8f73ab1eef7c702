"""What a piece does with each of its inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

# From a piece's inputs, and whether autograd is to record the call, to its outputs.
Function = Callable[[Sequence[Any], bool], tuple[Tensor, ...]]


@dataclass(frozen=True)
class Roles:
    """Inputs are named by their positions."""

    # Those to read where they lie, with their names.
    weights: Mapping[int, str]
    # The weights that nothing in the whole graph changes.
    constant: frozenset[int]
    # Those that the piece changes in place, and those of them whose change autograd records.
    written: frozenset[int]
    recorded: frozenset[int]
    # For each output, whether it requires a gradient.
    learning: tuple[bool, ...]
    # The tensors that are expected to require none.
    inert: tuple[int, ...]

    def all_learning(self) -> "Roles":
        """For when memory that inputs share has spread a history that the survey did not see."""
        return replace(self, recorded=self.written, learning=(True,) * len(self.learning), inert=())
