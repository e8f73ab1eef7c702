"""Prints docs/ops.md from the op tables."""

import textwrap
from collections import defaultdict

from fuser.frontends.aten.table import LOWERINGS as ATEN
from fuser.frontends.mil.decoders import DECODERS
from fuser.frontends.mil.table import LOWERINGS as MIL
from fuser.frontends.mlir.registry import lowered_names
from fuser.frontends.onnx.table import LOWERINGS as ONNX
from fuser.frontends.onnx.table.registry import RUNTIME

FALLBACKS = {name for name, lower in MIL.items() if lower.__module__.endswith(".fallbacks")}
INTRODUCTION = """\
# Ops

This page is generated from the op tables, by `python -m tests.docs.ops_page > docs/ops.md`.

A PyTorch op that is not listed is first decomposed by PyTorch. If that fails, or if a listed op has
arguments that its lowering does not handle, it runs in PyTorch and the plan lists it as a fallback.
MLIR's torch dialect uses the same table. A standard ONNX op that is not listed is expanded by
ONNX's definition of it, if it has one. See [formats](formats.md) for each format's limits.
"""


def section(title, families):
    lines = [f"## {title}", ""]
    for family, names in sorted(families.items()):
        text = f"**{family}.** " + ", ".join(f"`{name}`" for name in sorted(names))
        lines += [textwrap.fill(text, 100), ""]
    return "\n".join(lines)


def page():
    dialects = defaultdict(set)
    for name in lowered_names():
        dialect, _, op = name.partition(".")
        dialects[dialect].add(op)
    mil = {"Ops": MIL.keys() - FALLBACKS, "Weight decoders": DECODERS, "Run in PyTorch": FALLBACKS}
    fused = {name for name in ONNX if name.startswith(RUNTIME)}
    onnx = {
        "Ops": ONNX.keys() - fused,
        RUNTIME[:-1]: {name.removeprefix(RUNTIME) for name in fused},
    }
    sections = {"PyTorch": {"ATen": ATEN}, "ONNX": onnx, "MLIR": dialects, "MIL": mil}
    return "\n".join([INTRODUCTION, *(section(*each) for each in sections.items())])


if __name__ == "__main__":
    print(page(), end="")
