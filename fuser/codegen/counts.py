"""Counts of tiles, steps and programs that follow from a size that varies."""

import operator
from collections.abc import Callable
from typing import Any

# In a template's output, this stands before each `Count`.
MARK = "\N{SECTION SIGN}"


def _counting(operation: Callable[[int, int], int]) -> Any:
    return lambda count, other: Count(operation(int(count), int(other)))


class Count(int):
    """Templates take no shortcut for its value, since a kernel may be given another."""

    __add__ = __radd__ = _counting(operator.add)
    __mul__ = __rmul__ = _counting(operator.mul)
    __sub__ = _counting(operator.sub)
    __floordiv__ = _counting(operator.floordiv)
    __rfloordiv__ = _counting(lambda count, other: other // count)

    def __neg__(self) -> "Count":
        return Count(-int(self))

    def __str__(self) -> str:
        return f"{MARK}{int(self)}"

    def __format__(self, spec: str) -> str:
        return str(self)


def several(count: int) -> bool:
    """Whether it is more than one, or may be."""
    return count > 1 or isinstance(count, Count)
