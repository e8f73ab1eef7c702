"""A program read from a file, whatever its format."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fuser.errors import FuserError
from fuser.frontends.capture import Capture
from fuser.frontends.checks import Outcome
from fuser.frontends.trace import Trace
from fuser.frontends.weights import LazyWeights
from fuser.ir import ops
from fuser.ir.graph import Graph
from fuser.ir.index import Shape, contiguous_strides
from fuser.ir.nodes import Input, Node, Origin, originating
from fuser.ir.scalar import type_name
from fuser.ir.verify import verify


@dataclass(frozen=True)
class Argument:
    """A program's declared argument.

    A size of None is bound from the call. `default_shape` is for planning without a call.
    """

    name: str
    shape: tuple[int | None, ...]
    dtype: torch.dtype
    place: str = ""
    default_shape: Shape | None = None

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.name}: {type_name(self.dtype)}[{sizes}]"

    @property
    def declared_shape(self) -> Shape:
        if self.default_shape is not None:
            return self.default_shape
        if None in self.shape:
            raise FuserError(
                f"the argument {self} has sizes that only an input can give",
                place=self.place,
                remedy="Pass --inputs IN.npz (`example_inputs=` in Python).",
            )
        return tuple(size or 0 for size in self.shape)

    def bound_shape(self, tensor: Tensor) -> Shape:
        fits = tensor.dim() == len(self.shape) and all(
            size in (None, given) for size, given in zip(self.shape, tensor.shape, strict=True)
        )
        if not fits or tensor.dtype != self.dtype:
            raise FuserError(
                f"the argument {self} was given {type_name(tensor.dtype)}{list(tensor.shape)}",
                place=self.place,
                remedy=f"Pass an input of the declared {'type' if fits else 'shape'}.",
            )
        return tuple(tensor.shape)


@dataclass(frozen=True, eq=False)
class Program:
    """One entry point of a file, ready to be bound to the shapes of a call.

    A format's reader is `(source, weights: str | Path | None, ...) -> list[Program]`, with a
    program for each public function; `fuser.frontends.read` picks among them.
    """

    path: Path
    entry: str
    arguments: tuple[Argument, ...]
    # Builds the results from a node for each argument. Weights and literals come from the trace.
    lower: Callable[[Trace, Sequence[Input]], Sequence[Node]] = field(repr=False)
    # Empty where the format does not name results.
    result_names: tuple[str, ...] = ()
    # Each op or attribute that cannot be lowered, with the place of its first use.
    unsupported: Mapping[str, str] = field(default_factory=dict)
    # What a user should know about how the file was read.
    notices: tuple[str, ...] = ()
    random_weights: bool = False
    reports_checks: bool = False
    # Lists the files that the weights are in, without reading the weights.
    weight_files: Callable[[], Iterable[Path]] = field(default=list, repr=False)
    # The weights read so far, by name. Every size shares them.
    loaded: dict[str, Tensor] = field(default_factory=dict, repr=False)

    def files(self) -> list[Path]:
        """The files that it is read from, none of which an output may replace."""
        folder = self.path.parent
        is_bundle = folder.resolve().suffix == ".mlmodelc" or (folder / "coremldata.bin").is_file()
        return [self.path, *self.weight_files(), *(folder.rglob("*") if is_bundle else ())]

    def with_checks(self) -> Program:
        """The same computation, whose call returns an `Outcome`: the results and the verdicts."""
        return replace(self, reports_checks=True)

    def require_supported(self) -> None:
        if self.unsupported:
            lines = [f"  {what}, first at {place}" for what, place in self.unsupported.items()]
            raise FuserError(
                "\n".join([f"{self.entry} uses what fuser does not support:", *lines]),
                place=next(iter(self.unsupported.values())),
                remedy="Export the model without these ops, or with them decomposed.",
            )

    def capture(self, tensors: Sequence[Tensor] | None = None) -> Capture:
        """The graph for these tensors, or for the declared shapes."""
        self.require_supported()
        trace, inputs = Trace(self.loaded), self._inputs(tensors)
        results = list(self.lower(trace, inputs))
        # What a check compares is an output, but for an expected value that the text spells out.
        spelled = [
            None if check.expected.operands else trace.value_of(check.expected)
            for check in trace.checks
        ]
        outputs = [*results, *(check.actual for check in trace.checks)]
        outputs += [c.expected for c, s in zip(trace.checks, spelled, strict=True) if s is None]
        graph = Graph([*inputs, *trace.hidden_inputs], [*outputs, *trace.writes.values()])
        verify(graph)

        def rebuild(values: Sequence[Tensor], _: Sequence[Tensor]) -> Any:
            own, checked = tuple(values[: len(results)]), values[len(results) :]
            if not self.reports_checks:
                return own[0] if len(own) == 1 else own
            computed = iter(checked[len(trace.checks) :])
            verdicts = (
                check.judge(actual, next(computed) if expected is None else expected)
                for check, actual, expected in zip(trace.checks, checked, spelled, strict=False)
            )
            return Outcome(own, tuple(verdicts))

        return Capture(
            graph=graph,
            weights=LazyWeights(
                graph, trace.load, list(trace.stored.values()), random=self.random_weights
            ),
            rebuild=rebuild,
            result_strides=tuple(contiguous_strides(node.shape) for node in outputs),
            writes=tuple(inputs.index(written) for written in trace.writes),
            hidden_inputs=tuple(trace.hidden_inputs.values()),
        )

    def _inputs(self, tensors: Sequence[Tensor] | None) -> list[Input]:
        if tensors is not None and len(tensors) != len(self.arguments):
            raise FuserError(
                f"{self.entry} takes {len(self.arguments)} inputs, but was given {len(tensors)}",
                place=self.arguments[0].place if self.arguments else str(self.path),
                remedy=f"Its arguments are: {'; '.join(map(str, self.arguments)) or 'none'}.",
            )
        inputs = []
        for position, argument in enumerate(self.arguments):
            if tensors is None:
                shape = argument.declared_shape
            else:
                shape = argument.bound_shape(tensors[position])
            with originating(Origin(place=argument.place)):
                inputs.append(ops.argument(argument.name, shape, argument.dtype))
        return inputs
