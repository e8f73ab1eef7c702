"""The targets of `custom_call` whose meaning is public."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fuser.errors import FuserError
from fuser.frontends.checks import same_values
from fuser.frontends.mlir.dialects import check
from fuser.frontends.mlir.dialects.stablehlo.common import known_scalar, require, spellings
from fuser.frontends.mlir.dialects.stablehlo.sorting import sorted_by, top_k
from fuser.frontends.mlir.interpreter import Site
from fuser.frontends.mlir.records import Operation
from fuser.frontends.mlir.registry import Lowering, lowers_family
from fuser.frontends.mlir.resolver import target
from fuser.ir import ops
from fuser.ir.nodes import Node


def _assert_shape(site: Site, holds: Node, *sizes: Node, error_message: str = "") -> None:
    """JAX's guard on the sizes that were exported as `?`."""
    require(known_scalar(site, holds), f"the inputs' shapes are refused: {error_message}")


def _approximate_top_k(site: Site, *operands: Node) -> tuple[Node, ...]:
    """The exact answer, which meets any recall. The operands end with their initial values."""
    settings = site.op.attributes.get("mhlo.backend_config") or site.op.attributes["backend_config"]
    comparator = site.interpreter.module.functions[
        site.op.attributes["called_computations"][0].name
    ].body
    if comparator is None:
        raise FuserError("its comparator has no body")
    axis = settings["reduction_dim"]
    count = site.result_type.sizes[axis] if site.result_type.sizes else None
    inputs = operands[: len(operands) // 2]
    return sorted_by(site, comparator, inputs, axis, count or settings["top_k"])


def _top_k(site: Site, x: Node) -> tuple[Node, Node]:
    return top_k(site, x, **site.op.attributes["mhlo.attributes"])


# These only say where, or how, a tensor should be stored.
_PLACEMENTS = (
    "Sharding",
    "LayoutConstraint",
    "annotate_device_placement",
    "xla.sdy.FuncResultSharding",
)
_TARGETS: dict[str, Callable[..., Any]] = {
    # The calls carry no tolerance. These are the ones that StableHLO's interpreter gives them.
    "check.eq": partial(check.expect, tolerance=same_values),
    "check.expect_eq": partial(check.expect, tolerance=same_values),
    "check.expect_close": partial(check.expect, tolerance=partial(check.within_ulps, most=3)),
    "check.expect_almost_eq": partial(check.expect, tolerance=partial(check.near, atol=1e-3)),
    "shape_assertion": _assert_shape,
    **dict.fromkeys(_PLACEMENTS, lambda site, x: x),
    "ApproxTopK": _approximate_top_k,
    "mhlo.topk": _top_k,
    "mhlo.erf": lambda site, x: ops.apply("erf", x),
    "mhlo.tan": lambda site, x: ops.apply("tan", x),
}
_IGNORED = (
    "call_target_name",
    "has_side_effect",
    "api_version",
    "backend_config",
    "called_computations",
    "output_operand_aliases",
)


def _find(op: Operation) -> Lowering | None:
    function = _TARGETS.get(target(op))
    return Lowering(function, ["call_target_name"], ignored=_IGNORED) if function else None


for _name in spellings("custom_call"):
    lowers_family(_name, _find)
