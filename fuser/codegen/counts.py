"""Counts of tiles, steps and programs that follow from a size that varies."""

import operator
from collections.abc import Callable
from typing import Any


def _counting(operation: Callable[[int, int], int]) -> Any:
    return lambda count, other: Count(operation(int(count), int(other)))


class Count(int):
    """A count that varies. Templates take no shortcut for its value, as the next may differ."""

    __add__ = __radd__ = _counting(operator.add)
    __mul__ = __rmul__ = _counting(operator.mul)
    __sub__ = _counting(operator.sub)
    __floordiv__ = _counting(operator.floordiv)
    __rfloordiv__ = _counting(lambda count, other: other // count)

    def __neg__(self) -> "Count":
        return Count(-int(self))


def several(count: int) -> bool:
    """Whether it is more than one, or may be."""
    return count > 1 or isinstance(count, Count)
