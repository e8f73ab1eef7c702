"""Captures a program by recording its ATen calls as eager runs them.

It feeds the same importer as the tracer does, at a small part of the cost.
"""

import torch
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from fuser.frontends.aten.calls import Call
from fuser.frontends.aten.importer import Importer
from fuser.frontends.aten.memory import Value, result_strides
from fuser.frontends.aten.table import named_arguments
from fuser.frontends.capture import Capture
from fuser.frontends.fallbacks import leaves
from fuser.ir import ops
from fuser.ir.graph import Graph
from fuser.ir.nodes import Origin, originating


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.calls.append((op, args, kwargs or {}, leaves(result)))
        return result


def record(program, tensors):
    """The capture, with its weights among `tensors`, and what `Program.eager` gives."""
    function, examples = program.instantiate()
    # In inference mode composite ops, such as `linear`, arrive whole, as they do from export.
    with torch.inference_mode(), _Recorder() as recorder:
        results = function(*(examples[name] for name in program.arguments))
    weights = {name: t for name, t in tensors.items() if name not in program.arguments}
    first = {
        name: ops.weight_like(name, t) if name in weights else ops.argument(name, t.shape, t.dtype)
        for name, t in tensors.items()
    }
    values = {id(examples[name]): Value(node, examples[name]) for name, node in first.items()}
    last = dict(zip(first, values.values(), strict=True))
    _import(recorder.calls, values)
    changed = [name for name in first if last[name].storage.node is not first[name]]
    outputs = [
        value.read() for value in (*(values[id(t)] for t in results), *map(last.get, changed))
    ]
    captured = Capture(
        graph=Graph([first[name] for name in program.arguments], outputs),
        weights=weights,
        rebuild=lambda results, _: results,
        result_strides=tuple(map(result_strides, results)),
        writes=tuple(n if n in weights else program.arguments.index(n) for n in changed),
    )
    return captured, [*results, *examples.values()]


def _import(calls, values):
    """Adds a `Value` for each result to `values`, which are keyed by their tensors' ids."""
    importer = Importer(torch.device("cpu"))

    def value(x):
        if not isinstance(x, torch.Tensor):
            return x
        return values.get(id(x)) or Value(ops.constant(x), x)

    for op, args, kwargs, results in calls:
        call = Call(op, named_arguments(op, *map_aggregate((args, kwargs), value)))
        with originating(Origin(call.name)):
            values |= zip(map(id, results), importer.call(call, results), strict=True)
