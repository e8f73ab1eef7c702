"""Eight threads call one compiled module, with batches of several sizes.

python examples/threads.py
"""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import fuser


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 10)).eval().to(device)
    fast = fuser.compile(model)

    @torch.inference_mode()
    def serve(batch: torch.Tensor) -> float:
        return float((fast(batch) - model(batch)).abs().max())

    requests = [torch.randn(2 + number % 3, 64, device=device) for number in range(32)]
    with ThreadPoolExecutor(8) as threads:
        error = max(threads.map(serve, requests))
    print(f"{len(requests)} requests on 8 threads differ from PyTorch by {error:.1e}")


if __name__ == "__main__":
    main()
