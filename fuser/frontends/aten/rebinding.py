"""State that a module keeps by assignment, as in `self.total = self.total + x`."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from fuser.compat.pytorch import shares_storage
from fuser.errors import FuserError
from fuser.frontends.aten.state import joined


class TensorSlots:
    """The tensors that the buffers and plain attributes of modules name before a call."""

    def __init__(self, root: nn.Module) -> None:
        self._slots = [
            (module, table, name, tensor)
            for module in root.modules()
            for table in (module._buffers, vars(module))
            for name, tensor in table.items()
            if isinstance(tensor, Tensor)
        ]

    def write_back(
        self,
        results: list[Tensor],
        used_as: Callable[[Tensor], Tensor | None],
        paths: Mapping[int, str],
    ) -> list[Tensor]:
        """Traces each assignment as a copy into the old tensor. Returns `results`, kept from it."""
        copies = []
        for module, table, name, old in self._slots:
            new = table.get(name)
            if new is old or not isinstance(new, Tensor):
                continue
            read = used_as(old)
            # What is assigned without being read is a cache, as the weight of a weight norm is.
            is_state = read is not None
            if is_state and new.shape != old.shape:
                raise FuserError(
                    "the model keeps state in a tensor whose shape changes from call to call",
                    place=joined(paths.get(id(module), ""), name),
                    remedy="Give it a fixed shape and change it in place, or pass it in and out.",
                )
            fits = (new.shape, new.dtype) == (old.shape, old.dtype)
            if fits and new is not read and (is_state or table is module._buffers):
                copies.append((old, new.clone()))
                traced = old if read is None else read
                results = [
                    r.clone() if r is old or shares_storage(r, traced) else r for r in results
                ]
            table[name] = old
        for old, new in copies:
            old.copy_(new)
        return results
