"""Finds the libraries that can replace a bundle's kernel."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.nn.attention import SDPBackend

from fuser.fusion.group import Group
from fuser.fusion.siblings import Bundle
from fuser.ir.graph import Graph, with_operands
from fuser.ir.matching import beneath_views
from fuser.ir.nodes import Attention, Contract, Fill, Input, Iota, Map, Node, Reduce, View, Weight
from fuser.ir.scalar import HALVES
from fuser.runtime.libraries.attention import attention_call
from fuser.runtime.libraries.call import Call
from fuser.runtime.libraries.conv import conv_call
from fuser.runtime.libraries.matmul import matmul_call
from fuser.runtime.libraries.rounding import Rounding, rounding_of
from fuser.targets import Target
from fuser.targets.config import Config

# Below this, the overlap that a library's launch gives up is worth more than it could gain.
LEAST_FLOPS = 1 << 30

_LIBRARIES: dict[str, Callable[[Node], Call | None]] = {
    "cublas": matmul_call,
    # A shortcut that is summed with a convolution has one tap.
    "cudnn": lambda node: conv_call(node) or matmul_call(node),
    "sdpa_cudnn": partial(attention_call, SDPBackend.CUDNN_ATTENTION),
    "sdpa_flash": partial(attention_call, SDPBackend.FLASH_ATTENTION),
}
_AROUND = Map | View | Reduce | Fill | Iota
_TYPES = HALVES | {torch.float32}


@dataclass(frozen=True)
class Subgraph:
    """A bundle as a graph of its own. `leaves` maps its inputs to the bundle's."""

    graph: Graph
    leaves: dict[Node, Node]

    @classmethod
    def of(cls, bundle: Bundle) -> "Subgraph":
        shared = {node: _leaf(node) for group in bundle for node in group.inputs}
        outputs = []
        for group in bundle:
            new = {node: shared[node] for node in group.inputs}
            for node in group.nodes:
                new[node] = with_operands(node, (new[operand] for operand in node.operands))
            outputs += [new[node] for node in group.outputs]
        inputs = [leaf for leaf in shared.values() if isinstance(leaf, Input)]
        return cls(Graph(inputs, outputs), {leaf: node for node, leaf in shared.items()})

    @property
    def products(self) -> list[Node]:
        return [node for node in self.graph if isinstance(node, Contract | Attention)]

    def offer(self, library: str, product: Node) -> tuple[Call, Rounding] | None:
        operands = tuple(beneath_views(operand, _unrounded) for operand in product.operands)
        call = _LIBRARIES[library](replace(product, operands=operands))
        rounding = rounding_of(product, self.graph)
        return (call, rounding) if call and rounding else None


def library_configs(bundle: Bundle, target: Target) -> list[Config]:
    if target.backend != "cuda" or not all(map(_is_large_and_plain, bundle)):
        return []
    subgraph = Subgraph.of(bundle)
    able = [name for name in _LIBRARIES if all(subgraph.offer(name, p) for p in subgraph.products)]
    distinct = ["cublas"] if "cublas" in able else able
    return [Config(library, 0, 0, warps=0, library=True) for library in distinct]


def _is_large_and_plain(group: Group) -> bool:
    if group.inner or group.flops < LEAST_FLOPS:
        return False
    return all(
        _has_plain_factors(n) if isinstance(n, Contract | Attention) else isinstance(n, _AROUND)
        for n in group.nodes
    )


def _has_plain_factors(node: Contract | Attention) -> bool:
    if isinstance(node, Contract) and not node.uses_tensor_cores:
        return False
    types = {factor.dtype for factor in node.operands[:3]}
    return len(types) == 1 and types <= _TYPES


def _leaf(node: Node) -> Node:
    return node if isinstance(node, Weight) else Input(shape=node.shape, dtype=node.dtype, name="")


def _unrounded(node: Node) -> Node:
    """A library takes fp32 to TF32 itself, as it does for PyTorch."""
    return node.source if isinstance(node, Map) and node.op == "round_tf32" else node
