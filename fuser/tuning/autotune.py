"""The tuner's entry point: from an untuned schedule to the schedule to run."""

from collections.abc import Callable

import torch

from fuser.fusion.choices import Choices
from fuser.runtime.backend import Backend
from fuser.runtime.kernel_cache import KernelCache
from fuser.runtime.schedule import Schedule
from fuser.tuning import clock
from fuser.tuning.replays import Replay, ReplayTuner
from fuser.tuning.tuner import Tuner


def autotune(
    schedule: Schedule,
    backend: Backend,
    effort: str,
    *,
    libraries: bool,
    plan: Callable[[Choices], Schedule],
    bind: Callable[[Schedule], Replay],
    donor: KernelCache | None = None,
) -> Schedule:
    """Verifies and times a schedule's candidates on a GPU. Call it inside `backend.building()`.

    `plan` makes the untuned schedule for other fusion choices. `bind` gives a schedule memory, in
    place of the last one that it was given, and returns a function that runs it on the call's
    arguments. It may never be called, so the caller binds the result itself.

    With a `donor`, the schedule is for a new size and already has that kernel cache's configs:
    it is verified, and only its overlap is timed.
    """
    card = torch.cuda.get_device_name(backend.device)
    tuner = Tuner(backend, card, "off" if donor else effort, clock.gpu_clock, libraries=libraries)
    if donor and effort != "off":
        schedule = donor.verified(schedule, tuner.passes)
    schedule = tuner.tuned(schedule)
    replays = ReplayTuner(plan, tuner.tuned, bind, clock.device_time_us, card)
    if donor:
        return replays.overlapped_if_proved(schedule) if donor.tuned.overlapped else schedule
    return schedule if effort == "off" else replays.best(schedule)
