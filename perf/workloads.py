"""The models that fuser is measured on, with seeded random weights, and the goals for each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from perf.models import resnet, single
from perf.models.encoders import MobileBert, TinyClassifier
from perf.models.libraries import Bert, Gpt2, MobileNet, UNet, VaeDecoder, ViT
from perf.models.single import Case
from perf.models.v_diffusion import VDiffusion

_SDXL_FEATURES = {"use_linear_projection": True, "addition_embed_type": "text_time"}


def tiny_classifier() -> Case:
    return TinyClassifier(), (torch.randn(1, 256, 3), (torch.arange(256) < 200).float()[None])


def mobilebert() -> Case:
    ids, types = torch.randint(30522, (1, 384)), torch.randint(2, (1, 384))
    return MobileBert(), (ids, types, (torch.arange(384) < 350).long()[None])


def resnet50() -> Case:
    return resnet.resnet50(), (torch.randn(1, 3, 224, 224),)


def bert_base(batch: int = 1) -> Case:
    return Bert(), _bert_inputs(128, batch)


def vit_base() -> Case:
    return ViT(), (torch.randn(1, 3, 224, 224),)


def mobilenet_v2() -> Case:
    return MobileNet(), (torch.randn(1, 3, 224, 224),)


def gpt2_prefill() -> Case:
    return Gpt2(), (torch.randint(50257, (1, 512)),)


def vae_decoder() -> Case:
    return VaeDecoder(), (torch.randn(1, 4, 64, 64),)


def v_diffusion() -> Case:
    model = VDiffusion((128, 256, 256, 512, 512, 1024, 1024), depth=4, head_size=64)
    return model, _v_diffusion_inputs(256, 256)


def narrow_v_diffusion(height: int, width: int) -> Case:
    return VDiffusion((8, 16, 16, 24), depth=2, head_size=8), _v_diffusion_inputs(height, width)


def sd15_unet(height: int = 64, width: int = 64, batch: int = 2) -> Case:
    model = UNet(sample_size=64, cross_attention_dim=768)
    return model, _unet_inputs(height, width, (77, 768), batch=batch)


def narrow_sd15_unet(height: int, width: int) -> Case:
    model = UNet(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(40, 80),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=24,
    )
    return model, _unet_inputs(height, width, (7, 24))


def sdxl_unet() -> Case:
    model = UNet(
        sample_size=128,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
        **_SDXL_FEATURES,
    )
    return model, _unet_inputs(128, 128, (64, 2048), (1280,), (6,))


def narrow_sdxl_unet(height: int, width: int) -> Case:
    model = UNet(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(20, 40),
        layers_per_block=1,
        norm_num_groups=2,
        transformer_layers_per_block=(1, 2),
        attention_head_dim=(1, 2),
        cross_attention_dim=24,
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=64,
        **_SDXL_FEATURES,
    )
    return model, _unet_inputs(height, width, (8, 24), (16,), (6,))


def _bert_inputs(length: int, batch: int = 1) -> tuple[Tensor, ...]:
    return (torch.randint(30522, (batch, length)),)


def _v_diffusion_inputs(height: int, width: int) -> tuple[Tensor, ...]:
    return torch.randn(2, 3, height, width), torch.rand(2), torch.randn(2, 512)


def _unet_inputs(
    height: int, width: int, *conditions: tuple[int, ...], batch: int = 2
) -> tuple[Tensor, ...]:
    latents, time = torch.randn(batch, 4, height, width), torch.tensor([500.0])
    return latents, time, *(torch.randn(batch, *shape) for shape in conditions)


@dataclass(frozen=True)
class Workload:
    """A model with its inputs, and its goals on an H100. In fp32 it runs with TF32 on."""

    make: Callable[[], Case]
    dtype: torch.dtype
    # What `torch.compile` launches in its best mode.
    peer_launches: int | None = None
    target_ms: float | None = None
    # For the untuned, frozen sm90 plan.
    target_launches: int | None = None
    large: bool = False
    # Whether it has 2-D convolutions, to which a channels-last module matters.
    convolves: bool = False
    target_fp8_ms: float | None = None
    # For its kernels alone, without the call's copies.
    target_kernel_us: float | None = None
    is_fusion: bool = False
    # For timing calls at sizes that have not been seen.
    inputs_of_length: Callable[[int], tuple[Tensor, ...]] | None = None

    @property
    def held_out(self) -> bool:
        """Nothing was fitted to it. Its goal is to be no slower than `torch.compile`."""
        return self.target_ms is None and self.target_kernel_us is None

    def build(self, device: str) -> Case:
        return seeded(self.make, device, self.dtype)


_DIFFUSION: dict[str, Any] = {"large": True, "convolves": True}

WORKLOADS = {
    "tiny_classifier": Workload(tiny_classifier, torch.float16, 46, 0.050, 20),
    "resnet50": Workload(resnet50, torch.float16, 106, 0.235, 70, convolves=True),
    "bert_base": Workload(bert_base, torch.float16, 169, 0.25, 92, inputs_of_length=_bert_inputs),
    "mobilebert": Workload(mobilebert, torch.float16, 676, 0.63, 320),
    "mobilebert_tf32": Workload(mobilebert, torch.float32, 675, 0.97, 320),
    "sd15_unet": Workload(sd15_unet, torch.float16, 633, 4.4, 400, **_DIFFUSION),
    "v_diffusion_tf32": Workload(v_diffusion, torch.float32, 1104, 7.5, 460, **_DIFFUSION),
    "sdxl_unet": Workload(sdxl_unet, torch.float16, 1445, 25, 950, target_fp8_ms=20, **_DIFFUSION),
    "residual_matmul": Workload(
        partial(single.residual_matmul, 8192, 320, 320), torch.float16, target_kernel_us=7.5
    ),
    "vit_base": Workload(vit_base, torch.float16, convolves=True),
    "mobilenet_v2": Workload(mobilenet_v2, torch.float16, convolves=True),
    "gpt2_prefill": Workload(gpt2_prefill, torch.float16),
    "bert_base_b32": Workload(partial(bert_base, batch=32), torch.float16),
    "sd15_96x64": Workload(partial(sd15_unet, 96, 64), torch.float16, **_DIFFUSION),
    "sd15_b1": Workload(partial(sd15_unet, batch=1), torch.float16, **_DIFFUSION),
    "sd15_b8": Workload(partial(sd15_unet, batch=8), torch.float16, **_DIFFUSION),
    "vae_decoder": Workload(vae_decoder, torch.float16, **_DIFFUSION),
}

# Each fusion's arguments: small enough for the launch to count, large, and fitting no tile.
_SIZES = "small", "large", "odd"
_IMAGES = (32, 1, 64, 16, 16), (32, 2, 320, 128, 128), (5, 3, 85, 37, 53)
_PRODUCTS = (128, 128, 128), (2048, 5120, 1280), (1001, 333, 517)
_FUSIONS: dict[str, tuple[Callable[..., Case], tuple[tuple[int, ...], ...]]] = {
    "group_norm": (single.group_norm, _IMAGES),
    "conv_group_norm": (partial(single.group_norm, convolved=True), _IMAGES),
    "conv_relu": (
        single.conv_relu,
        ((64, 1, 64, 16, 16), (320, 2, 320, 128, 128), (91, 3, 85, 37, 53)),
    ),
    "matmul": (single.residual_matmul, _PRODUCTS),
    "geglu": (single.geglu, _PRODUCTS),
    "attention": (
        single.attention,
        ((1, 4, 128, 128, 32), (2, 10, 4096, 4096, 64), (3, 5, 1001, 77, 40)),
    ),
}
WORKLOADS |= {
    f"fusion_{name}_{size}": Workload(partial(make, *arguments), torch.float16, is_fusion=True)
    for name, (make, sizes) in _FUSIONS.items()
    for size, arguments in zip(_SIZES, sizes, strict=True)
}

# For tests. Each takes an image's height and width, which are multiples of 8.
NARROW_UNETS = {
    "v_diffusion": narrow_v_diffusion,
    "sd15_unet": narrow_sd15_unet,
    "sdxl_unet": narrow_sdxl_unet,
}


def seeded(make: Callable[[], Case], device: str, dtype: torch.dtype) -> Case:
    """The model, ready for inference, and its inputs: the same every time on one device."""
    torch.manual_seed(0)
    with torch.device(device):
        module, inputs = make()
    if device != "meta":
        for path, layer in module.named_modules():
            _initialise(path, layer)
    return module.to(device, dtype).eval().requires_grad_(False), placed(inputs, device, dtype)


def placed(inputs: tuple[Tensor, ...], device: str, dtype: torch.dtype) -> tuple[Tensor, ...]:
    return tuple(x.to(device, dtype if x.is_floating_point() else x.dtype) for x in inputs)


@torch.no_grad()
def _initialise(path: str, layer: nn.Module) -> None:
    """PyTorch's defaults let the signal fade until a wrong kernel no longer changes the result."""
    if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
        # Sharp attention with weak values keeps deep encoders' tokens from becoming all alike.
        gains = {"q": 2, "query": 2, "v": 0.3, "value": 0.3}
        gains["convolution"] = 1.1  # MobileNet has few shortcuts to carry the signal past its ReLUs
        gain = gains.get(path.rpartition(".")[2], 1)
        layer.weight.normal_(0, gain * layer.weight[0].numel() ** -0.5)
    elif isinstance(layer, nn.LayerNorm | nn.GroupNorm | nn.BatchNorm2d):
        layer.weight.normal_(1, 0.1)
    else:
        return
    if layer.bias is not None:
        layer.bias.normal_(0, 0.02)
    if isinstance(layer, nn.BatchNorm2d):
        layer.get_buffer("running_mean").normal_(0, 0.1)
        layer.get_buffer("running_var").uniform_(0.7, 1.3)


@contextmanager
def tf32(enabled: bool) -> Iterator[None]:
    """Sets PyTorch's switches for both matmuls and convolutions."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if enabled else "highest")
    # Once PyTorch's test utilities are imported, cuDNN's flags can be set only in this way.
    unchanged = dict.fromkeys(("enabled", "benchmark", "benchmark_limit", "deterministic"))
    try:
        with torch.backends.cudnn.flags(allow_tf32=enabled, **unchanged):
            yield
    finally:
        torch.set_float32_matmul_precision(before)
