"""Two processes each run half of an MLP: on two GPUs with NCCL, or else on the CPU with gloo.

python examples/tensor_parallel.py
"""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fuser

RANKS = 2


class ParallelMlp(nn.Module):
    """Each rank has a share of the first layer's rows, and of the second's columns."""

    def __init__(self, up: nn.Linear, down: nn.Linear, group: dist.ProcessGroup | None = None):
        super().__init__()
        rank, size, self.group = dist.get_rank(group), dist.get_world_size(group), group
        self.up = nn.Parameter(up.weight.chunk(size)[rank].clone())
        self.up_bias = nn.Parameter(up.bias.chunk(size)[rank].clone())
        self.down = nn.Parameter(down.weight.chunk(size, 1)[rank].clone())
        self.down_bias = down.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = F.linear(F.gelu(F.linear(x, self.up, self.up_bias)), self.down)
        dist.all_reduce(y, group=self.group)
        return y + self.down_bias


@torch.no_grad()
def run(rank: int, store: str) -> None:
    on_gpus = torch.cuda.device_count() >= RANKS
    device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo", store, world_size=RANKS, rank=rank)
    torch.manual_seed(0)
    up, down = nn.Linear(64, 256).to(device), nn.Linear(256, 64).to(device)
    fast, x = fuser.compile(ParallelMlp(up, down)), torch.randn(8, 64).to(device)
    error = (fast(x) - down(F.gelu(up(x)))).abs().max()
    if rank == 0:
        print(f"{fast.plan}\nThe two halves differ from PyTorch by {error:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (Path(folder, "store").as_uri(),), RANKS)
