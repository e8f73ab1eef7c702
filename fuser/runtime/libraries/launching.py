"""Binds a library step's calls and kernels to their tensors."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from fuser.errors import FuserError
from fuser.fusion.siblings import Bundle
from fuser.ir.nodes import Node
from fuser.runtime.backend import LibraryCall
from fuser.runtime.libraries.splitting import Called, Split


def placeholder_tensors(
    split: Split, bundle: Bundle, tensors: Mapping[Node, Tensor], memory: Callable[[Node], Tensor]
) -> dict[Node, Tensor]:
    """`tensors` are the bundle's own, and `memory` gives the scratch of any other."""
    placed = {}
    for node, strides in split.strides.items():
        if node in split.slots:
            number, slot = split.slots[node]
            start = tensors[bundle[number].tensors[slot]]
        else:
            start = memory(node).view(node.dtype)
        placed[node] = start.as_strided(node.shape, strides)
    return placed


def library_call(part: Called, tensors: Mapping[Node, Tensor]) -> LibraryCall:
    views = [
        tensors[node].as_strided(shape, strides, tensors[node].storage_offset() + offset)
        for node, shape, strides, offset in part.tensors
    ]
    return LibraryCall(partial(_run, part, views))


def _run(part: Called, views: list[Tensor]) -> None:
    try:
        with torch.no_grad(), torch.autocast(views[0].device.type, enabled=False):
            part.run(*views)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise FuserError(
            f"a library call failed: {error}",
            place=part.tensors[0].node.origin.place,
            remedy="Compile with libraries=False to use generated kernels alone.",
        ) from error
