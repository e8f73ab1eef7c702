"""A compile job and its result, as workers exchange them. Nothing here imports PyTorch."""

import linecache
import threading
from dataclasses import dataclass
from typing import Any

import triton
from triton.compiler import ASTSource

from fuser.compat.triton_compiler import ast_source

_loading = threading.Lock()


@dataclass(frozen=True)
class Job:
    """A kernel's source, with all that Triton needs to compile it."""

    name: str
    source: str
    # For each pointer, its Triton type, and whether it is on a 16-byte boundary. The parameters
    # after those are numbers, whose types the source declares.
    pointers: list[tuple[str, bool]]
    # Backend, architecture and warp size.
    target: tuple[str, int | str, int]
    options: dict[str, Any]
    # Whether AMD's buffer instructions, whose offsets stop at 2 GiB, may be used.
    buffers: bool = False

    def ast_source(self) -> ASTSource:
        function = load_function(self.name, self.source)
        kinds = [kind for kind, _ in self.pointers]
        kinds += [number.annotation_type for number in function.params[len(kinds) :]]
        types = dict(zip(function.arg_names, kinds, strict=True))
        # Without the first promise no load is vectorised.
        promises = {
            (n,): [["tt.divisibility", 16]] * on_16
            + [["tt.pointer_range", 32]] * (self.buffers and kind.startswith("*"))
            for n, (kind, on_16) in enumerate(self.pointers)
        }
        return ast_source(function, types, promises)


@dataclass(frozen=True)
class Binary:
    """A compiled kernel. `code` is base64, and `metadata` is Triton's own JSON about it."""

    code: str
    extension: str
    metadata: str
    shared_bytes: int
    registers: int
    spilled_bytes: int
    tensor_cores: bool


def load_function(name: str, source: str) -> Any:
    """The kernel that the source defines. Triton reads its text from `linecache`, not a file."""
    filename = f"/fuser/{name}.py"
    namespace: dict[str, Any] = {"__name__": "fuser_kernel"}
    with _loading, triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = False
        linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
        exec(compile(source, filename, "exec"), namespace)
    return namespace[name]
