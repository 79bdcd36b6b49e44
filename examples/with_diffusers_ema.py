"""Fine-tunes Stable Diffusion's UNet in bf16, and keeps an average of its fp32 masters.

Usage: with_diffusers_ema.py MODEL IMAGES [FOLDER]

IMAGES is a folder of pictures, each with its caption in a .txt file of the same name.
"""

import os
import random
import sys
from pathlib import Path

import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from diffusers.image_processor import VaeImageProcessor
from diffusers.utils import load_image
from transformers import AutoTokenizer, CLIPTextModel

import tierflow


@torch.no_grad()
def encode(name: str, images: str, device: torch.device) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each picture's latents and caption. Done once, so that the encoders can leave the GPU."""
    vae = AutoencoderKL.from_pretrained(name, subfolder="vae").to(device)
    reader = CLIPTextModel.from_pretrained(name, subfolder="text_encoder").to(device)
    tokenizer = AutoTokenizer.from_pretrained(name, subfolder="tokenizer")
    size, pairs = vae.config.sample_size, []
    for path in sorted(one for one in Path(images).glob("*.*") if one.suffix != ".txt"):
        pixels = VaeImageProcessor().preprocess(load_image(str(path)), size, size, "crop")
        latents = vae.encode(pixels.to(device)).latent_dist.sample() * vae.config.scaling_factor
        caption = path.with_suffix(".txt").read_text("utf-8-sig")
        ids = tokenizer(caption, padding="max_length", truncation=True, return_tensors="pt")
        pairs.append((latents.cpu(), reader(ids.input_ids.to(device))[0].cpu()))
    return pairs


def main(
    name: str,
    images: str,
    folder: str = "out/diffusion",
    steps: int = 1000,
    decay: float = 0.999,
    host_memory: str | None = None,
) -> tuple[torch.nn.Module, torch.nn.Module]:
    os.makedirs(folder, exist_ok=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    pairs = encode(name, images, device)
    scheduler = DDPMScheduler.from_pretrained(name, subfolder="scheduler")

    unet = UNet2DConditionModel.from_pretrained(name, subfolder="unet").train()
    tierflow.offload(unet, dtype="bf16", host_memory=host_memory, nvme=folder)
    average = UNet2DConditionModel.from_pretrained(name, subfolder="unet").requires_grad_(False)
    tierflow.offload(average, dtype="fp32", share=unet)
    optimizer = tierflow.AdamW(unet.parameters(), lr=1e-5)

    for _ in range(steps):
        latents, caption = (one.to(device) for one in random.choice(pairs))
        noise = torch.randn_like(latents)
        time = torch.randint(scheduler.config.num_train_timesteps, (1,), device=device)
        noisy = scheduler.add_noise(latents, noise, time)
        wants_noise = scheduler.config.prediction_type == "epsilon"
        target = noise if wants_noise else scheduler.get_velocity(latents, noise, time)
        guess = unet(noisy.bfloat16(), time, caption.bfloat16()).sample
        torch.nn.functional.mse_loss(guess.float(), target).backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        # The bf16 weights would hide most of each update.
        for mean, weight in zip(average.parameters(), unet.parameters(), strict=True):
            mean.lerp_(tierflow.master(weight), 1 - decay)

    average.save_pretrained(f"{folder}/unet")
    return unet, average


if __name__ == "__main__":
    print(tierflow.stats(main(*sys.argv[1:4])[0]))
