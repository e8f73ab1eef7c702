"""Traces `torch.distributed`'s calls as ops that PyTorch runs: each once, and in program order.

Each op takes an empty tensor, a *token*, from the one before it, and the last token is a result of
the trace. So they are ordered and kept alive by data alone, and no pass needs to know of them.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fuser.compat.pytorch import patched_in_this_thread, with_function_modes
from fuser.errors import FuserError
from fuser.frontends.aten import exchanges
from fuser.frontends.aten.exchanges import Arguments, Exchange
from fuser.guards.structure import tensors_in

# The methods of a process group, in which every function of `torch.distributed` ends. Those that
# overwrite their first argument either read it too, or only fill it.
_IN_PLACE = ("allreduce", "allreduce_coalesced", "broadcast", "reduce")
_FILLING = (
    *("allgather", "_allgather_base", "all_gather_single", "allgather_coalesced", "gather"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single", "scatter"),
    *("alltoall", "alltoall_base", "all_to_all_single", "recv"),
)
_METHODS = (*_IN_PLACE, *_FILLING, "send", "barrier")
_REFUSED = {
    "_start_coalescing": "a batch of coalesced calls",
    "recv_anysource": "a receive that names no source",
}
_FUNCTIONAL = (
    *("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"),
    *("all_to_all_single", "broadcast"),
)


class Collectives(TorchFunctionMode):
    """A mode that records each collective as one of fuser's own ops."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._token: list[Tensor] = []
        self._transfers: list[_Work] = []

    @contextmanager
    def traced(self) -> Iterator[list[Tensor]]:
        """The list is left with the last token, if the block has communicated."""
        with ExitStack() as stack:
            if dist.is_available() and dist.is_initialized():
                methods: dict[str, Any] = {n: functools.partial(self._method, n) for n in _METHODS}
                methods |= {k: functools.partial(_refuse, what) for k, what in _REFUSED.items()}
                for name in filter(vars(dist.ProcessGroup).__contains__, methods):
                    stack.enter_context(
                        patched_in_this_thread(dist.ProcessGroup, name, methods[name])
                    )
                stack.enter_context(self)
            yield self._token
            for work in self._transfers:
                work.wait()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == "torch._ops._c10d_functional":
            return self._functional(func, args, kwargs)
        return func(*args, **kwargs)

    def _functional(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name = op.__name__.partition(".")[0]
        if name == "wait_tensor":
            return args[0]
        if name.removesuffix("_coalesced") not in _FUNCTIONAL:
            _refuse(str(op))
        exchange = exchanges.Functional(name, Arguments.of(args, kwargs), op)
        results = self._emit(exchange, tensors_in((args, kwargs)))
        return results if name.endswith("_coalesced") else results[0]

    def _method(self, name: str, group: Any, *args: Any, **kwargs: Any) -> "_Work":
        tensors, arguments = tensors_in((args, kwargs)), Arguments.of(args, kwargs)
        written = tensors_in((*args, *kwargs.values())[0]) if name in _IN_PLACE + _FILLING else []
        call = name, arguments, group.group_name, len(written), name in _FILLING
        with with_function_modes():
            if name in _FILLING:
                tensors[: len(written)] = map(exchanges.outline, written)
            if name not in ("send", "recv"):
                self._emit_into(written, exchanges.Method(*call), tensors)
                return _Work(None)
            # Two ranks may each start a transfer before either can end one.
            number, outlines = len(self._transfers), tensors[: len(written)]
            self._emit(exchanges.Start(*call, number), tensors)
        wait = exchanges.Wait("wait", number)
        self._transfers.append(_Work(lambda: self._emit_into(written, wait, outlines)))
        return self._transfers[-1]

    def _emit(self, exchange: Exchange, tensors: Sequence[Tensor]) -> list[Tensor]:
        token = self._token[0] if self._token else torch.empty(0, device=self._device)
        token, *results = exchange.traced([token, *tensors])
        self._token[:] = [token]
        return results

    def _emit_into(
        self, targets: Sequence[Tensor], exchange: Exchange, tensors: Sequence[Tensor]
    ) -> None:
        for target, result in zip(targets, self._emit(exchange, tensors), strict=True):
            target.copy_(result)


class _Work:
    """What the model is given to wait on."""

    def __init__(self, finish: Callable[[], None] | None) -> None:
        self._finish = finish

    def wait(self, timeout: Any = None) -> bool:
        finish, self._finish = self._finish, None
        if finish:
            with with_function_modes():
                finish()
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        _refuse(f"`{name}` of a collective's work")


def _refuse(what: str, *_: Any) -> NoReturn:
    raise FuserError(
        f"fuser cannot trace {what}",
        remedy="Make plain calls of torch.distributed's functions, and wait() for them, or "
        "compile the parts around this step.",
    )
