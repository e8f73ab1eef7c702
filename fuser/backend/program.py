"""Writes the Python that calls a graph's pieces, and runs in PyTorch what lies between them."""

import operator
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx, nn

from fuser.api.options import Options
from fuser.backend.body import Body
from fuser.backend.numbers import as_size, with_numbers_in_tensors
from fuser.backend.piece import Piece
from fuser.backend.roles import Roles
from fuser.backend.splitting import runs_of
from fuser.backend.steps import CPU, Kind, Step, steps_in, substituted, upstream
from fuser.backend.survey import Survey


def program_of(survey: Survey, options: Options) -> Callable[..., Any]:
    """What stands for the graph: it takes the same inputs, and gives the same results."""
    return _Program(survey, options).function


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
        for run in runs_of(survey):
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
        device = next((s.device for s in run if s.kind is Kind.FUSED and s.device), CPU)
        run = with_numbers_in_tensors(run, self._survey.sizes, device)
        # A view that leaves is made by PyTorch from its base, so that it shares memory as in eager.
        bases = upstream(leaving, {step for step in run if step.kind is not Kind.FUSED})
        outputs = [step for step in run if step.kind is Kind.FUSED and step in bases]
        needed = upstream([*outputs, *(step for step in run if step.writes)], set(run))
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
