"""Stable Diffusion's three parts, tiny and with random weights, so its pictures are noise."""

import dataclasses

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from job import Job
from transformers import ByT5Tokenizer, CLIPTextConfig, CLIPTextModel

MAX_TOKENS, WIDTH = 77, 32

torch.set_grad_enabled(False)


@dataclasses.dataclass
class Encoded:
    job: Job
    embeddings: torch.Tensor


def load_text_encoder():
    torch.manual_seed(0)
    config = CLIPTextConfig(
        vocab_size=384,
        hidden_size=WIDTH,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=0,
        eos_token_id=1,
    )
    return ByT5Tokenizer(), CLIPTextModel(config).eval()


def load_denoiser():
    torch.manual_seed(1)
    unet = UNet2DConditionModel(
        sample_size=32,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(32, 64),
        layers_per_block=1,
        cross_attention_dim=WIDTH,
    )
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = StableDiffusionPipeline(
        None, None, None, unet.eval(), scheduler, None, None, None, False
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def load_decoder():
    torch.manual_seed(2)
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    return AutoencoderKL(block_out_channels=(32, 32), **blocks).eval()
