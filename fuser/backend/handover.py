"""The hand-over: a call of `fuser.compile` that is not one plan runs through Dynamo."""

import contextlib
import functools
import logging
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Any

from torch import fx, nn

from fuser.api.options import Options
from fuser.backend.inputs import Inputs
from fuser.backend.program import program_of
from fuser.backend.survey import Survey
from fuser.compat import dynamo
from fuser.errors import FuserError
from fuser.frontends.aten.structure import dismantle

_log = logging.getLogger("fuser")
# Models of one class share Dynamo's graphs, and each graph asks here whose call it is serving.
_active: ContextVar["HandOver"] = ContextVar("hand_over")


class HandOver:
    """A model that runs through Dynamo and the backend, with the promises of `fuser.compile`."""

    def __init__(self, model: Any, options: Options) -> None:
        self._model, self._options = model, options
        self._entry = _entry(getattr(model, "__qualname__", type(model).__qualname__))
        self._compiles: Counter[CodeType] = Counter()
        self._programs: dict[fx.GraphModule, Callable[..., Any]] = {}

    def __call__(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        token, first_node = _active.set(self), dynamo.next_autograd_node()
        try:
            result = self._entry(self._model, args, kwargs)
        except FuserError:
            raise
        except Exception as error:
            raise _with_place(error, self._model) from error
        finally:
            _active.reset(token)
        if dynamo.next_autograd_node() != first_node:
            _refuse_backward((result, args, kwargs), first_node)
        return result

    def refresh(self) -> None:
        """Renews the snapshot that `freeze=True` took."""
        if self._options.freeze:
            self._programs.clear()


@functools.cache
def _entry(name: str) -> Callable[..., Any]:
    """Dynamo keeps its graphs, and the sizes that it has seen to vary, by code and its name."""

    def call(model: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        return model(*args, **kwargs)

    function = FunctionType(call.__code__.replace(co_name=name), globals())
    return dynamo.compile_strictly(function, _backend, _admits, _note_failure)


def _backend(module: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
    inputs = Inputs.of(module)

    def run(*arguments: Any) -> Any:
        programs, options = _active.get()._programs, _active.get()._options
        if module not in programs:
            programs[module] = program_of(Survey(module, inputs, arguments), options)
        return programs[module](*arguments)

    return run


def _admits(code: CodeType, limit: int) -> bool:
    """Applies Dynamo's recompile limit to each compiled model on its own."""
    compiles = _active.get()._compiles
    compiles[code] += 1
    if compiles[code] == limit + 1:
        _log.warning(
            "%s has reached torch._dynamo.config.recompile_limit (%d), so calls that would compile "
            "it again run it in eager. TORCH_LOGS=recompiles shows what keeps changing.",
            code.co_name,
            limit,
        )
    return compiles[code] <= limit


def _note_failure(code: CodeType, error: Exception) -> None:
    summary = str(error).strip().partition("\n")[0]
    _log.warning("%s runs in eager, as Dynamo could not trace it: %s", code.co_name, summary)


def _refuse_backward(values: Any, first_node: int) -> None:
    """Hooks the tensors whose history this call made. Others may be the caller's own."""
    with contextlib.suppress(FuserError):  # an object that refers to itself: gradients stay right
        for tensor in dismantle(values)[0]:
            if (node := tensor.grad_fn) and dynamo.number_of(node) >= first_node:
                node.register_prehook(_raise_unless_in_a_model)


def _raise_unless_in_a_model(_: object) -> None:
    if _active.get(None) is None:
        raise FuserError(
            "fuser is for inference, and its results have no gradients",
            remedy="Train with the module itself, or detach the result.",
        )


def _with_place(error: Exception, model: Any) -> FuserError:
    owner = getattr(model, "__self__", model)
    paths = {id(m): p for p, m in owner.named_modules()} if isinstance(owner, nn.Module) else {}
    path = line = ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        path = paths.get(id(frame.f_locals.get("self")), path)
        if not frame.f_globals.get("__name__", "torch.").startswith(("torch.", "fuser.")):
            line = f"{frame.f_code.co_filename}:{number}"
    summary = str(error).strip().partition("\n")[0]
    return FuserError(
        f"{type(error).__name__}: {summary}",
        place=f"{path} ({line})" if path and line else path or line or type(owner).__name__,
        remedy="Check that PyTorch runs the model on these arguments.",
    )
