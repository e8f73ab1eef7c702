"""The private parts of Triton's compiler. Compile workers import this, so it avoids PyTorch."""

import json
import tempfile
from pathlib import Path
from typing import Any

from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler import ASTSource, CompiledKernel
from triton.experimental.gluon._runtime import GluonASTSource


def compiler_settings() -> list[tuple[str, str]]:
    """The environment variables that change what Triton compiles."""
    return sorted(get_cache_invalidating_env_vars().items())


def ast_source(function: Any, types: dict[str, str], attributes: dict[Any, Any]) -> ASTSource:
    dialect = GluonASTSource if function.is_gluon() else ASTSource
    return dialect(function, types, attrs=attributes)


def kernel_from_binary(
    source: ASTSource, metadata: dict[str, Any], extension: str, code: bytes, key: str
) -> CompiledKernel:
    """Triton's handle on a binary. It reads its files at once, so they need not stay."""
    contents = {"kernel.json": json.dumps(metadata).encode(), f"kernel.{extension}": code}
    with tempfile.TemporaryDirectory() as folder:
        for name, data in contents.items():
            Path(folder, name).write_bytes(data)
        return CompiledKernel(source, {name: str(Path(folder, name)) for name in contents}, key)
