"""Function calls, which are inlined."""

from typing import Any

from fuser.errors import FuserError
from fuser.frontends.mlir.dialects.util import unfoldable
from fuser.frontends.mlir.interpreter import Site
from fuser.frontends.mlir.records import Symbol
from fuser.frontends.mlir.registry import lowers

# StableHLO's test programs take their inputs from a function of this name.
_TEST_INPUTS = "inputs"


@lowers(
    "func.call",
    "util.call",
    positional=["callee"],
    ignored=["arg_attrs", "res_attrs", "no_inline", "tied_operands"],
)
def call(site: Site, *arguments: Any, callee: Symbol) -> tuple[Any, ...]:
    function = site.interpreter.module.functions.get(callee.name)
    if function is None or function.body is None:
        raise FuserError(f"the function @{callee.name} is not defined in this file")
    results = site.interpreter.call(function, arguments, site.context)
    if callee.name == _TEST_INPUTS and not arguments:
        return tuple(unfoldable(site, result) for result in results)
    return tuple(results)
