"""Attention and rotary embeddings, as ONNX and ONNX Runtime fuse them."""

import math

import torch

from fuser.frontends.onnx.table.registry import RUNTIME, Site, lowers
from fuser.frontends.oplib import contractions, require
from fuser.frontends.oplib.shapes import flatten, split, unflatten
from fuser.ir import ops
from fuser.ir.nodes import Node
from fuser.ir.scalar import compute_type


def _by_head(x: Node, heads: int) -> Node:
    """`[batch, length, width]` as `[batch, heads, length, size]`, unless it is that already."""
    return ops.transpose(unflatten(x, 2, (heads, -1)), 1, 2) if x.rank == 3 else x


def _merged(x: Node) -> Node:
    return flatten(ops.transpose(x, 1, 2), 2)


@lowers("Attention")
def attention(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    *,
    is_causal: bool = False,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    qk_matmul_output_mode: int = 0,
    softcap: float = 0.0,
    site: Site,
) -> Node | None:
    """The plain form. Caches, windows and the other results are left to ONNX's definition."""
    heads = _by_head(q, q_num_heads), _by_head(k, kv_num_heads), _by_head(v, kv_num_heads)
    if softcap or any(site.outputs[1:]) or (mask and mask.shape[-1:] != heads[1].shape[2:3]):
        return None
    result = ops.attention(*heads, mask, causal=is_causal, scale=scale)
    return _merged(result) if q.rank == 3 else result


def _visible(mask: Node, batch: int, keys: int) -> Node:
    """Which keys each query sees, from a mask of ones, or from each sequence's end and start."""
    if mask.rank > 1:
        require(mask.rank < 4, "its mask has four axes")
        rows = mask if mask.rank == 3 else ops.unsqueeze(mask, 1)
        return ops.apply("gt", ops.unsqueeze(rows, 1), 0)
    require(mask.numel in (batch, 2 * batch), "its mask is for packed sequences")
    at = ops.iota((keys,), 0, mask.dtype)
    end, *starts = (ops.reshape(each, (batch, 1, 1, 1)) for each in split(mask, batch, 0))
    before = ops.apply("lt", at, end)
    return ops.apply("and", before, ops.apply("ge", at, starts[0])) if starts else before


def _attended(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    bias: Node | None,
    hidden_score: float,
    causal: bool,
    scale: float,
) -> Node:
    """ONNX Runtime's attention. A masked key gets `hidden_score` added, which is finite."""
    (batch, _, queries, _), keys, wide = q.shape, k.shape[2], compute_type(q.dtype)
    added = bias and ops.cast(bias, wide)
    if mask is not None:
        penalty = ops.where(_visible(mask, batch, keys), 0, ops.full((), hidden_score, wide))
        added = ops.add(added, penalty) if added else penalty
    if causal and keys != queries:  # the queries are the last of the keys
        ahead = ops.sub(ops.iota((queries, keys), 1), ops.iota((queries, keys), 0))
        hidden = ops.apply("gt", ahead, keys - queries)
        added, causal = ops.where(hidden, -math.inf, added or ops.full((), 0, wide)), False
    return _merged(ops.attention(q, k, v, added, causal=causal, scale=scale or None))


@lowers(RUNTIME + "Attention")
def projected_attention(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    attention_bias: Node | None = None,
    *,
    num_heads: int,
    unidirectional: bool = False,
    qkv_hidden_sizes: list[int] | None = None,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    do_rotary: bool = False,
    past_present_share_buffer: bool = False,
) -> list[Node]:
    require(not do_rotary and not past_present_share_buffer, "it rotates, or shares its cache")
    projected = contractions.linear(x, ops.transpose(weight), bias)
    widths = qkv_hidden_sizes or weight.shape[1] // 3
    q, k, v = (_by_head(part, num_heads) for part in split(projected, widths, 2))
    if past is not None:
        k, v = (ops.concat([ops.select(past, 0, n), new], 2) for n, new in enumerate((k, v)))
    result = _attended(q, k, v, mask, attention_bias, mask_filter_value, unidirectional, scale)
    if k.shape != v.shape:
        return [result]
    return [result, ops.concat([ops.unsqueeze(k, 0), ops.unsqueeze(v, 0)], 0)]


@lowers(RUNTIME + "MultiHeadAttention")
def multi_head_attention(
    q: Node,
    k: Node | None = None,
    v: Node | None = None,
    bias: Node | None = None,
    mask: Node | None = None,
    attention_bias: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    *,
    num_heads: int,
    unidirectional: bool = False,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
) -> list[Node]:
    # What is packed as `[batch, length, heads, 2 or 3, size]` comes apart.
    parts = [
        flatten(ops.select(x, 3, n), 2) if x.rank == 5 else x
        for x in filter(None, (q, k, v))
        for n in range(x.shape[3] if x.rank == 5 else 1)
    ]
    if bias is not None:
        width = parts[0].shape[2]
        biases = split(bias, [width, width, bias.numel - 2 * width], 0)
        # Keys and values that come by head have had theirs added.
        parts = [ops.add(x, b) if x.rank == 3 else x for x, b in zip(parts, biases, strict=True)]
    q, k, v = (_by_head(part, num_heads) for part in parts)
    require(not unidirectional or q.shape[2] == k.shape[2], "it is causal across two sequences")
    if past_key and past_value:
        k, v = ops.concat([past_key, k], 2), ops.concat([past_value, v], 2)
    return [
        _attended(q, k, v, mask, attention_bias, mask_filter_value, unidirectional, scale),
        k,
        v,
    ]


@lowers(RUNTIME + "RotaryEmbedding")
def rotary_embedding(
    x: Node,
    positions: Node,
    cosines: Node,
    sines: Node,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: bool = False,
) -> Node:
    require(scale == 1 and not is_packed_batching, "it scales, or its batch is packed")
    half = rotary_embedding_dim // 2 or cosines.shape[1]
    heads = _by_head(x, num_heads or x.shape[-1] // (2 * half))
    if positions.numel == 1:  # the first position
        positions = ops.add(
            ops.reshape(positions, ()), ops.iota((1, heads.shape[2]), 1, torch.int64)
        )
    cos, sin = (ops.unsqueeze(ops.widen(ops.take(t, 0, positions)), 1) for t in (cosines, sines))
    step, second = (2, 1) if interleaved else (1, half)
    a, b = (ops.widen(ops.narrow(heads, 3, start, half, step)) for start in (0, second))
    turned = ops.sub(ops.mul(a, cos), ops.mul(b, sin)), ops.add(ops.mul(b, cos), ops.mul(a, sin))
    axis = 4 if interleaved else 3
    joined = flatten(ops.concat([ops.unsqueeze(part, axis) for part in turned], axis), 3)
    rest = ops.narrow(heads, 3, 2 * half, heads.shape[3] - 2 * half)
    result = ops.concat([ops.cast(joined, x.dtype), rest], 3)
    return _merged(result) if x.rank == 3 else result
