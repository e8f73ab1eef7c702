"""The example's one line, in a real pipeline that is tiny and has random weights."""

from functools import partial

import pytest
import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline

import fuser
from examples.diffusers_pipeline import accelerate
from perf.accuracy import relative_error
from perf.models.libraries import UNet
from perf.workloads import seeded, tf32


def tiny_unet():
    model = UNet(
        sample_size=64,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        block_out_channels=(16,),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=24,
    )
    return model, ()


@pytest.fixture
def pipeline(device):
    made = StableDiffusionPipeline(
        unet=seeded(tiny_unet, "cpu", torch.float32)[0].model,
        vae=AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).eval(),
        scheduler=DDIMScheduler(steps_offset=1, clip_sample=False),
        text_encoder=None,
        tokenizer=None,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    made.set_progress_bar_config(disable=True)
    return made.to(device)


def test_the_picture_is_the_same_and_every_step_shares_one_plan(pipeline, device):
    prompt, negative = torch.randn(2, 1, 7, 24, device=device)
    draw = partial(
        pipeline,
        prompt_embeds=prompt,
        negative_prompt_embeds=negative,
        latents=torch.randn(1, 4, 8, 8, device=device),
        height=8,
        width=8,
        num_inference_steps=2,
        output_type="pt",
    )
    plans = []

    def note_plan(pipeline, step, time, tensors):
        plans.append(pipeline.unet.plan)
        return tensors

    with tf32(False):
        expected = draw().images
        accelerate(pipeline)
        image = draw(callback_on_step_end=note_plan).images
    assert expected.std() > 0.01 and relative_error(image, expected) < 1e-3
    assert plans[0] is plans[1] and plans[0].to_dict()["fallbacks"] == []


def test_the_pipeline_still_knows_its_unet(pipeline, device):
    unet = pipeline.unet
    accelerate(pipeline)
    assert isinstance(fast := pipeline.components["unet"], fuser.Compiled)
    assert (fast.config, fast.dtype, fast.device) == (unet.config, torch.float32, device)
    assert pipeline.device == device
    assert fast.attn_processors == unet.attn_processors  # loaders use these
    assert pipeline.to(torch.float64).unet.dtype == unet.dtype == torch.float64


def test_it_is_saved_with_its_compiled_unet(pipeline, tmp_path):
    accelerate(pipeline)
    pipeline.save_pretrained(tmp_path)
    assert (tmp_path / "unet" / "config.json").exists()
