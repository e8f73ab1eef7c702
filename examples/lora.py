"""Merges, unmerges and swaps `peft` adapters under one compiled module.

python examples/lora.py
"""

import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import fuser


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    base = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 10))
    poet, lawyer = (
        LoraConfig(r=4, lora_alpha=alpha, target_modules=["0", "2"], init_lora_weights=False)
        for alpha in (8, 6)
    )
    model = get_peft_model(base, poet, "poet")
    model.add_adapter("lawyer", lawyer)
    fast, x = fuser.compile(model.eval().to(device)), torch.randn(8, 64, device=device)
    known: set[str] = set()

    def show(state: str) -> None:
        error = (fast(x) - model(x)).abs().max()
        new = fast.plan.sources().keys() - known
        known.update(new)
        print(f"{state:>8}: {len(new)} new kernels; differs from PyTorch by {error:.1e}")

    show("poet")
    model.set_adapter("lawyer")
    show("lawyer")
    model.merge_adapter()
    show("merged")
    model.unmerge_adapter()
    show("unmerged")


if __name__ == "__main__":
    main()
