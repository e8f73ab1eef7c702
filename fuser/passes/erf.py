"""Makes one op of `1 + erf(x)`, as in GELU, which has a far shorter form than `erf` itself."""

from fuser.ir import ops
from fuser.ir.graph import Graph
from fuser.ir.nodes import Fill, Map, Node, originating
from fuser.ir.scalar import OPS


def shorten_erf(graph: Graph) -> Graph:
    def rewritten(node: Node) -> Node:
        if isinstance(node, Map) and node.op == "add" and node.dtype in OPS["erf1p"].accepts:
            match node.operands:
                case (Map(op="erf") as erf, Fill(value=1)) | (Fill(value=1), Map(op="erf") as erf):
                    with originating(erf.origin):
                        return ops.apply("erf1p", erf.source)
        return node

    return graph.rewritten(rewritten)
