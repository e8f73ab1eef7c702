"""The limits on what a file may ask for, whatever its format. docs/formats.md lists the sizes."""

import math
import re
from collections.abc import Sequence

import torch

from fuser.errors import FuserError
from fuser.ir.index import Shape

DEEPEST_NESTING = 64
MOST_OPS = 1_000_000
_HIGHEST_RANK = 32
MOST_ELEMENTS = 1 << 48
TENSOR_LIMIT = f"the limit of {_HIGHEST_RANK} axes and 2^{MOST_ELEMENTS.bit_length() - 1} elements"
_LARGEST_CONSTANT = 4 << 30

# The ops that no file may call. They read files, or point a tensor at memory that is not its own,
# or belong to PyTorch's own machinery.
BARRED_OPS = re.compile(
    r"aten\.(from_file|set_?|set_data|_?resize\w*|_reshape_alias\w*|_sparse_\w+_unsafe)\."
    r"|(debugprims|debug_mode_ops|export|inductor|prim|profiler|static_runtime|symm_mem|_test)\."
)

# What Python raises where a lowering is given operands or attributes that make no sense.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def is_within_tensor_limit(sizes: Sequence[int | None]) -> bool:
    return len(sizes) <= _HIGHEST_RANK and math.prod(size or 1 for size in sizes) <= MOST_ELEMENTS


def require_small_constant(spelled: object, shape: Shape, dtype: torch.dtype) -> None:
    """`spelled` is its type as the program writes it."""
    if math.prod(shape) * dtype.itemsize > _LARGEST_CONSTANT:
        raise FuserError(
            f"a constant of type {spelled} is past the limit of {_LARGEST_CONSTANT >> 30} GiB",
            remedy="Split it or, in MLIR, keep it in a file as a named parameter.",
        )


def too_many_ops(place: str = "") -> FuserError:
    return FuserError(
        f"with calls and loops written out, the program is past the limit of {MOST_OPS} ops",
        place=place,
    )
