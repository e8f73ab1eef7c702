"""A run of fused steps, as a function of its inputs."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from fuser.backend.numbers import from_size
from fuser.backend.steps import Step


@dataclass(frozen=True, eq=False)
class Body:
    """Export traces it, and `backward()` runs it in PyTorch."""

    inputs: Sequence[Step]
    # The ints that are read off an input, with the axis.
    sizes: Mapping[Step, tuple[Step, int]]
    steps: Sequence[Step]
    outputs: Sequence[Step]

    def __call__(self, inputs: Sequence[Any], learning: bool) -> tuple[Tensor, ...]:
        values = {
            step: value if step.is_tensor else from_size(value)
            for step, value in zip(self.inputs, inputs, strict=True)
        }
        values |= {size: values[tensor].size(axis) for size, (tensor, axis) in self.sizes.items()}
        for modes, steps in itertools.groupby(
            self.steps, lambda step: step.modes if learning else replace(step.modes, grad=False)
        ):
            with modes.applied():
                for step in steps:
                    values[step] = step.run(values)
        return tuple(values[step] for step in self.outputs)
