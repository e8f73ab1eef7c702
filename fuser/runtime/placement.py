"""A schedule in one arena: copy the arguments in, replay, copy the results out."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from fuser.errors import FuserError
from fuser.fusion.group import Group
from fuser.ir.index import Shape, steps
from fuser.ir.nodes import Node, Opaque
from fuser.runtime.backend import Action, Backend
from fuser.runtime.binding import launches_of, loader
from fuser.runtime.schedule import Fallback, Generated, Schedule, Step


class Placement:
    """A schedule's tensors and launches in one arena.

    `persistent` has the tensors that are outside it, and `flag` gives each group's error flag.
    """

    def __init__(
        self,
        schedule: Schedule,
        backend: Backend,
        arena: Tensor,
        persistent: Mapping[Node, Tensor],
        flag: Callable[[Group], Tensor],
        strides: Sequence[Shape],
    ) -> None:
        self._schedule, self._backend, self._arena, self._flag = schedule, backend, arena, flag
        placed = schedule.arena.offsets.keys() | schedule.layout.aliases.keys()
        self.tensors = {node: self._in_arena(node) for node in schedule.graph if node in placed}
        self.tensors |= persistent
        self._actions = self.actions(enumerate(schedule.steps))
        slots = map(self.tensors.get, schedule.graph.inputs)
        self._loaders = [None if slot is None else loader(slot) for slot in slots]
        views = map(self._view, schedule.graph.outputs)
        self._results = [_copier(*pair) for pair in itertools.zip_longest(views, strides)]

    def __call__(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        self.copy_in(arguments)
        for action in self._actions:
            action()
        return [copy() for copy in self._results]

    def copy_in(self, arguments: Sequence[Tensor]) -> None:
        for load, argument in zip(self._loaders, arguments, strict=True):
            if load:
                load(argument.detach() if argument.requires_grad else argument)

    def actions(self, timed: Iterable[tuple[int, Step]]) -> list[Action]:
        def scratch(group: Group) -> Tensor:
            return self._memory((group, "scratch")).view(torch.float32)

        backend, actions = self._backend, list[Action]()
        # A fallback may wait for the device, which a graph cannot, so it runs between graphs.
        for kind, run in itertools.groupby(timed, lambda at: type(at[1])):
            launches: list[Action] = []
            for time, step in run:
                if isinstance(step, Generated):
                    recycled = self._schedule.arena.changing_hands[time]
                    launches += backend.recycling(map(self._memory, recycled))
                    launches += launches_of(step, backend, self.tensors, scratch, self._flag)
                else:
                    actions.append(self._fallback(step))
            if self._schedule.overlapped:  # the first follows PyTorch's, which may write weights
                launches[1:] = backend.overlapped(launches)
            if kind is Generated:
                actions.append(backend.chain(launches))
        return actions

    def _in_arena(self, node: Node) -> Tensor:
        layout = self._schedule.layout
        whole, offset, strides = layout.aliases.get(node) or (node, 0, layout.strides(node))
        return self._memory(whole).view(node.dtype)[offset:].as_strided(node.shape, strides)

    def _memory(self, key: Hashable) -> Tensor:
        arena = self._schedule.arena
        return self._arena.narrow(0, arena.offsets[key], arena.lifetimes[key].nbytes)

    def _view(self, node: Node) -> Tensor:
        if not node.numel:
            return torch.empty(node.shape, dtype=node.dtype, device=self._backend.device)
        held = self._schedule.held[node]
        base, offset = self.tensors[held.node], self._schedule.layout.offset(held)
        return base.as_strided(
            node.shape, steps(offset, node.rank), base.storage_offset() + offset.constant
        )

    def _fallback(self, step: Fallback) -> Action:
        operands = [self._view(operand) for operand in step.node.operands]
        outputs = [
            node for node in step.bundle[0].outputs if isinstance(node, Opaque) and node.numel
        ]
        slots = [(self.tensors[node], node.position) for node in outputs]

        node, device = step.node, self._backend.device

        def run() -> None:
            try:
                with torch.no_grad(), torch.autocast(device.type, enabled=False):
                    results = node.call.run(*operands)
            except (RuntimeError, IndexError, ValueError) as error:
                cause = f"{node.call.name} failed in PyTorch: {error}"
                raise FuserError(cause, place=node.origin.place) from error
            for slot, position in slots:
                slot.copy_(results[position])

        return run


def _copier(view: Tensor, strides: Shape | None) -> Callable[[], Tensor]:
    # A clone is always dense.
    if (
        strides is None
        or view.stride() == strides == torch.empty_like(view, device="meta").stride()
    ):
        return view.clone
    return lambda: view.new_empty_strided(view.shape, strides).copy_(view)
