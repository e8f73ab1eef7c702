"""Saves a compiled model, and runs it in a second process that has none of the model's code.

python examples/saved_build.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import fuser

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = torch.tensor([[101, 7592, 2088, 102]], device=DEVICE)  # "hello world"


def build(path: Path) -> None:
    from transformers import AutoModel

    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").to(DEVICE)
    fast = fuser.compile(model, freeze=True)
    print("compiled:", fast(TOKENS).pooler_output[0, :3].tolist(), flush=True)
    fast.save(path)


def serve(path: Path) -> None:
    fast = fuser.load(path)
    print("loaded:  ", fast(TOKENS).pooler_output[0, :3].tolist())


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            build(path := Path(folder, "minilm.fuser"))
            subprocess.run([sys.executable, __file__, path], check=True)
