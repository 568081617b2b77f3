"""Teach a Stable Diffusion pipeline one picture, save the adapter, and reload it in diffusers."""

import argparse
import tempfile

import diffusers
import torch
import transformers
from torch.nn import functional as F

import lora_fx as lx

PROMPT = "a sks pattern"
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--model",
    default="tiny",
    help="'tiny', or the folder or hub name of a Stable Diffusion 1 or 2 pipeline",
)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--out", help="the folder for the adapter; by default a temporary one")
options = parser.parse_args()


def tiny_pipeline():
    letters = [chr(c) + end for c in range(ord("a"), ord("z") + 1) for end in ("", "</w>")]
    vocab = {token: i for i, token in enumerate(["<|startoftext|>", *letters, "<|endoftext|>"])}
    text = transformers.CLIPTextConfig(
        vocab_size=len(vocab),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=len(vocab) - 1,
    )
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).eval(),
        text_encoder=transformers.CLIPTextModel(text).eval(),
        tokenizer=transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=16),
        unet=unet.eval(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def picture(pipe):
    pipe.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    return pipe(PROMPT, num_inference_steps=4, generator=generator, output_type="pt").images


torch.manual_seed(0)
is_tiny = options.model == "tiny"
pipe = tiny_pipeline() if is_tiny else diffusers.DiffusionPipeline.from_pretrained(options.model)
pipe.to(device := torch.accelerator.current_accelerator(check_available=True) or "cpu")

# The picture to learn is a chessboard.
side = pipe.unet.config.sample_size * pipe.vae_scale_factor
squares = torch.arange(side, device=device) * 4 // side
board = ((squares[:, None] + squares) % 2 * 2.0 - 1).expand(1, 3, -1, -1)
with torch.no_grad():
    latents = pipe.vae.encode(board).latent_dist.mode() * pipe.vae.config.scaling_factor

# One adapter covers the UNet and the text encoder.
adapter = lx.init(pipe, ["to_q", "to_k", "to_v", "to_out.0", "q_proj", "v_proj"], rank=4, alpha=8)
bound = lx.bind(pipe, adapter)
models = torch.nn.ModuleList([bound.unet, bound.text_encoder])
optimizer = torch.optim.AdamW([p for p in models.parameters() if p.requires_grad], lr=1e-3)
schedule = diffusers.DDPMScheduler.from_config(pipe.scheduler.config)
for step in range(1, options.steps + 1):
    noise = torch.randn_like(latents)
    time = torch.randint(schedule.config.num_train_timesteps, (1,), device=device)
    predicts_noise = schedule.config.prediction_type == "epsilon"
    target = noise if predicts_noise else schedule.get_velocity(latents, noise, time)
    text, _ = bound.encode_prompt(PROMPT, device, 1, do_classifier_free_guidance=False)
    loss = F.mse_loss(bound.unet(schedule.add_noise(latents, noise, time), time, text)[0], target)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 0 or step == options.steps:
        print(f"step {step}/{options.steps}, loss {loss.item():.3f}", flush=True)

base, tuned = picture(pipe), picture(bound)
with tempfile.TemporaryDirectory() as temporary:
    lx.save(bound, folder := options.out or temporary)
    pipe.load_lora_weights(folder)  # from here on, nothing needs lora_fx
    gap = (picture(pipe) - tuned).abs().max()
change = (tuned - base).abs().max()
print(f"training moved a pixel by up to {change:.1e}; diffusers' picture differs by {gap:.1e}")
print("diffusers gives the same picture" if gap < 0.05 * change else "the pictures differ")
