"""The module that `fuser.compile` returns."""

import os
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch._C import _get_dispatch_mode, _TorchDispatchModeKey

from fuser.api.checking import check_plan
from fuser.api.dispatcher import Dispatcher
from fuser.api.failures import telling_failures, told
from fuser.api.options import Options
from fuser.api.signature import call_signature
from fuser.api.sources import Call, Source
from fuser.errors import FuserError
from fuser.replacing import require_not_inputs
from fuser.report.findings import Report
from fuser.report.plan import Plan
from fuser.report.reproducer import reproducer_files

_FAKE_MODE = _TorchDispatchModeKey.FAKE


class Compiled(nn.Module):
    """It has the model's own parameters, buffers and submodules, and answers for its attributes.

    A program from a file runs where its arguments are or, if they are not on a GPU, wherever
    `.to(device)` last put this module.
    """

    def __init__(self, source: Source, options: Options) -> None:
        super().__init__()
        self._source, self._options = source, options
        self._dispatcher = Dispatcher(source, options)
        if isinstance(model := source.model, nn.Module):
            for table in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
                vars(self)[table] = vars(model)[table]
            del self.training  # the model's own answers for it
        elif source.is_file:
            self.register_buffer("_home", torch.empty(0), persistent=False)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or name in ("_source", "plan"):
                raise
            return getattr(self._source.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        model = getattr(vars(self).get("_source"), "model", None)
        its_own = name.startswith("_") or hasattr(Compiled, name)
        if isinstance(model, nn.Module) and not its_own:
            setattr(model, name, value)
        else:
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has a copy of the model, and makes its own plans."""
        return Compiled, (self._source, self._options)

    @property
    def plan(self) -> Plan:
        """The plan of the latest call."""
        if (plan := self._dispatcher.latest_plan) is None:
            raise FuserError(
                "there is no plan yet", remedy="Call the model, or pass example_inputs."
            )
        return plan

    def train(self, mode: bool = True) -> Self:
        if isinstance(self._source.model, nn.Module):
            self._source.model.train(mode)
        else:
            self.training = mode
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it would trace fuser itself
            return torch.compiler.disable(self.forward)(*args, **kwargs)
        source = self._source
        if _get_dispatch_mode(_FAKE_MODE) and callable(source.model):
            return source.model(*args, **kwargs)  # a larger model is being captured
        try:
            return self._dispatcher(source.accepted((args, kwargs)), self._device())
        except FuserError:
            raise
        except Exception as error:
            raise told(error) from error

    @telling_failures()
    def prepare(self, call: Call) -> None:
        """Compiles for a call, without making it."""
        self._dispatcher.prepared(self._source.accepted(call), self._device())

    @telling_failures()
    def checked(self, call: Call | None, reproducer: Path | None) -> Report:
        """See `fuser.check`."""
        require_not_inputs(reproducer_files(reproducer) if reproducer else [], self._source.files)
        call = self._source.accepted(call or self._source.usual_call())
        bound = self._dispatcher.prepared(call, self._device())
        return check_plan(bound, call_signature(*call)[0], reproducer)

    @telling_failures()
    def refresh(self) -> None:
        """Renews the snapshot that `freeze=True` took, from the model as it now is."""
        self._dispatcher.refresh()

    @telling_failures()
    def save(self, path: str | os.PathLike) -> None:
        """Writes every plan for the model as it now is, and the weights, for `fuser.load`."""
        from fuser.api.saving import save_plans  # only a saved build needs its schema

        require_not_inputs([Path(path)], self._source.files)
        if not self._dispatcher.present_plans() and (call := self._source.declared_call()):
            self.prepare(call)
        save_plans(Path(path), self._source, self._dispatcher.present_plans())

    def _device(self) -> torch.device | None:
        return self._buffers["_home"].device if self._source.is_file else None  # type: ignore[union-attr]
