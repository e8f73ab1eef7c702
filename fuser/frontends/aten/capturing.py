"""Captures a call of a PyTorch model, if its trace shows it to be pure."""

import gc
from collections.abc import Callable, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from fuser.compat.pytorch import FakeTensor, dict_version
from fuser.errors import FuserError, NotOnePlan
from fuser.frontends.aten.exported import as_module
from fuser.frontends.aten.trace import Trace
from fuser.frontends.aten.tracing import Axis, Tracer
from fuser.frontends.capture import Capture
from fuser.guards.changes import Values, same_values, write
from fuser.guards.signature import Call
from fuser.guards.structure import Flattened, tensors_in, unflatten
from fuser.ir.graph import Graph
from fuser.ir.nodes import Input, Opaque
from fuser.ir.reference import evaluate

_MOST_TRIES = 4


def capture(
    model: Callable[..., Any] | ExportedProgram, args: tuple, kwargs: dict[str, Any]
) -> Capture:
    """What `model(*args, **kwargs)` computes, under the present modes. Raises `NotOnePlan`."""
    module = as_module(model) if isinstance(model, ExportedProgram) else model
    return imported(*pure_trace(module, (args, kwargs)))


def imported(trace: Trace, tracer: Tracer) -> Capture:
    try:
        return trace.imported(tracer.weights)
    except FuserError as error:
        raise NotOnePlan(error.cause, place=error.place, remedy=error.remedy) from error


def pure_trace(
    model: Callable[..., Any], call: Call, varying: Set[Axis] = frozenset()
) -> tuple[Trace, Tracer]:
    """A trace that changes no Python state. What only a first call sets up is left set up."""
    for _ in range(_MOST_TRIES):
        tracer = Tracer(model, call, varying)
        try:
            if trace := _settled(tracer, is_symbolic=bool(varying)):
                return trace, tracer
        except BaseException:
            tracer.journal.undo()
            raise
        finally:
            for function in tracer.inventory.memoised:
                if any(isinstance(t, FakeTensor) for t in tensors_in(gc.get_referents(function))):
                    function.cache_clear()
    raise NotOnePlan(
        "the model changes each time that it is traced",
        remedy="If another thread keeps changing it, let a first call finish before it does.",
    )


def _settled(tracer: Tracer, *, is_symbolic: bool) -> Trace | None:
    """The trace, or None if the model is in a new state now, and so needs another."""
    journal, tables = tracer.journal, _module_tables(tracer)
    versions = list(map(dict_version, tables))
    first, once = _run(tracer)
    if not once and (is_symbolic or versions == list(map(dict_version, tables))):
        return first
    if is_symbolic:
        raise NotOnePlan("it stores what it derives from sizes", place=journal.places(once))
    # A second call shows whether the first has only set the model up.
    expected = imported(first, tracer)
    tracer.recorder.ops[:] = first.ops if _stored_tensors(tracer, once) else []
    second, twice = _run(tracer)
    if same_values(once, twice) and imported(second, tracer).is_like(expected):
        if not once:
            return second
        if _fill_caches(tracer, twice):
            return None
    # What does not change again, from the first state, was another thread's doing.
    journal.undo()
    own = _run(tracer)[1]
    journal.undo()
    write({key: value for key, value in twice.items() if key not in own})
    if own:
        raise NotOnePlan(
            "a call changes the model's Python state",
            place=journal.places(own),
            remedy="Keep that state in a buffer, and change it in place.",
        )
    return None


def _run(tracer: Tracer) -> tuple[Trace, Values]:
    trace = tracer.run()
    # Weight norm and pruning assign a weight before each call, and nothing reads the old one.
    for table in _module_tables(tracer):
        for hook in table["_forward_pre_hooks"].values():
            if type(hook).__module__.startswith("torch.nn.utils."):
                name = getattr(hook, "name", None) or hook._tensor_name
                table[name] = tracer.journal.before(table)[name]
    return trace, tracer.journal.changes()


def _module_tables(tracer: Tracer) -> list[dict[str, Any]]:
    return [vars(x) for x in tracer.inventory.objects if isinstance(x, nn.Module)]


def _stored_tensors(tracer: Tracer, changes: Values) -> list[Tensor]:
    stored = Flattened([*changes.values()], known=tracer.inventory.numbers)
    return [tensor for tensor in stored if isinstance(tensor, FakeTensor)]


def _fill_caches(tracer: Tracer, changes: Values) -> bool:
    """Computes the tensors that a first call stores, unless they follow from its arguments."""
    if not (fakes := _stored_tensors(tracer, changes)):
        return True
    stored = imported(tracer.trace_of(list(map(tracer.recorder.slot, fakes))), tracer)
    graph = Graph([], stored.graph.outputs[: len(stored.result_strides)])
    if stored.writes or len(graph.outputs) < len(set(map(id, fakes))):
        return False
    if any(isinstance(node, Input | Opaque) for node in graph):
        return False
    with torch.inference_mode(False), torch.no_grad():
        unread = [torch.empty(0)] * len(stored.graph.inputs)
        values = stored.rebuild(evaluate(graph, [], stored.weights), unread)
        reals = {id(f): x.to(f.device, copy=True) for f, x in zip(fakes, values, strict=True)}

    def real(value: Any) -> Any:
        flat = Flattened(value)
        tensors = [reals.get(id(tensor), tensor) for tensor in flat]
        return unflatten(flat.spec, tensors) if reals.keys() & set(map(id, flat)) else value

    for key, each in changes.items():
        is_dict = isinstance(each, dict)
        write({key: {k: real(x) for k, x in each.items()} if is_dict else list(map(real, each))})
    return True
