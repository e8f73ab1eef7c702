"""Real architectures, from both of PyTorch's exporters, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import fuser

pytestmark = pytest.mark.slow


class First(nn.Module):
    """A library model's first result."""

    def __init__(self, model):
        super().__init__()
        self.model = model.eval()
        # Export merges equal weights, so untrained norms would all become one.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.data += 0.05 * torch.randn_like(parameter)

    def forward(self, *inputs):
        return self.model(*inputs, return_dict=False)[0]


def resnet50():
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=10))
    return model, lambda n: (torch.randn(n, 3, 16 * n, 16 * n),), [(0, 2, 3)]


def vit():
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    model = ViTModel(
        ViTConfig(**sizes, num_hidden_layers=3, image_size=64), add_pooling_layer=False
    )
    return model, lambda n: (torch.randn(n, 3, 64, 64),), [(0,)]


def whisper_encoder():
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    sizes = {"d_model": 64, "encoder_ffn_dim": 128, "encoder_attention_heads": 2}
    model = WhisperEncoder(WhisperConfig(**sizes, encoder_layers=3, max_source_positions=32))
    return model, lambda n: (torch.randn(n, 80, 64),), [(0,)]


def unet():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=32,
        attention_head_dim=2,
        norm_num_groups=8,
    )

    def inputs(n):
        return torch.randn(n, 4, 16, 16), torch.rand(n) * 50, torch.randn(n, 7, 32)

    return model, inputs, [(0,)] * 3


def check(path, twin, calls):
    session, fast = onnxruntime.InferenceSession(path), fuser.compile(path)
    for inputs in calls:
        feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
        (expected,) = session.run(None, feed)
        assert np.abs(fast(*inputs).numpy() - expected).max() <= 1e-4 * np.abs(expected).max()
    # By default a module's convolutions are in TF32, and a file's are not.
    plans = (fuser.explain(each, inputs, freeze=True, precision="tf32") for each in (path, twin))
    launches = [plan.launches for plan in plans]
    print("launches:", *launches)
    assert launches[0] <= 1.1 * launches[1]


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("build", [resnet50, vit, whisper_encoder, unet])
def test_an_export_matches_at_two_sizes_in_about_as_many_launches(build, dynamo, tmp_path):
    model, inputs, open_axes = build()
    model, path, names = First(model).eval(), tmp_path / "model.onnx", "abc"[: len(open_axes)]
    if dynamo:
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in open_axes)
        options = {"dynamic_shapes": (shapes,)}
    else:
        options = {"dynamic_axes": dict(zip(names, map(list, open_axes), strict=True))}
    torch.onnx.export(model, inputs(2), path, input_names=list(names), dynamo=dynamo, **options)
    check(path, model, [inputs(2), inputs(3)])


def test_minilm():
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    twin = First(AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"))

    def tokens(*shape):
        mask = torch.ones(shape, dtype=torch.int64)
        mask[-1, -3:] = 0
        return torch.randint(30000, shape), mask, torch.zeros_like(mask)

    check(path, twin, [tokens(1, 9), tokens(2, 16)])
