"""Generates text with a KV cache through `torch.compile`, and compares it with PyTorch's.

python examples/torch_compile.py
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fuser.backend import plans  # only to print one: the backend is found without it

MODEL = "distilbert/distilgpt2"
PROMPT = "A kernel that is fused"


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)
    prompt = tokenizer(PROMPT, return_tensors="pt").to(device)
    # Without a GPU, the interpreter takes a few seconds for each token.
    options = {"max_new_tokens": 40 if device == "cuda" else 6, "do_sample": False}

    expected = model.generate(**prompt, **options)
    model.forward = torch.compile(model.forward, backend="fuser")  # `generate` calls `forward`
    tokens = model.generate(**prompt, **options)

    print(f"The plan after the last attention:\n{plans()[-1]}\n")
    print(tokenizer.decode(tokens[0]))
    if not torch.equal(tokens, expected):
        sys.exit(f"PyTorch gives other tokens: {tokenizer.decode(expected[0])}")


if __name__ == "__main__":
    main()
