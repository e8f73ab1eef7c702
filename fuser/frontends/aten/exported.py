"""An `ExportedProgram` as a module to trace.

Tracing it again fixes its dynamic sizes, and finds the aliasing that saving it loses.
"""

from typing import Any

from torch import fx, nn
from torch.export import ExportedProgram

from fuser.compat.pytorch import pytree


def as_module(program: ExportedProgram) -> nn.Module:
    """The program's module, interpreted so that the stack shows which node is running."""
    module = program.module()
    in_spec, out_spec = program.call_spec
    keywords = in_spec.child(1).context

    def forward(*args: Any, **kwargs: Any) -> Any:
        leaves = pytree.tree_leaves((args, [kwargs[name] for name in keywords]))
        results = fx.Interpreter(module).run(*leaves, enable_io_processing=False)
        return pytree.tree_unflatten(results, out_spec)

    module.forward = forward
    return module
