"""Single fusions. Each function makes one, with its inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Case = tuple[nn.Module, tuple[Tensor, ...]]


class ResidualLinear(nn.Linear):
    def forward(self, x: Tensor, residual: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x) + residual


class Geglu(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        value, gate = super().forward(x).chunk(2, -1)
        return value * F.gelu(gate)


class NormChain(nn.Module):
    """A diffusion block's group norm, scale and shift, and activation, after `producer`."""

    def __init__(self, producer: nn.Module, groups: int, channels: int) -> None:
        super().__init__()
        self.producer, self.norm = producer, nn.GroupNorm(groups, channels)

    def forward(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return F.silu(self.norm(self.producer(x)) * (1 + scale) + shift)


class Attention(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v)


def group_norm(groups: int, *image: int, convolved: bool = False) -> Case:
    batch, channels, _, _ = image
    producer = nn.Conv2d(channels, channels, 3, padding=1) if convolved else nn.Identity()
    conditions = (torch.randn(batch, channels, 1, 1) for _ in range(2))
    return NormChain(producer, groups, channels), (torch.randn(image), *conditions)


def conv_relu(filters: int, *image: int) -> Case:
    model = nn.Sequential(nn.Conv2d(image[1], filters, 3, padding=1), nn.ReLU())
    return model, (torch.randn(image),)


def residual_matmul(rows: int, columns: int, depth: int) -> Case:
    return ResidualLinear(depth, columns), (torch.randn(rows, depth), torch.randn(rows, columns))


def geglu(rows: int, columns: int, depth: int) -> Case:
    return Geglu(depth, 2 * columns), (torch.randn(rows, depth),)


def attention(batch: int, heads: int, queries: int, keys: int, width: int) -> Case:
    lengths = queries, keys, keys
    return Attention(), tuple(torch.randn(batch, heads, length, width) for length in lengths)
