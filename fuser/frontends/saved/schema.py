"""The records in a saved build. Every later release reads them, so none may change its meaning.

They repeat the IR's fields on purpose: the IR is free to change, and these are not. A record refers
to another by its number in a table.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

VERSION = 1

Natural = Annotated[int, Field(ge=0, lt=1 << 63)]
Integer = Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)]
Naturals = tuple[Natural, ...]
Sizes = Annotated[Naturals, Field(max_length=64)]
Scalar = bool | Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | float
# PyTorch's own name for an element type: "float16".
Dtype = str
Autocast = dict[Literal["cpu", "cuda"], Dtype]


class Entry(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)


# Python values: a call's arguments, its result, and a fallback's arguments.


class Slot(Entry):
    """A tensor. A result is `on_host` if it is on the CPU wherever the model runs."""

    kind: Literal["tensor"]
    number: Natural
    on_host: bool = False


class Device(Entry):
    """The device that the model runs on, or the CPU beside it."""

    kind: Literal["device"]
    on_host: bool = False


class Named(Entry):
    """One of PyTorch's element types, layouts or memory formats."""

    kind: Literal["torch"]
    name: str


class Complex(Entry):
    kind: Literal["complex"]
    real: float
    imag: float


class Items(Entry):
    kind: Literal["list", "tuple"]
    items: tuple[Value, ...]


class Fields(Entry):
    """`name` is its class's. `attributes` are those that a mapping has beside its `items`."""

    kind: Literal["dict", "namedtuple", "object"]
    items: tuple[tuple[Value, Value], ...]
    name: str = ""
    attributes: dict[str, Value] = {}


Tagged = Annotated[Slot | Device | Named | Complex | Items | Fields, Field(discriminator="kind")]
Value = None | bool | int | float | str | Tagged


# Index expressions, over the axes of the node that has them.


class Index(Entry):
    """`constant`, plus each term's factor times the position along an axis, or times a division."""

    terms: tuple[tuple[Integer, Natural | Division], ...] = ()
    constant: Integer = 0


class Division(Entry):
    op: Literal["//", "%"]
    inner: Index
    by: Annotated[Natural, Field(ge=1)]


class Bound(Entry):
    index: Index
    op: Literal["<", ">="]
    limit: Integer


# Nodes. An operand comes before its users.


class Node(Entry):
    shape: Sizes
    dtype: Dtype
    origin: Natural


class Input(Node):
    kind: Literal["input"]
    name: str


class Weight(Node):
    kind: Literal["weight"]
    tensor: Natural


class Constant(Node):
    kind: Literal["constant"]
    tensor: Natural


class Fill(Node):
    kind: Literal["fill"]
    value: Scalar


class Iota(Node):
    kind: Literal["iota"]
    index: Index


class Map(Node):
    kind: Literal["map"]
    op: str
    operands: Naturals


class View(Node):
    kind: Literal["view"]
    source: Natural
    index: tuple[Index, ...]
    mask: tuple[Bound, ...] = ()
    fill: Scalar


class Concat(Node):
    kind: Literal["concat"]
    operands: Naturals
    axis: Natural


class Gather(Node):
    kind: Literal["gather"]
    source: Natural
    positions: Naturals
    index: tuple[Index | None, ...]
    clamp: bool


class Reduce(Node):
    kind: Literal["reduce"]
    op: Literal["sum", "prod", "max", "min", "mean", "var"]
    source: Natural
    axes: Naturals


class Contract(Node):
    kind: Literal["contract"]
    operands: tuple[Natural, Natural]
    batch_rank: Natural
    depth_rank: Natural
    convolution: bool


class Opaque(Node):
    kind: Literal["opaque"]
    fallback: Natural
    position: Natural


Leaf = Input | Weight | Constant | Fill | Iota
AnyNode = Leaf | Map | View | Concat | Gather | Reduce | Contract | Opaque


class Home(Entry):
    strides: Sizes
    on_host: bool = False


class Fallback(Entry):
    """A call of the manifest's op number `op`. Its slots number its `operands`."""

    op: Natural
    name: str
    reason: str
    operands: Naturals
    arguments: dict[str, Value]
    kept: Naturals
    changed: Naturals = ()
    autocast: Autocast = {}
    homes: tuple[Home, ...] = ()


class Computation(Entry):
    """A `Capture`. The slots of `result` number the call's tensors, then the graph's outputs."""

    origins: tuple[tuple[str, str], ...]
    fallbacks: tuple[Fallback, ...]
    nodes: tuple[Annotated[AnyNode, Field(discriminator="kind")], ...]
    inputs: Naturals
    outputs: Naturals
    result: Value
    result_strides: tuple[Sizes, ...]
    writes: tuple[Natural | str, ...]
    hidden_inputs: Naturals


# The manifest.


class TensorType(Entry):
    shape: Sizes
    strides: Sizes
    dtype: Dtype


class Stored(TensorType):
    """It starts `offset` bytes into its block. Only a weight has a name."""

    block: Natural
    offset: Natural
    name: str | None = None


class Arithmetic(Entry):
    tf32_matmul: bool
    tf32_conv: bool
    fp16: bool
    fp8: bool


class Tuning(Entry):
    """Only advice: it holds where `hardware` is the same, and it renders the same `kernels`.

    So the fields of `choices` and of `configs` may differ from release to release.
    """

    hardware: str
    kernels: str
    choices: dict[str, Any]
    configs: tuple[dict[str, Any], ...]
    overlapped: bool
    # The weights that lay at no multiple of 16 bytes, and so were given other kernels.
    unaligned: tuple[str, ...] = ()


class Plan(Entry):
    """The slots of `args` and `kwargs` number `inputs`. `computation` is the number of a block."""

    args: tuple[Value, ...]
    kwargs: dict[str, Value]
    inputs: tuple[TensorType, ...]
    autocast: Autocast
    computation: Natural
    arithmetic: Arithmetic
    frozen: bool
    tuning: Tuning


class Manifest(Entry):
    # The versions of the packages that made its graphs: fuser and torch.
    releases: dict[str, str]
    # The names by which the first arguments can be passed.
    parameters: tuple[str, ...]
    result_names: tuple[str, ...] = ()
    takes_arrays: bool = False
    random_weights: bool = False
    # Each op that a fallback calls: "aten.sort.default".
    ops: tuple[str, ...]
    tensors: tuple[Stored, ...]
    # The weights that some plan changes.
    state: tuple[str, ...]
    plans: Annotated[tuple[Plan, ...], Field(min_length=1)]
