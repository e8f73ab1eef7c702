"""Runs a Dynamo graph once on fake tensors, to see what each of its steps really does.

Dynamo's nodes are calls of any PyTorch function. Only the ATen ops beneath one show whether it is
random, what it overwrites, and whether it reads a tensor's values.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._ops import HigherOrderOperator
from torch._subclasses import FakeTensorMode
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fuser.backend.inputs import Inputs
from fuser.backend.kinds import READS_VALUES, Observer, devices_of, kind_of
from fuser.backend.steps import Kind, Modes, Step, steps_in, storage_of
from fuser.frontends.aten.structure import tensors_in
from fuser.ir.scalar import INTEGERS

# Each step keeps the modes that it ran under, so these need not be steps themselves.
_MODE_CHANGES = (torch._C._set_grad_enabled, _enter_autocast, _exit_autocast)
# Ops that only call a subgraph, with the position of its first operand.
_REGIONS = {"tag_activation_checkpoint": 1, "wrap": 1, "invoke_subgraph": 2}


class Survey:
    """`results` is what the graph returns, with a step for each value that is not a constant."""

    def __init__(self, module: fx.GraphModule, inputs: Inputs, arguments: Sequence[Any]) -> None:
        self.steps: list[Step] = []
        self.weights: set[Step] = set()
        self.entry = Modes.now()
        self._shapes = ShapeEnv()
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=self._shapes)
        self._has_unknown_sizes, self._growing = False, inputs.growing
        # The step that first gave each tensor, by the `id` of its example.
        self._makers: dict[int, Step] = {}
        self._unwrapped: dict[Step, Step] = {}
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(self.entry.grad),
            _disable_saved_tensors_hooks_during_tracing(),  # a checkpoint counts what is saved
        ):
            names = (node.name for node in module.graph.find_nodes(op="placeholder"))
            self.inputs = list(map(self._input, names, arguments))
            for position in sorted(inputs.wrapped):
                step, number = self.inputs[position], arguments[position].item()
                self._unwrapped[step] = Step("item", number, Kind.EAGER, Tensor.item, (step,))
            self.steps += self._unwrapped.values()
            self.results = self._run(module, self.inputs)
            self.leaves_grad_enabled = torch.is_grad_enabled()
        self.weights.update(self.inputs[position] for position in inputs.weights)
        self.sizes = {
            self.inputs[position]: [(self.inputs[tensor], axis) for tensor, axis in axes]
            for position, axes in inputs.sizes.items()
        }

    def _input(self, name: str, value: Any) -> Step:
        step = Step(name, self._fake(value) if isinstance(value, Tensor) else value)
        self._makers[id(step.example)] = step
        return step

    @torch.enable_grad()
    def _fake(self, real: Tensor) -> Tensor:
        """It shares memory with no other, as the next call's inputs may not."""
        if is_traceable_wrapper_subclass(real) or real.layout != torch.strided or real.is_nested:
            return self._fake_mode.from_tensor(real, static_shapes=True)
        with torch._C.DisableTorchFunction():
            size = real.untyped_storage().nbytes() // real.element_size()
            layout = real.shape, real.stride(), real.storage_offset()
            with self._fake_mode:
                memory = torch.empty(size, dtype=real.dtype, device=real.device)
                fake: Any = memory.requires_grad_(real.requires_grad).clone().as_strided(*layout)
            # Dynamo knows such a value too, so its graph may use it as an index or an axis.
            if real.is_cpu and not real.ndim and real.dtype in INTEGERS:
                fake.item_memo = real.item()
            return fake

    def _run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op != "placeholder":
                values[node] = self._value(module, node, args, kwargs)

    def _value(self, module: fx.GraphModule, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """What stands for the node from here on: a step, a constant, or a sequence of those."""
        function: Any = node.target
        name = getattr(function, "__name__", str(function))
        if node.op == "get_attr":
            return self._attribute(node.name, operator.attrgetter(name)(module))
        if node.op == "call_module":
            function = module.get_submodule(name)
        elif node.op == "call_method":
            if name == "item" and args[0] in self._unwrapped:
                return self._unwrapped[args[0]]
            function = _method(name)
        elif name == "_get_data_attr":  # Dynamo's spelling does not work on fake tensors
            function = operator.attrgetter("data")
        elif isinstance(function, HigherOrderOperator) and name in _REGIONS:
            return self._run(args[0], args[_REGIONS[name] :])
        elif function in _MODE_CHANGES or (function is operator.getitem and _is_settled(*args)):
            return function(*args, **kwargs)
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        place = paths[-1].partition(".")[2] if paths else ""  # it starts with a Python variable
        step = Step(name, None, Kind.EAGER, function, args, kwargs, place=place)
        return self._observed(step, grows=node in self._growing)

    def _attribute(self, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        step = self._input(name, value)
        step.function = lambda: value
        self.steps.insert(0, step)
        self.weights.add(step)
        return step

    def _observed(self, step: Step, *, grows: bool) -> Any:
        examples = {operand: operand.example for operand in step.operands}
        with (
            enable_python_dispatcher() if self._has_unknown_sizes else nullcontext(),
            self._fake_mode,
            Observer(tensors_in(list(examples.values()))) as seen,
        ):
            step.example = step.run(examples)
        if unknowns := self._shapes.pending_fresh_unbacked_symbols:
            self._has_unknown_sizes, seen.reason = True, READS_VALUES
            unknowns.clear()
        step.writes = {storage_of(t): step.modes.grad and t.requires_grad for t in seen.written}
        step.device = next(iter(devices_of([*seen.operands, *tensors_in(step.example)])), None)
        step.kind = kind_of(step, seen, grows=grows)
        return self._added(step)

    def _added(self, step: Step) -> Any:
        """Steps pass on one value each, so a sequence is taken apart at once."""
        self.steps.append(step)
        step.learns = any(tensor.requires_grad for tensor in tensors_in(step.example))
        if isinstance(step.example, list | tuple):
            item = replace(step, function=operator.getitem, kwargs={}, writes={})
            parts = [
                None if part is None else self._added(replace(item, example=part, args=(step, n)))
                for n, part in enumerate(step.example)
            ]
            return parts if isinstance(step.example, list) else tuple(parts)
        if not step.is_tensor:
            return step
        first = self._makers.setdefault(id(step.example), step)
        # An op that works in place returns its operand, and so does an idle dropout.
        return first if step.kind is Kind.FUSED else step


def _is_settled(sequence: Any, index: Any) -> bool:
    return isinstance(sequence, list | tuple) and not steps_in(index)


def _method(name: str) -> Callable[..., Any]:
    return lambda owner, *args, **kwargs: getattr(owner, name)(*args, **kwargs)
