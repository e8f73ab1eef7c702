"""Shardy's ops. They say how to spread a program over devices, and fuser runs all of it on one."""

from typing import Any

from fuser.errors import FuserError
from fuser.frontends.mlir.interpreter import Site
from fuser.frontends.mlir.registry import lowers
from fuser.ir.nodes import Node

_SHARDINGS = ["in_shardings", "out_shardings", "manual_axes"]


@lowers("sdy.sharding_constraint", "sdy.reshard", "sdy.data_flow_edge", positional=["sharding"])
@lowers("sdy.propagation_barrier", ignored=["allowed_direction"])
def hint(site: Site, x: Node) -> Node:
    return x


@lowers("sdy.sharding_group", ignored=["group_id"])
def group(site: Site, x: Node) -> None:
    return None


@lowers("sdy.named_computation", positional=["name"], ignored=["name", *_SHARDINGS])
@lowers("sdy.manual_computation", ignored=_SHARDINGS)
def computation(site: Site, *operands: Node) -> tuple[Any, ...]:
    """A manual one's body is for each device's shard, so the shard must be the whole."""
    (body,) = site.op.regions
    for x, (_, type) in zip(operands, body.arguments, strict=True):
        if type is None or type.shape != x.shape:
            raise FuserError("its body is written for one of several devices")
    return tuple(site.run(body, operands))
