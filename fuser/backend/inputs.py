"""What Dynamo says about a graph's inputs. It says it only while it compiles."""

from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from fuser.backend.growth import growing_nodes


@dataclass(frozen=True)
class Inputs:
    """Each input is named by its position."""

    # Parameters, buffers and the like, whose addresses seldom change.
    weights: frozenset[int]
    # Python numbers that arrive inside a 0-d tensor.
    wrapped: frozenset[int]
    # For an int that is a size: each tensor that has it, and along which axis.
    sizes: dict[int, list[tuple[int, int]]]
    # The nodes that work on an input which is larger at each call.
    growing: set[fx.Node]

    @staticmethod
    def of(module: fx.GraphModule) -> "Inputs":
        metas = [node.meta for node in module.graph.find_nodes(op="placeholder")]
        examples = [meta.get("example_value") for meta in metas]
        axes: dict[object, list[tuple[int, int]]] = {}
        weights, wrapped = set(), set()
        for position, (meta, example) in enumerate(zip(metas, examples, strict=True)):
            if not isinstance(example, Tensor):
                continue
            varying = {a: size for a, size in enumerate(example.shape) if _varies(size)}
            for axis, size in varying.items():
                axes.setdefault(size.node.expr, []).append((position, axis))  # type: ignore[attr-defined]
            is_marked = meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
            is_static = is_marked or isinstance(example, nn.Parameter)
            if is_static and not varying and not any(map(_varies, example.stride())):
                weights.add(position)
            source = meta.get("grapharg")  # absent where DDP has cut the graph
            if source and source.pass_arg_as_tensor and not source.is_tensor:
                wrapped.add(position)
        sizes = {
            position: axes[example.node.expr]
            for position, example in enumerate(examples)
            if isinstance(example, torch.SymInt) and example.node.expr in axes
        }
        return Inputs(frozenset(weights), frozenset(wrapped), sizes, growing_nodes(module.graph))


def _varies(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number
