"""What users call."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fuser.api.compiled import Compiled
from fuser.api.failures import telling_failures
from fuser.api.options import Options
from fuser.api.sources import Source, source_of
from fuser.frontends.saved import is_saved_build
from fuser.report.findings import Report
from fuser.report.plan import Plan
from fuser.targets import target_named

__all__ = ["Compiled", "check", "compile", "explain", "load"]


@telling_failures()
def compile(
    model: Any,
    example_inputs: tuple | dict[str, Any] | None = None,
    *,
    tune: str = "quick",
    freeze: bool = False,
    precision: str | None = None,
    libraries: bool = True,
    dynamic: bool = True,
) -> Compiled:
    """Compiles a module, a function, an `ExportedProgram`, a `Program`, or a file by its path.

    That happens now if `example_inputs` (arguments, or a dict of keyword arguments) are given, and
    otherwise at the first call. `tune` is "off", "quick" or "full". `freeze` takes a snapshot of
    the weights, which `refresh()` renews. `precision` is "tf32" or "fp16" for fp32 products in
    those types, or "fp8" for large matmuls in e4m3 as well, which needs frozen weights.
    `libraries=False` keeps the tuner from choosing cuBLAS, cuDNN or SDPA over a generated kernel.
    `dynamic=False` compiles and tunes for each new size, where the default reuses what it has.
    """
    options = Options(tune, freeze, precision, libraries, dynamic)
    compiled = Compiled(_source_of(model, options), options)
    if example_inputs is not None:
        compiled.prepare(_as_call(example_inputs))
    return compiled


@telling_failures()
def load(path: str | os.PathLike, *, tune: str = "quick", libraries: bool = True) -> Compiled:
    """Opens a build that `save` or `fuser build` wrote. It needs none of the model's code.

    `tune` and `libraries` are as for `compile`, if it has to be rebuilt for another GPU or Triton.
    """
    options = Options(tune, freeze=False, precision=None, libraries=libraries)
    return Compiled(_loaded(Path(path), options), options)


@telling_failures()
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
    capture = source.capture(None if example_inputs is None else _as_call(example_inputs))
    return Plan(options.schedule(source, capture, machine))


@telling_failures()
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
    return model.checked(call, None if reproducer is None else Path(reproducer))


def _source_of(model: Any, options: Options) -> Source:
    if isinstance(model, str | os.PathLike) and is_saved_build(Path(model)):
        return _loaded(Path(model), options)
    return source_of(model)


def _loaded(path: Path, options: Options) -> Source:
    from fuser.api.loaded import Loaded  # only a saved build needs its schema
    from fuser.frontends.saved.build import Build

    with torch.inference_mode(False):  # its state outlives the caller's mode
        return Loaded(Build.read(path), options)


def _as_call(inputs: Any) -> tuple[tuple, dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
