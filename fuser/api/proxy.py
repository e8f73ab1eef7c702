"""What `fuser.compile` returns for an `nn.Module`: a proxy that stands wherever the model stood."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from fuser.api.calling import Caller, Session, log
from fuser.api.compiled import Compiled, CompiledFunction, CompiledMethod
from fuser.compat.pytorch import has_global_hooks, is_faking
from fuser.guards.packages import is_library
from fuser.guards.structure import tensors_in
from fuser.specialise.cache import collected_plans
from fuser.specialise.options import Options
from fuser.specialise.source import Source

_OWN = {
    *("plan", "plans", "refresh", "save", "_session", "_caller", "_wrapped", "_device"),
    *("__call__", "__reduce_ex__"),
}
# Python looks these up on the class, and so not through `__getattribute__`.
_PROTOCOLS = ("__len__", "__iter__", "__getitem__", "__setitem__", "__delitem__", "__contains__")
_own = object.__getattribute__


def compiled(source: Source, options: Options) -> Compiled:
    session, model = Session(source, options), source.model
    if isinstance(model, nn.Module):
        return _proxy(session, session.root, path=None)
    inner = inspect.unwrap(getattr(model, "func", model)) if callable(model) else None
    is_method = inspect.ismethod(model) or inspect.ismethod(inner)
    return (CompiledMethod if is_method else CompiledFunction)(session)


class CompiledModule(Compiled, nn.Module):
    """A proxy: all its attributes are the model's, `__class__` too, but for fuser's own few.

    The model's methods run with a proxy as `self`, so that calling it, or a submodule, is compiled.
    """

    def __init_subclass__(cls) -> None:
        """A proxy's class derives from the model's, which must not take it for a new model."""

    def __del__(self) -> None:
        """The model outlives its proxies."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or is_faking():
            return Compiled.__call__(self, *args, **kwargs)
        return _own(self, "_caller")((args, kwargs))

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN:
            return _own(self, name)
        if name in ("__deepcopy__", "__copy__"):
            raise AttributeError(name)
        value = getattr(model := _model_of(self), name)
        if name == "forward":
            return _forward(self, value)
        if inspect.ismethod(value) and value.__self__ is model:
            return _method(self, value)
        return _compiled_child(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(_model_of(self), name)  # for its error

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_model_of(self), name, _original(value))

    def __delattr__(self, name: str) -> None:
        delattr(_model_of(self), name)

    def __repr__(self) -> str:
        return repr(_model_of(self))

    def __dir__(self) -> list[str]:
        return [*dir(_model_of(self)), "plan", "plans", "refresh", "save"]


def _proxy(session: Session, caller: Caller, path: tuple[Any, ...] | None) -> CompiledModule:
    """With a `path`, it is a method's view of the model, in which submodules are compiled too."""
    proxy: CompiledModule = object.__new__(_class_for(caller.source.model.__class__))
    _own(proxy, "__dict__").update(_session=session, _caller=caller, _path=path)
    return proxy


@functools.lru_cache(maxsize=256)
def _class_for(kind: type) -> type:
    def forwarded(name: str) -> Callable[..., Any]:
        def method(self: CompiledModule, *args: Any) -> Any:
            result = getattr(_model_of(self), name)(*map(_original, args))
            if isinstance(result, Iterator):
                return (_compiled_child(self, n, each) for n, each in enumerate(result))
            return _compiled_child(self, str(args), result)

        return method

    members = {name: forwarded(name) for name in _PROTOCOLS if hasattr(kind, name)}
    members["__new__"] = lambda _, *args, **kwargs: kind(*args, **kwargs)  # as in `type(self)()`
    return type(kind.__name__, (CompiledModule, kind), members)


def _model_of(proxy: CompiledModule) -> nn.Module:
    return _own(proxy, "_caller").source.model


def _compiled_child(proxy: CompiledModule, name: Any, value: Any) -> Any:
    path = _own(proxy, "_path")
    if path is None or not isinstance(value, nn.Module) or isinstance(value, Compiled):
        return value
    return _proxy(proxy._session, proxy._session.caller((*path, name), value), (*path, name))


def _original(value: Any) -> Any:
    """The value, with no method's view left in it: those must not become part of the model."""
    if isinstance(value, CompiledModule) and _own(value, "_path") is not None:
        return _model_of(value)
    for module in value.modules() if isinstance(value, nn.Module) else ():
        for name, child in module._modules.items():
            if isinstance(child, CompiledModule) and _original(child) is not child:
                module._modules[name] = _original(child)
    return value


def _forward(proxy: CompiledModule, forward: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        model = _model_of(proxy)
        if is_faking():
            return forward(*args, **kwargs)
        has_hooks = model._forward_hooks or model._forward_pre_hooks or has_global_hooks()
        if has_hooks or model.forward != forward:  # else it is the same as a call of the module
            key = *(_own(proxy, "_path") or ()), "forward"
            return proxy._session.caller(key, forward)((args, kwargs))
        return proxy(*args, **kwargs)

    return _like(forward, call, proxy)


def _method(proxy: CompiledModule, method: Any) -> Callable[..., Any]:
    function, model, session = method.__func__, _model_of(proxy), proxy._session
    # PyTorch's own, such as `to` and `state_dict`, manage the model and never run it.
    manages = hasattr(nn.Module, method.__name__) or function.__module__.startswith("torch.")

    def call(*args: Any, **kwargs: Any) -> Any:
        if manages or is_faking():
            result = method(*map(_original, args), **kwargs)
            return proxy if result is model else result
        # A library's methods that take no data may rebuild the model, and need its real parts.
        has_data, path = bool(tensors_in((args, kwargs))), _own(proxy, "_path")
        sees_children = has_data or not is_library(function.__module__)
        view = _proxy(session, proxy._caller, ()) if sees_children and path is None else proxy
        with session.collecting() as plans:
            result = function(view, *args, **kwargs)
        if plans:
            session.plans = list(plans)
        elif (
            has_data
            and collected_plans.get() is None
            and method.__name__[0] != "_"
            and tensors_in(result)
        ):
            _warn_of_eager(function.__qualname__)
        return proxy if result is view else result if path is not None else _original(result)

    return _like(method, call, proxy)


def _like(method: Any, call: Callable[..., Any], proxy: CompiledModule) -> Callable[..., Any]:
    """`call` as a method of the proxy, with the name and the signature of the model's."""
    if not inspect.ismethod(method):
        return functools.wraps(method)(call)
    function = functools.wraps(method.__func__)(lambda _, *args, **kwargs: call(*args, **kwargs))
    return types.MethodType(function, proxy)


@functools.cache
def _warn_of_eager(name: str) -> None:
    log.warning("%s called no module, so it ran in PyTorch. Pass it to fuser.compile.", name)
