"""The kinds of node. A node is one tensor value, and is equal only to itself.

Frontends and passes make nodes through `fuser.ir.ops`, which keeps the rules that
`fuser.ir.verify` checks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from fuser.ir.bounds import ALWAYS, Mask
from fuser.ir.index import Index, Point, Shape
from fuser.ir.inverse import invert
from fuser.ir.scalar import FLOATS, FP8, Scalar, compute_type


@dataclass(frozen=True)
class Origin:
    """A source location: the op's name there, and its module path or `file:line:column`."""

    op: str = ""
    place: str = ""


def short_name(op: str) -> str:
    """An op's name without its dialect or overload: `add` for `torch.aten.add.Tensor`."""
    words = op.rpartition("aten.")[2].split(".")
    return words[0] if "aten." in op else words[-1]


_NOWHERE = Origin()
_origin = ContextVar("origin", default=_NOWHERE)


@contextmanager
def originating(origin: Origin) -> Iterator[None]:
    """Nodes made inside the block record `origin`."""
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Node:
    """A tensor value in SSA form, with a static shape. It is immutable."""

    shape: Shape
    dtype: torch.dtype
    operands: tuple[Node, ...] = ()
    origin: Origin = field(default_factory=_origin.get)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def source(self) -> Node:
        return self.operands[0]

    @property
    def attributes(self) -> dict[str, Any]:
        """The fields particular to this kind of node."""
        return {name: getattr(self, name) for name in self._own_fields()}

    @classmethod
    @functools.cache
    def _own_fields(cls) -> list[str]:
        return [each.name for each in fields(cls)[len(fields(Node)) :]]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.origin.op} {list(self.shape)} {self.dtype}>"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Input(Node):
    """An argument of the call."""

    name: str


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Weight(Node):
    """A tensor that outlives calls, bound by name and read in place.

    It is `aligned` if it starts on a 16-byte boundary, and is not a lazily conjugated view.
    """

    name: str
    strides: Shape
    aligned: bool = True


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Constant(Node):
    """A literal tensor that is part of the program, held contiguous on the CPU."""

    data: torch.Tensor


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fill(Node):
    """A tensor whose elements all have one value."""

    value: Scalar


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Iota(Node):
    """A tensor of integers, each of which is `index` at its own position."""

    index: Index


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Map(Node):
    """An elementwise op from `scalar.OPS`, on operands of the node's own shape."""

    op: str


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class View(Node):
    """A reindexing: the source at `index` where `mask` holds, and `fill` elsewhere."""

    index: Point
    mask: Mask = ALWAYS
    fill: Scalar = 0

    @property
    def inverse(self) -> Point | None:
        """Where each source element lands, if this view only rearranges them."""
        return None if self.mask else invert(self.index, self.shape, self.source.shape)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Concat(Node):
    """A concatenation of the operands along `axis`."""

    axis: int


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Gather(Node):
    """An indirect read: the source at `index`, each None of which comes from the next operand.

    Those operands are integers of the node's own shape. One that is out of range is clamped if
    `clamp`, and is an error otherwise.
    """

    index: tuple[Index | None, ...]
    clamp: bool


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Reduce(Node):
    """A reduction over `axes`, which the result lacks: sum, prod, max, min, mean or var (biased).

    The other fields mark a two-stage statistic. The first stage is `partial`, and runs in its
    producer's epilogue. The second merges the partial results. It is either `carried`, which means
    recomputed in each kernel that needs it, or runs in the kernel over a tensor of shape `covers`.
    """

    op: str
    axes: tuple[int, ...]
    partial: bool = False
    carried: bool = False
    covers: Shape = ()

    @property
    def count(self) -> int:
        return math.prod(self.source.shape[axis] for axis in self.axes)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Contract(Node):
    """A batched matmul: `[*batch, *M, *K]` x `[*batch, *N, *K]` -> `[*batch, *M, *N]`.

    M, N and K may each be several axes, whose sizes are `rows`, `columns` and `depth`. A
    convolution is this over a window view, with the groups as batch and `(*taps, channels)` as K.
    The result may be of a wider type than the operands.
    """

    batch_rank: int
    depth_rank: int
    convolution: bool = False
    tf32: bool = False

    @property
    def batch(self) -> Shape:
        return self.shape[: self.batch_rank]

    @property
    def rows(self) -> Shape:
        return self.shape[self.batch_rank : self.source.rank - self.depth_rank]

    @property
    def columns(self) -> Shape:
        return self.shape[self.source.rank - self.depth_rank :]

    @property
    def depth(self) -> Shape:
        return self.source.shape[self.source.rank - self.depth_rank :]

    @property
    def flops(self) -> int:
        return 2 * self.numel * math.prod(self.depth)

    @property
    def uses_tensor_cores(self) -> bool:
        """False for their missing types, and for many short products that would idle them."""
        if compute_type(self.dtype) != torch.float32 or self.source.dtype not in FLOATS | FP8:
            return False
        depthwise = self.convolution and self.depth[-1:] == (1,)
        narrow = depthwise or math.prod(self.columns) == 1
        return not (narrow and math.prod(self.batch) > 1 and math.prod(self.depth) <= 1024)


@dataclass(frozen=True)
class Step:
    """A scalar op in a straight-line program. `arguments` number the values before it."""

    op: str
    dtype: torch.dtype
    arguments: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Attention(Node):
    """Fused attention, `softmax(score(q @ k.T, *extras)) @ v`, made by the attention pass.

    The operands are `q [*batch, L, D]`, `k [*batch, S, D]`, `v [*batch, S, E]`, then the extras,
    each `[*batch, L, S]`. `score` continues the values `(product, *extras)`, and its last is the
    score. With a `diagonal`, query `i` sees only the keys up to `i + diagonal`. A row of nothing
    but -inf gives zeros if `zero_empty_rows`, and NaN otherwise.
    """

    product_dtype: torch.dtype
    score: tuple[Step, ...]
    diagonal: int | None
    zero_empty_rows: bool
    tf32: bool = False

    @property
    def flops(self) -> int:
        q, k, *_ = self.operands
        return 2 * k.shape[-2] * (q.numel + self.numel)


@dataclass(frozen=True, eq=False)
class TorchCall:
    """One call into PyTorch. `run` takes the operands, and returns a flat sequence of results."""

    name: str
    reason: str
    run: Callable[..., Sequence[torch.Tensor]]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Opaque(Node):
    """A fallback: result number `position` of a call into PyTorch."""

    call: TorchCall
    position: int = 0
