"""Steps that change a tensor through its views, or join, pad or scatter it and cut it again.

They give indices that are valid only under a mask, which is where fusion is hardest to get right.
"""

import torch

from tests.fuzz import steps
from tests.fuzz.program import Kind
from tests.fuzz.steps import cut, permute, rearrange, reshape, step, unary
from tests.fuzz.writer import FLOATS, INTEGERS, Rejected

_SOME = range(1, 6)
_NUMBERS = (*FLOATS, *INTEGERS)


def _split(w, x):
    """`(view, axis, count)`: a view of `x` whose axis divides into that many equal parts."""
    if w.chance(0.7):
        x = reshape(w, x, w.between(2, 3))
    if w.chance(0.15) and w[x].ndim > 1:
        x = permute(w, x)
    ways = [(a, n) for a, size in enumerate(w[x].shape) for n in (2, 3) if size and size % n == 0]
    if not ways:
        raise Rejected
    return x, *w.one_of(*ways)


def _parts(w, x, axis, count):
    length = w[x].shape[axis] // count
    interleaved = w.chance(0.15)
    cuts = (
        f"{n}::{count}" if interleaved else f"{n * length}:{(n + 1) * length}" for n in range(count)
    )
    return [w.emit(f"{x}[{':, ' * axis}{each}]", Kind.MOVES) for each in cuts]


def _mapped(w, x):
    return unary(w, x) if w[x].is_floating_point() else w.emit(f"{x} + 3", Kind.ARITHMETIC)


def _computed(w):
    """A value that is seldom an argument or a weight, since those are never recomputed."""
    x = w.pick(_SOME, _NUMBERS)
    return _mapped(w, x) if x in w.program.leaves and w.chance(0.8) else x


def _change(w, target, siblings=()):
    shape, dtype = w[target].shape, w[target].dtype
    match w.one_of("operand", "operand", "function", "function", "copy", "mask"):
        case "operand":
            others = [each for each in siblings if each != target]
            other = w.one_of(*others) if others and w.chance(0.4) else None
            other = other or w.partner(shape, dtype, broadcasts=True)
            w.change(target, f"{w.one_of('add_', 'mul_', 'sub_')}({other})", Kind.ARITHMETIC)
        case "function" if dtype.is_floating_point and w.chance(0.5):
            w.change(target, w.one_of("tanh_()", "sigmoid_()", "div_(3)"), Kind.ROUNDS)
        case "function":
            method = w.one_of("neg_()", "mul_(2)", "relu_()", "zero_()", "fill_(2)")
            w.change(target, method, Kind.ARITHMETIC)
        case "copy":
            w.change(target, f"copy_({_mapped(w, w.one_of(target, *siblings))})", Kind.MOVES)
        case "mask":
            mask = w.partner(shape, torch.bool, broadcasts=True)
            w.change(target, f"masked_fill_({mask}, 2)", Kind.MOVES)


def _read_again(w, whole, split=None):
    """Reshapes or slices `whole`, most often as it was split before, and computes on that."""
    if w.chance(0.3):
        whole = _mapped(w, whole)
    if w.chance(0.2):
        return cut(w, reshape(w, whole))
    if split and w.chance(0.7) and w[split[0]].numel() == w[whole].numel():
        view = w.emit(f"{whole}.reshape({tuple(w[split[0]].shape)})", Kind.MOVES)
        split = view, *split[1:]
    else:
        split = _split(w, whole)
    first, second = w.random.sample(_parts(w, *split), 2)
    result = w.emit(f"{first} {w.one_of(*'+-*')} {second}", Kind.ARITHMETIC)
    return w.emit(f"{result}.sum({w.axis(result)})", Kind.ROUNDS) if w.chance(0.3) else result


@step(3)
def change_a_view(w):
    target = w.pick(_SOME, _NUMBERS)
    for _ in range(w.between(0, 2)):
        target = w.one_of(cut, cut, permute, reshape, _diagonal)(w, target)
    _change(w, target)


def _diagonal(w, x):
    return w.emit(f"{x}.diagonal({w.between(-1, 1)}, {w.axis(x)}, {w.axis(x)})", Kind.MOVES)


@step(1)
def change_several_views(w):
    whole = _computed(w)
    for _ in range(w.one_of(1, 1, 2)):
        parts = _parts(w, *(split := _split(w, whole)))
        for part in w.random.sample(parts, w.between(1, len(parts))):
            _change(w, part, parts)
    w.values.append(w.values.pop(w.values.index(whole)))
    if w.chance(0.7):
        _read_again(w, whole, split)


@step(1)
def split_and_join(w):
    whole = _computed(w)
    split = _split(w, whole)
    parts = [_mapped(w, part) if w.chance(0.7) else part for part in _parts(w, *split)]
    if w.chance(0.3):
        w.random.shuffle(parts)
    join, axis = w.one_of("cat", "cat", "cat", "stack"), w.one_of(split[1], w.axis(parts[0]))
    joined = w.emit(f"torch.{join}([{', '.join(parts)}], {axis})", Kind.MOVES)
    if w.chance(0.7):
        joined = w.emit(f"{joined}.reshape({tuple(w[whole].shape)})", Kind.MOVES)
    _read_again(w, joined, split)


@step(1)
def pad_and_cut(w):
    x = _computed(w)
    if w.chance(0.5):
        x = _mapped(w, w.one_of(*_parts(w, *_split(w, x))))
    axis = w.axis(x)
    size = w[x].shape[axis]
    before, after = w.one_of((0, size), (size, 0), (size, size), (1, -1), (-1, 1), (1, 1))
    sides = [0, 0] * (w[x].ndim - 1 - axis) + [before, after]
    _read_again(w, w.emit(f"F.pad({x}, {sides}, value={w.one_of(0, 0, 2)})", Kind.MOVES))


@step(2)
def scatter(w):
    x = _computed(w)
    axis, dtype = w.axis(x), w[x].dtype
    shape = list(w[x].shape)
    size, long = shape[axis], torch.int64
    if not size:
        raise Rejected
    count = shape[axis] = w.between(1, min(size, 6))
    patch = w.partner(shape, dtype)
    start = w.between(0, size - count)
    along = [-1 if a == axis else 1 for a in range(len(shape))]
    # Only sums and fills have one right answer where an index repeats.
    method, positions, kind = w.one_of(
        (f"index_copy@({axis}, {{}}, {patch})", range(size), Kind.MOVES),
        (f"index_fill@({axis}, {{}}, 2)", size, Kind.MOVES),
        (f"index_add@({axis}, {{}}, {patch})", size, Kind.ROUNDS),
        (f"index_put@([{{}}], {patch})", range(size), Kind.MOVES),
        (f"scatter@({axis}, {{}}.view({along}).expand({shape}), {patch})", range(size), Kind.MOVES),
        (
            f"scatter_add@({axis}, {{}}.reshape({along}).expand({shape}), {patch})",
            size,
            Kind.ROUNDS,
        ),
        (f"slice_scatter({patch}, {axis}, {start}, {start + count})", None, Kind.MOVES),
        (f"select_scatter({patch}.select({axis}, 0), {axis}, {start})", None, Kind.MOVES),
    )
    if "index_put" in method and axis:
        raise Rejected
    if "@" not in method and w.is_overlapping_windows(x):
        raise Rejected  # eager's copy keeps the overlap, so its write shows in other windows too
    method = method.format(positions and w.leaf([count], long, positions))
    if "@" in method and w.chance(0.5):
        w.change(x, method.replace("@", "_"), kind)
    else:
        x = w.emit(f"{x}.{method.replace('@', '')}", kind)
    if w.chance(0.7):
        _read_again(w, x)


ALIASING_STEPS = (
    *[change_several_views, split_and_join] * 3,
    *[change_a_view, pad_and_cut, scatter] * 2,
    *(unary, steps.binary, steps.reduce, steps.concatenate, steps.gather, steps.multiply),
    *(rearrange, steps.cast),
)
