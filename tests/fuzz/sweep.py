"""Runs a long range of the fuzzer's seeds in one process. See docs/arithmetic.md."""

import gc
import os
import time
import traceback
from random import Random

import torch
import typer

from tests.fuzz.differential import Case
from tests.fuzz.generator import random_program

_BATCH = 500
# Export costs more than all the rest, so with kernels it captures one program in so many.
_EXPORTED_EVERY = 10


def check_seed(seed, *, kernels, device="cpu"):
    random = Random(seed)
    exported = str(device) != "cpu" or (kernels and seed % _EXPORTED_EVERY == 0)
    with torch.no_grad():
        case = Case(random_program(random), random, device, exported=exported)
        case.check() if kernels else case.check_plan()


def main(start: int, stop: int, kernels: bool = False):
    """Checks the seeds from START up to STOP. Prints each failure, and progress to resume from."""
    os.environ["FUSER_CHECK_MEMORY"] = "1"
    gc.freeze()
    failures = 0
    for seed in range(start, stop):
        try:
            check_seed(seed, kernels=kernels)
        except Exception:
            failures += 1
            print(f"FAILED seed {seed}\n{traceback.format_exc(-4)}", flush=True)
        if (seed + 1) % _BATCH == 0 or seed + 1 == stop:
            seconds = time.process_time()
            print(f"seeds {start} to {seed}: {failures} failed, {seconds:.0f} CPU s", flush=True)
    gc.unfreeze()
    raise typer.Exit(bool(failures))


if __name__ == "__main__":
    typer.run(main)
