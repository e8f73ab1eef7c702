"""Binds a step's kernels to their tensors, as launches."""

from collections.abc import Callable, Hashable, Mapping

import torch
from torch import Tensor

from fuser.codegen.body import Pointer
from fuser.codegen.kernels import Kernel
from fuser.fusion.group import Group
from fuser.fusion.siblings import Bundle
from fuser.ir.nodes import Node
from fuser.runtime.backend import Action, Backend
from fuser.runtime.libraries.launching import library_call, placeholder_tensors
from fuser.runtime.libraries.splitting import Called, Split
from fuser.runtime.schedule import Generated


def launches_of(
    step: Generated,
    backend: Backend,
    tensors: Mapping[Node, Tensor],
    scratch: Callable[[Group], Tensor],
    flag: Callable[[Group], Tensor],
) -> list[Action]:
    if isinstance(step.rendering, Split):
        return _split_launches(step.rendering, step.bundle, backend, tensors, scratch, flag)

    def argument(kernel: Kernel, number: int, pointer: Pointer) -> Tensor:
        group = step.bundle[number]
        if isinstance(pointer.slot, int):
            return tensors[group.tensors[pointer.slot]]
        if pointer.slot == "counters":  # each launch leaves them at zero, so the arena will not do
            return torch.zeros(kernel.programs, dtype=torch.int32, device=backend.device)
        return scratch(group) if pointer.slot == "scratch" else flag(group)

    return [backend.launch(k, [argument(k, *pair) for pair in k.pointers]) for k in step.kernels]


def _split_launches(
    split: Split,
    bundle: Bundle,
    backend: Backend,
    tensors: Mapping[Node, Tensor],
    scratch: Callable[[Group], Tensor],
    flag: Callable[[Group], Tensor],
) -> list[Action]:
    def memory(key: Hashable) -> Tensor:
        start, life = split.arena.offsets[key], split.arena.lifetimes[key]
        return scratch(bundle[0]).narrow(0, start // 4, life.padded // 4)

    placeholders = placeholder_tensors(split, bundle, tensors, memory)
    launches: list[Action] = []
    for part in split.parts:
        if isinstance(part, Called):
            launches.append(call := library_call(part, placeholders))
            backend.warm_up(call)
        else:
            launches += launches_of(Generated(*part), backend, placeholders, memory, flag)
    return launches


def strided_copy(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """A copy with the very same strides, which `clone` keeps only for dense tensors."""
    whole = memory_of(tensor).to(device or tensor.device, copy=True)
    return whole.as_strided(tensor.shape, tensor.stride())


def loader(slot: Tensor) -> Callable[[Tensor], object]:
    """Copies a tensor into `slot`. A CPU's scalar goes by value: a copy would wait for the GPU."""
    return slot.copy_ if slot.ndim else slot.fill_


def memory_of(tensor: Tensor) -> Tensor:
    """Every element from a tensor's first to its last, as a vector."""
    span = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.detach().as_strided((span + 1 if tensor.numel() else 0,), (1,))
