import torch
from diffusers.image_processor import VaeImageProcessor
from model import load_decoder

import stagewire

vae = load_decoder()


def decode(request: stagewire.Request[torch.Tensor]):
    pixels = vae.decode(request.payload / vae.config.scaling_factor).sample
    return VaeImageProcessor().postprocess(pixels)[0]  # a PIL image


stagewire.Stage(decode).run()
