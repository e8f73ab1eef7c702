"""What the tuner found for a schedule, as a saved build keeps it."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import asdict, astuple, replace
from functools import partial
from typing import Any, TypeVar

import torch
import triton
from pydantic import TypeAdapter

from fuser.codegen.configs import is_like_any, offered_configs
from fuser.frontends.fallbacks import leaves
from fuser.frontends.saved.container import require
from fuser.frontends.saved.schema import Tuning
from fuser.fusion.choices import Choices
from fuser.fusion.large_tiles import specialised_configs
from fuser.fusion.siblings import Bundle
from fuser.ir.graph import Graph
from fuser.runtime.backend import Backend
from fuser.runtime.libraries.offers import library_configs
from fuser.runtime.schedule import Schedule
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
        choices=asdict(schedule.choices) | {"provisional": schedule.provisional},
        configs=tuple(asdict(step.config) for step in schedule.distinct.values()),
        overlapped=schedule.overlapped,
        unaligned=tuple(weight.name for weight in schedule.graph.weights if not weight.aligned),
    )


def aligned_as_tuned(tuning: Tuning, graph: Graph) -> Graph:
    """Loading aligns the weights, but the same bits need the same kernels."""
    unaligned = set(tuning.unaligned)
    weights = {weight for weight in graph.weights if weight.name in unaligned}
    return graph.rewritten(partial(replace, aligned=False), weights) if weights else graph


def as_tuned(tuning: Tuning, plan: Callable[..., Schedule]) -> Schedule | None:
    """The schedule that was saved, if `plan` and the templates still give its very kernels."""
    remaining = iter(tuning.configs)

    def choose(bundle: Bundle, target: Target) -> Config:
        config = _parsed(_CONFIG, next(remaining, {}))
        _require_well_formed(config)
        require(_suits(config, bundle, target), "the config is not for this kernel")
        return config

    try:
        schedule = plan(_parsed(_CHOICES, tuning.choices), choose)
    except Exception:  # if the fault is not the configs', planning afresh will tell of it
        return None
    same = _fingerprint(schedule) == tuning.kernels
    provisional = bool(tuning.choices.get("provisional"))
    return (
        replace(schedule, overlapped=tuning.overlapped, provisional=provisional) if same else None
    )


def hardware_of(backend: Backend) -> str:
    card = torch.cuda.get_device_name(backend.device) if backend.target.is_gpu else "CPU"
    return f"{card} ({backend.target.name}), Triton {triton.__version__}"


def _fingerprint(schedule: Schedule) -> str:
    launches = [
        (step.config.template, [(kernel.key, kernel.programs) for kernel in step.kernels])
        for step in schedule.generated
    ]
    return hashlib.sha256(json.dumps(launches).encode()).hexdigest()


def _parsed(kind: TypeAdapter[T], fields: dict[str, Any]) -> T:
    return kind.validate_json(json.dumps(fields), strict=True)


def _require_well_formed(config: Config) -> None:
    """Its fields reach the templates."""
    for field in astuple(config):
        require(not isinstance(field, int) or field <= _LARGEST_KNOB, "a knob is too large")
        for leaf in leaves(field):
            require(_IDENTIFIER.fullmatch(leaf) if isinstance(leaf, str) else leaf >= 0, "bad knob")
    counts = (
        config.block_m,
        config.block_n,
        config.warps,
        config.stages,
        config.split,
        config.rounds,
    )
    require(config.library or min(counts) > 0, "a count is zero")


def _suits(config: Config, bundle: Bundle, target: Target) -> bool:
    offers = (offered_configs, library_configs, specialised_configs)
    return is_like_any(config, (each for offer in offers for each in offer(bundle, target)), bundle)
