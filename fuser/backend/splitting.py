"""Cuts a graph into pieces that fuser compiles, and writes the Python that runs between them."""

import operator
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx, nn

from fuser.api.options import Options
from fuser.backend.body import Body
from fuser.backend.numbers import as_size, with_numbers_in_tensors
from fuser.backend.piece import Piece
from fuser.backend.roles import Roles
from fuser.backend.steps import Kind, Step, steps_in, substituted
from fuser.backend.survey import Survey

_CPU = torch.device("cpu")


def program_of(survey: Survey, options: Options) -> Callable[..., Any]:
    """What stands for the graph: it takes the same inputs, and gives the same results."""
    return _Program(survey, options).function


def _work_for_the_cpu(survey: Survey) -> set[Step]:
    """What PyTorch does beside a GPU's work: the interpreter is only for checking.

    A GPU's plan takes on the arithmetic of CPU scalars only if it would not have to send them back.
    """
    on_cpu = {s for s in survey.steps if s.kind is Kind.FUSED and s.device in (None, _CPU)}
    in_pytorch = [
        *(s for s in survey.steps if s.kind in (Kind.EAGER, Kind.LATE)),
        *(s for s in on_cpu if s.device or s.writes or not all(x.is_tensor for x in s.operands)),
    ]
    through = on_cpu.union(s for s in survey.steps if s.kind is not Kind.FUSED)
    return on_cpu & _upstream([*in_pytorch, *steps_in(survey.results)], through)


def _runs(survey: Survey) -> Iterator[list[Step] | Step]:
    """The runs of steps that one plan can serve, and between them each step that none can."""
    returned = {id(step.example) for step in steps_in(survey.results) if step.is_tensor}
    has_gpu = any(step.device and step.device.type == "cuda" for step in survey.steps)
    for_the_cpu = _work_for_the_cpu(survey) if has_gpu else set()
    run: list[Step] = []
    device: torch.device | None = None
    exposed: set[int] = set()
    for step in survey.steps:
        is_fused = step.kind is Kind.FUSED
        is_eager = step.kind is Kind.EAGER or step in for_the_cpu
        moves = is_fused and device and step.device and step.device != device
        # The caller may hook a result, or differentiate by it, so autograd must see its readers.
        read = (id(x.example) for x in step.operands if x.storage not in step.writes)
        is_recorded = step.learns or any(step.writes.values())
        if is_eager or moves or (is_recorded and not exposed.isdisjoint(read)):
            yield from run if has_gpu and not device else [run]
            run, device, exposed = [], None, set()
        if is_eager:
            yield step
            continue
        run.append(step)
        device = device or (step.device if is_fused else None)
        if step.learns and id(step.example) in returned:
            exposed.add(id(step.example))
    yield from run if has_gpu and not device else [run]


class _Program:
    def __init__(self, survey: Survey, options: Options) -> None:
        self._survey, self._options = survey, options
        self._graph = fx.Graph()
        self._nodes = {s: self._graph.placeholder(f"x{n}") for n, s in enumerate(survey.inputs)}
        self._modes_vary = any(step.modes != survey.entry for step in survey.steps)
        self._written = {storage for step in survey.steps for storage in step.writes}
        self._users: dict[Step, list[Step | None]] = defaultdict(list)
        for step in survey.steps:
            for operand in step.operands:
                self._users[operand].append(step)
        for step in steps_in(survey.results):
            self._users[step].append(None)
        for run in _runs(survey):
            if isinstance(run, Step):
                self._node(run)
            else:
                self._add(run)
        if survey.leaves_grad_enabled != survey.entry.grad:
            self._call(torch._C._set_grad_enabled, survey.leaves_grad_enabled)
        self._graph.output(substituted(survey.results, self._node))
        self.function = fx.GraphModule(nn.Module(), self._graph).forward

    def _node(self, step: Step) -> fx.Node:
        """The step's value in the program. PyTorch computes it, if no piece has."""
        if step not in self._nodes:
            # A step with no tensors is left to the real modes, which it may be changing.
            has_modes = self._modes_vary and any(s.is_tensor for s in (step, *step.operands))
            run = _in_pytorch(step, has_modes)
            self._nodes[step] = self._call(run, *map(self._node, step.operands))
        return self._nodes[step]

    def _call(self, function: Callable[..., Any], *operands: Any) -> fx.Node:
        return self._graph.call_function(function, operands)

    def _add(self, run: list[Step]) -> None:
        members: set[Step | None] = set(run)
        leaving = [s for s in run if s.kind is Kind.LATE or not members.issuperset(self._users[s])]
        device = next((s.device for s in run if s.kind is Kind.FUSED and s.device), _CPU)
        run = with_numbers_in_tensors(run, self._survey.sizes, device)
        # A view that leaves is made by PyTorch from its base, so that it shares memory as in eager.
        bases = _upstream(leaving, {step for step in run if step.kind is not Kind.FUSED})
        outputs = [step for step in run if step.kind is Kind.FUSED and step in bases]
        needed = _upstream([*outputs, *(step for step in run if step.writes)], set(run))
        if steps := [step for step in run if step in needed]:
            self._add_piece(steps, outputs, device)
        for step in leaving:
            self._node(step)

    def _add_piece(self, steps: list[Step], outputs: list[Step], device: torch.device) -> None:
        own = set(steps)
        given = dict.fromkeys(x for step in steps for x in step.operands if x not in own)
        sizes = {
            size: (tensor, axis)
            for size in given
            for tensor, axis in self._survey.sizes.get(size, ())
            if tensor in given
        }
        body = Body([step for step in given if step not in sizes], sizes, steps, outputs)
        piece = Piece(body, self._roles(body), device, self._options)
        operands = (
            self._node(x) if x.is_tensor else self._call(as_size, self._node(x), device)
            for x in body.inputs
        )
        results = self._call(piece.run, *operands)
        for position, step in enumerate(outputs):
            self._nodes[step] = self._call(operator.getitem, results, position)

    def _roles(self, body: Body) -> Roles:
        written = {storage for step in body.steps for storage in step.writes}
        recorded = {key for step in body.steps for key, is_so in step.writes.items() if is_so}
        inputs = list(enumerate(body.inputs))
        weights = {n: step.name for n, step in inputs if step in self._survey.weights}
        return Roles(
            weights=weights,
            constant=frozenset(n for n in weights if body.inputs[n].storage not in self._written),
            written=frozenset(n for n, step in inputs if step.storage in written),
            recorded=frozenset(n for n, step in inputs if step.storage in recorded),
            learning=tuple(step.learns or step.storage in recorded for step in body.outputs),
            inert=tuple(
                n for n, step in inputs if step.is_tensor and not step.example.requires_grad
            ),
        )


def _in_pytorch(step: Step, has_modes: bool) -> Callable[..., Any]:
    def in_pytorch(*operands: Any) -> Any:
        with step.modes.applied() if has_modes else nullcontext():
            return step.run(dict(zip(step.operands, operands, strict=True)))

    return in_pytorch


def _upstream(roots: Iterable[Step], through: Container[Step]) -> set[Step]:
    """`roots`, and what they read by way of the steps in `through`."""
    found: set[Step] = set()
    waiting = list(roots)
    while waiting:
        if (step := waiting.pop()) not in found:
            found.add(step)
            waiting += step.operands if step in through else ()
    return found
