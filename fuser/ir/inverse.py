"""The inverse of a bijective index map, with which a producer computes a view's consumers."""

import math

from fuser.ir.bounds import ALWAYS, inside
from fuser.ir.index import (
    Atom,
    Div,
    Mod,
    Point,
    Shape,
    Var,
    axes,
    axis_name,
    memoised,
    ravel,
    weighted_sum,
)


@memoised
def invert(index: Point, shape: Shape, source_shape: Shape) -> Point | None:
    """Where each source element appears in the view, over the source's `axes`.

    None unless the view provably holds every source element exactly once.
    """
    # Under a mask or a concatenation a point may leave the source along one axis, and still
    # flatten to a valid offset.
    if inside(index, source_shape) != ALWAYS:
        return None
    flat = ravel(index, source_shape)
    if flat.constant or math.prod(shape) != math.prod(source_shape):
        return None
    position = ravel(axes(source_shape), source_shape)
    digits: dict[str, list[tuple[int, int, int]]] = {axis_name(a): [] for a in range(len(shape))}
    covered = 1
    for atom, stride in reversed(flat.terms):
        digit = _as_digit(atom)
        if digit is None or digit[0] not in digits or stride != covered:
            return None
        name, weight, size = digit
        digits[name].append((weight, size, stride))
        covered *= size
    inverse = []
    for extent, parts in zip(shape, digits.values(), strict=True):
        covered = 1
        for weight, size, _ in sorted(parts):
            if weight != covered:
                return None
            covered *= size
        if covered != extent:
            return None
        values = tuple(position // stride % size for _, size, stride in parts)
        inverse.append(weighted_sum(values, tuple(weight for weight, _, _ in parts)))
    return tuple(inverse)


def _as_digit(atom: Atom | None) -> tuple[str, int, int] | None:
    """`(variable, weight, size)` if `atom` is `variable // weight % size`."""
    match atom:
        case Var(name, size):
            return name, 1, size
        case Div(inner, by) if isinstance(var := inner.atom, Var):
            return var.name, by, inner.high // by + 1
        case Mod(inner, by) if not isinstance(inner.atom, Mod) and (whole := _as_digit(inner.atom)):
            return whole[0], whole[1], by
    return None
