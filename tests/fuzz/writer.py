"""Writes a program a line at a time, and runs each line to learn what the next may do."""

import math
import re

import numpy as np
import torch

from tests.fuzz.program import LAYOUTS, NAMES, Kind, Leaf, Line, Program, namespace, widened

FLOATS = (torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
DTYPES = (*FLOATS, *FLOATS, *INTEGERS, torch.bool)
_SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 15, 16, 17, 24, 31, 32, 33, 48, 65, 130, 300)
_LARGEST_VALUE = 3000


class Rejected(Exception):
    """The line is not valid PyTorch, or has no one right answer."""


class Writer:
    """A program being written. Its tensors have about `most_elements` at the most.

    A value is `exact` if every right implementation gives the same bits for it.
    """

    def __init__(self, random, most_elements=12_000):
        self.random, self.program, self.most_elements = random, Program(), most_elements
        self.exact, self.values = set(), []
        self._eager, self._wide = namespace(), namespace(wide=True)
        self._has_specials, self._has_empties = self.chance(0.15), self.chance(0.08)

    def __getitem__(self, name):
        return self._eager[name]

    def chance(self, probability):
        return self.random.random() > 1 - probability

    def one_of(self, *options):
        return self.random.choice(options)

    def between(self, low, high):
        return self.random.randint(low, high)

    def size(self, most=300):
        if self._has_empties and self.chance(0.15):
            return 0
        return self.one_of(*(size for size in _SIZES if size <= max(most, 1)))

    def shape(self, rank):
        sizes = []
        for _ in range(rank):
            sizes.append(self.size(self.most_elements // 2 // max(1, math.prod(sizes))))
        return tuple(self.random.sample(sizes, rank))

    def axis(self, name):
        if not self[name].ndim:
            raise Rejected
        return self.between(0, self[name].ndim - 1)

    def leaf(self, shape, dtype, values=None, layout=None):
        if math.prod(shape) > 2 * self.most_elements:
            raise Rejected
        number = len(self.program.leaves)
        name = f"{self.one_of('x', 'w') if number else 'x'}{number}"
        special = self._has_specials and self.chance(0.4)
        values = values or ("special" if special else self.one_of("normal", "normal", "coarse"))
        layout = "dense" if isinstance(values, range) else layout or self.one_of(*LAYOUTS)
        leaf = Leaf(tuple(shape), dtype, layout, values, self.between(0, 999))
        self.program.leaves[name] = leaf
        self._eager[name], self._wide[name] = leaf.make(), leaf.make(wide=True)
        self.exact.add(name)
        return name

    def pick(self, ranks=range(6), dtypes=DTYPES, *, exact=False):
        """A value that fits, most often the latest one. If there is none, a new leaf."""
        fitting = [
            name
            for name in self.values
            if self[name].ndim in ranks
            and self[name].dtype in dtypes
            and (name in self.exact or not exact)
        ]
        if fitting and not self.chance(0.04):
            return self.one_of(*fitting) if self.chance(0.3) else fitting[-1]
        usual = [rank for rank in ranks if 2 <= rank <= 4]
        rank = self.one_of(*ranks, *usual, *usual)
        self.values.append(self.leaf(self.shape(rank), self.one_of(*dtypes)))
        return self.values[-1]

    def partner(self, shape, dtype, *, exact=False, broadcasts=False):
        """A value of this shape and type: one that the program has, or a new leaf."""
        count = math.prod(shape)
        alike = [
            name
            for name in self.values
            if (self[name].numel(), self[name].dtype) == (count, dtype)
            and (name in self.exact or not exact)
        ]
        if alike and self.chance(0.5):
            name = self.one_of(*alike)
            same = self[name].shape == tuple(shape)
            return name if same else self.emit(f"{name}.reshape({tuple(shape)})", Kind.MOVES)
        if broadcasts and self.chance(0.6):
            shape = [1 if self.chance(0.4) else n for n in shape][self.between(0, len(shape)) :]
        return self.leaf(shape, dtype)

    def emit(self, expression, kind):
        value, wide = self._evaluated(expression)
        exact = self._is_exact(expression, kind, value, wide)
        name = f"v{len(self.program.lines)}"
        self._append(name, expression, kind, exact, value.dtype)
        self._eager[name], self._wide[name] = value, wide
        self.values.append(name)
        self.exact |= {name} if exact else set()
        return name

    def change(self, target, method, kind):
        """Calls an in-place `method`, such as `add_(x1)`, on `target`."""
        self._require_one_result(target, NAMES.findall(method))
        expression = f"{target}.{method}"
        exact = self._is_exact(expression, kind, *self._evaluated(f"{target}.clone().{method}"))
        self._evaluated(expression)
        self._append("_", expression, kind, exact, self[target].dtype)
        if not exact:
            self.exact = {name for name in self.exact if not self.shares_memory(name, target)}

    def _require_one_result(self, target, operands):
        """A change has one right result if no element is written twice, or written and read."""
        if any(
            leaf.layout == "expanded" and self.shares_memory(name, target)
            for name, leaf in self.program.leaves.items()
        ):
            raise Rejected
        written = _addresses(self[target])
        read = (_addresses(self[name]) for name in operands if self.shares_memory(name, target))
        if len(written) < self[target].numel() or not all(map(written.isdisjoint, read)):
            raise Rejected

    def _is_exact(self, expression, kind, value, wide):
        """Rejects a value that is too large, or that has no one right answer."""
        if value.numel() > self.most_elements or value.ndim > 5:
            raise Rejected
        exact = self.exact.issuperset(NAMES.findall(expression))
        if not value.is_floating_point():
            if not (exact and torch.equal(value, wide)):
                raise Rejected
            return True
        if kind is Kind.MOVES and exact:
            return True
        value, wide = value.double().numpy(), wide.numpy()
        finite = np.isfinite(wide)
        specials = np.array_equal(value[~finite], wide[~finite], equal_nan=True)
        value, wide = value[finite], wide[finite]
        if not (specials and np.isfinite(value).all()) or (abs(wide) > _LARGEST_VALUE).any():
            raise Rejected
        return exact and kind is Kind.ARITHMETIC and bool((value == wide).all())

    def _append(self, name, expression, kind, exact, dtype):
        rounds_to = None if exact or kind is Kind.MOVES else dtype
        self.program.lines.append(Line(name, expression, rounds_to, kind is Kind.MULTIPLIES))

    def is_overlapping_windows(self, name):
        return all(self[name].stride()) and len(_addresses(self[name])) < self[name].numel()

    def shares_memory(self, first, second):
        return len({self[name].untyped_storage().data_ptr() for name in (first, second)}) == 1

    def finished(self, kept):
        """Every value that no line reads is a result, and so is a share `kept` of the others."""
        text = " ".join(line.expression for line in self.program.lines)
        read = set(re.findall(r"\w+", text))
        results = [name for name in self.values if name not in read or self.chance(kept)]
        self.program.results = results or self.values[-1:] or [self.pick()]
        used = read | set(self.program.results)
        self.program.leaves = {k: v for k, v in self.program.leaves.items() if k in used}
        return self.program

    def _evaluated(self, expression):
        try:
            code = compile(expression, "<line>", "eval")
            return eval(code, self._eager), widened(eval(code, self._wide))
        except (RuntimeError, ValueError, IndexError, TypeError, ZeroDivisionError):
            raise Rejected from None


def _addresses(tensor):
    memory = torch.arange(tensor.untyped_storage().nbytes() // tensor.itemsize + 1)
    places = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return set(places.flatten().tolist())
