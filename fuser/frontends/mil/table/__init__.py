"""The lowerings of MIL's ops, one module a family."""

from fuser.frontends.mil.table import (  # noqa: F401  (importing a family registers it)
    contractions,
    elementwise,
    fallbacks,
    images,
    indexing,
    reductions,
    shapes,
)
from fuser.frontends.mil.table.registry import LOWERINGS, Parameter, parameters_of

__all__ = ["LOWERINGS", "Parameter", "parameters_of"]
