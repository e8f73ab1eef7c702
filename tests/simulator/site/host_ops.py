"""What a CUDA op returns, computed from CPU tensors."""

import torch
from torch._prims_common import suggest_memory_format
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "_addmm_activation"}
_HALVES = torch.float16, torch.bfloat16


def empty_like_on(device, tensor):
    """Unlike `torch.empty_like`, it keeps any strides."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def compute(op, args, kwargs):
    name = op.overloadpacket.__name__
    if name in _REPLACEMENTS:
        return _REPLACEMENTS[name](*args, **kwargs)
    if name in _FIRST_RESULTS:
        first, *rest = empty_results(op, args, kwargs, "cpu")
        return first.copy_(_FIRST_RESULTS[name](*args, **kwargs)), *rest
    if name in ("_softmax", "_log_softmax") and args[2]:  # from half to float
        return op(args[0].float(), args[1], False, **kwargs)
    if name == "convolution":
        return empty_results(op, args, kwargs, "cpu").copy_(op(*_widened(args)))
    if name in PRODUCTS and args[0].dtype in _HALVES and args[1].dtype == args[0].dtype:
        options = {key: value for key, value in kwargs.items() if key != "out"}
        result = op.overloadpacket(*_widened(args), **options).to(args[0].dtype)
        return _into(kwargs.get("out"), result)
    return _overload(op, args)(*args, **kwargs)


def empty_results(op, args, kwargs, device):
    """Tensors with the shapes and strides of the op's results."""
    args, kwargs = tree_map_only(torch.Tensor, lambda x: empty_like_on("meta", x), (args, kwargs))
    results = _overload(op, args)(*args, **kwargs)
    if op is aten.convolution.default:  # cuDNN's result is channels-last if either operand is
        layouts = set(map(suggest_memory_format, args[:2])) - {torch.contiguous_format}
        results = results.contiguous(memory_format=next(iter(layouts), torch.contiguous_format))
    return tree_map_only(torch.Tensor, lambda x: empty_like_on(device, x), results)


def _overload(op, args):
    """A number that PyTorch wrapped in a tensor reaches Python as a number again."""
    unwrapped = any(
        isinstance(value, int | float) and isinstance(argument.type, torch.TensorType)
        for value, argument in zip(args, op._schema.arguments, strict=False)
    )
    return op.overloadpacket if unwrapped else op


def _widened(args):
    """The CPU's own products of halves are very slow."""
    return tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype in _HALVES else x, args)


def _into(out, result):
    return result if out is None else out.resize_(result.shape).copy_(result)


def _cudnn_convolution(x, weight, padding, stride, dilation, groups, *_, out=None):
    result = torch.conv2d(*_widened((x, weight)), None, stride, padding, dilation, groups)
    return _into(out, result.to(x.dtype))


def _cudnn_batch_norm(*args):
    return *aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8, device="cpu")


def _cudnn_batch_norm_backward(x, gradient, *rest):
    *statistics, eps, _ = rest
    return aten.native_batch_norm_backward(gradient, x, *statistics, True, eps, [True] * 3)


def _attention(q, k, v, bias, _log_sum_exp, _dropout=0.0, causal=False, *_, scale=None):
    options = {"scale": scale, "enable_gqa": True}
    return aten._scaled_dot_product_attention_math(q, k, v, bias, 0.0, causal, **options)[0]


def _flash_attention(q, k, v, *rest, scale=None):
    return _attention(q, k, v, None, False, *rest, scale=scale)


# Ops that the CPU lacks.
_REPLACEMENTS = {
    "cudnn_convolution": _cudnn_convolution,
    "cudnn_batch_norm": _cudnn_batch_norm,
    "cudnn_batch_norm_backward": _cudnn_batch_norm_backward,
}
# More of them. Their other results serve only the backward pass, and are left empty.
_FIRST_RESULTS = {
    "_scaled_dot_product_flash_attention": _flash_attention,
    "_scaled_dot_product_efficient_attention": _attention,
    "_scaled_dot_product_cudnn_attention": _attention,
    "_fused_rms_norm": torch.rms_norm,
}
