"""The ways of running a workload: fuser, and its peers at their best settings."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fuser
from fuser.frontends.checks import PRECISION_FLOORS
from perf.serving import save_build
from perf.workloads import Case, Workload

_CALLS_BEFORE_CAPTURE = 3


@dataclass(frozen=True)
class Entry:
    """A workload that is ready to be called."""

    call: Callable[[], Tensor]
    plan: "fuser.Plan | None" = None
    # Writes a saved build into a folder.
    save: Callable[[Path], None] | None = None


@dataclass(frozen=True)
class Contender:
    """A way of running a workload: a mode of fuser's, or a peer."""

    # It may change the process's settings, and the module.
    enter: Callable[[Workload, Case], Entry]
    is_peer: bool
    # Whether it keeps a cache on disk, and so has a warm start as well as a cold one.
    compiles: bool
    # Whether it is reported beside fuser's two main modes, and is not one of them.
    is_variant: bool = False
    # On any other workload it would only repeat another contender, or have no goal.
    suits: Callable[[Workload], bool] = lambda _: True
    # The error that its arithmetic is allowed, where that is more than any peer's.
    floor: float = 0
    # How a server whose sizes vary would compile a module, if this contender is timed on those.
    for_any_size: Callable[[nn.Module], Callable[..., Tensor]] | None = None


def _fuser(workload: Workload, case: Case, **options: Any) -> Entry:
    module, inputs = case
    compiled = fuser.compile(module, inputs, **options)
    return Entry(partial(compiled, *inputs), compiled.plan, partial(save_build, compiled, inputs))


def _fuser_for_any_size(module: nn.Module) -> Callable[..., Tensor]:
    """Naming `fuser.compile` any sooner would import it before a start is timed."""
    return fuser.compile(module)


def _fuser_channels_last(workload: Workload, case: Case) -> Entry:
    return _fuser(workload, _made_channels_last(case))


def _eager(workload: Workload, case: Case) -> Entry:
    module, inputs = _at_its_best(case)
    return Entry(partial(module, *inputs))


def _eager_graph(workload: Workload, case: Case) -> Entry:
    """A bare replay: unlike the others, it copies neither arguments nor results."""
    call, stream = _eager(workload, case).call, torch.cuda.Stream()
    # Libraries make their handles and workspaces at first use, which a capture forbids.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_CALLS_BEFORE_CAPTURE):
            call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = call()
    # A graph holds only the addresses of the weights and inputs: `call` keeps them alive.
    return Entry(partial(_replayed, graph, result, call))


def _replayed(graph: torch.cuda.CUDAGraph, result: Tensor, captured: object) -> Tensor:
    graph.replay()
    return result


def _torch_compile(workload: Workload, case: Case, *, autotune: bool) -> Entry:
    from torch._inductor import config

    config.freezing = True
    module, inputs = _at_its_best(case)
    # For the large ones, max-autotune does not finish compiling in eight minutes.
    mode = "max-autotune" if autotune and not workload.large else "reduce-overhead"
    return Entry(partial(torch.compile(module, mode=mode, dynamic=False), *inputs))


def _torch_compile_for_any_size(module: nn.Module) -> Callable[..., Tensor]:
    """It makes a size symbolic once it has seen it vary."""
    from torch._inductor import config

    config.freezing = True
    return torch.compile(module, mode="reduce-overhead")


def _at_its_best(case: Case) -> Case:
    torch.backends.cudnn.benchmark = True
    return _made_channels_last(case)


def _made_channels_last(case: Case) -> Case:
    module, inputs = case
    for parameter in module.parameters():
        parameter.data = _channels_last(parameter.data)
    return module, tuple(map(_channels_last, inputs))


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


_variant = partial(Contender, is_peer=False, compiles=True, is_variant=True)

CONTENDERS = {
    "fuser": Contender(
        partial(_fuser, freeze=False),
        is_peer=False,
        compiles=True,
        for_any_size=_fuser_for_any_size,
    ),
    "fuser_frozen": Contender(partial(_fuser, freeze=True), is_peer=False, compiles=True),
    "fuser_channels_last": _variant(_fuser_channels_last, suits=lambda each: each.convolves),
    "fuser_generated": _variant(partial(_fuser, freeze=True, libraries=False)),
    "fuser_fp8": _variant(
        partial(_fuser, freeze=True, precision="fp8"),
        suits=lambda each: each.target_fp8_ms is not None,
        floor=PRECISION_FLOORS["fp8"],
    ),
    "eager": Contender(_eager, is_peer=True, compiles=False),
    "eager_graph": Contender(_eager_graph, is_peer=True, compiles=False),
    "torch_compile": Contender(partial(_torch_compile, autotune=True), is_peer=True, compiles=True),
    "reduce_overhead": Contender(
        partial(_torch_compile, autotune=False),
        is_peer=True,
        compiles=True,
        suits=lambda each: not each.large,
        for_any_size=_torch_compile_for_any_size,
    ),
}
# The peer that fuser is to beat.
RIVAL = "torch_compile"


def in_reduce_overhead_mode(workload: Workload) -> str:
    """The peer whose cold start and peak memory fuser's are held to."""
    return "reduce_overhead" if CONTENDERS["reduce_overhead"].suits(workload) else RIVAL
