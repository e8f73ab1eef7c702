"""The lowerings of ONNX's ops, one module a family. Other ops may have a definition in ONNX."""

from fuser.frontends.onnx.table import (  # noqa: F401  (importing a family registers it)
    attention,
    contractions,
    control,
    elementwise,
    images,
    indexing,
    norms,
    quantisation,
    recurrent,
    reductions,
    sequences,
    shapes,
)
from fuser.frontends.onnx.table.registry import LOWERINGS, Lowering, Site

__all__ = ["LOWERINGS", "Lowering", "Site"]
