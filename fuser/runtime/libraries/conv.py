"""A two-dimensional convolution, recovered from its window view, as a call to cuDNN."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fuser.ir import ops
from fuser.ir.bounds import ALWAYS, inside
from fuser.ir.index import ZERO, Shape, axes, axis_name, compose, contiguous_strides, ravel, steps
from fuser.ir.nodes import Contract, Node, View
from fuser.runtime.libraries.call import Call

# A window view ends with the axes `[image, y, x, tap y, tap x, channel]`.
_WINDOW_RANK = 6


class _Slide(NamedTuple):
    """How the window moves along one axis of an image that is `size` long."""

    stride: int
    padding: int
    dilation: int
    size: int


def conv_call(node: Node) -> Call | None:
    """Every tensor is `[images, height, width, channels]`."""
    if not (isinstance(node, Contract) and node.convolution and math.prod(node.batch) == 1):
        return None
    windows, kernel = node.operands
    planar = (len(node.rows), len(node.columns), node.depth_rank) == (3, 1, 3)
    if not planar or math.prod(node.depth[:-1]) == 1:
        return None
    if not isinstance(windows, View) or windows.fill != 0:
        return None
    y = windows.rank - _WINDOW_RANK + 1
    for slides in itertools.product(_slides(windows, y), _slides(windows, y + 1)):
        if image := _image(windows, slides):
            operands = image, ops.reshape(kernel, (*node.columns, *node.depth))
            shape = (*node.rows, *node.columns)
            return Call(partial(_run, slides, node.tf32), operands, shape, _is_dense, _is_dense)
    return None


def _slides(windows: View, axis: int) -> Iterator[_Slide]:
    """The possible slides, which `_image` checks. cuDNN pads both sides alike."""
    positions, taps = windows.shape[axis], windows.shape[axis + 2]
    moves = steps(ravel(windows.index, windows.source.shape), windows.rank)
    rates = [(1, 1)]
    if min(moves[axis], moves[axis + 2]) > 0:
        unit = math.gcd(moves[axis], moves[axis + 2])
        rates.append((moves[axis] // unit, moves[axis + 2] // unit))
    names = axis_name(axis), axis_name(axis + 2)
    bounds = [bound for bound in windows.mask if bound.index.variables <= set(names)]
    unmasked = [
        at
        for at in itertools.product(range(positions), range(taps))
        if all(bound.evaluate(dict(zip(names, at, strict=True))) for bound in bounds)
    ]
    for stride, dilation in dict.fromkeys(rates):
        read = [position * stride + tap * dilation for position, tap in unmasked]
        if read and 1 in (stride, dilation):
            padding, size = min(read), max(read) - min(read) + 1
            if (size + 2 * padding - (taps - 1) * dilation - 1) // stride + 1 == positions:
                yield _Slide(stride, padding, dilation, size)


def _image(windows: View, slides: tuple[_Slide, ...]) -> Node | None:
    """The image over which these slides give exactly `windows`, if there is one."""
    count, *_, channels = windows.shape[-_WINDOW_RANK:]
    shape = (count, *(slide.size for slide in slides), channels)
    number, *pixel, channel = axes(shape)
    # Whichever of the position and the tap moves by one pixel can reach them all.
    padded = [(at + s.padding, s.stride == 1) for at, s in zip(pixel, slides, strict=True)]
    positions = [at if by_position else ZERO for at, by_position in padded]
    taps = [ZERO if by_position else at for at, by_position in padded]
    groups = [ZERO] * (windows.rank - _WINDOW_RANK)
    index = compose(windows.index, (*groups, number, *positions, *taps, channel))

    number, *sliding, channel = axes(windows.shape)[-_WINDOW_RANK:]
    pixel = [
        position * slide.stride + tap * slide.dilation - slide.padding
        for position, tap, slide in zip(sliding[:2], sliding[2:], slides, strict=True)
    ]
    read = (number, *pixel, channel)
    same = compose(index, read) == windows.index and inside(read, shape) == windows.mask
    if same and inside(index, windows.source.shape) == ALWAYS:
        return ops.view(windows.source, shape, index)
    return None


def _is_dense(shape: Shape, strides: Shape) -> bool:
    return strides == contiguous_strides(shape)


def _run(slides: tuple[_Slide, ...], tf32: bool, *tensors: Tensor) -> None:
    out, image, kernel = (tensor.permute(0, 3, 1, 2) for tensor in tensors)
    stride, padding, dilation, _ = zip(*slides, strict=True)
    if not out.is_cuda:
        out.copy_(F.conv2d(image, kernel, None, stride, padding, dilation))
        return
    # Unlike `conv2d`, this writes in place and reads no switch. An algorithm found by benchmarking
    # could differ from one thread to the next, and so could its bits.
    groups, benchmark, deterministic = 1, False, True
    torch.ops.aten.cudnn_convolution.out(
        image, kernel, padding, stride, dilation, groups, benchmark, deterministic, tf32, out=out
    )
