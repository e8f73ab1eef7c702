"""Makes a missing plan: afresh, or from the traces and kernels of other sizes."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch

from fuser.guards.signature import Call, call_signature
from fuser.guards.state import State
from fuser.report.plan import Plan
from fuser.runtime.schedule import Schedule
from fuser.specialise.devices import Devices, device_for
from fuser.specialise.entry import Entry
from fuser.specialise.options import Options
from fuser.specialise.sizes import SizeFamily, without_sizes
from fuser.specialise.source import Source
from fuser.specialise.specialisation import Specialisation
from fuser.specialise.table import Key, PlanTable
from fuser.tuning.autotune import autotune


def specialise(
    call: Call,
    source: Source,
    options: Options,
    table: PlanTable,
    devices: Devices,
    device: torch.device | None,
    signature_of: Callable[[Call], Hashable],
    bind: Callable[[Specialisation, State], Entry],
) -> tuple[Key, Entry]:
    """Captures, plans, tunes and binds. The plan is entered in `table`."""
    tensors, sizeless = call_signature(*call)[0], without_sizes(call)
    if device:
        source.move_to(device := device_for(tensors, State({}), device))
    kind = signature_of(sizeless)
    family = next(
        filter(None, (table.family((kind, s.description)) for s in source.states())), None
    )
    family = family if family and family.differs_in_size(call) else None
    capture, state = family.capture(source, call) if family else source.captured(call)
    # The trace may have read modes that were no part of a signature before.
    key, kind = (signature_of(call), state.description), signature_of(sizeless)
    backend = devices.idle(device or device_for(tensors, state, None))
    plan = functools.partial(options.schedule, source, capture, backend.target)
    with for_any_mode(), backend.building():
        saved = source.tuned_schedule(capture, backend)
        schedule = saved or plan()
        # Another state, as with another LoRA, may have run the same kernels at many sizes.
        related = family or table.family_with_kernels(kind, schedule)
        donor = related if related and not related.is_tuned_for(call) else None
        if donor:
            schedule = donor.in_known_kernels(schedule, source, options, call)
        frozen = options.frozen(source, capture)
        made, entry = Specialisation(call, capture, schedule, backend, state, frozen), None

        def bound_to(schedule: Schedule) -> Entry:
            nonlocal entry
            if entry is None:
                made.plan = Plan(schedule)
                entry = bind(made, state)
            entry.switch_to(schedule)
            return entry

        if not backend.target.is_gpu:
            _say_once_that_the_cpu_is_for_checking()
        elif not saved:
            schedule = autotune(
                schedule,
                backend,
                options.tune,
                libraries=options.libraries,
                plan=plan,
                bind=lambda schedule: functools.partial(bound_to(schedule).run, tensors),
                donor=donor.kernel_cache if donor else None,
            )
        entry = bound_to(schedule)
    table.add(key, made, is_resized=family is not None)
    if not family and options.dynamic and source.is_resizable:
        table.add_family((kind, state.description), key, SizeFamily(made, related))
    return key, entry


@contextmanager
def for_any_mode() -> Iterator[None]:
    """What is made inside outlives the caller's inference mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@functools.cache
def _say_once_that_the_cpu_is_for_checking() -> None:
    print(
        "fuser: on the CPU, kernels run in Triton's interpreter, which is for checking, not speed.",
        file=sys.stderr,
    )
