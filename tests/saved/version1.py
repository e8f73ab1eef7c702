"""The model in tests/fixtures/saved/version1.fuser, which every release must open.

That file is never written again. It has two plans, for `call(2)` and `call(3)`, and was saved after
those calls. version1_expected.safetensors has what PyTorch gave for each of them, made once more.
"""

import math
from collections import namedtuple
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

Ranking = namedtuple("Ranking", "scores places")


@dataclass
class Output:
    logits: torch.Tensor
    ranking: Ranking
    extras: dict
    loss: torch.Tensor | None = None


class Medley(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, padding=1).to(memory_format=torch.channels_last)
        self.norm, self.words = nn.LayerNorm(8), nn.Embedding(11, 8)
        self.head = nn.Linear(8, 11)
        self.head.weight = self.words.weight
        self.register_buffer("gain", torch.rand(8).bfloat16())
        self.register_buffer("total", torch.zeros(11))

    def forward(self, image, tokens, *, mask, scale):
        pixels = F.max_pool2d(self.conv(image).relu(), 3, 2, 1).transpose(1, 3).reshape(-1, 2, 8)
        x = self.norm(torch.cat([pixels, self.words(tokens)], 1)) * self.gain
        x = x + torch.arange(8, device=x.device) / 8
        scores = (x @ x.mT * scale).masked_fill(~mask[:, None], -math.inf)
        logits = self.head((scores.softmax(-1) @ x).mean(1))
        self.total += logits.sum(0)
        table = torch.tensor([0.5, -2.0, 3.0], device=x.device)
        extras = {"tokens": tokens, "shown": [logits[:, :3] * table, "text", 2.5]}
        return Output(logits, Ranking(*logits.sort(dim=-1, descending=True)), extras)


def call(batch, device="cpu"):
    """With no random numbers, which may differ between releases of PyTorch."""
    count = torch.arange(batch * 48, device=device)
    image, tokens = count.sin().view(batch, 3, 4, 4), (count[: batch * 3] * 7 % 11).view(batch, 3)
    return (image, tokens), {"mask": (count[: batch * 5] % 4 > 0).view(batch, 5), "scale": 0.25}


def observed(output, total):
    return {
        "logits": output.logits,
        "scores": output.ranking.scores,
        "places": output.ranking.places,
        "shown": output.extras["shown"][0],
        "total": total.clone(),
    }
