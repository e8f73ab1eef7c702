"""`torch.compile(model, backend="fuser")`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fuser.backend.partitioner import compile_graph
from fuser.backend.runner import Session, runners
from fuser.report.plan import Plan
from fuser.specialise.options import Options

__all__ = ["backend", "plans"]


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What Dynamo calls for each graph. `options` are those of `fuser.compile`.

    Plans wait for the first call, which has real sizes, and whose errors Dynamo does not wrap.
    """
    session = functools.cache(lambda: Session(Options.of(mode, options or {})))
    return compile_graph(module, example_inputs, session)


def plans() -> list[Plan]:
    """The latest plan of each partition that fuser has compiled, oldest partition first."""
    return [runner.plan for runner in list(runners.values()) if runner.plan]
