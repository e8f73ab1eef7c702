"""The SASS of the heaviest kernels on sm90, against that of prototypes timed on an H100."""

import re
import subprocess
from dataclasses import dataclass, replace

import pytest
import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget

from fuser.runtime.compiler import job_for
from fuser.targets.config import Config
from perf.planning import Exported
from perf.workloads import WORKLOADS

pytestmark = pytest.mark.slow


def conv_batch_norm():
    """Its accumulator is rounded before any other op."""
    with torch.device("meta"):
        layers = nn.Conv2d(1024, 512, 3, 1, 1, bias=False), nn.BatchNorm2d(512), nn.ReLU()
        return nn.Sequential(*layers).half().eval(), (torch.empty(1, 1024, 14, 14).half(),)


CONFIGS = {
    "attention": Config("attention", 128, 128, warps=8, stages=3),
    "geglu": Config("matmul", 128, 128, 64, warps=8, stages=4),
    "conv_group_norm": Config("conv", 128, 160, 64, warps=8, stages=3),
    "conv_batch_norm": Config("conv", 64, 32, 128, stages=5),
}


@dataclass
class Code:
    """The opcodes of the loop that multiplies, and of all that follows it."""

    loop: list
    epilogue: list


@pytest.fixture
def code(name, tmp_path):
    case = (
        conv_batch_norm()
        if name == "conv_batch_norm"
        else WORKLOADS[f"fusion_{name}_large"].build("meta")
    )
    schedule = Exported(case).plan("sm90", freeze=True).schedule
    step = next(step for step in schedule.steps if step.bundle[0].flops)
    (kernel,) = replace(schedule, steps=(step,)).configured({step.signature: CONFIGS[name]}).kernels
    job = job_for(kernel, schedule.target)
    compiled = triton.compile(job.ast_source(), target=GPUTarget(*job.target), options=job.options)
    (tmp_path / "cubin").write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.nvdisasm.path, "-c", tmp_path / "cubin"]
    ops, labels, loops = [], {}, []
    for line in subprocess.check_output(command, text=True).splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(ops)
        elif (op := re.match(r"\s+/\*\w+\*/\s+(?:@\S+ )?([\w.]+)", line)) and op[1] != "NOP":
            ops.append(op[1] + ".ALL" * ("gsb0, 0x0" in line))
            if (jump := re.search(r"BRA.*(\.L_x_\d+)", line)) and jump[1] in labels:
                loops.append((labels[jump[1]], len(ops)))
    start, end = next(loop for loop in loops if count(ops[slice(*loop)], "HGMMA"))
    return Code(ops[start:end], ops[end:])


def count(ops, pattern):
    return sum(bool(re.match(pattern, op)) for op in ops)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_loop_loads_wide_and_asynchronously_and_neither_spills_nor_serialises(code):
    assert count(code.loop, r"LDG") == count(code.loop, r"LDGSTS.*\.128|LDGDEPBAR") > 0
    assert not count(code.loop + code.epilogue, r"STL|LDL")
    assert count(code.loop, r"WARPGROUP\.DEPBAR.*ALL") <= 1 < count(code.loop, "HGMMA")


@pytest.mark.parametrize("name", ["attention"])
def test_attentions_step_is_within_a_tenth_of_the_prototypes(code):
    assert len(code.loop) <= 1.1 * 470


@pytest.mark.parametrize("name", ["geglu"])
def test_a_gate_takes_few_instructions_for_each_of_a_threads_64_results(code):
    assert len(code.epilogue) <= 24 * 64


@pytest.mark.parametrize("name", ["conv_group_norm"])
def test_a_convolutions_moments_are_within_a_tenth_of_the_prototypes(code):
    assert count(code.epilogue, "SHFL") and len(code.epilogue) <= 1.1 * 1697
