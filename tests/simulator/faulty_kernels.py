"""`python faulty_kernels.py NAME` launches a kernel that must end the process."""

import sys

import torch
import triton
import triton.language as tl


@triton.jit
def store_at(x, offset):
    tl.store(x + tl.multiple_of(offset + tl.arange(0, 1024), 16), 1.0)


@triton.jit
def assembly(x, text: tl.constexpr):
    tl.store(x, tl.inline_asm_elementwise(text, "=r,r", [tl.load(x)], tl.float32, False, 1))


FAULTS = {
    "misaligned address": lambda x: store_at[(1,)](x, 3),
    "illegal address": lambda x: store_at[(1,)](x, 1 << 40),
    "deadlock": lambda x: assembly[(1,)](x, "bar.sync 1, 256; mov.b32 $0, $1;"),
    "not simulated": lambda x: assembly[(1,)](x, "sad.u32 $0, $1, $1, $1;"),
}

if __name__ == "__main__":
    FAULTS[sys.argv[1]](torch.zeros(4096, device="cuda"))
