"""A random program as lines of Python, and what its results should be."""

import enum
import math
import re
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.nn.functional as F

LAYOUTS = ("dense", "dense", "permuted", "offset", "stepped", "expanded")
NAMES = re.compile(r"\b[xwv]\d+\b")
_TF32_EPSILON = 2**-10


class Kind(enum.Enum):
    """How an op's result depends on rounding."""

    MOVES = "it only rearranges or selects"
    ARITHMETIC = "it is exact where the result fits its type"
    ROUNDS = "two right implementations may differ"
    MULTIPLIES = "as ROUNDS, and its operands may be TF32"


@dataclass(frozen=True)
class Leaf:
    """An argument or a weight.

    `values` is "normal", "coarse" (with ties), "special" (NaN and inf), a limit for indices, or a
    range from which they are drawn without repeats.
    """

    shape: tuple
    dtype: torch.dtype
    layout: str
    values: str | int | range
    seed: int

    def make(self, device="cpu", *, wide=False):
        data = self._data.clone()
        data = widened(data) if wide else data
        rank = len(self.shape)
        if not rank or self.layout == "dense":
            return data.to(device)
        if self.layout == "expanded":
            return data[..., :1].clone().to(device).expand(self.shape)
        if self.layout == "permuted":
            axis = self.seed % rank
            return data.movedim(axis, -1).contiguous().to(device).movedim(-1, axis)
        step = 2 if self.layout == "stepped" else 1
        room = (*self.shape[:-1], self.shape[-1] * step + 3)
        # What lies between the elements must never be read.
        filler = math.nan if data.is_floating_point() else 1
        whole = torch.full(room, filler, dtype=data.dtype, device=device)
        return whole[..., 1::step][..., : self.shape[-1]].copy_(data)

    @cached_property
    def _data(self):
        generator = torch.Generator().manual_seed(self.seed)
        if isinstance(self.values, range):
            return torch.randperm(len(self.values), generator=generator)[: self.shape[0]]
        if isinstance(self.values, int):
            return torch.randint(self.values, self.shape, generator=generator).to(self.dtype)
        data = torch.randn(self.shape, generator=generator, dtype=torch.float64)
        if self.dtype == torch.bool:
            return data > -0.3
        if not self.dtype.is_floating_point:
            return (data * (4 if self.values == "coarse" else 100)).long().to(self.dtype)
        if self.values == "special" and data.numel():
            spots = torch.randint(data.numel(), (2,), generator=generator)
            choices = torch.randint(4, (2,), generator=generator)
            data.view(-1)[spots] = data.new_tensor([math.nan, math.inf, -math.inf, 0])[choices]
        return ((data * 2).round() / 2 if self.values == "coarse" else data).to(self.dtype)


@dataclass(frozen=True)
class Line:
    name: str
    expression: str
    # The type whose rounding may disturb the result, if any does.
    rounds_to: torch.dtype | None = None
    multiplies: bool = False


@dataclass
class Program:
    """Leaves named `x...` are arguments, and the others are weights."""

    leaves: dict = field(default_factory=dict)
    lines: list = field(default_factory=list)
    results: list = field(default_factory=list)

    @property
    def arguments(self):
        return [name for name in self.leaves if name.startswith("x")]

    @property
    def source(self):
        body = [f"    {line.name} = {line.expression}" for line in self.lines]
        head = f"def program({', '.join(self.arguments)}):"
        return "\n".join([head, *body, f"    return {', '.join(self.results)},"])

    def __repr__(self):
        return "\n".join(
            [*(f"{k} = {leaf}.make()" for k, leaf in self.leaves.items()), self.source]
        )

    def instantiate(self, device="cpu"):
        """The function, and fresh tensors for its leaves."""
        tensors = {name: leaf.make(device) for name, leaf in self.leaves.items()}
        names = namespace() | {k: v for k, v in tensors.items() if k not in self.arguments}
        exec(self.source, names)
        return names["program"], tensors

    def eager(self):
        """The results, and then every leaf as the call leaves it."""
        function, tensors = self.instantiate()
        return [*function(*(tensors[name] for name in self.arguments)), *tensors.values()]

    def in_float64(self, noise=None, *, tf32=False):
        """As `eager`. The generator `noise` disturbs each value as much as rounding might."""
        names = namespace(wide=True) | {k: v.make(wide=True) for k, v in self.leaves.items()}
        for line in self.lines:
            narrows = noise and tf32 and line.multiplies and line.rounds_to == torch.float32
            operands = NAMES.findall(line.expression) if narrows else ()
            rounded = {
                n: _as_tf32(names[n], noise) for n in operands if names[n].is_floating_point()
            }
            value = names[line.name] = widened(eval(line.expression, names, rounded))
            if noise and line.rounds_to:
                _disturb(
                    value, _TF32_EPSILON if narrows else torch.finfo(line.rounds_to).eps, noise
                )
        return [names[name] for name in (*self.results, *self.leaves)]


def widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def namespace(*, wide=False):
    def cast(tensor, dtype):
        result = tensor.to(dtype, copy=True)
        return widened(result) if wide else result

    return {"torch": torch, "F": F, "inf": math.inf, "cast": cast}


def _as_tf32(value, generator):
    return value * (1 + _TF32_EPSILON / 2 * _signs(value, generator))


def _disturb(value, epsilon, generator):
    size = value.nan_to_num(0, 0, 0).abs()
    typical = size.square().mean().sqrt()
    # A sum's error follows its terms, which are near 1, however far they cancel.
    error = epsilon * (size + typical) / 2 + 8 * min(epsilon, torch.finfo(torch.float32).eps)
    value += error * _signs(value, generator)


def _signs(value, generator):
    return torch.randint(2, value.shape, generator=generator) * 2 - 1
