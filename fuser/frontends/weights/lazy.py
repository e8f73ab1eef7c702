"""A graph's weights, loaded when the first of them is asked for."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from torch import Tensor

from fuser.errors import FuserError
from fuser.frontends.weights.seeded import seeded_weight
from fuser.ir.graph import Graph
from fuser.ir.nodes import Weight
from fuser.ir.printer import format_type
from fuser.ir.scalar import type_name

# Reads a weight's values. It raises `Missing` if it has none, and `FuserError` if they are damaged.
Finder = Callable[[Weight], Tensor]

_MOST_LISTED = 8


class Missing(FuserError):
    """The error for a weight that has no values, which `random` may supply."""

    def __init__(self, why: str) -> None:
        super().__init__(f"missing: {why}", remedy="Name the weight file with --weights PATH.")


class LazyWeights(Mapping[str, Tensor]):
    """A graph's weights by name. Reading one loads them all, and reports every fault at once.

    Planning reads only the names. `spare` weights are loaded too, for graphs of other sizes. With
    `random`, the weights that `find` lacks get seeded values.
    """

    def __init__(
        self, graph: Graph, find: Finder, spare: Sequence[Weight] = (), *, random: bool = False
    ) -> None:
        self._graph, self._find, self._spare, self._random = graph, find, spare, random
        self._declared = {weight.name: weight for weight in graph.weights}

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._declared

    def __iter__(self) -> Iterator[str]:
        return iter(self._declared)

    def __len__(self) -> int:
        return len(self._declared)

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        faults: dict[str, list[Weight]] = defaultdict(list)
        for name, weight in self._declared.items():
            try:
                tensors[name] = self._load(weight)
            except FuserError as error:
                faults[error.cause].append(weight)
        if faults:
            raise _report(faults)
        for weight in self._spare:
            with suppress(FuserError):  # it is reported if a graph does need it
                self._find(weight)
        return tensors

    def _load(self, weight: Weight) -> Tensor:
        try:
            tensor = self._find(weight)
        except Missing:
            if not self._random:
                raise
            return seeded_weight(weight, self._graph)
        if (tensor.shape, tensor.dtype) != (weight.shape, weight.dtype):
            stored = f"{type_name(tensor.dtype)}{list(tensor.shape)}"
            raise FuserError(
                f"it is stored as {stored}, but the program needs {format_type(weight)}"
            )
        return tensor.contiguous()


def _report(faults: Mapping[str, list[Weight]]) -> FuserError:
    lines = [
        f"  {', '.join(_abridged([repr(weight.name) for weight in weights]))}: {cause}"
        for cause, weights in faults.items()
    ]
    count = sum(map(len, faults.values()))
    heading = f"{count} of the program's weights cannot be loaded:"
    return FuserError(
        "\n".join([heading, *_abridged(lines, indent="  ")]),
        place=next(iter(faults.values()))[0].origin.place,
        remedy="Name the right file with --weights PATH (`weights=` in Python), "
        "or fill absent weights with --weights random.",
    )


def _abridged(items: list[str], indent: str = "") -> list[str]:
    rest = len(items) - _MOST_LISTED
    return [*items[:_MOST_LISTED], f"{indent}and {rest} more"] if rest > 0 else items
