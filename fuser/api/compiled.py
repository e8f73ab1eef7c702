"""What `fuser.compile` returns for a function, a method or a program. See also `proxy`."""

import functools
import inspect
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from fuser.api.calling import Caller, Session
from fuser.api.checking import check_plan
from fuser.compat.pytorch import is_faking
from fuser.errors import FuserError
from fuser.guards.inventory import Wrapper
from fuser.guards.signature import Call, call_signature
from fuser.replacing import require_not_inputs
from fuser.report.findings import Report
from fuser.report.plan import Plan
from fuser.report.reproducer import reproducer_files
from fuser.specialise.failures import needing_one_plan, wrapping_errors


class Compiled(Wrapper):
    """A compiled model. It takes the same arguments as the model, and gives the same result."""

    _session: Session
    _caller: Caller

    if TYPE_CHECKING:  # it has the model's attributes too

        def __getattr__(self, name: str) -> Any: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # it would trace fuser itself
            return torch.compiler.disable(Compiled.__call__)(self, *args, **kwargs)
        caller = self._caller
        if not (source := caller.source).is_file:
            # Fake mode is on while a larger model is traced.
            return source.model(*args, **kwargs) if is_faking() else caller((args, kwargs))
        return caller(source.accepted((args, kwargs)), self._device())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy has a copy of the model, and makes its own plans."""
        from fuser.api.proxy import compiled

        return compiled, (self._caller.source, self._session.options)

    def _wrapped(self) -> Any:
        return self._caller.source.model

    @property
    def plan(self) -> Plan:
        """The latest plan that it ran."""
        if not self.plans:
            raise FuserError(
                "there is no plan yet", remedy="Call the model, or pass example_inputs."
            )
        return self.plans[-1]

    @property
    def plans(self) -> list[Plan]:
        """All the plans of its latest call, in the order in which they first ran."""
        return list(filter(None, self._session.plans))

    @wrapping_errors()
    def refresh(self) -> None:
        """Renews the snapshot that `freeze=True` took, from the model as it now is."""
        self._session.refresh()

    @wrapping_errors()
    def save(self, path: str | os.PathLike) -> None:
        """Writes every plan for the model as it now is, and the weights, for `fuser.load`."""
        from fuser.serialise.saving import save_plans  # only a saved build needs its schema

        caller = self._caller
        require_not_inputs([Path(path)], caller.source.files)
        if caller.refusal:
            cause = f"only a call that is one plan can be saved, but {caller.refusal.cause}"
            raise FuserError(cause, place=caller.refusal.place, remedy=caller.refusal.remedy)
        if not caller.cache.present_plans() and (call := caller.source.declared_call()):
            prepare(self, call)
        save_plans(Path(path), caller.source, caller.cache)

    def _device(self) -> torch.device | None:
        return None


class CompiledMethod(Compiled):
    """A compiled method. It is no `nn.Module`, which its owner would take for a submodule."""

    def __init__(self, session: Session) -> None:
        functools.update_wrapper(self, session.root.source.model, updated=())
        self._session, self._caller = session, session.root


class CompiledFunction(Compiled, nn.Module):
    """A compiled function or program.

    A program runs where its arguments are or, if they are not on a GPU, wherever `.to(device)`
    last put this module.
    """

    def __init__(self, session: Session) -> None:
        nn.Module.__init__(self)
        self._session, self._caller = session, session.root
        if session.root.source.is_file:
            self.register_buffer("_on_device", torch.empty(0), persistent=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._forward_hooks or self._forward_pre_hooks:
            return nn.Module.__call__(self, *args, **kwargs)
        if self._caller.source.is_file or is_dynamo_compiling() or is_faking():
            return self.forward(*args, **kwargs)
        return self._caller((args, kwargs))

    forward = Compiled.__call__

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            if name.startswith("_") or inspect.getattr_static(Compiled, name, None):
                raise
            return getattr(self._caller.source.model, name)

    def _device(self) -> torch.device | None:
        return getattr(self._buffers.get("_on_device"), "device", None)


@wrapping_errors()
def prepare(compiled: Compiled, call: Call) -> None:
    """Compiles for a call, without making it."""
    compiled._caller.prepare(compiled._caller.source.accepted(call), compiled._device())


@wrapping_errors()
def checked(compiled: Compiled, call: Call | None, reproducer: Path | None) -> Report:
    """See `fuser.check`."""
    caller, source = compiled._caller, compiled._caller.source
    require_not_inputs(reproducer_files(reproducer) if reproducer else [], source.files)
    call = source.accepted(call or source.usual_call())
    with needing_one_plan("check"):
        entry = caller.cache.prepare(call, compiled._device())
    compiled._session.plans = [entry.specialisation.plan]
    return check_plan(entry, call_signature(*call)[0], reproducer)
