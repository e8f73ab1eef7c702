"""MobileBERT, and a tiny classifier of signals."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Affine(nn.Module):
    """MobileBERT's replacement for layer norm."""

    def __init__(self, width: int):
        super().__init__()
        self.gain = nn.Parameter(0.8 + 0.05 * torch.randn(width))
        self.bias = nn.Parameter(0.02 * torch.randn(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gain + self.bias


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int, bias: Tensor | None) -> Tensor:
    """Attention spelled out, as exporters emit it."""
    q, k, v = (t.unflatten(-1, (heads, -1)).transpose(1, 2) for t in (q, k, v))
    scores = q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5
    if bias is not None:
        scores = scores + bias
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


class MobileBertLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.narrow, self.query_key = (
            nn.Sequential(nn.Linear(512, 128), Affine(128)) for _ in range(2)
        )
        self.q, self.k, self.out = (nn.Linear(128, 128) for _ in range(3))
        self.v = nn.Linear(512, 128)
        self.ffns = nn.ModuleList(
            nn.Sequential(nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 128)) for _ in range(4)
        )
        self.norms = nn.ModuleList(Affine(128) for _ in range(5))
        self.widen, self.last_norm = nn.Linear(128, 512), Affine(512)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        shared = self.query_key(x)
        h = self.out(attend(self.q(shared), self.k(shared), self.v(x), 4, bias))
        h = self.norms[0](h + self.narrow(x))
        for ffn, norm in zip(self.ffns, self.norms[1:], strict=True):
            h = norm(ffn(h) + h)
        return self.last_norm(self.widen(h) + x)


class MobileBert(nn.Module):
    def __init__(self, layers: int = 24):
        super().__init__()
        self.words, self.types = nn.Embedding(30522, 128), nn.Embedding(2, 512)
        self.positions = nn.Parameter(torch.randn(512, 512))
        self.project, self.norm = nn.Linear(384, 512), Affine(512)
        self.layers = nn.ModuleList(MobileBertLayer() for _ in range(layers))
        self.span = nn.Linear(512, 2)

    def forward(self, ids: Tensor, types: Tensor, mask: Tensor) -> Tensor:
        w = self.words(ids)
        trigram = [F.pad(w[:, 1:], (0, 0, 0, 1)), w, F.pad(w[:, :-1], (0, 0, 1, 0))]
        x = self.project(torch.cat(trigram, -1)) + self.types(types)
        x = self.norm(x + self.positions[: ids.shape[1]])
        bias = mask[:, None, None, :].to(x.dtype) * 1e4 - 1e4
        for layer in self.layers:
            x = layer(x, bias)
        return self.span(x)


class EncoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(128, 384), nn.Linear(128, 128)
        self.mlp = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))
        self.norm1, self.norm2 = nn.LayerNorm(128), nn.LayerNorm(128)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, -1)
        x = self.norm1(x + self.out(attend(q, k, v, 4, bias)))
        return self.norm2(x + self.mlp(x))


class TinyClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv1d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool1d(2),
            nn.Conv1d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool1d(2),
            nn.Conv1d(64, 128, 3, padding=1), nn.ReLU(),
        )  # fmt: skip
        self.positions = nn.Parameter(torch.randn(1, 64, 128))
        self.layers = nn.ModuleList(EncoderLayer() for _ in range(2))
        self.head = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 6))

    def forward(self, features: Tensor, mask: Tensor) -> Tensor:
        x = self.stem((features * mask[..., None]).transpose(1, 2)).transpose(1, 2)
        x = x + self.positions
        kept = F.max_pool1d(F.max_pool1d(mask[:, None], 2), 2).transpose(1, 2)
        bias = (1 - kept[..., 0])[:, None, None] * -4e4
        for layer in self.layers:
            x = layer(x, bias)
        return self.head((x * kept).sum(1) / kept.sum(1).clamp(min=1)).softmax(-1)
