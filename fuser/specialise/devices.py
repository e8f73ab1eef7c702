"""Which device a call runs on, and what a model's plans share there."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fuser.errors import FuserError, NotOnePlan
from fuser.guards.state import State
from fuser.runtime.backend import Backend
from fuser.runtime.gpu import Gpu
from fuser.runtime.interpreter import Interpreter
from fuser.runtime.workspace import Workspace
from fuser.targets import target_of


class Resources(NamedTuple):
    """What plans share on one device."""

    backend: Backend
    workspace: Workspace


class Devices(dict[torch.device, Resources]):
    """The resources of each device, which is set up when it is first asked for."""

    def __missing__(self, device: torch.device) -> Resources:
        target = target_of(device)
        backend = (Gpu if target.is_gpu else Interpreter)(device, target)
        return self.setdefault(device, Resources(backend, Workspace(device)))

    def idle(self, device: torch.device) -> Backend:
        """The device's backend, which must be free to make or to bind a plan."""
        if (backend := self[device].backend).is_capturing():
            raise FuserError(
                "this call needs a new plan, which cannot be made during a capture",
                remedy="Call the model once with arguments like these, just before the capture.",
            )
        return backend


def device_for(
    tensors: Sequence[Tensor], state: State, default: torch.device | None
) -> torch.device:
    """`default` is where a program runs, if none of its arguments is on a GPU."""
    places = {f"tensor argument {n}": tensor for n, tensor in enumerate(tensors, 1)}
    if default:
        return _common_device({k: t for k, t in places.items() if not t.is_cpu}) or default
    for path, tensor in zip(state.paths, state.tensors, strict=True):
        if isinstance(tensor, nn.Parameter):
            places[path] = tensor
    others = (tensor.device for tensor in state.tensors if not tensor.is_cpu)
    return _common_device(places) or next(others, torch.device("cpu"))


def _common_device(tensors: Mapping[str, Tensor]) -> torch.device | None:
    """As in PyTorch, a scalar on the CPU may stand beside tensors that are elsewhere."""
    places: dict[torch.device, str] = {}
    for name, tensor in tensors.items():
        if tensor.ndim or not tensor.is_cpu:
            places.setdefault(tensor.device, name)
    if len(places) > 1:
        raise (FuserError if torch.device("meta") in places else NotOnePlan)(
            "the tensors are on mixed devices: "
            + ", ".join(f"{what} is on {device}" for device, what in places.items()),
            remedy="Move the model and all its arguments to one device with .to(device).",
        )
    return next(iter(places), None)
