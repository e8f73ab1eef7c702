"""What the tuner found for a schedule, as a saved build keeps it."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import asdict, astuple, replace
from typing import Any, TypeVar

import torch
import triton
from pydantic import TypeAdapter

from fuser.frontends.fallbacks import leaves
from fuser.frontends.saved.container import require
from fuser.frontends.saved.schema import Tuning
from fuser.fusion.candidates import ranked_configs
from fuser.fusion.choices import Choices
from fuser.fusion.large_tiles import specialised_configs
from fuser.runtime.backend import Backend
from fuser.runtime.libraries.offers import library_configs
from fuser.runtime.schedule import Generated, Schedule
from fuser.targets import Target
from fuser.targets.config import Config

T = TypeVar("T")
_CHOICES, _CONFIG = TypeAdapter(Choices), TypeAdapter(Config)
_IDENTIFIER = re.compile(r"[a-z_]\w*", re.ASCII)
_LARGEST_KNOB = 1 << 24


def tuning_of(schedule: Schedule, backend: Backend) -> Tuning:
    return Tuning(
        hardware=hardware_of(backend),
        kernels=_fingerprint(schedule),
        choices=asdict(schedule.choices),
        configs=tuple(asdict(step.config) for step in _distinct_steps(schedule)),
        overlapped=schedule.overlapped,
    )


def as_tuned(tuning: Tuning, plan: Callable[[Choices], Schedule]) -> Schedule | None:
    """The schedule that was saved, if `plan` and the templates still give its very kernels."""
    try:
        choices = _parsed(_CHOICES, tuning.choices)
        configs = [_parsed(_CONFIG, fields) for fields in tuning.configs]
    except ValueError:
        return None
    schedule = plan(choices)
    try:
        pairs = list(zip(_distinct_steps(schedule), configs, strict=True))
        for step, config in pairs:
            _require_offered(config, step, schedule.target)
        schedule = schedule.configured({step.signature: config for step, config in pairs})
    except Exception:  # whatever stops a config from rendering, the graph is still sound
        return None
    same = _fingerprint(schedule) == tuning.kernels
    return replace(schedule, overlapped=tuning.overlapped) if same else None


def hardware_of(backend: Backend) -> str:
    card = torch.cuda.get_device_name(backend.device) if backend.target.is_gpu else "CPU"
    return f"{card} ({backend.target.name}), Triton {triton.__version__}"


def _distinct_steps(schedule: Schedule) -> list[Generated]:
    return list({step.signature: step for step in schedule.generated}.values())


def _fingerprint(schedule: Schedule) -> str:
    launches = [
        (step.config.template, [(kernel.key, kernel.programs) for kernel in step.kernels])
        for step in schedule.generated
    ]
    return hashlib.sha256(json.dumps(launches).encode()).hexdigest()


def _parsed(kind: TypeAdapter[T], fields: dict[str, Any]) -> T:
    return kind.validate_json(json.dumps(fields), strict=True)


def _require_offered(config: Config, step: Generated, target: Target) -> None:
    """Its fields reach the templates, and a template trusts that it suits its bundle."""
    for field in astuple(config):
        require(not isinstance(field, int) or field <= _LARGEST_KNOB, "a knob is too large")
        for leaf in leaves(field):
            require(_IDENTIFIER.fullmatch(leaf) if isinstance(leaf, str) else leaf >= 0, "bad knob")
    counts = config.rows, config.columns, config.warps, config.stages, config.split, config.rounds
    require(config.library or min(counts) > 0, "a count is zero")
    if _form(config) != _form(step.config):
        offers = (ranked_configs, library_configs, specialised_configs)
        forms = (_form(offered) for offer in offers for offered in offer(step.bundle, target))
        require(_form(config) in forms, "the template is not one of this kernel's")


def _form(config: Config) -> tuple[str, bool]:
    return config.template, config.library
