"""Calls one compiled encoder at many lengths. From the third on, a new one is only planned.

python examples/new_shapes.py
"""

import time

import torch
from torch import nn

import fuser


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval().to(device)
    fast = fuser.compile(model)
    for length in (32, 48, 7, 61, 100, 19):
        x, start = torch.randn(2, length, 64, device=device), time.perf_counter()
        result = fast(x).cpu()
        seconds, error = time.perf_counter() - start, (result - model(x).cpu()).abs().max()
        print(f"length {length:>3}: {seconds:.2f} s; differs from PyTorch by {error:.1e}")


if __name__ == "__main__":
    main()
