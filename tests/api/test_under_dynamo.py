import torch
from torch import nn

import fuser


def test_torch_compile_leaves_a_compiled_module_alone(device):
    model, x, traced = nn.Linear(4, 4).to(device), torch.randn(2, 4, device=device), []
    fast = fuser.compile(model)

    def backend(graph, _):
        traced.extend(node.name for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    outer = torch.compile(lambda x: fast(x.sin()).cos(), backend=backend)
    for _ in range(2):
        torch.testing.assert_close(outer(x), model(x.sin()).cos())
    assert (traced, fast.plan.launches) == (["sin", "cos"], 1)
