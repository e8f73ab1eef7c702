"""The op library: composite ops that every frontend lowers through, one module a family.

`fuser.ir.ops` builds single nodes. These functions spell larger ops in them, with PyTorch's type
promotion. One that cannot take its arguments raises `Unsupported`.
"""


class Unsupported(Exception):
    """A call that has no lowering. The message is the reason that `explain` gives."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)
