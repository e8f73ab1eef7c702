"""Runs a step's candidates on random inputs, and compares them with the reference evaluator."""

import functools
import math
from contextlib import suppress

import torch
from torch import Tensor

from fuser.codegen.configs import can_race
from fuser.errors import FuserError
from fuser.fusion.group import Group
from fuser.fusion.siblings import Bundle
from fuser.ir.index import Shape
from fuser.ir.nodes import Node, Weight
from fuser.ir.reference import evaluate_nodes
from fuser.runtime.backend import Action, Backend, Chainer
from fuser.runtime.binding import launches_of, memory_of, strided_copy
from fuser.runtime.comparison import Limits, checksum, is_finite
from fuser.runtime.schedule import Generated
from fuser.tuning.clock import Benchmark
from fuser.tuning.inputs import draws

_LEAST_TOLERANCE = 1e-4
# Where ops magnify rounding errors, a kernel may have this multiple of the error of plain PyTorch.
_EAGER_MARGIN = 4
# A race shows as bits that change from run to run.
_RUNS, _RUNS_IF_IT_CAN_RACE = 3, 20
_COLD_COPIES, _COLD_BYTES = 8, 64 << 20


class Trial:
    """Random inputs for one step, with their expected results. It uses none of the user's tensors.

    `record` makes its graphs.
    """

    def __init__(self, bundle: Bundle, backend: Backend, record: Chainer | None = None) -> None:
        self._backend, self._record, device = backend, record or backend.recorder(), backend.device
        self._limits = {node: Limits.of_group(group) for group in bundle for node in group.outputs}
        strides = {node: s for group in bundle for node, s in group.strides.items()}
        self._draw({node: s for node, s in strides.items() if node not in self._limits})
        self._last_verified: Generated | None = None
        self._outputs = {
            node: torch.empty_strided(node.shape, strides[node], dtype=node.dtype, device=device)
            for node in self._limits
        }

    def verify(self, step: Generated) -> None:
        """Raises a `FuserError` that says how the candidate is wrong."""
        if step is self._last_verified:
            return
        scratch = self._scratch(step)
        launches = self._launches(step, self._inputs, scratch)

        def checksums(launches: list[Action]) -> Tensor:
            for tensor in (*self._outputs.values(), *scratch.values()):
                memory_of(tensor).view(torch.uint8).fill_(0xFF)  # NaN in every float type
            for launch in launches:
                launch()
            return torch.stack([checksum(result) for result in self._outputs.values()])

        first = checksums(launches)
        for node in self._outputs:
            self._compare(node)
        if step.config.library:  # it may behave differently in a graph
            launches = [self._record(launches)]
        for _ in range(1, _RUNS_IF_IT_CAN_RACE if can_race(step.config) else _RUNS):
            if not torch.equal(checksums(launches), first):
                raise FuserError("its result changes from run to run")
        self._last_verified = step

    def benchmark(self, step: Generated) -> Benchmark:
        """A verified step several times over, on copies of its weights: a model's are cold."""
        scratch, chained = self._scratch(step), list[Action]()
        for inputs in self._cold_inputs:
            launches = self._launches(step, inputs, scratch)
            # A repetition's first launch follows the last of the one before it.
            chained += self._backend.overlapped([launches[-1], *launches])
        read = (tensor for each in self._cold_inputs for tensor in each.values())
        held = {*self._outputs.values(), *scratch.values(), *read}
        nbytes = sum(tensor.nbytes for tensor in held)
        return Benchmark(self._record(chained), len(self._cold_inputs), nbytes)

    @functools.cached_property
    def _cold_inputs(self) -> list[dict[Node, Tensor]]:
        weights = [node for node in self._inputs if isinstance(node, Weight)]
        copies = min(_COLD_COPIES, _COLD_BYTES // max(1, sum(w.nbytes for w in weights)))
        fresh = ({w: strided_copy(self._inputs[w]) for w in weights} for _ in range(1, copies))
        return [self._inputs, *(self._inputs | each for each in fresh)]

    def _launches(
        self, step: Generated, inputs: dict[Node, Tensor], scratch: dict[Group, Tensor]
    ) -> list[Action]:
        flag = torch.zeros(1, dtype=torch.int32, device=self._backend.device)
        return launches_of(
            step, self._backend, inputs | self._outputs, scratch.__getitem__, lambda _: flag
        )

    def _scratch(self, step: Generated) -> dict[Group, Tensor]:
        counts = zip(step.bundle, step.rendering.scratch, strict=True)
        return {
            g: torch.empty(n, dtype=torch.float32, device=self._backend.device)
            for g, n in counts
            if n
        }

    def _draw(self, strides: dict[Node, Shape]) -> None:
        """Takes the first inputs whose indices are in range and whose results are finite.

        Failing that, it takes the first of all, and a kernel must agree on where NaNs come out.
        """
        # In fp32 the reference would follow the process's own TF32 switch.
        exact = _LEAST_TOLERANCE in map(_tolerance, self._limits.values())
        floats = torch.float64 if exact else torch.float32
        for inputs in draws(strides, self._backend.device):
            self._inputs = inputs
            with suppress(FuserError):  # an index is out of range
                self._expected = self._reference(floats, strict=True)
                if all(map(is_finite, self._expected.values())):
                    return
                del self._expected
        del self._inputs, inputs
        self._inputs = next(draws(strides, self._backend.device))
        self._expected = self._reference(floats)

    def _reference(self, floats: torch.dtype | None, strict: bool = False) -> dict[Node, Tensor]:
        outputs, device = list(self._limits), self._backend.device
        values = evaluate_nodes(
            outputs, self._inputs, floats=floats, rounded=True, device=device, strict=strict
        )
        return dict(zip(outputs, values, strict=True))

    @functools.cached_property
    def _eager(self) -> dict[Node, Tensor]:
        """The results with each op rounded to its own type, as in PyTorch."""
        return self._reference(None)

    def _compare(self, node: Node) -> None:
        limits, result, expected = self._limits[node], self._outputs[node], self._expected[node]
        error = limits.error(result, expected)
        if error <= _tolerance(limits):
            return
        eager = self._eager[node]
        if error <= _EAGER_MARGIN * limits.error(eager, expected) < math.inf:
            return
        if limits.error(result, eager) <= _tolerance(limits):  # it may overflow as PyTorch does
            return
        if math.isnan(error):
            raise FuserError("it has NaNs where the reference has none, or the reverse")
        raise FuserError(f"its relative error is {error:.1e}")


def _tolerance(limits: Limits) -> float:
    """More than fuser promises, as random data is less kind than a model's."""
    return max(2 * limits.floor, _LEAST_TOLERANCE)
