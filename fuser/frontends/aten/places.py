"""Notes on each traced op the path of the module that made it.

It is read off Python's stack, since a hook or a patched `__call__` would act on every thread.
"""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

from torch import nn
from torch.fx import traceback

from fuser.frontends.aten.exported import PLACE

_MODULE_CALL = nn.Module._call_impl.__code__


def placed(paths: Mapping[int, str]) -> AbstractContextManager[Any]:
    """For the ops of one call into PyTorch. `paths` is by `id`."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code is _MODULE_CALL and (path := paths.get(id(frame.f_locals["self"]))):
            return traceback.annotate({PLACE: path})
        frame = frame.f_back
    return nullcontext()
