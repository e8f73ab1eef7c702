"""The steps that random programs are made of. Each writes a line or a few."""

import math

import torch

from tests.fuzz.program import Kind
from tests.fuzz.writer import DTYPES, FLOATS, INTEGERS, Rejected

STEPS = []
_SOME = range(1, 6)
_NUMBERS = (*FLOATS, *INTEGERS)


def step(weight):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


def _operand(w, ranks, roomy_shape):
    """Floats that the program has or, now and then, new ones of a shape that suits the step."""
    if not w.values or w.chance(0.35):
        w.values.append(w.leaf(roomy_shape, w.one_of(*FLOATS)))
    return w.pick(ranks, FLOATS)


@step(6)
def unary(w, x=None):
    x = x or w.pick(dtypes=FLOATS)
    smooth = (
        *("{}.tanh()", "{}.sigmoid()", "{}.sin()", "{}.cos()", "{}.erf()", "{}.atan()"),
        *("F.gelu({})", "F.silu({})", "F.softplus({})", "F.elu({})", "F.hardswish({})"),
        *("{}.clamp(max=3).exp()", "({}.abs() + 1).log()", "({}.abs() + 0.5).rsqrt()"),
        *("{} / 3", "({}.abs() + 0.5) ** 1.5", "F.leaky_relu({}, 0.1)", "{} * 0.3 + 1"),
    )
    plain = ("{}.relu()", "-{}", "{}.abs()", "{}.clamp(-1, 0.5)", "{} + 1", "{} * 2", "{} ** 2")
    if w.chance(0.5):
        return w.emit(w.one_of(*smooth).format(x), Kind.ROUNDS)
    return w.emit(w.one_of(*plain).format(x), Kind.ARITHMETIC)


@step(6)
def binary(w):
    x = w.pick()
    y = w.partner(w[x].shape, w.one_of(*DTYPES) if w.chance(0.1) else w[x].dtype, broadcasts=True)
    if w[x].is_floating_point() and w.chance(0.15):
        return w.emit(f"{x} / ({y}.abs() + 1)", Kind.ROUNDS)
    form = w.one_of("{} + {}", "{} - {}", "{} * {}", "torch.maximum({}, {})", "{}.minimum({})")
    return w.emit(form.format(*w.random.sample([x, y], 2)), Kind.ARITHMETIC)


@step(2)
def integers(w):
    x = w.pick(dtypes=(*INTEGERS, torch.bool))
    y = w.partner(w[x].shape, w[x].dtype, broadcasts=True)
    form = w.one_of(
        *("{0} & {1}", "{0} | {1}", "{0} ^ {1}", "~{0}", "-{0}", "{0}.abs()", "{0} * 77 + 100"),
        *("{0} // ({1} | 1)", "{0} % ({1} | 1)", "{0}.fmod({1} | 1)", "{0} // 3", "{0} % 5"),
        *("{0} << ({1} & 7)", "{0} >> ({1} & 7)", "{0}.clamp(2, 50)", "{0} * 0.25"),
    )
    if w[x].dtype == torch.bool and "& 7" in form:
        raise Rejected  # PyTorch runs that, but does not trace it
    return w.emit(form.format(x, y), Kind.ARITHMETIC)


@step(2)
def discrete(w):
    x = w.pick(exact=True)
    y = w.partner(w[x].shape, w[x].dtype, exact=True, broadcasts=True)
    form = w.one_of(
        *("{0} < {1}", "{0} >= {1}", "{0} == {1}", "{0} != {1}", "{0} > 0.1", "{0} <= 1"),
        *("{0}.floor()", "{0}.round()", "{0}.trunc()", "{0}.sign()", "{0}.isnan()", "{0} % 2"),
    )
    return w.emit(form.format(x, y), Kind.ARITHMETIC)


@step(2)
def choose(w):
    x = w.pick()
    mask = w.partner(w[x].shape, torch.bool, broadcasts=True)
    y = w.partner(w[x].shape, w[x].dtype, broadcasts=True)
    form = w.one_of("torch.where({1}, {0}, {2})", "{0}.masked_fill({1}, 2)", "{0}.tril(1)")
    return w.emit(form.format(x, mask, y), Kind.MOVES)


@step(3)
def cast(w):
    x, dtype = w.pick(), w.one_of(*DTYPES, *[torch.float16, torch.bfloat16] * 3)
    if w[x].is_floating_point() and dtype in INTEGERS and not w[x].isfinite().all():
        raise Rejected  # C leaves that undefined
    narrowed = w.emit(f"cast({x}, {dtype})", Kind.ARITHMETIC)
    if w.chance(0.4):
        w.emit(f"cast({narrowed}, {w[x].dtype}) - {x}", Kind.ARITHMETIC)


@step(4)
def reshape(w, x=None, rank=None):
    x = x or w.pick()
    remaining, sizes = w[x].numel(), []
    for _ in range((rank or w.between(1, 4)) - 1):
        divisors = [n for n in range(1, 66) if remaining % n == 0]
        sizes.append(w.one_of(*divisors))
        remaining //= sizes[-1]
    shape = w.random.sample([*sizes, remaining], len(sizes) + 1)
    return w.emit(f"{x}.reshape({shape})", Kind.MOVES)


@step(4)
def permute(w, x=None):
    x = x or w.pick(range(2, 6))
    return w.emit(f"{x}.permute({w.random.sample(range(w[x].ndim), w[x].ndim)})", Kind.MOVES)


@step(3)
def cut(w, x=None):
    x = x or w.pick(_SOME)
    axis = w.axis(x)
    size = w[x].shape[axis]
    start = w.between(0, size // 2)
    part = f"{start}:{w.between(min(start + 1, size), size)}:{w.one_of(1, 1, 2, 3)}"
    return w.emit(f"{x}[{':, ' * axis}{start if w.chance(0.2) else part}]", Kind.MOVES)


@step(4)
def rearrange(w, x=None):
    x = x or w.pick(_SOME)
    axis, count = w.axis(x), w.between(2, 4)
    sides = [w.between(-1, 3) for _ in range(2 * w.between(1, min(2, w[x].ndim)))]
    spread = (*[-1] * axis, count, *[-1] * (w[x].ndim - axis))
    expression = w.one_of(
        f"{x}.flip({axis})",
        f"{x}.roll({w.between(-5, 5)}, {axis})",
        f"{x}.unsqueeze({axis}).expand({spread})",
        f"{x}.repeat({[count if a == axis else 1 for a in range(w[x].ndim)]})",
        f"{x}.repeat_interleave({count}, {axis})",
        f"{x}.unfold({axis}, {count}, {w.between(1, 3)})",
        f"{x}.diagonal({w.between(-1, 1)}, {axis}, {w.axis(x)})",
        f"{x}.contiguous()",
        f"F.pad({x}, {sides})",
        f"F.pad({x}, {sides}, value={w.one_of(1, -2, 3)})",
        f"F.pad({x}, {list(map(abs, sides))}, '{w.one_of('reflect', 'replicate', 'circular')}')",
    )
    return w.emit(expression, Kind.MOVES)


@step(3)
def concatenate(w):
    x = w.pick(_SOME)
    axis, parts = w.axis(x), [x]
    for _ in range(w.between(1, 2)):
        shape = list(w[x].shape)
        shape[axis] = w.one_of(shape[axis], w.size(17))
        parts.insert(w.between(0, len(parts)), w.partner(shape, w[x].dtype))
    join = "stack" if len({w[part].shape for part in parts}) == 1 and w.chance(0.5) else "cat"
    return w.emit(f"torch.{join}([{', '.join(parts)}], {axis})", Kind.MOVES)


@step(3)
def gather(w):
    x = w.pick(_SOME)
    axis = w.axis(x)
    size, shape = w[x].shape[axis], list(w[x].shape)
    shape[axis] = w.size(17)
    if not size:
        raise Rejected
    form, positions = w.one_of(
        (f"{x}.gather({axis}, {{}})", shape),
        (f"{x}.index_select({axis}, {{}})", [w.size(33)]),
        (f"{x}[{':, ' * axis}{{}} - {w.one_of(0, size)}]", [w.size(5), w.size(5)]),
    )
    return w.emit(form.format(w.leaf(positions, torch.int64, size)), Kind.MOVES)


@step(6)
def reduce(w):
    x = w.pick(_SOME)
    axes = sorted({w.axis(x) for _ in range(w.between(1, 3))})
    keep = f"keepdim={w.chance(0.6)}"
    expression, kind = w.one_of(
        *((f"{x}.{op}({axes}, {keep})", Kind.ROUNDS) for op in ("sum", "sum", "mean", "var")),
        *((f"{x}.{op}({axes}, {keep})", Kind.MOVES) for op in ("amax", "amin", "any", "all")),
        *((f"{x}.{op}({axes[0]}, {keep})", Kind.MOVES) for op in ("argmax", "argmin")),
        (f"{x}.logsumexp({axes}, {keep})", Kind.ROUNDS),
        (f"{x}.norm(dim={axes}, {keep})", Kind.ROUNDS),
        (f"{x}.clamp(-1, 1).prod({axes[0]}, {keep})", Kind.ROUNDS),
        (f"{x}{'.cumsum' if w[x].shape[axes[0]] < 34 else '.sum'}({axes[0]})", Kind.ROUNDS),
    )
    reduced = w.emit(expression, kind)
    return (
        w.emit(f"{x} {w.one_of(*'+-*')} {reduced}", Kind.ARITHMETIC) if w.chance(0.4) else reduced
    )


@step(2)
def find_extreme(w):
    """Rounding may move the place of an extreme, but there is one, and it holds the extreme."""
    x = w.pick(_SOME, FLOATS)
    axis, op = w.one_of(w.axis(x), -1), w.one_of("max", "min")
    along, never = f"({axis}, keepdim=True)", "-inf" if op == "max" else "inf"
    expression = w.one_of(
        f"{x}.gather({axis}, {x}.arg{op}{along})",
        f"{x}.masked_fill({x} != {x}.a{op}{along}, {never}).a{op}{along}",
    )
    return w.emit(expression, Kind.MOVES)


@step(5)
def normalise(w):
    x = _operand(w, range(2, 6), [w.size(2), w.one_of(4, 6, 12), w.one_of(5, 9), w.one_of(7, 12)])
    shape, dtype, axis = tuple(w[x].shape), w[x].dtype, w.axis(x)
    last = shape[-w.between(1, 2) :]
    groups = w.one_of(1, *(n for n in range(1, shape[1] + 1) if shape[1] % n == 0))
    mean, of_squares = (f"{term}.mean({axis}, keepdim=True)" for term in (x, f"({x} * {x})"))
    form, sizes = w.one_of(
        (f"{x}.softmax({axis})", ()),
        (f"{x}.log_softmax({axis})", ()),
        (f"F.layer_norm({x}, {last}, {{}}, {{}}, 0.01)", last),
        (f"F.rms_norm({x}, {last}, {{}}, 0.01)", last),
        *[(f"F.group_norm({x}, {groups}, {{}}, {{}}, 0.01)", shape[1:2])] * 3,
        (f"({x} - {mean}) * ({of_squares} - {mean} ** 2 + 9).rsqrt()", ()),
        (f"F.batch_norm({x}, {{}}, {{}}.abs() + 0.5, {{}}, {{}})", shape[1:2]),
        (f"({x} - {mean}) / (({x} - {mean}).square().mean({axis}, keepdim=True) + 1).sqrt()", ()),
    )
    # PyTorch folds these together in an order of its own, which would show beside an inf.
    vectors = [w.leaf(sizes, dtype, "normal") for _ in range(form.count("{}"))]
    return w.emit(form.format(*vectors), Kind.ROUNDS)


@step(6)
def multiply(w):
    x = w.pick(_SOME, FLOATS if w.chance(0.9) else _NUMBERS)
    (*batch, depth), dtype, columns = w[x].shape, w[x].dtype, w.size(65)
    if w.chance(0.5):
        for _ in range(w.one_of(1, 1, 1, 3)):
            bias = w.leaf([columns], dtype) if w.chance(0.5) else None
            weight = w.leaf([columns, depth], dtype)
            product = w.emit(f"F.linear({x}, {weight}, {bias})", Kind.MULTIPLIES)
        return product
    outer = [1 if w.chance(0.2) else size for size in batch[:-1]]
    y = w.partner([*outer, depth, columns], dtype)
    expression = w.one_of(f"{x} @ {y}", f"{x} @ {y}", f"{x} @ {x}.mT", f"{x}.mT @ {x}")
    return w.emit(expression, Kind.MULTIPLIES)


@step(2)
def gate(w):
    x = w.pick(range(2, 5), FLOATS)
    weight = w.leaf([2 * w.one_of(w.size(48), 80), w[x].shape[-1]], w[x].dtype)
    both = w.emit(f"F.linear({x}, {weight})", Kind.MULTIPLIES)
    halves = [w.emit(f"{both}.chunk(2, -1)[{half}]", Kind.MOVES) for half in (0, 1)]
    w.random.shuffle(halves)
    return w.emit(f"{halves[0]} * {unary(w, halves[1])}", Kind.ARITHMETIC)


@step(3)
def feed_forward(w):
    x = w.pick(range(2, 5), FLOATS)
    width, dtype = w.one_of(w.size(65), 128, 192), w[x].dtype
    hidden = w.emit(f"F.linear({x}, {w.leaf([width, w[x].shape[-1]], dtype)})", Kind.MULTIPLIES)
    if w.chance(0.5):
        hidden = w.emit(f"F.layer_norm({hidden}, [{width}], eps=0.01)", Kind.ROUNDS)
    hidden = unary(w, hidden)
    return w.emit(f"F.linear({hidden}, {w.leaf([w.size(65), width], dtype)})", Kind.MULTIPLIES)


@step(1)
def fall_back(w):
    x = w.pick(_SOME, FLOATS)
    return w.emit(f"torch.special.i0e({x})", Kind.ROUNDS)


def _image(w):
    sides = [w.size(12) + 1 for _ in range(w.one_of(1, 2, 2))]
    x = _operand(w, _SOME, [w.size(2), w.one_of(w.size(48), 16, 33), *sides])
    return x if w[x].ndim >= 3 else reshape(w, x, w.between(3, 4))


@step(5)
def convolve(w):
    x = _image(w)
    channels, rank = w[x].shape[1], w[x].ndim - 2
    groups = w.one_of(1, 1, max(channels, 1), math.gcd(channels, 6))
    outputs = groups * w.size(24 // groups)
    taps, stride, dilation = ([w.one_of(1, *sizes) for _ in range(rank)] for sizes in _WINDOWS)
    padding = [w.between(0, size - 1) for size in taps]
    bias = w.leaf([outputs], w[x].dtype) if w.chance(0.5) else None
    if w.chance(0.2):
        kernel = w.leaf([channels, outputs // groups, *taps], w[x].dtype)
        call = f"conv_transpose{rank}d({x}, {kernel}, {bias}, {stride}, {padding}, 0, {groups})"
    else:
        kernel = w.leaf([outputs, channels // groups, *taps], w[x].dtype)
        call = f"conv{rank}d({x}, {kernel}, {bias}, {stride}, {padding}, {dilation}, {groups})"
    if not all(w[name].isfinite().all() for name in (x, kernel)):
        raise Rejected  # whether padding's zeros meet an inf differs among PyTorch's own backends
    return w.emit(f"F.{call}", Kind.MULTIPLIES)


# The taps, strides and dilations beside 1.
_WINDOWS = (2, 3, 3), (1, 2), (1, 1, 2)


@step(3)
def pool(w):
    x = _image(w)
    rank, size = w[x].ndim - 2, w.between(2, 3)
    window = f"{x}, {size}, {w.between(1, 3)}, {w.between(0, 1)}, ceil_mode={w.chance(0.3)}"
    smooth = ("linear", "bilinear", "trilinear")[rank - 1]
    expression, kind = w.one_of(
        (f"F.max_pool{rank}d({window})", Kind.MOVES),
        (f"F.avg_pool{rank}d({window}, count_include_pad={w.chance(0.5)})", Kind.ROUNDS),
        (f"F.adaptive_avg_pool{rank}d({x}, {w.between(1, 4)})", Kind.ROUNDS),
        (f"F.interpolate({x}, scale_factor={w.one_of(2, 0.5, 1.5)})", Kind.MOVES),
        (f"F.interpolate({x}, scale_factor=2, mode='{smooth}')", Kind.ROUNDS),
    )
    if "mode='" in expression and not w[x].isfinite().all():
        raise Rejected  # as for a convolution's padding
    return w.emit(expression, kind)


@step(4)
def attend(w):
    q = _operand(w, range(2, 5), [w.size(2), w.one_of(5, 20, 35), w.one_of(8, 16, 24, 40)])
    (*batch, queries, width), dtype = w[q].shape, w[q].dtype
    keys = w.one_of(w.size(65), 40, 70)
    keys = queries if w.chance(0.4) else keys
    k = w.partner([*batch, keys, width], dtype)
    v = w.partner([*batch, keys, w.one_of(width, w.size(48))], dtype)
    if not all(w[name].isfinite().all() for name in (q, k, v)):
        raise Rejected  # PyTorch's own backends differ on what a masked inf does
    mask_type = w.one_of(None, None, torch.bool, dtype)
    mask = mask_type and w.partner([*batch, queries, keys], mask_type, broadcasts=True)
    if w.chance(0.5):
        call = f"{q}, {k}, {v}, {mask}, is_causal={not mask and w.chance(0.5)}"
        return w.emit(f"F.scaled_dot_product_attention({call})", Kind.MULTIPLIES)
    scores = w.emit(f"{q} @ {k}.mT", Kind.MULTIPLIES)
    scores = w.emit(f"{scores} * {w.one_of(0.125, 0.3, -0.2)}", Kind.ROUNDS)
    if w.chance(0.3):
        scores = unary(w, scores)
    if mask_type == torch.bool:
        scores = w.emit(f"{scores}.masked_fill(~{mask}, -inf)", Kind.MOVES)
    elif mask:
        scores = w.emit(f"{scores} + {mask}", Kind.ROUNDS)
    weights = w.emit(f"{scores}.softmax({w.one_of(-1, -1, -1, -2)})", Kind.ROUNDS)
    return w.emit(f"{weights} @ {v}", Kind.MULTIPLIES)
