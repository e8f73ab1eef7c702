"""Makes a plan that is missing: afresh, or from those for other sizes."""

import functools
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from fuser.api.bound import Bound
from fuser.api.catalogue import Catalogue
from fuser.api.options import Options
from fuser.api.resizer import Resizer, without_sizes
from fuser.api.signature import call_signature
from fuser.api.sources import Call, Source
from fuser.api.specialisation import Specialisation
from fuser.api.states import States
from fuser.api.watch import Watch
from fuser.frontends.capture import Capture
from fuser.fusion.choices import Choices
from fuser.report.plan import Plan
from fuser.runtime.backend import Backend
from fuser.runtime.schedule import Schedule
from fuser.tuning.autotune import autotune

Binder = Callable[[Specialisation, Watch], Bound]


@dataclass(frozen=True)
class Planner:
    source: Source
    options: Options
    states: States
    catalogue: Catalogue

    def planned(
        self, call: Call, signature: Hashable, backend: Backend, bind: Binder
    ) -> tuple[Watch, Bound]:
        """It comes with the state that it is for, and is entered in the catalogue."""
        source, options = self.source, self.options
        source.move_to(backend.device)
        kind = without_sizes(call), backend.device
        watch, capture = self._captured(call, kind)
        key, resizer = (signature, watch.description), self._resizer(call, kind, watch)
        plan = functools.partial(options.schedule, source, capture, backend.target)
        with backend.building():
            saved = source.tuned_schedule(capture, backend)
            schedule = saved or plan()
            # Another state, as with another LoRA, may have run the same kernels at many sizes.
            kin = resizer or self.catalogue.kin(kind, schedule)
            lender = kin if kin and not kin.is_tuned_for(call) else None
            if lender:
                schedule = lender.in_known_kernels(schedule, source, options, call, watch)
            frozen = options.frozen(source, capture)
            made = Specialisation(call, capture, schedule, backend, watch, frozen)
            if not backend.target.is_gpu:
                _say_once_that_the_cpu_is_for_checking()
            if saved or not backend.target.is_gpu:
                bound = bind(made, watch)
            else:
                bound = self._tuned(call, made, plan, lambda: bind(made, watch), lender)
        if resizer:
            self.catalogue.add_resized(key, made)
        else:
            self.catalogue.add_compiled(key, made)
            if options.dynamic and source.is_resizable:
                self.catalogue.add_resizer((kind, watch.description), key, Resizer(made, kin))
        return watch, bound

    def _resizer(self, call: Call, kind: Hashable, watch: Watch) -> Resizer | None:
        resizer = self.catalogue.resizer((kind, watch.description))
        return resizer if resizer and resizer.resizes(call) else None

    def _captured(self, call: Call, kind: Hashable) -> tuple[Watch, Capture]:
        def capture_in(watch: Watch) -> Capture:
            if resizer := self._resizer(call, kind, watch):
                return resizer.capture(self.source, call, watch)
            return self.source.capture(call)

        def discard(watch: Watch) -> None:
            if resizer := self._resizer(call, kind, watch):
                resizer.forget_traces()

        return self.states.captured(capture_in, discard)

    def _tuned(
        self,
        call: Call,
        made: Specialisation,
        plan: Callable[[Choices], Schedule],
        bind: Callable[[], Bound],
        lender: Resizer | None,
    ) -> Bound:
        tensors, bound = call_signature(*call)[0], None

        def bound_to(schedule: Schedule) -> Bound:
            nonlocal bound
            if bound is None:
                made.plan = Plan(schedule)
                bound = bind()
            bound.switch_to(schedule)
            return bound

        tuned = autotune(
            made.plan.schedule,
            made.backend,
            self.options.tune,
            libraries=self.options.libraries,
            plan=plan,
            bind=lambda schedule: functools.partial(bound_to(schedule).run, tensors),
            donor=lender.kernel_cache if lender else None,
        )
        return bound_to(tuned)


@functools.cache
def _say_once_that_the_cpu_is_for_checking() -> None:
    print(
        "fuser: on the CPU, kernels run in Triton's interpreter, which is for checking, not speed.",
        file=sys.stderr,
    )
