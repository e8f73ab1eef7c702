"""Sorting and the LSTM, which run in PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch

from fuser.errors import FuserError
from fuser.frontends.mil.table.registry import lowers, require
from fuser.frontends.mil.torch_ops import ACTIVATIONS, mil_argsort, mil_lstm, mil_topk
from fuser.frontends.oplib.attributes import checked_axis, chosen
from fuser.frontends.oplib.fallbacks import SORTS, in_pytorch
from fuser.ir import ops
from fuser.ir.nodes import Node
from fuser.ir.scalar import compute_type


@lowers("argsort")
def argsort(x: Node, axis: int = -1, ascending: bool = False) -> list[Node]:
    settings = checked_axis(x.rank, axis), ascending
    return in_pytorch("argsort", SORTS, mil_argsort, [x, *settings], (x.shape, torch.int32))


@lowers("topk")
def topk(
    x: Node,
    k: int = 1,
    axis: int = -1,
    ascending: bool = False,
    sort: bool = True,
    return_indices: bool = True,
    output_indices_dtype: str = "int32",
) -> list[Node]:
    """Without `sort` any order will do, and so the results are always sorted."""
    axis = checked_axis(x.rank, axis)
    require(0 <= k <= x.shape[axis], f"there are not {k} elements to take")
    dtype = chosen(output_indices_dtype, {"int32": torch.int32, "uint16": torch.uint16})
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    types = (shape, x.dtype), (shape, torch.int32)
    top, positions = in_pytorch("topk", SORTS, mil_topk, [x, k, axis, ascending], *types)
    return [top, ops.cast(positions, dtype)] if return_indices else [top]


@lowers("lstm")
def lstm(
    x: Node,
    initial_h: Node,
    initial_c: Node,
    weight_ih: Node,
    weight_hh: Node,
    bias: Node | None = None,
    peephole: Node | None = None,
    weight_ih_back: Node | None = None,
    weight_hh_back: Node | None = None,
    bias_back: Node | None = None,
    peephole_back: Node | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    activation: str = "tanh",
    clip: float | None = None,
) -> list[Node]:
    passes = chosen(
        direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    )
    names = (recurrent_activation, cell_activation, activation)
    for name in names:
        chosen(name, ACTIVATIONS)
    cell = (*names, clip)
    (length, batch, _), hidden = x.shape, weight_hh.shape[-1]
    states = {initial_h.shape, initial_c.shape}
    require(length and states == {(batch, len(passes) * hidden)}, "its states do not fit its input")
    weights = (
        (weight_ih, weight_hh, bias, peephole),
        (weight_ih_back, weight_hh_back, bias_back, peephole_back),
    )
    results = []
    for number, backwards in enumerate(passes):
        h, c = (ops.narrow(state, 1, number * hidden, hidden) for state in (initial_h, initial_c))
        ordered = ops.flip(x, [0] * backwards)
        sequence, h, c = _one_pass(cell, ordered, h, c, *weights[number])
        sequence = ops.flip(sequence, [0] * backwards) if output_sequence else ops.unsqueeze(h, 0)
        results.append((sequence, h, c))
    return [ops.concat(parts, -1) for parts in zip(*results, strict=True)]


def _one_pass(
    cell: Sequence[Any],
    x: Node,
    h: Node,
    c: Node,
    from_input: Node | None,
    from_hidden: Node | None,
    bias: Node | None,
    peepholes: Node | None,
) -> list[Node]:
    """The input's part of the gates, for every step at once, is a generated matmul."""
    hidden, wide = h.shape[1], compute_type(x.dtype)
    if from_input is None or from_hidden is None:
        raise FuserError("it has no weights for its backward pass")
    peepholes = peepholes or ops.full((3 * hidden,), 0, x.dtype)
    sizes = from_input.shape[0], from_hidden.shape, peepholes.shape
    require(sizes == (4 * hidden, (4 * hidden, hidden), (3 * hidden,)), "its weights do not fit")
    driven = ops.matmul(x, ops.transpose(ops.cast(from_input, x.dtype)), dtype=wide)
    if bias is not None:
        driven = ops.add(driven, ops.broadcast(ops.cast(bias, wide), driven.shape))
    shapes = ((x.shape[0], *h.shape), h.shape, h.shape)
    operands = [driven, h, c, from_hidden, peepholes]
    reason = "each of its steps needs the one before"
    return in_pytorch(
        "lstm", reason, mil_lstm, [*operands, *cell], *((shape, h.dtype) for shape in shapes)
    )
