"""Random programs around a product that is large enough for large tiles and library calls."""

import contextlib
import itertools
import warnings
from dataclasses import replace
from random import Random

import pytest
import torch

from fuser.codegen.templates import TEMPLATES
from fuser.errors import FuserError
from fuser.runtime.libraries import offers
from fuser.targets import target_of
from tests.fuzz.differential import Case
from tests.fuzz.program import Kind
from tests.fuzz.steps import STEPS
from tests.fuzz.writer import Rejected, Writer

pytestmark = pytest.mark.gpu

PROGRAMS_A_BATCH = 4


def matmul(w, operand):
    m, n, k = w.one_of(128, 130, 256, 300), w.one_of(128, 160, 168, 320), w.one_of(64, 72, 136)
    return f"F.linear({operand(m, k)}, {operand(n, k)}) / 8"


def convolution(w, operand):
    taps, channels = w.one_of(1, 3), w.one_of(64, 128)
    image = operand(w.one_of(2, 3), w.one_of(8, 12), w.one_of(8, 16), channels)
    weight = operand(w.one_of(128, 160), taps, taps, channels)
    operands = ", ".join(f"{x}.permute(0, 3, 1, 2)" for x in (image, weight))
    return f"F.conv2d({operands}, padding={taps // 2}) / 16"


def attention(w, operand):
    queries, keys = w.one_of(40, 128), w.one_of(77, 128)
    operands = ", ".join(operand(2, 2, length, 64) for length in (queries, keys, keys))
    return f"F.scaled_dot_product_attention({operands})"


def random_program(random, dtype):
    w = Writer(random, most_elements=200_000)

    def operand(*shape):
        return w.leaf(shape, dtype, "normal", w.one_of("dense", "dense", "dense", None))

    w.emit(w.one_of(matmul, matmul, convolution, attention)(w, operand), Kind.MULTIPLIES)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(w.between(1, 4)):
            with contextlib.suppress(Rejected):
                w.one_of(*STEPS)(w)
    return w.finished(kept=0.1)


class NotOffered(Exception):
    """No kernel of the program can take the form that was asked for."""


class CaseInForm(Case):
    """A case whose kernels take a template, or a library call, wherever they can."""

    def __init__(self, form, *arguments):
        super().__init__(*arguments)
        self._form = form

    def schedule(self, backend):
        schedule = super().schedule(backend)
        # With few processors, each program takes several tiles.
        target = replace(backend.target, processors=3)
        is_library = self._form == "library"
        candidates = offers.library_configs if is_library else TEMPLATES[self._form].candidates
        configs = {
            step.signature: self.random.choice(offered)
            for step in schedule.generated
            if (offered := list(candidates(step.bundle, target)))
        }
        if not configs:
            raise NotOffered
        return schedule.configured(configs)


def passes(form, dtype, seed):
    """False if the seed has nothing to show."""
    random = Random(f"{form} {dtype} {seed}")
    try:
        CaseInForm(form, random_program(random, dtype), random, "cuda").check()
    except (Rejected, NotOffered):
        return False
    except FuserError as error:
        # Only the compiler can tell for sure that a tile is too large.
        assert "shared memory" in str(error), f"seed {seed}"
        return False
    return True


@pytest.mark.parametrize(
    "batch", [pytest.param(n, marks=[pytest.mark.slow] * (n > 0)) for n in range(10)]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["persistent", "specialised", "library"])
@torch.no_grad()
def test_seeded_programs(form, dtype, batch, monkeypatch):
    target = target_of(torch.device("cuda"))
    if target.backend != "cuda" or (form != "library" and target.architecture != 90):
        pytest.skip(f"it is not for {target.name}")
    monkeypatch.setattr(offers, "LEAST_FLOPS", 1)
    passed = (seed for seed in range(100 * batch, 100 * (batch + 1)) if passes(form, dtype, seed))
    assert len(list(itertools.islice(passed, PROGRAMS_A_BATCH))) == PROGRAMS_A_BATCH
