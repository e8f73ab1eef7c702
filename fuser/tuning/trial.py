"""Runs a step's candidates on made-up data of their own, and holds them to the reference."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fuser.codegen.configs import can_race
from fuser.errors import FuserError
from fuser.fusion.group import Group
from fuser.fusion.siblings import Bundle
from fuser.ir.nodes import Constant, Node, Weight
from fuser.ir.reference import evaluate_nodes
from fuser.runtime.backend import Action, Backend
from fuser.runtime.binding import launches_of, memory_of, strided_copy
from fuser.runtime.comparison import Limits
from fuser.runtime.schedule import Generated

_LEAST_TOLERANCE = 1e-4
# A race shows as bits that change from run to run.
_RUNS, _RUNS_IF_IT_CAN_RACE = 3, 20
_COLD_COPIES, _COLD_BYTES = 8, 128 << 20


class Trial:
    """The caller's tensors and the model's are never touched."""

    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self._backend = backend
        self._generator = torch.Generator(backend.device).manual_seed(0)
        self._strides = {node: s for group in bundle for node, s in group.strides.items()}
        self._outputs = {node: self._empty(node) for group in bundle for node in group.outputs}
        self._limits = {node: Limits.of_group(group) for group in bundle for node in group.outputs}
        for inputs in self._draws([node for node in self._strides if node not in self._outputs]):
            try:
                expected = self._reference(inputs)
            except FuserError:  # an index is out of range
                continue
            self._inputs, self._expected = inputs, expected
            if all(value.double().isfinite().all() for value in expected.values()):
                break
        if not hasattr(self, "_expected"):
            raise FuserError("no made-up indices are in range")

    def verify(self, step: Generated) -> None:
        """Raises a `FuserError` that says how the candidate is wrong."""
        scratch = self._scratch(step)
        run = self._backend.chain(self._launches(step, self._inputs, scratch))
        first: dict[Node, Tensor] = {}
        for _ in range(_RUNS_IF_IT_CAN_RACE if can_race(step.config) else _RUNS):
            for tensor in (*self._outputs.values(), *scratch.values()):
                memory_of(tensor).view(torch.uint8).fill_(0xFF)  # NaN in every float type
            run()
            for node, result in self._outputs.items():
                bits = memory_of(result).view(torch.uint8)
                if node not in first:
                    first[node] = bits.clone()
                    _compare(result, self._expected[node], self._limits[node])
                elif not torch.equal(bits, first[node]):
                    raise FuserError("its result changes from run to run")

    def repetitions(self, step: Generated) -> list[list[Action]]:
        """The step's launches several times over, on copies of its weights: a model's are cold."""
        if not hasattr(self, "_cold"):
            weights = [node for node in self._inputs if isinstance(node, Weight)]
            copies = min(_COLD_COPIES, _COLD_BYTES // max(1, sum(w.nbytes for w in weights)))
            fresh = ({w: strided_copy(self._inputs[w]) for w in weights} for _ in range(1, copies))
            self._cold = [self._inputs, *(self._inputs | each for each in fresh)]
        scratch = self._scratch(step)
        launches = (self._launches(step, inputs, scratch) for inputs in self._cold)
        # A repetition's first launch follows the last of the one before it.
        return [self._backend.overlapped([each[-1], *each]) for each in launches]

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

    def _empty(self, node: Node) -> Tensor:
        return torch.empty_strided(
            node.shape, self._strides[node], dtype=node.dtype, device=self._backend.device
        )

    def _draws(self, nodes: list[Node]) -> Iterator[dict[Node, Tensor]]:
        """Ever tamer inputs: for roots and divisors, and then for indices into short tables."""
        for lowest, integers in ((-1.0, (0, 2)), (0.25, (0, 2)), (0.25, (1, 3)), (0.25, (0, 1))):
            yield {node: self._drawn(node, lowest, integers) for node in nodes}

    def _drawn(self, node: Node, lowest: float, integers: tuple[int, int]) -> Tensor:
        if isinstance(node, Constant):
            return node.data.to(self._backend.device, copy=True)
        tensor = self._empty(node)
        memory = memory_of(tensor)
        values = torch.rand(
            memory.shape, generator=self._generator, device=memory.device, dtype=torch.float32
        )
        if node.dtype.is_floating_point:
            # A vector of weights may be a variance; a matrix is scaled as a trained one is.
            low = 0.25 if isinstance(node, Weight) and node.rank == 1 else lowest
            scale = (
                (node.numel / node.shape[0]) ** -0.5
                if isinstance(node, Weight) and node.rank
                else 1
            )
            memory.copy_(values.mul_(1 - low).add_(low).mul_(scale))
        else:
            memory.copy_(values.mul_(integers[1] - integers[0]).add_(integers[0]).floor_())
        return tensor

    def _reference(self, inputs: dict[Node, Tensor]) -> dict[Node, Tensor]:
        # In fp32 the reference would follow the process's own TF32 switch.
        exact = _LEAST_TOLERANCE in map(_tolerance, self._limits.values())
        floats = torch.float64 if exact else torch.float32
        values = evaluate_nodes(list(self._outputs), inputs, floats=floats)
        return {
            node: value.to(node.dtype) for node, value in zip(self._outputs, values, strict=True)
        }


def _tolerance(limits: Limits) -> float:
    """More than fuser promises, as made-up data is less kind than a model's."""
    return max(2 * limits.floor, _LEAST_TOLERANCE)


def _compare(result: Tensor, expected: Tensor, limits: Limits) -> None:
    error = limits.error(result, expected)
    if math.isnan(error):
        raise FuserError("it has NaNs where the reference has none, or the reverse")
    if error > _tolerance(limits):
        raise FuserError(f"its relative error is {error:.1e}")
