"""Writes the plans of a compiled model as a saved build."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from torch import Tensor

from fuser.errors import FuserError
from fuser.frontends.fallbacks import autocasting
from fuser.frontends.saved import schema
from fuser.frontends.saved.build import Build
from fuser.frontends.saved.calls import encoded_call
from fuser.frontends.saved.container import as_block
from fuser.frontends.saved.tensors import TensorTable
from fuser.frontends.saved.values import encoded_autocast
from fuser.frontends.saved.writer import Writer
from fuser.guards.structure import Flattened, unflatten
from fuser.ir.fingerprint import fingerprint
from fuser.ir.graph import Graph
from fuser.serialise.loaded import Loaded
from fuser.serialise.tuning import tuning_of
from fuser.specialise.cache import PlanCache
from fuser.specialise.source import Source
from fuser.specialise.specialisation import Specialisation

# Each with the weights that it reads.
Plans = Sequence[tuple[Specialisation, dict[str, Tensor]]]


def save_plans(path: Path, source: Source, cache: PlanCache) -> None:
    plans = _with_distinct_arguments(cache)
    if isinstance(source, Loaded):
        # Those that it has not run stay as they were.
        saved = list(source.build.manifest.plans)
        for made, _ in plans:
            number = source.plan_number(made.capture.graph)
            saved[number] = saved[number].model_copy(update=_settings(made))
        source.build.write(path, saved)
        return
    if not plans:
        raise FuserError(
            "there is no plan for the model as it now is, so there is nothing to save",
            place=str(path),
            remedy="First call it with each shape that it will be given, or pass example_inputs.",
        )
    build = _build(path, source, plans)
    # No file is written that would be refused.
    for number, signature in enumerate(build.signatures):
        build.capture(number, signature)
    build.write(path, build.manifest.plans)


def _with_distinct_arguments(cache: PlanCache) -> Plans:
    """A build takes each argument as a tensor of its own, though a call passed one twice."""
    for made, _ in cache.present_plans():
        if not _has_repeats(made):
            continue
        flat, device = Flattened(made.call), made.backend.device
        apart = [t.new_empty_strided(t.shape, t.stride(), device=device).zero_() for t in flat]
        with autocasting(made.autocast):
            graph = cache.prepare(unflatten(flat.spec, apart)).specialisation.capture.graph
        firsts = {id(t): node for t, node in reversed([*zip(flat, graph.inputs, strict=True)])}
        same = {node: firsts[id(t)] for t, node in zip(flat, graph.inputs, strict=True)}
        merged: Graph = graph.rewritten(same.__getitem__, same)  # type: ignore[arg-type]
        if fingerprint(merged) != fingerprint(made.capture.graph):
            raise FuserError(
                "the model takes another path when one tensor is passed twice",
                remedy="Compile it anew, and pass a clone for the second.",
            )
    return [plan for plan in cache.present_plans() if not _has_repeats(plan[0])]


def _has_repeats(made: Specialisation) -> bool:
    tensors = Flattened(made.call)
    return len(set(map(id, tensors))) < len(tensors)


def _build(path: Path, source: Source, plans: Plans) -> Build:
    tensors, ops = TensorTable(), dict[str, int]()
    blocks, saved, state = list[Tensor](), list[schema.Plan](), set[str]()
    for made, weights in plans:
        device = made.backend.device
        capture = replace(made.capture, weights=weights)
        args, kwargs, inputs = encoded_call(*made.call, device)
        computation = Writer(capture, device, tensors, ops).computation()
        state |= {key for key in computation.writes if isinstance(key, str)}
        plan = schema.Plan(
            args=args,
            kwargs=kwargs,
            inputs=inputs,
            autocast=encoded_autocast(made.autocast),
            computation=len(blocks),
            **_settings(made),
        )
        saved.append(plan)
        blocks.append(as_block(computation))
    program = source.program
    manifest = schema.Manifest(
        releases={n: each.version for n in ("fuser", "torch") for each in distributions(name=n)},
        parameters=source.parameters(),
        result_names=program.result_names if program else (),
        takes_arrays=program is not None,
        random_weights=program is not None and program.random_weights,
        ops=tuple(ops),
        tensors=tensors.stored(blocks),
        state=tuple(sorted(state)),
        plans=tuple(saved),
    )
    return Build(path, manifest, blocks)


def _settings(made: Specialisation) -> dict[str, Any]:
    schedule = made.plan.schedule
    precision = schedule.precision
    arithmetic = schema.Arithmetic(
        tf32_matmul=precision.tf32_matmul,
        tf32_conv=precision.tf32_conv,
        fp16=precision.fp16,
        fp8=precision.fp8 is not None,
    )
    tuning = tuning_of(schedule, made.backend)
    return {"arithmetic": arithmetic, "frozen": bool(made.frozen), "tuning": tuning}
