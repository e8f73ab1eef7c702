"""The ops that a saved build may call: registered ones that compute tensors."""

import re
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

import torch

from fuser.compat.pytorch import OpOverload, has_any_kernel
from fuser.errors import FuserError
from fuser.frontends.limits import BARRED_OPS
from fuser.frontends.mil import torch_ops  # noqa: F401  (importing it registers its ops)

_NAME = re.compile(r"\w+\.\w+\.\w+", re.ASCII)


def tensor_op(name: str, path: Path) -> OpOverload:
    """Nothing is imported to find it."""
    if name.startswith("fuser_distributed."):  # its ops name a process group that is alive
        raise FuserError(
            "a plan that calls torch.distributed cannot be saved",
            place=str(path),
            remedy="Compile the model on each rank. Ranks share the cache, so it is tuned once.",
        )
    op = None
    if _NAME.fullmatch(name):
        with suppress(AttributeError):
            op = attrgetter(name)(torch.ops)
    if not isinstance(op, OpOverload):
        raise FuserError(
            f"the model calls {name!r}, which is not a registered op",
            place=str(path),
            remedy="If it is a custom op, import the library that registers it before loading.",
        )
    if BARRED_OPS.match(str(op)) or not _computes_tensors(op):
        raise FuserError(
            f"the model calls {name}, and a saved build may call only ops that compute tensors",
            place=str(path),
            remedy="Do that step outside the model.",
        )
    return op


def _computes_tensors(op: OpOverload) -> bool:
    written = (p for p in op._schema.arguments if p.alias_info and p.alias_info.is_write)
    gives_tensors = any("Tensor" in str(p.type) for p in (*op._schema.returns, *written))
    # TorchScript's builtins are not in the dispatcher.
    return gives_tensors and has_any_kernel(op.name())
