"""`torch._assert_async`, as a read that is out of range where it fails: kernels report those."""

import functools

import torch

from fuser.compat.pytorch import FakeTensorMode
from fuser.frontends.aten.memory import Value
from fuser.ir import ops
from fuser.ir.nodes import Fill, Node, Origin, originating

ASSERTIONS = (torch.ops.aten._assert_async.default, torch.ops.aten._assert_async.msg)


class Assertions:
    def __init__(self) -> None:
        self._reads: list[Node] = []

    def add(self, place: str, condition: Value, assert_msg: str = "") -> None:
        if isinstance(holds := condition.read(), Fill) and holds.value:
            return
        place = f"{place} {assert_msg!r}".strip() if assert_msg else place
        with originating(Origin("aten._assert_async", place)):
            failed = ops.cast(ops.apply("eq", ops.reshape(holds, ()), 0), torch.int64)
            self._reads.append(ops.take(ops.iota((1,), 0), 0, failed))

    def results(self, device: torch.device) -> list[Value]:
        """One value that follows from them all, and so keeps them in a graph, if there are any."""
        if not self._reads:
            return []
        with FakeTensorMode():
            example = torch.empty((), dtype=torch.int64, device=device)
        return [Value(functools.reduce(ops.add, self._reads), example)]
