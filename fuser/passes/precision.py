"""Lets fp32 contractions take narrower operands."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from fuser.ir import ops
from fuser.ir.graph import Graph
from fuser.ir.matching import beneath_views, is_widening
from fuser.ir.nodes import Attention, Contract, Node


@dataclass(frozen=True)
class Precision:
    """The types that products may take in place of the program's own. The default is true fp32."""

    tf32_matmul: bool = False
    tf32_conv: bool = False
    # fp32 operands become fp16, and so do the activations that are stored between products.
    fp16: bool = False
    # The type for large matmuls with frozen weights.
    fp8: torch.dtype | None = None


def apply_precision(graph: Graph, precision: Precision) -> Graph:
    def lowered(node: Node) -> Node:
        if isinstance(node, Attention):
            tf32, factors = precision.tf32_matmul, 3
        elif isinstance(node, Contract) and node.uses_tensor_cores:
            tf32, factors = precision.tf32_conv if node.convolution else precision.tf32_matmul, 2
        else:
            return node
        if all(operand.dtype != torch.float32 for operand in node.operands[:factors]):
            return node

        def operands(change: Callable[[Node], Node]) -> tuple[Node, ...]:
            changed = (beneath_views(operand, change) for operand in node.operands[:factors])
            return (*changed, *node.operands[factors:])

        if precision.fp16:
            return replace(node, operands=operands(as_fp16))
        return replace(node, operands=operands(_rounded), tf32=True) if tf32 else node

    return graph.rewritten(lowered)


def as_fp16(x: Node) -> Node:
    """Only fp32 is narrowed."""
    if x.dtype != torch.float32:
        return x
    return ops.cast(x.source if is_widening(x) else x, torch.float16)


def _rounded(x: Node) -> Node:
    """Tensor cores truncate, and that bias adds up over layers. A producer rounds for free."""
    return ops.apply("round_tf32", x) if x.dtype == torch.float32 else x
