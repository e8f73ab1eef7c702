"""A part of a graph that one plan serves, whatever memory and history its inputs have."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fuser.api.failures import told
from fuser.api.options import Options
from fuser.backend.gradients import with_gradients
from fuser.backend.overlaps import Overlaps
from fuser.backend.roles import Function, Roles
from fuser.backend.weights import Runner
from fuser.errors import FuserError


class Piece:
    def __init__(
        self, function: Function, roles: Roles, device: torch.device, options: Options
    ) -> None:
        self._function, self._roles, self._device, self._options = function, roles, device, options
        self._learns = any(roles.learning) or bool(roles.recorded)
        self._runner: Runner | None = None
        self._lock = threading.Lock()
        self._overlapping: dict[Overlaps, Piece] = {}

    def run(self, *inputs: Any) -> tuple[Tensor, ...]:
        try:
            if not (self._learns or torch.is_grad_enabled()):
                return self._fused(inputs)
            if any(inputs[position].requires_grad for position in self._roles.inert):
                return with_gradients(
                    self._fused, self._function, self._roles.all_learning(), inputs
                )
            if self._learns:
                return with_gradients(self._fused, self._function, self._roles, inputs)
            with torch.no_grad():
                return self._fused(inputs)
        except FuserError:
            # A plan refuses, before it changes anything, to write memory that two inputs share.
            if not (overlaps := Overlaps.among(inputs, self._roles.written)):
                raise
        if overlaps not in self._overlapping:
            function, roles = overlaps.function(self._function), overlaps.roles(self._roles)
            self._overlapping[overlaps] = Piece(function, roles, self._device, self._options)
        return self._overlapping[overlaps].run(*overlaps.inputs(inputs))

    def _fused(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        runner = self._runner
        if runner is None or runner.fleeting:
            runner = self._renewed(inputs)
        try:
            return runner(inputs)
        except FuserError:
            raise
        except Exception as error:
            raise told(error) from error

    def _renewed(self, inputs: Sequence[Any]) -> Runner:
        with self._lock:
            if self._runner is None or self._runner.fleeting:
                fleeting = self._runner.fleeting if self._runner else ()
                names = {n: name for n, name in self._roles.weights.items() if n not in fleeting}
                self._roles = replace(self._roles, weights=names)
                self._runner = Runner(self._function, names, inputs, self._device, self._options)
            return self._runner
