"""The body of one group's kernel, while it is being written: its names, pointers and dims."""

import re
from collections import Counter
from collections.abc import Container, Hashable
from dataclasses import dataclass
from typing import Literal

import torch

from fuser.codegen.scalars import ScalarPrinter
from fuser.codegen.tiles import Dim
from fuser.fusion.geometry import fit
from fuser.fusion.group import Group
from fuser.ir.index import Shape
from fuser.ir.nodes import Constant, Node, Weight


@dataclass(frozen=True)
class Window:
    """A tensor descriptor's view: memory from element `start` on, read a `block` at a time."""

    start: int
    shape: Shape
    strides: Shape
    block: Shape
    for_gluon: bool = False


@dataclass(frozen=True)
class Pointer:
    """A parameter: one of the group's `tensors` by number, or memory of the group's own."""

    name: str
    slot: int | Literal["scratch", "counters", "error"]
    dtype: torch.dtype
    aligned: bool = True
    is_weight: bool = False
    # If there is one, the parameter is a tensor descriptor of it.
    window: Window | None = None


class Body:
    """One group's code for one launch. `suffix` keeps its functions' names from its siblings'."""

    def __init__(
        self, group: Group, printer: ScalarPrinter, varying: Container[str] = (), suffix: str = ""
    ) -> None:
        self.group, self.printer, self.target = group, printer, printer.target
        self.varying, self.suffix = varying, suffix
        self.ranges: dict[str, int] = {}
        self.pointers: dict[Hashable, Pointer] = {}
        self._uses: Counter[str] = Counter()

    def for_next_launch(self) -> "Body":
        return Body(self.group, self.printer.for_next_function(), self.varying, self.suffix)

    def dim(
        self, name: str, size: int, tile: int = 1, least: int = 1, *, outer: bool = False
    ) -> Dim:
        """A variable whose tile shrinks to fit, as far as `least`, unless its range varies."""
        self.ranges[name], varies = size, name in self.varying
        tile = max(least, tile) if varies else fit(tile, size, least)
        return Dim(name, size, tile, varies=varies, outer=outer)

    def fresh(self, stem: str) -> str:
        """A name that nothing else in the body has. Templates' own names end in no number."""
        stem = re.sub(r"[^a-z_]", "", stem.lower()) or "value"
        self._uses[stem] += 1
        return f"{stem}{self._uses[stem]}"

    def has_pointer(self, node: Node) -> bool:
        return self.group.tensors.index(node) in self.pointers

    def pointer(self, node: Node) -> str:
        slot = self.group.tensors.index(node)
        if slot not in self.pointers:
            is_weight = isinstance(node, Weight | Constant)
            stem = "out" if node in self.group.outputs else "w" if is_weight else "x"
            aligned = not isinstance(node, Weight) or node.aligned
            name = f"{self.fresh(stem)}_ptr"
            self.pointers[slot] = Pointer(name, slot, node.dtype, aligned, is_weight)
        return self.pointers[slot].name

    def descriptor(self, node: Node, window: Window) -> str:
        slot, is_weight = self.group.tensors.index(node), isinstance(node, Weight | Constant)
        if (slot, window) not in self.pointers:
            name = f"{self.fresh('w' if is_weight else 'x')}_desc"
            self.pointers[slot, window] = Pointer(name, slot, node.dtype, True, is_weight, window)
        return self.pointers[slot, window].name

    def scratch(self) -> str:
        return self.pointers.setdefault(
            "scratch", Pointer("parts_ptr", "scratch", torch.float32)
        ).name

    def counters(self) -> str:
        counters = Pointer("counters_ptr", "counters", torch.int32)
        return self.pointers.setdefault("counters", counters).name

    def error_flag(self) -> str:
        flag = Pointer("error_ptr", "error", torch.int32, aligned=False)
        return self.pointers.setdefault("error", flag).name
