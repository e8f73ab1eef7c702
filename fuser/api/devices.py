"""Which device a call runs on, and what a model's plans share there."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fuser.api.watch import Watch
from fuser.errors import FuserError
from fuser.runtime.backend import Backend
from fuser.runtime.gpu import Gpu
from fuser.runtime.interpreter import Interpreter
from fuser.runtime.workspace import Workspace
from fuser.targets import target_of


class Resources(NamedTuple):
    backend: Backend
    workspace: Workspace


class Devices(dict[torch.device, Resources]):
    """Each device is set up when it is first asked for."""

    def __missing__(self, device: torch.device) -> Resources:
        target = target_of(device)
        backend = (Gpu if target.is_gpu else Interpreter)(device, target)
        return self.setdefault(device, Resources(backend, Workspace(device)))


def device_for(tensors: Sequence[Tensor], watch: Watch, home: torch.device | None) -> torch.device:
    """`home` is where a program from a file runs, if none of its arguments is on a GPU."""
    places = {f"tensor argument {n}": tensor for n, tensor in enumerate(tensors, 1)}
    if home:
        return _common_device({k: t for k, t in places.items() if not t.is_cpu}) or home
    for path, tensor in zip(watch.paths, watch.tensors, strict=True):
        if isinstance(tensor, nn.Parameter):
            places[".".join(map(str, path))] = tensor
    others = (tensor.device for tensor in watch.tensors if not tensor.is_cpu)
    return _common_device(places) or next(others, torch.device("cpu"))


def _common_device(tensors: Mapping[str, Tensor]) -> torch.device | None:
    """As in PyTorch, a scalar on the CPU may stand beside tensors that are elsewhere."""
    places: dict[torch.device, str] = {}
    for name, tensor in tensors.items():
        if tensor.ndim or not tensor.is_cpu:
            places.setdefault(tensor.device, name)
    if len(places) > 1:
        raise FuserError(
            "the tensors are on mixed devices: "
            + ", ".join(f"{what} is on {device}" for device, what in places.items()),
            remedy="Move the model and all its arguments to one device with .to(device).",
        )
    return next(iter(places), None)
