"""Contracts a product and a sum into a fused multiply-add, where the program cannot tell.

Triton's own contraction is off. It would turn `x * c - max(x * c)` into an exact product less a
rounded one, whose exponential may be infinite.
"""

from fuser.ir import ops
from fuser.ir.graph import Graph
from fuser.ir.nodes import Map, Node
from fuser.ir.scalar import FLOATS


def form_fmas(graph: Graph) -> Graph:
    """Only inside one op of the source, such as a norm, where PyTorch's kernels do the same."""
    outputs = set(graph.outputs)

    def is_private_product(node: Node, total: Node) -> bool:
        return (
            isinstance(node, Map)
            and node.op == "mul"
            and node.origin == total.origin
            and node not in outputs
            and graph.digraph.out_degree(node) == 1
        )

    sides = {
        node: side
        for node in graph
        if isinstance(node, Map) and node.op == "add" and node.dtype in FLOATS and node.origin.op
        for side, operand in enumerate(node.operands)
        if is_private_product(operand, node)
    }
    remaining = iter(sides.values())

    def contracted(node: Node) -> Node:
        side = next(remaining)
        return ops.apply("fma", *node.operands[side].operands, node.operands[1 - side])

    return graph.rewritten(contracted, only=sides)
