"""PyTorch's own CUDA ops, run by its CPU kernels: the simulated card's memory is the host's."""

import contextlib
import ctypes
import functools
import traceback
import warnings

import torch
from host_ops import PRODUCTS, compute, empty_like_on, empty_results
from torch._C._dynamo.eval_frame import set_eval_frame

# These launch nothing, so they stay PyTorch's.
_KEPT = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"),
    *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("_local_scalar_dense", "_fused_sdp_choice", "_efficientzerotensor"),
}
# These have no kernel for CUDA alone, but launch one.
_ADDED = {"copy_", "convolution"}
_MAY_MIX_DEVICES = {"copy_", "index", "_index_put_impl_"}
_LAUNCH_FAILURE = 719

_CPU = torch.device("cpu")
_driver = ctypes.CDLL("libcuda.so.1")
_library = torch.library.Library("aten", "IMPL")
# The driver holds only their addresses.
_callbacks = []


def install():
    torch._C._cuda_sleep = lambda cycles: None  # a kernel, but not an op
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        launches = name in _ADDED or torch._C._dispatch_has_kernel_for_dispatch_key(
            qualified, "CUDA"
        )
        if namespace == "aten" and launches and name not in _KEPT:
            kernel = functools.partial(_kernel, name, overload or "default")
            with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
                _library.m.impl(full_name, "CUDA", kernel, False)


def _kernel(name, overload, /, *args, **kwargs):
    with _unobserved():
        op = getattr(getattr(torch.ops.aten, name), overload)
        tensors = _tensors_in([*args, *kwargs.values()])
        device = next((x.device for x in tensors if x.is_cuda), kwargs.get("device"))
        _check_as_cuda_does(name, tensors, device)
        if torch.cuda.is_current_stream_capturing():
            if name == "copy_" and any(x.is_cpu and not x.is_pinned() for x in tensors):
                raise RuntimeError("Cannot copy unpinned CPU tensors during CUDA graph capture")
            return _record(op, args, kwargs, device)
        if _takes_generator(op) and kwargs.get("generator") is None:
            kwargs["generator"] = torch.cuda.default_generators[device.index or 0]
        return _run(op, args, kwargs, device)


@contextlib.contextmanager
def _unobserved():
    """Hides the work from Dynamo, modes, autocast and autograd, which never see inside a kernel."""
    callback = set_eval_frame(None)
    try:
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch._C._DisableAutocast(),
            torch.no_grad(),
        ):
            yield
    finally:
        set_eval_frame(callback)


def _check_as_cuda_does(name, tensors, device):
    if name not in _MAY_MIX_DEVICES and any(
        x.device != device and (x.ndim or x.is_cuda) for x in tensors
    ):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    if name in PRODUCTS or name == "convolution":
        dtype = tensors[-1].dtype
        if not (dtype.is_floating_point or dtype.is_complex):
            raise NotImplementedError(f'"{name}_cuda" not implemented for {dtype}')


@functools.cache
def _takes_generator(op):
    return any(each.name == "generator" and each.kwarg_only for each in op._schema.arguments)


def _run(op, args, kwargs, device):
    host_args, host_kwargs = _on_host(args), _on_host(kwargs)
    host_tensors = _tensors_in([*host_args, *host_kwargs.values()])
    arguments = dict(
        zip(map(id, host_tensors), _tensors_in([*args, *kwargs.values()]), strict=True)
    )
    return _on_device(compute(op, host_args, host_kwargs), arguments, device)


def _on_device(result, arguments, device):
    """Not a closure: a recursive one would hold the arguments' memory until a collection."""
    if isinstance(result, list | tuple):
        moved = [_on_device(each, arguments, device) for each in result]
        return moved if isinstance(result, list) else tuple(moved)
    if not isinstance(result, torch.Tensor):
        return result
    tensor = arguments.get(id(result))
    if tensor is None:
        tensor = torch.empty_like(result, device=device)
    elif tensor.numel() or not result.numel():
        return tensor  # it was changed in place
    else:
        tensor.resize_(result.shape)  # an empty `out`
    _on_host(tensor).copy_(result)
    return tensor


def _record(op, args, kwargs, device):
    """Returns the op's results, which are filled in when the graph is replayed."""
    host_args, host_kwargs = _on_host(args), _on_host(kwargs)
    if op._schema.is_mutable:
        results, to_fill = _mutated(op, args, kwargs), []
    else:
        results = empty_results(op, args, kwargs, device)
        to_fill = _tensors_in([_on_host(results)])

    def replay():
        try:
            with _unobserved(), torch.inference_mode():
                values = _tensors_in([compute(op, host_args, host_kwargs)])
                for tensor, value in zip(to_fill, values, strict=False):
                    tensor.copy_(value)
        except Exception:
            traceback.print_exc()
            return _LAUNCH_FAILURE
        return 0

    _callbacks.append(callback := ctypes.CFUNCTYPE(ctypes.c_int)(replay))
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    torch.cuda.check_error(_driver.simulator_enqueue(stream, callback))
    return results


def _mutated(op, args, kwargs):
    """What an op returns that writes to its arguments."""
    if not op._schema.returns:
        return None
    outs = [kwargs[each.name] for each in op._schema.arguments if each.is_out] or args[:1]
    return outs[0] if len(outs) == 1 else tuple(outs)


def _tensors_in(values):
    """Faster than a pytree, which would take most of a small op's time."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


def _on_host(value):
    """The CPU's counterpart of an argument."""
    match value:
        case torch.Tensor(is_cuda=True):
            return _host_view(value)
        case list():
            return [_on_host(each) for each in value]
        case tuple():
            return tuple(map(_on_host, value))
        case dict():
            return {key: _on_host(each) for key, each in value.items()}
        case torch.device():
            return _CPU
        case torch.Generator():
            value.set_offset(offset := value.get_offset() + 4)
            return torch.Generator().manual_seed(hash((value.initial_seed(), offset)))
    return value


def _host_view(tensor):
    """The same memory. Like a recorded launch, it does not keep that memory alive."""
    if not tensor.numel():
        return empty_like_on(_CPU, tensor)
    storage = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), _CPU, storage.nbytes()
    )
    view = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
