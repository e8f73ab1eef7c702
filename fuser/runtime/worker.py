"""A compile worker: a job a line on standard input, a reply a line on standard output."""

import base64
import io
import json
import os
import re
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

from fuser.runtime.jobs import Binary, Job

_PROCESSOR_REGISTERS, _THREAD_REGISTERS = 65536, 255


def build(job: Job) -> Binary:
    """Compiles a job, twice if it spills: ptxas may have had registers to spare."""
    binary = _compile(job)
    if job.target[0] != "cuda" or not binary.spilled_bytes:
        return binary
    threads = json.loads(binary.metadata)["num_warps"] * job.target[2]
    most = min(_THREAD_REGISTERS, _PROCESSOR_REGISTERS // threads // 8 * 8)
    if binary.registers >= most:
        return binary
    roomy = _compile(replace(job, options={**job.options, "maxnreg": most}))
    return min(binary, roomy, key=lambda each: each.spilled_bytes)


def _compile(job: Job) -> Binary:
    with redirect_stdout(io.StringIO()) as log:
        compiled = triton.compile(
            job.ast_source(), target=GPUTarget(*job.target), options=job.options
        )
    files = {Path(path).suffix[1:]: Path(path) for path in compiled.metadata_group.values()}
    if job.target[0] == "cuda":
        extension, usage = "cubin", log.getvalue()
        registers = _number(r"Used (\d+) registers", usage)
        spilled = _number(r"(\d+) bytes spill stores", usage)
        tensor_cores = re.search(r"\b(mma\.sync|wgmma\.mma|tcgen05\.mma)", compiled.asm["ptx"])
    else:
        extension, usage = "hsaco", compiled.asm["amdgcn"]
        registers = _number(r"\.vgpr_count:\s+(\d+)", usage)
        # LLVM also reserves scratch for scalars that it then keeps in a register's lanes.
        is_used = re.search(r"\bscratch_store|Folded Spill", usage)
        spilled = _number(r"\.private_segment_fixed_size:\s+(\d+)", usage) if is_used else 0
        tensor_cores = re.search(r"\bv_(mfma|wmma)", usage)
    return Binary(
        code=base64.b64encode(files[extension].read_bytes()).decode(),
        extension=extension,
        metadata=files["json"].read_text(),
        shared_bytes=compiled.metadata.shared,
        registers=registers,
        spilled_bytes=spilled,
        tensor_cores=bool(tensor_cores),
    )


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def main() -> None:
    # Whatever a compiler prints must not land among the replies.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Only ptxas's own report tells spills from the other uses of the stack.
    triton.knobs.nvidia.dump_ptxas_log = triton.knobs.compilation.always_compile = True
    for line in sys.stdin:
        try:
            reply: object = asdict(build(Job(**json.loads(line))))
        except (OSError, MemoryError):  # not the kernel's fault, so the worker ends
            raise
        except Exception as error:
            reply = f"{type(error).__name__}: {error}"
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
