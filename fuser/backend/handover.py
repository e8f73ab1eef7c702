"""The hand-over: a call of `fuser.compile` that is not one plan runs through Dynamo."""

import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from fuser.backend.partitioner import compile_graph
from fuser.backend.runner import Session
from fuser.backend.source import PartitionTrace
from fuser.compat import dynamo
from fuser.errors import FuserError
from fuser.guards.places import place_of
from fuser.guards.structure import Flattened
from fuser.specialise.effects import refuse_backward
from fuser.specialise.options import Options
from fuser.specialise.snapshot import Snapshot

_log = logging.getLogger("fuser")
# Models of one class share Dynamo's graphs, and each graph asks here whose call it is serving.
_active: ContextVar[Any] = ContextVar("hand_over", default=None)
# Past its own recompile limit, a user's `torch.compile` runs any backend's graphs.
_OUTSIDE = Session(Options("quick", freeze=False, precision=None))
_backend = functools.partial(compile_graph, session=lambda: _active.get() or _OUTSIDE)


class HandOver(Session):
    """A model that runs through Dynamo and the backend, with the promises of `fuser.compile`."""

    def __init__(self, model: Any, options: Options, snapshot: Snapshot) -> None:
        super().__init__(options)
        self._model, self._snapshot = model, snapshot
        self._entry = _entry(getattr(model, "__qualname__", type(model).__qualname__))
        self.compiles = Counter[tuple[CodeType, int]]()
        # Under `freeze`: each frozen weight's path, and its version when this call began.
        self._paths: dict[Tensor, str] = {}
        self._versions: dict[Tensor, int] = {}

    def __call__(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.options.freeze:
            if not self._paths:
                self.refresh()
            counted = (x for x, path in self._paths.items() if path and not x.is_inference())
            self._versions = {weight: weight._version for weight in counted}
        token, first_node = _active.set(self), dynamo.next_autograd_node()
        try:
            result = self._entry(self._model, args, kwargs)
        except FuserError:
            raise
        except Exception as error:
            owner = getattr(self._model, "__self__", self._model)
            modules = owner.named_modules() if isinstance(owner, nn.Module) else ()
            place = place_of(error, {id(m): path for path, m in modules}) or type(owner).__name__
            remedy = "Check that PyTorch runs the model on these arguments."
            raise FuserError(repr(error), place=place, remedy=remedy) from error
        finally:
            _active.reset(token)
            self._thaw_changed()
        if dynamo.next_autograd_node() != first_node:
            _refuse_backward((result, args, kwargs), first_node)
        return result

    def refresh(self) -> None:
        """Reads the snapshot again, once it has been cleared."""
        if self.options.freeze:
            self._unbind()
            self._paths = self._weights()
            self._snapshot.take()
            for weight in self._versions:
                self.frozen(weight)

    def run(self, trace: PartitionTrace, inputs: Sequence[Any]) -> Any:
        self._thaw_changed()
        return super().run(trace, inputs)

    def frozen(self, weight: Tensor) -> Tensor | None:
        """A new parameter inherits the old one's copy. A new buffer may be a call's own work."""
        is_new = isinstance(weight, nn.Parameter) and weight not in self._paths
        path = (self._weights() if is_new else self._paths).get(weight)
        return self._snapshot.of(path, weight, weight.device) if path else None

    def _weights(self) -> dict[Tensor, str]:
        """Those that can be frozen: an inference tensor keeps no count of its changes."""
        names = self._snapshot.names().items()
        return {x: name for x, name in names if isinstance(x, nn.Parameter) or not x.is_inference()}

    def _thaw_changed(self) -> None:
        """What the call itself changes stays live, as in one plan."""
        if changed := [x for x, version in self._versions.items() if x._version != version]:
            self._paths |= dict.fromkeys(changed, "")
            self._versions = {x: x._version for x in self._versions if self._paths[x]}
            self._unbind()

    def _unbind(self) -> None:
        for runner in list(self.runners.values()):
            runner.bindings.clear()


@functools.cache
def _entry(name: str) -> Callable[..., Any]:
    """Dynamo keeps its graphs, and the sizes that it has seen to vary, by code and its name."""
    code = (lambda model, args, kwargs: model(*args, **kwargs)).__code__
    function = FunctionType(code.replace(co_name=name, co_qualname=name), globals())
    return dynamo.compile_strictly(function, _backend, _admits)


def _admits(code: CodeType, owner: Any) -> bool:
    """Applies Dynamo's recompile limit to each module of each compiled model on its own."""
    compiles, limit = _active.get().compiles, dynamo.config.recompile_limit
    compiles[key := (code, isinstance(owner, nn.Module) and id(owner))] += 1
    if compiles[key] == limit + 1:
        message = "%s has reached Dynamo's recompile_limit (%d), so new cases of it run in eager"
        _log.warning(f"{message}. TORCH_LOGS=recompiles shows why.", code.co_qualname, limit)
    return compiles[key] <= limit


def _refuse_backward(values: Any, first_node: int) -> None:
    """Hooks the tensors whose history this call made. Others may be the caller's own."""
    with contextlib.suppress(FuserError):  # an object that refers to itself: gradients stay right
        for tensor in Flattened(values):
            if (node := tensor.grad_fn) and dynamo.number_of(node) >= first_node:
                node.register_prehook(lambda _: None if _active.get() else refuse_backward())
