"""The description of a library call, and the PyTorch switches that it needs."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from fuser.ir.index import Shape
from fuser.ir.nodes import Node

# Whether a library takes a tensor of this shape and these strides without a copy.
Accepts = Callable[[Shape, Shape], bool]

# PyTorch's switches belong to the whole process.
switching = threading.RLock()


@dataclass(frozen=True)
class Call:
    """A library call that computes one contraction or attention.

    `run(out, *operands)` writes the product, reshaped to `shape`, in its operands' type.
    `reads` and `writes` accept every contiguous tensor. With `adds_bias`, `run` takes one more
    operand: a vector along the last axis of `shape`.
    """

    run: Callable[..., None]
    operands: tuple[Node, ...]
    shape: Shape
    reads: Accepts
    writes: Accepts
    launches: int = 1
    adds_bias: bool = False


@contextmanager
def switched(owner: object, settings: Mapping[str, object]) -> Iterator[None]:
    """Sets attributes for the block. Other threads see that, so only what differs is touched."""
    with switching, ExitStack() as undo:
        for name, value in settings.items():
            if (before := getattr(owner, name)) != value:
                setattr(owner, name, value)
                undo.callback(setattr, owner, name, before)
        yield
