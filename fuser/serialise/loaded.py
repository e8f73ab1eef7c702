"""A saved build, as one more thing that compiles."""

import functools
import logging
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fuser.errors import FuserError
from fuser.frontends.capture import Capture
from fuser.frontends.fallbacks import ambient_autocast
from fuser.frontends.saved import schema
from fuser.frontends.saved.build import Build
from fuser.frontends.saved.calls import Signature, encoded_call
from fuser.frontends.saved.values import encoded_autocast
from fuser.guards.signature import Call
from fuser.guards.state import State
from fuser.ir.graph import Graph
from fuser.passes.precision import Precision
from fuser.runtime.backend import Backend
from fuser.runtime.schedule import Schedule
from fuser.serialise.tuning import aligned_as_tuned, as_tuned, hardware_of
from fuser.specialise.options import Options
from fuser.specialise.source import Source, as_tensor, tf32_switches
from fuser.targets import Target


class _Buffers:
    """The attributes of a loaded build."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors

    @property
    def state(self) -> dict[str, Tensor]:
        """The buffers that calls change, by name. They may be read, and changed in place."""
        return dict(self.tensors)


class Loaded(Source):
    """A source whose graphs, weights and tuning come from a saved build."""

    is_file, is_resizable = True, False

    def __init__(self, build: Build, options: Options) -> None:
        self.build, self._options, self.model = build, options, _Buffers(build.state)
        self.state = State(build.state)
        self._numbers = WeakKeyDictionary[Graph, int]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Loaded, (self.build, self._options)

    def accepted(self, call: Call) -> Call:
        if not self.build.manifest.takes_arrays:
            return call
        args, kwargs = call
        return tuple(map(as_tensor, args)), {name: as_tensor(x) for name, x in kwargs.items()}

    def move_to(self, device: torch.device) -> None:
        if device != self.build.device:
            self.build.move_to(device)
            self.model.tensors, self.state.is_current = self.build.state, False
            self.state = State(self.build.state)

    def capture(self, call: Call | None) -> Capture:
        build = self.build
        if call is None:
            number, signature = len(build.signatures) - 1, build.signatures[-1]
        else:
            encoded = encoded_call(*self.accepted(call), build.device)
            signature = Signature.of(build.manifest.parameters, *encoded)
            number = self._serving(signature)
        capture = build.capture(number, signature)
        self._numbers[capture.graph] = number
        return capture

    def usual_call(self) -> Call:
        if self.build.manifest.plans[-1].inputs:
            raise FuserError(
                f"it takes {self.build.signatures[-1]}, and none were given",
                place=str(self.build.path),
                remedy="Pass example_inputs=(x, ...).",
            )
        return self.build.call(-1, ())

    def plan_number(self, graph: Graph) -> int:
        """Of the saved plan that a capture's graph was read from."""
        return self._numbers[graph]

    def frozen(self, capture: Capture, *, asked: bool) -> set[str]:
        """Freezing changes the kernels, and so the bits. It follows the model that was saved."""
        frozen = asked or self._plan(capture).frozen
        return self.build.unchanging.intersection(capture.weights) if frozen else set()

    def precision(self, capture: Capture, target: Target) -> Precision:
        saved = self._plan(capture).arithmetic
        fp8 = target.fp8 if saved.fp8 else None
        return Precision(saved.tf32_matmul, saved.tf32_conv, saved.fp16, fp8)

    def tuned_schedule(self, capture: Capture, backend: Backend) -> Schedule | None:
        tuning, here = self._plan(capture).tuning, hardware_of(backend)
        tuned = replace(capture, graph=aligned_as_tuned(tuning, capture.graph))
        self._numbers[tuned.graph] = self.plan_number(capture.graph)
        plan = functools.partial(self._options.schedule, self, tuned, backend.target)
        if tuning.hardware != here:
            why = f"it was tuned for {tuning.hardware!r}, and this is {here!r}"
        elif (schedule := as_tuned(tuning, plan)) is None:
            why = "this release of fuser, or these options, give it other kernels"
        elif not self._options.libraries and any(s.config.library for s in schedule.generated):
            why = "it calls libraries"
        elif schedule.provisional and self._options.tune != "off":
            why = 'its tuning stopped early. With tune="off" it runs as it was saved'
        else:
            return schedule
        if backend.target.is_gpu:
            logging.getLogger("fuser").warning("rebuilding %s: %s", self.build.path, why)
        return None

    def _plan(self, capture: Capture) -> schema.Plan:
        return self.build.manifest.plans[self.plan_number(capture.graph)]

    def _serving(self, call: Signature) -> int:
        """Of several, the one that was saved in the circumstances most like the present ones."""
        plans, signatures = self.build.manifest.plans, self.build.signatures
        autocast, switches = encoded_autocast(ambient_autocast()), tf32_switches()

        def likeness(number: int) -> tuple[int, ...]:
            plan, arithmetic = plans[number], plans[number].arithmetic
            return (
                signatures[number].classes == call.classes,
                plan.autocast == autocast,
                plan.tuning.hardware.startswith("CPU") == (self.build.device.type == "cpu"),
                Precision(arithmetic.tf32_matmul, arithmetic.tf32_conv) == switches,
                signatures[number].tensors == call.tensors,
                number,
            )

        serving = [number for number, saved in enumerate(signatures) if saved.serves(call)]
        if not serving:
            raise self.build.refusal(str(call))
        return max(serving, key=likeness)
