"""Size operands: the numbers in a kernel that depend on its sizes, and may become its arguments.

A kernel is always rendered for its exact sizes. Lifting an operand only moves its value from the
source to the launch, so the kernel computes the same, and one binary serves many sizes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fuser.targets.config import Lift

Number = int | float

_FACTORS = (16, 8, 4)


class Operand(NamedTuple):
    """A size, a stride, a count or a scale, with the Triton `type` that its argument would have."""

    value: Number
    type: str
    is_count: bool = False
    # Whether Triton can widen accesses if it knows a factor of the value.
    may_align: bool = False


class Argument(NamedTuple):
    """A kernel's parameter that holds a lifted operand."""

    name: str
    type: str
    value: Number


class Operands:
    """The operands of one step's kernels, `recorded` in the order in which they are printed."""

    def __init__(self, lifts: Iterable[Lift] = ()) -> None:
        self.recorded: list[Operand] = []
        self._lifts = {position: (number, factor) for position, number, factor in lifts}
        self._arguments: dict[int, Argument] = {}

    @property
    def are_literal(self) -> bool:
        return not self._lifts

    def add(self, operand: Operand) -> tuple[str, Argument | None]:
        """Its text, and the argument in that. One that its lift does not fit stays a literal."""
        lift, value = self._lifts.get(len(self.recorded)), operand.value
        self.recorded.append(operand)
        if lift:
            (number, factor), is_size = lift, isinstance(value, int)
            if factor == 1 or (is_size and value % factor == 0):
                name = f"{'size' if is_size else 'scale'}_{len(self._arguments) + 1}"
                wanted = Argument(name, operand.type, value // factor if is_size else value)
                held = self._arguments.setdefault(number, wanted)
                if (held.type, held.value) == (wanted.type, wanted.value):
                    return held.name if factor == 1 else f"({held.name} * {factor})", held
        return repr(value), None


class Placeholders(Operands):
    """Operands that print as their positions, so that kernels of different sizes can be equal."""

    @property
    def are_literal(self) -> bool:
        return False

    def add(self, operand: Operand) -> tuple[str, Argument | None]:
        self.recorded.append(operand)
        return f"{operand.type}_operand_{len(self.recorded)}", None


@dataclass(frozen=True)
class Draft:
    """A step's kernels as `skeletons`, which are source with placeholders, and their operands."""

    skeletons: tuple[str, ...]
    operands: tuple[Operand, ...]
    # The range of each variable that a config may say is varying.
    ranges: frozenset[tuple[str, int]]


def lifts_for(drafts: Sequence[Draft]) -> tuple[Lift, ...]:
    """The lifts that give one source to the first draft and to all that have its skeletons.

    An operand keeps a factor that all its values share, if that lets Triton vectorise. Operands
    that then agree in every draft share an argument.
    """
    alike = [draft.operands for draft in drafts if draft.skeletons == drafts[0].skeletons]
    arguments: dict[object, int] = {}
    lifts = []
    for position, column in enumerate(zip(*alike, strict=False)):
        first, values = column[0], [operand.value for operand in column]
        # Counts agree by chance too often to be taken at their word.
        if first.is_count:
            lifts.append((position, arguments.setdefault(position, len(arguments)), 1))
        elif len(set(values)) > 1:
            factors = _FACTORS if first.may_align else ()
            factor = next((f for f in factors if not any(value % f for value in values)), 1)
            course = first.type, *(value / factor for value in values)
            lifts.append((position, arguments.setdefault(course, len(arguments)), factor))
    return tuple(lifts)
