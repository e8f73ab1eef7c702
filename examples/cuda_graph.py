"""Records a compiled module, between two PyTorch ops, in a CUDA graph of one's own. It needs a GPU.

python examples/cuda_graph.py
"""

import torch
from torch import nn

import fuser


@torch.no_grad()
def main() -> None:
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 10)).eval().cuda()
    fast, x = fuser.compile(model), torch.randn(8, 64, device="cuda")
    fast(x * 2).softmax(-1)  # a plan cannot be made during a capture

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fast(x * 2).softmax(-1)

    x.normal_()
    graph.replay()
    error = (result - model(x * 2).softmax(-1)).abs().max()
    print(f"The replay differs from PyTorch by {error:.1e}")


if __name__ == "__main__":
    main()
