"""The fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`."""

import math

from fuser.frontends.aten.table.registry import lowers
from fuser.frontends.oplib import require
from fuser.frontends.oplib.contractions import linear
from fuser.frontends.oplib.norms import layer_norm
from fuser.ir import ops
from fuser.ir.nodes import Node

# The `mask_type` of a mask with a row of keys for each sequence.
_PADDING = 1


@lowers("_native_multi_head_attention.default")
def multi_head_attention(
    query: Node,
    key: Node,
    value: Node,
    width: int,
    heads: int,
    in_weight: Node,
    in_bias: Node,
    out_weight: Node,
    out_bias: Node,
    mask: Node | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None = None,
) -> tuple[Node, Node | None]:
    """Wherever the mask is not zero, a key is hidden."""
    require(query.numel, "it has no elements")

    def projected(x: Node, third: int) -> Node:
        weight, bias = (ops.narrow(t, 0, third * width, width) for t in (in_weight, in_bias))
        by_head = ops.reshape(linear(x, weight, bias), (*x.shape[:2], heads, width // heads))
        return ops.transpose(by_head, 1, 2)

    q, k, v = map(projected, (query, key, value), range(3))
    scores = ops.matmul(q, ops.transpose(k), dtype=ops.widen(q).dtype)
    scores = ops.mul(scores, 1 / math.sqrt(width // heads))
    if mask is not None:
        if mask_type == _PADDING and mask.rank == 2:
            mask = ops.unsqueeze(ops.unsqueeze(mask, 1), 1)
        scores = ops.where(ops.apply("ne", mask, 0), -math.inf, scores)
    weights = ops.cast(ops.softmax(scores, -1), v.dtype)
    mixed = ops.reshape(ops.transpose(ops.matmul(weights, v), 1, 2), query.shape)
    if average_weights:
        weights = ops.reduce("mean", weights, [1])
    return linear(mixed, out_weight, out_bias), weights if need_weights else None


@lowers("_transformer_encoder_layer_fwd.default")
def encoder_layer(
    x: Node,
    width: int,
    heads: int,
    in_weight: Node,
    in_bias: Node,
    out_weight: Node,
    out_bias: Node,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_scale: Node,
    first_shift: Node,
    second_scale: Node,
    second_shift: Node,
    up_weight: Node,
    up_bias: Node,
    down_weight: Node,
    down_bias: Node,
    mask: Node | None = None,
    mask_type: int | None = None,
) -> Node:
    def attend(x: Node) -> Node:
        layer = width, heads, in_weight, in_bias, out_weight, out_bias
        return multi_head_attention(x, x, x, *layer, mask, False, False, mask_type)[0]

    def feed_forward(x: Node) -> Node:
        activation = ops.gelu if use_gelu else ops.relu
        return linear(activation(linear(x, up_weight, up_bias)), down_weight, down_bias)

    blocks = (attend, first_scale, first_shift), (feed_forward, second_scale, second_shift)
    for block, scale, shift in blocks:
        if norm_first:
            x = ops.add(x, block(layer_norm(x, [width], scale, shift, epsilon)))
        else:
            x = layer_norm(ops.add(x, block(x)), [width], scale, shift, epsilon)
    return x
