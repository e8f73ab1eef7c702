"""Checks of the attributes that a file gives an op."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from fuser.errors import FuserError

Choice = TypeVar("Choice")


def chosen(word: str, choices: Mapping[str, Choice]) -> Choice:
    if word not in choices:
        raise FuserError(f"{word!r} is not one of {', '.join(choices)}")
    return choices[word]


def checked_axis(rank: int, axis: int) -> int:
    """`axis`, counted from the first."""
    if not -rank <= axis < rank:
        raise FuserError(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def checked_axes(rank: int, listed: Sequence[int] | None) -> list[int]:
    """No list at all means every axis."""
    return list(range(rank)) if listed is None else [checked_axis(rank, axis) for axis in listed]


def image_steps(rank: int, values: Sequence[int] | None) -> list[int]:
    """A stride, size or dilation for each axis after the batch and the channels; by default 1."""
    values = [1] * (rank - 2) if values is None else list(values)
    if len(values) != rank - 2 or min(values, default=0) < 1:
        raise FuserError(f"{values} is not a positive number for each axis of the image")
    return values
