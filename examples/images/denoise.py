import torch
from model import Encoded, load_denoiser

import stagewire

pipeline = load_denoiser()


def denoise(request: stagewire.Request[Encoded]):
    job = request.payload.job

    def after_step(pipeline, step, timestep, tensors):
        request.progress({"step": step + 1, "of": job.steps})
        pipeline._interrupt = request.cancelled
        return tensors

    return pipeline(
        prompt_embeds=request.payload.embeddings,
        num_inference_steps=job.steps,
        guidance_scale=1,
        generator=torch.Generator().manual_seed(job.seed),
        output_type="latent",
        callback_on_step_end=after_step,
    ).images


stagewire.Stage(denoise).run()
