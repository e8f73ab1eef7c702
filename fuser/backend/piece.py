"""A part of a graph that one plan serves, whatever memory and history its inputs have."""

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
        self._overlapping: dict[Overlaps, Piece] = {}

    def run(self, *inputs: Any) -> tuple[Tensor, ...]:
        try:
            if self._learns:
                return with_gradients(self._fused, self._function, self._roles, inputs)
            if torch.is_grad_enabled():
                with torch.no_grad():
                    return self._fused(inputs)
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
            fleeting = runner.fleeting if runner else ()
            names = {n: name for n, name in self._roles.weights.items() if n not in fleeting}
            self._roles = replace(self._roles, weights=names)
            runner = self._runner = Runner(
                self._function, names, inputs, self._device, self._options
            )
        try:
            return runner(inputs)
        except FuserError:
            raise
        except Exception as error:
            raise told(error) from error
