"""Where in a model an error was raised."""

import traceback
from collections.abc import Mapping

from torch import nn

from fuser.guards.packages import is_trusted


def place_of(error: BaseException, paths: Mapping[int, str]) -> str:
    """The innermost module's path, from `paths` by its id, and the model's own file and line."""
    path = line = ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        if isinstance(module := frame.f_locals.get("self"), nn.Module):
            path = paths.get(id(module)) or path
        name = frame.f_globals.get("__name__", "torch.")
        if not (is_trusted(name) or name.startswith("torch.")):
            line = f"{frame.f_code.co_filename}:{number}"
    return f"{path} ({line})" if path and line else path or line
