"""What users call."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fuser.api.compiled import Compiled, checked, prepare
from fuser.api.proxy import CompiledModule, compiled
from fuser.frontends.saved import is_saved_build
from fuser.report.findings import Report
from fuser.report.plan import Plan
from fuser.specialise.failures import needing_one_plan, wrapping_errors
from fuser.specialise.options import Options
from fuser.specialise.source import Source, source_of
from fuser.targets import target_named

__all__ = ["Compiled", "check", "compile", "explain", "load"]


@wrapping_errors()
def compile(
    model: Any,
    example_inputs: tuple | dict[str, Any] | None = None,
    *,
    tune: str | None = None,
    freeze: bool = False,
    precision: str | None = None,
    libraries: bool = True,
    dynamic: bool | None = True,
    fullgraph: bool = False,
    mode: str | None = None,
    **unknown: Any,
) -> Compiled:
    """Compiles a module, a function, an `ExportedProgram`, a `Program`, or a file by its path.

    That happens now if `example_inputs` (arguments, or a dict of keyword arguments) are given, and
    otherwise at the first call. `tune` is "off", "quick" or "full". `freeze` takes a snapshot of
    the weights, which `refresh()` renews. `precision` is "tf32" or "fp16" for fp32 products in
    those types, or "fp8" for large matmuls in e4m3 as well, which needs frozen weights.
    `libraries=False` keeps the tuner from choosing cuBLAS, cuDNN or SDPA over a generated kernel.
    `dynamic=False` compiles and tunes for each new size, where the default reuses what it has.
    `fullgraph=True` raises an error for a call that is not one plan, in place of handing it over
    to `torch.compile`. `mode` is one of that function's, and stands for a value of `tune`.
    """
    given = {"freeze": freeze, "precision": precision, "libraries": libraries, **unknown}
    given |= {"dynamic": dynamic is not False, "fullgraph": fullgraph}
    options = Options.of(mode, given if tune is None else given | {"tune": tune})
    fast = compiled(_source_of(model, options), options)
    if example_inputs is not None:
        prepare(fast, _as_call(example_inputs))
    return fast


@wrapping_errors()
def load(path: str | os.PathLike, *, tune: str = "quick", libraries: bool = True) -> Compiled:
    """Opens a build that `save` or `fuser build` wrote. It needs none of the model's code.

    `tune` and `libraries` are as for `compile`, if it has to be rebuilt for another GPU or Triton.
    """
    options = Options(tune, freeze=False, precision=None, libraries=libraries)
    return compiled(_loaded(Path(path), options), options)


@wrapping_errors()
def explain(
    model: Any,
    example_inputs: tuple | dict[str, Any] | None = None,
    *,
    target: str = "sm90",
    freeze: bool = False,
    precision: str | None = None,
) -> Plan:
    """The untuned plan for `target`. It needs no GPU and no weights: the `meta` device will do."""
    options, machine = Options("off", freeze, precision), target_named(target)
    source = _source_of(model, options)
    with needing_one_plan("explain"):
        capture = source.capture(None if example_inputs is None else _as_call(example_inputs))
    return Plan(options.schedule(source, capture, machine))


@wrapping_errors()
def check(
    model: Any,
    example_inputs: tuple | dict[str, Any] | None = None,
    *,
    tune: str = "quick",
    freeze: bool = False,
    precision: str | None = None,
    reproducer: str | os.PathLike | None = None,
) -> Report:
    """Runs the plan that `compile` makes, group by group, against a float64 reference.

    `model` may be one that is already compiled, whose own options then hold. If a group departs,
    a script that repeats it is written in the folder `reproducer`, by default a temporary one.
    """
    if not isinstance(model, Compiled):
        model = compile(model, tune=tune, freeze=freeze, precision=precision)
    call = None if example_inputs is None else _as_call(example_inputs)
    return checked(model, call, None if reproducer is None else Path(reproducer))


def _source_of(model: Any, options: Options) -> Source:
    if isinstance(model, str | os.PathLike) and is_saved_build(Path(model)):
        return _loaded(Path(model), options)
    return source_of(model._wrapped() if isinstance(model, CompiledModule) else model)


def _loaded(path: Path, options: Options) -> Source:
    from fuser.frontends.saved.build import Build
    from fuser.serialise.loaded import Loaded  # only a saved build needs its schema

    with torch.inference_mode(False):  # its state outlives the caller's mode
        return Loaded(Build.read(path), options)


def _as_call(inputs: Any) -> tuple[tuple, dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
