"""`torch.compile(model, backend="fuser")`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch.autograd import forward_ad

from fuser.api.failures import telling_failures
from fuser.backend.inputs import Inputs
from fuser.backend.options import options_of
from fuser.backend.program import program_of
from fuser.backend.survey import Survey
from fuser.backend.weights import latest_plans
from fuser.report.plan import Plan

__all__ = ["backend", "plans"]


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What Dynamo calls for each graph. `options` are those of `fuser.compile`.

    The work waits for the first call, which has real sizes, and whose errors Dynamo does not wrap.
    """
    inputs, first_call = Inputs.of(module), threading.Lock()
    program: Callable[..., Any] | None = None

    def run(*arguments: Any) -> Any:
        nonlocal program
        if forward_ad._current_level >= 0:  # kernels would drop the tangents
            return module.forward(*arguments)
        if program is None:
            with first_call, telling_failures():
                chosen = options_of(mode, options or {})
                program = program or program_of(Survey(module, inputs, arguments), chosen)
        return program(*arguments)

    return run


def plans() -> list[Plan]:
    """The latest plan of each piece of a graph that fuser has compiled, oldest piece first."""
    return latest_plans()
