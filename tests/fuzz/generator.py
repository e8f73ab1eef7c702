"""Random programs: half of any ops, and half about views of one small tensor."""

import contextlib
import warnings

from tests.fuzz.aliasing import ALIASING_STEPS
from tests.fuzz.steps import STEPS
from tests.fuzz.writer import FLOATS, Rejected, Writer

# Starts from which sums are long enough to split, and tensors large enough for several tiles.
_ROOMY_SHAPES = (
    *((5, 130), (33, 96), (2, 17, 72), (2, 40, 48), (3, 600), (520, 6), (2, 2, 35, 24)),
    *((1, 32, 5, 6), (2, 20, 4, 7), (1, 48, 19), (2, 12, 9, 11), (1, 16, 3, 4, 5), (1, 6, 20, 21)),
)
# Sizes with many divisors, so that different views of a tensor have parts of equal size.
_DIVISIBLE_SHAPES = ((5, 12), (9, 12), (4, 6), (8, 8), (2, 3, 8), (3, 4, 4), (2, 2, 6, 4), (48,))


def random_program(random):
    if random.random() > 0.5:
        w, steps, most, kept = Writer(random, 600), ALIASING_STEPS, 5, 0.2
        w.values.append(w.leaf(w.one_of(*_DIVISIBLE_SHAPES), w.one_of(*FLOATS)))
    else:
        w, steps, most, kept = Writer(random), STEPS, 9, 0.08
        if w.chance(0.6):
            w.values.append(w.leaf(w.one_of(*_ROOMY_SHAPES), w.one_of(*FLOATS)))
    with warnings.catch_warnings(action="ignore"):
        for _ in range(w.between(2, most)):
            with contextlib.suppress(Rejected):
                w.one_of(*steps)(w)
    return w.finished(kept)
