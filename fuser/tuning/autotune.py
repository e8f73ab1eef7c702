"""The tuner's entry point: from an untuned schedule to the schedule to run."""

import functools
import logging
from collections.abc import Callable, Hashable

import torch

from fuser.fusion.choices import Choices
from fuser.runtime.backend import Backend
from fuser.runtime.kernel_cache import KernelCache
from fuser.runtime.schedule import Generated, Schedule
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
    tuner = Tuner(backend, card, effort, clock.gpu_clock, libraries=libraries)
    replays = ReplayTuner(functools.cache(plan), tuner.tuned, bind, clock.device_time_us, card)
    if effort == "off":
        return tuner.tuned(schedule)
    if donor:
        backend.prepare(schedule.kernels)
        schedule = _verified(schedule, donor, tuner)
        return replays.overlapped_if_faster(schedule) if donor.tuned.overlapped else schedule
    schedule = replays.best(tuner.tuned(schedule, replays.alternatives(schedule)))
    if schedule.provisional:
        causes = dict.fromkeys(tuner.unfinished.values()) or ["memory ran out"]
        logging.getLogger("fuser").warning(
            "tuning stopped early, as %s. Left to time: %d kernels, and the fusion choices. "
            "Every kernel in the plan is verified, and the next compile goes on from here.",
            " and ".join(causes),
            len(tuner.unfinished),
        )
    return schedule


def _verified(schedule: Schedule, donor: KernelCache, tuner: Tuner) -> Schedule:
    """Each binary is verified at its first use, and so is whatever replaces a wrong one."""
    right: dict[Hashable, Generated] = {}

    def passes(step: Generated) -> bool:
        right[step.signature] = tuner.verified(step)
        return right[step.signature] is step

    return donor.verified(schedule, passes).with_steps(right)
