"""Fake propagation: one run of a graph that records each node's ATen ops, and classifies it.

A node may call any PyTorch function. Only its ops show whether it is random, what it overwrites,
and whether it reads a tensor's values.
"""

import logging
import operator
from typing import Any

import torch
from torch import Tag, Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from fuser.backend.growth import growing_nodes
from fuser.backend.nodes import Info, Kind, example, info, name_of, place_of, run
from fuser.backend.numbers import examples_in, varying_numbers
from fuser.compat import dynamo
from fuser.compat.pytorch import FakeTensor, FakeTensorMode, pytree, storage_id
from fuser.frontends.aten.calls import may_write, overwritten
from fuser.frontends.aten.importer import SYMBOLIC
from fuser.frontends.aten.recorder import Op, Recorder, Slot, fake_like
from fuser.frontends.aten.strided import STRIDED
from fuser.frontends.aten.table import named_arguments
from fuser.guards.structure import tensors_in

_log = logging.getLogger(__package__)

_NOT_PLAIN = object()
_READS_VALUES = "it turns a tensor's values into a shape or a Python number"
_SIZES = ("size", "stride", "numel", "len", "getattr", "sym_size", "sym_stride", "sym_numel")
_AUTOGRAD = ("grad", "backward", "requires_grad_", "retain_grad", "detach_", "register_hook")
_CHECKS = ("_check", "_check_is_size", "_assert", "_assert_scalar", "_log_api_usage_once")


class Propagation:
    """The pass that gives each node of a graph its `Info`."""

    def __init__(self, graph: fx.Graph, fake_mode: FakeTensorMode) -> None:
        self._graph, self._place = graph, ""
        self._recorder = Recorder(fake_mode, lambda: self._place)
        self._growing, self._varying = growing_nodes(graph), varying_numbers(graph)
        self._has_gpu = any(t.is_cuda for t in tensors_in(examples_in(graph.nodes)))

    def run(self) -> None:
        for node in self._graph.nodes:
            dynamo.use_plain_functions(node)
            found = node.meta["fuser"] = Info()
            kind = self._without_running(node) or self._recorded(node, found)
            if isinstance(kind, str):
                _log.info("%s runs in PyTorch: %s", f"{place_of(node)} {node.name}".strip(), kind)
            found.kind = Kind.EAGER if isinstance(kind, str) else kind
            if found.kind in (Kind.EAGER, Kind.EARLY):
                found.value = pytree.tree_map_only(Tensor, self._unaliased, example(node))
            elif isinstance(found.value, Tensor):
                found.slots[node] = self._recorder.slot(found.value)
                for operand in node.all_input_nodes if found.writes else ():
                    if info(operand).value is found.value:  # as an in-place op returns it
                        node.replace_all_uses_with(operand)

    def _unaliased(self, like: Tensor) -> Any:
        """Dynamo's guards do not promise that tensors share memory at the next call."""
        return fake_like(self._recorder.fake_mode, like) if _is_plain(like) else _NOT_PLAIN

    def _without_running(self, node: fx.Node) -> Kind | str | None:
        """The node's kind, or why it is left to PyTorch, if that needs no run."""
        name, module = name_of(node).partition(".")[0], getattr(node.target, "__module__", None)
        # Dynamo passes a float that varies in a 0-d tensor.
        is_unwrapped = name == "item" and node.all_input_nodes[0].op == "placeholder"
        if is_unwrapped or not node.op.startswith("call"):
            return Kind.EARLY
        if node.target in dynamo.MODE_CHANGES:
            info(node).value = run(node, _operands(node))
            return Kind.LATE
        if name in _CHECKS or module == "torch.nn.attention":
            return Kind.LATE
        if name == "set_":
            return "it gives a tensor other memory"
        if node.op == "call_module" or isinstance(node.target, dynamo.HigherOrderOperator):
            return "fuser cannot look inside it"
        if _picks_a_result(node) and info(node.all_input_nodes[0]).kind in (Kind.EAGER, Kind.EARLY):
            return Kind.EARLY
        results = tensors_in(example(node))
        operands = pytree.tree_leaves([*_operands(node).values()])
        if any(x is _NOT_PLAIN for x in operands) or not all(map(_is_plain, results)):
            return "it has a tensor that is sparse, wrapped or of a subclass"
        leaves = (t for t in results if t.requires_grad and t.is_leaf and not t._is_view())
        if name in _AUTOGRAD or {*map(id, leaves)} - {*map(id, examples_in(node.all_input_nodes))}:
            return "it acts on autograd's graph"
        is_number = module in ("_operator", "builtins", "math") or name == "Size" or "sym_" in name
        return None if is_number or results or tensors_in(operands) else "it gives no tensor"

    def _recorded(self, node: fx.Node, found: Info) -> Kind | str:
        recorder, operands, self._place = self._recorder, _operands(node), place_of(node)
        found.slots = {x: recorder.slot(t) for x, t in operands.items() if isinstance(t, Tensor)}
        recorder.ops = found.ops
        try:
            with recorder.recording():
                found.value = run(node, operands)
        except Exception as error:
            return f"it cannot run on fake tensors ({type(error).__name__})"
        found.writes = {storage_id(slot.example) for op in found.ops for slot in _written(op)}
        read = tensors_in([*operands.values()])
        reasons = (_objection(op, read) for op in found.ops)
        return next(filter(None, reasons), None) or self._kind(node, found, read)

    def _kind(self, node: fx.Node, found: Info, read: list[Tensor]) -> Kind | str:
        results = tensors_in(found.value)
        # As in PyTorch, a scalar on the CPU goes with any device.
        devices = {t.device for t in read if t.ndim or not t.is_cpu} | {t.device for t in results}
        if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
            return "it is not on a single CPU or GPU"
        found.device, known = next(iter(devices), torch.device("cpu")), set(map(storage_id, read))
        if _picks_a_result(node):
            return info(node.all_input_nodes[0]).kind
        given = [storage_id(t) for t in results if not (found.writes and id(t) in map(id, read))]
        if not found.writes and known.issuperset(given):
            is_free = given or not read or name_of(node).partition(".")[0] in _SIZES
            return Kind.FREE if is_free else "it gives no tensor"
        if len(set(given) - known) < len(given):
            return "its results share memory"
        if node in self._growing:
            return "it works on state that grows at each call"
        # Beside a GPU, the interpreter would be the bottleneck.
        is_for_the_cpu = self._has_gpu and found.device.type == "cpu"
        if is_for_the_cpu or not (read or self._varying.isdisjoint(node.all_input_nodes)):
            return Kind.EAGER if found.writes else Kind.EARLY
        return Kind.FUSED


def _operands(node: fx.Node) -> dict[fx.Node, Any]:
    return {operand: info(operand).value for operand in node.all_input_nodes}


def _picks_a_result(node: Any) -> bool:
    return node.target is operator.getitem and isinstance(example(node.args[0]), list | tuple)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) is FakeTensor and tensor.layout == torch.strided
    return is_dense and not (tensor.is_nested or tensor.is_quantized or tensor.is_neg())


def _written(op: Op) -> list[Slot]:
    arguments = named_arguments(op.target, op.args, op.kwargs) if may_write(op.target) else None
    return [x for x in overwritten(op.target, arguments) if x] if arguments else []


def _objection(op: Op, read: list[Tensor]) -> str | None:
    """Why no plan can hold the op. `read` are the operands of its node."""
    target, operands = op.target, [slot.example for slot in op.operands]
    results = [x.example if isinstance(x, Slot) else x for x in op.results]
    if target.namespace not in ("aten", "prim", "prims"):
        return f"fuser cannot look inside {target}"
    if Tag.data_dependent_output in target.tags or any(isinstance(x, SYMBOLIC) for x in results):
        return _READS_VALUES
    numbers = [x for x in pytree.tree_leaves((op.args, op.kwargs)) if isinstance(x, SYMBOLIC)]
    if free_symbols(tensors_in(results)) - free_symbols([*operands, *numbers]):
        return _READS_VALUES
    is_on_operand = operands and storage_id(operands[0]) in map(storage_id, read)
    if is_on_operand and Tag.inplace_view in target.tags:
        return "it changes a tensor's shape in place"
    if is_on_operand and str(target.overloadpacket) in (*STRIDED, "aten.record_stream"):
        return "it depends on where a tensor lies in memory"
    # Outside the plans, random ops keep eager's order, and `backward()` need not repeat them.
    is_seeded = Tag.nondeterministic_seeded in target.tags
    return "it draws random numbers" if is_seeded and _draws(op) else None


def _draws(op: Op) -> bool:
    """Dropout, attention and recurrent layers are tagged as random even where they are not."""
    arguments = named_arguments(op.target, op.args, op.kwargs)
    switches = ["train", "training", "dropout", "dropout_p", *["p"] * ("train" in arguments)]
    return all(arguments.get(name) != 0 for name in switches)
