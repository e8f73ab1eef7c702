"""The fuzzer's programs, with graph breaks at random lines."""

from random import Random

import pytest
import torch

from tests.backend.checking import compiled
from tests.fuzz.differential import Expected
from tests.fuzz.generator import random_program
from tests.fuzz.program import namespace

BREAK = "    torch._dynamo.graph_break()\n"


def aliases(tensors):
    full = [tensor for tensor in tensors if tensor.numel()]
    return [[torch._C._is_alias_of(a, b) for a in full] for b in full]


@pytest.mark.parametrize(
    "seeds", [range(1), pytest.param(range(1, 200), marks=pytest.mark.slow)], ids=str
)
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@torch.no_grad()
def test_results_and_shared_memory_match_eagers(seeds):
    for seed in seeds:
        print("seed", seed)
        program = random_program(random := Random(seed))
        head, *lines = program.source.splitlines(keepends=True)
        leaves = {name: leaf.make() for name, leaf in program.leaves.items()}
        names = namespace() | leaves
        exec(head + "".join(BREAK * (random.random() < 0.25) + line for line in lines), names)
        torch.compiler.reset()
        fast = compiled(names["program"], dynamic=random.random() < 0.3)
        observed = [*fast(*(leaves[name] for name in program.arguments)), *leaves.values()]
        Expected(program, program.eager(), tf32=False).require("the backend", observed)
        assert aliases(observed) == aliases(program.eager())
