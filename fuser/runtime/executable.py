"""A schedule with its weights, whose calls take turns in a workspace."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fuser.ir.index import Shape
from fuser.ir.nodes import Constant, Node, Weight
from fuser.ir.reference import index_error
from fuser.runtime.backend import Backend
from fuser.runtime.derived import DerivedWeights
from fuser.runtime.placement import Placement
from fuser.runtime.schedule import Schedule, Step
from fuser.runtime.workspace import Workspace


class Executable:
    """A schedule bound to one set of weights, which it keeps alive. Create it in `building()`."""

    def __init__(
        self,
        schedule: Schedule,
        backend: Backend,
        weights: Mapping[str, Tensor],
        strides: Sequence[Shape],
        workspace: Workspace | None = None,
        derived: DerivedWeights | None = None,
    ) -> None:
        self.schedule, self.nbytes = schedule, schedule.arena.nbytes
        self._backend, self._weights, self._strides = backend, weights, strides
        self._workspace = workspace or Workspace(backend.device)
        backend.load(schedule.kernels)  # which may take long, so other plans go on meanwhile
        self._persistent = self._persistent_tensors(derived or DerivedWeights())
        checked = [g for step in schedule.generated for g in step.bundle if g.checked_gathers]
        flags = backend.host_flags(len(checked) + 1)
        self._flags, self._raised = dict(zip(checked, flags.split(1), strict=False)), flags.numpy()
        self._streams = {self._workspace.stream}
        with self._workspace.lock:
            self._workspace.follow()
            self._workspace.admit(self)
            self._placement: Placement | None = self._placed(self._workspace.arena)

    def __call__(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """A fresh tensor for each of the graph's outputs."""
        workspace, backend = self._workspace, self._backend
        with workspace.lock:
            self.raise_if_flagged()
            if workspace.is_current() and not backend.is_capturing():
                return self._run(arguments)
            with backend.selected():
                if backend.is_capturing():
                    return self._run_in_callers_graph(arguments)
                workspace.follow()
                return self._run(arguments)

    def step_by_step(
        self, arguments: Sequence[Tensor]
    ) -> Iterator[tuple[Step, Mapping[Node, Tensor]]]:
        """Each step once it has run, with the memory of what it read and wrote."""
        with self._workspace.lock:
            self._workspace.follow()
            placement = self._placed(self._workspace.arena)
            placement.copy_in(arguments)
            for time, step in enumerate(self.schedule.steps):
                for action in placement.actions([(time, step)]):
                    action()
                self.finish()
                yield step, placement.tensors

    def release_arena(self) -> None:
        self._placement = None

    def finish(self) -> None:
        """Waits for the latest call, which may yet raise a flag, before its memory is freed."""
        self._workspace.finish()
        self.raise_if_flagged()

    def raise_if_flagged(self) -> None:
        if self._flags and np.count_nonzero(self._raised):
            with self._workspace.lock:  # a call that is under way on the CPU reports its own error
                if np.count_nonzero(self._raised):
                    group = list(self._flags)[self._raised.argmax()]
                    self._raised[:] = 0
                    raise index_error(group.checked_gathers)

    def _run(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        stream = self._workspace.stream
        if stream and stream not in self._streams:
            self._streams.add(stream)
            for tensor in self._persistent.values():
                tensor.record_stream(stream)
        self._placement = self._placement or self._placed(self._workspace.arena)
        results = self._placement(arguments)
        if stream is None:
            self.raise_if_flagged()
        return results

    def _run_in_callers_graph(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Its replays take no turns, so the arena comes from that graph's own memory."""
        self._workspace.captured.add(self)
        with torch.inference_mode(False):
            arena = torch.empty(self.nbytes, dtype=torch.uint8, device=self._backend.device)
        return self._placed(arena)(arguments)

    @torch.inference_mode(False)
    def _placed(self, arena: Tensor) -> Placement:
        flag = self._flags.__getitem__
        return Placement(self.schedule, self._backend, arena, self._persistent, flag, self._strides)

    def _persistent_tensors(self, derived: DerivedWeights) -> dict[Node, Tensor]:
        device, tensors = self._backend.device, dict[Node, Tensor]()
        for node in self.schedule.graph:
            if isinstance(node, Constant):
                tensors[node] = node.data.to(device, copy=True)
            elif isinstance(node, Weight) and node in self.schedule.derived:
                tensors[node] = derived.of(node, self.schedule.derived[node], self._weights, device)
            elif isinstance(node, Weight):
                tensors[node] = self._weights[node.name].detach()
        return tensors
