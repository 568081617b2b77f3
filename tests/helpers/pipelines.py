"""Tiny real diffusion pipelines with random weights, built without a download."""

import copy
import functools

import diffusers as D
import tokenizers
import torch
import transformers as T

import lora_fx as lx
from lora_fx.testing import dense_model, randomized

PROMPTS = ["a red cat", "a dog", "red dog"]
SCALE_HOLDER = {
    "sd": "cross_attention_kwargs",
    "sdxl": "cross_attention_kwargs",
    "sd3": "joint_attention_kwargs",
    "flux": "joint_attention_kwargs",
    "wan": "attention_kwargs",
    "qwen": "attention_kwargs",
}


def _tokenizer():
    words = {word: i for i, word in enumerate(["<pad>", "a", "red", "cat", "dog", "<end>"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <end>", special_tokens=[("<end>", 5)]
    )
    return T.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", model_max_length=5)


def _clip(cls=T.CLIPTextModel):
    sizes = {"hidden_size": 12, "intermediate_size": 20, "projection_dim": 12, "vocab_size": 6}
    ids = {"bos_token_id": 0, "pad_token_id": 0, "eos_token_id": 5}
    return cls(T.CLIPTextConfig(num_hidden_layers=2, num_attention_heads=2, **sizes, **ids))


def _t5(cls):
    sizes = {"vocab_size": 6, "d_model": 12, "d_kv": 4, "d_ff": 8, "num_heads": 2}
    return cls(cls.config_class(num_layers=1, **sizes))


def _vae(channels=4):
    return D.AutoencoderKL(
        block_out_channels=(4,), norm_num_groups=2, latent_channels=channels, shift_factor=0.0
    )


def unet(**options):
    settings = {
        "sample_size": 8,
        "block_out_channels": (8, 16),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "cross_attention_dim": 12,
        "attention_head_dim": 2,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    return D.UNet2DConditionModel(**settings | options)


def _sd():
    scheduler = D.DDIMScheduler(steps_offset=1, clip_sample=False)
    return D.StableDiffusionPipeline(
        _vae(), _clip(), _tokenizer(), unet(), scheduler, None, None, None, False
    )


def _sdxl():
    denoiser = unet(
        cross_attention_dim=24,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=24,
    )
    encoders = _clip(), _clip(T.CLIPTextModelWithProjection), _tokenizer(), _tokenizer()
    return D.StableDiffusionXLPipeline(_vae(), *encoders, denoiser, D.DDIMScheduler())


def _sd3():
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "caption_projection_dim": 16}
    denoiser = D.SD3Transformer2DModel(
        8, 2, 4, 2, joint_attention_dim=24, pooled_projection_dim=24, out_channels=4, **sizes
    )
    first, second = [(_clip(T.CLIPTextModelWithProjection), _tokenizer()) for _ in range(2)]
    flow = D.FlowMatchEulerDiscreteScheduler()
    return D.StableDiffusion3Pipeline(denoiser, flow, _vae(), *first, *second, None, None)


def _flux():
    denoiser = D.FluxTransformer2DModel(
        in_channels=4,
        num_layers=2,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=12,
        pooled_projection_dim=12,
        axes_dims_rope=(2, 2, 4),
    )
    encoders = _clip(), _tokenizer(), _t5(T.T5EncoderModel), _tokenizer()
    return D.FluxPipeline(D.FlowMatchEulerDiscreteScheduler(), _vae(1), *encoders, denoiser)


def _wan():
    denoiser = D.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        text_dim=12,
        freq_dim=8,
        ffn_dim=20,
        num_layers=2,
        rope_max_seq_len=8,
    )
    vae = D.AutoencoderKLWan(base_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    flow = D.FlowMatchEulerDiscreteScheduler()
    return D.WanPipeline(_tokenizer(), _t5(T.UMT5EncoderModel), vae, flow, denoiser)


def _qwen():
    denoiser = D.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=12,
        axes_dims_rope=(4, 2, 2),
    )
    return D.QwenImagePipeline(D.FlowMatchEulerDiscreteScheduler(), None, None, None, denoiser)


def _cogvideo():
    """A family that puts both halves of guidance in one batch, and has the block caches."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "time_embed_dim": 4}
    denoiser = D.CogVideoXTransformer3DModel(
        in_channels=4,
        out_channels=4,
        text_embed_dim=12,
        num_layers=1,
        max_text_seq_length=5,
        **sizes,
    )
    scheduler = D.CogVideoXDDIMScheduler()
    return D.CogVideoXPipeline(_tokenizer(), _t5(T.T5EncoderModel), None, denoiser, scheduler)


_BUILDERS = {"sd": _sd, "sdxl": _sdxl, "sd3": _sd3, "flux": _flux, "wan": _wan, "qwen": _qwen}
_BUILDERS["cogvideo"] = _cogvideo
_OPTIONS = {
    "cogvideo": {"height": 32, "width": 32, "num_frames": 1, "max_sequence_length": 5},
    "sd3": {"max_sequence_length": 3},
    "flux": {"max_sequence_length": 5},
    "wan": {"height": 32, "width": 32, "num_frames": 1, "max_sequence_length": 5},
    "qwen": {"height": 32, "width": 32},
}
_LATENTS = {"flux": (16, 4), "wan": (16, 1, 4, 4), "qwen": (4, 16), "cogvideo": (1, 4, 4, 4)}


@functools.cache
def _built(family):
    torch.manual_seed(0)
    pipe = _BUILDERS[family]()
    for model in models(pipe).values():
        model.eval()
    pipe.set_progress_bar_config(disable=True)
    pipe.family = family
    return pipe


def build(family):
    return copy.deepcopy(_built(family))


def models(pipe):
    return {k: m for k, m in pipe.components.items() if isinstance(m, torch.nn.Module)}


def trained(pipe, *args, seed=0, **options):
    """An adapter with factors that are not zero."""
    return randomized(lx.init(pipe, *args, **{"rank": 2, "alpha": 3} | options), seed, 0.1).detach()


def dense(pipe, adapter):
    """The oracle: a plain pipeline whose weights are the dense formula."""
    with torch.no_grad():
        changed = dense_model(torch.nn.ModuleDict(models(pipe)), adapter)
    for module in changed.modules():
        for name in ("weight", "bias"):
            if isinstance(vars(module).get(name), torch.Tensor):
                setattr(module, name, torch.nn.Parameter(vars(module).pop(name)))
    result = copy.copy(pipe)
    result.register_modules(**changed)
    return result


def generate(pipe, prompts=(0,), images=1, **options):
    """The last latents. A prompt has the same noise whichever batch it is in."""

    def noise(shape, count):
        draws = [torch.Generator().manual_seed(i) for i in prompts]
        return torch.cat([torch.randn(count, *shape, generator=g) for g in draws])

    family = pipe.family
    settings = {"height": 8, "width": 8, "num_inference_steps": 2, "output_type": "latent"}
    settings |= _OPTIONS.get(family, {}) | {
        "latents": noise(_LATENTS.get(family, (4, 8, 8)), images),
        f"num_{'videos' if family in ('wan', 'cogvideo') else 'images'}_per_prompt": images,
    }
    if family == "qwen":
        mask = torch.ones(len(prompts), 5, dtype=torch.long)
        settings |= {"prompt_embeds": noise((5, 12), 1), "prompt_embeds_mask": mask}
    else:
        settings["prompt"] = [PROMPTS[i] for i in prompts]
    if "true_cfg_scale" in options:
        settings["negative_prompt"] = ["dog"] * len(prompts)
    return pipe(**settings | options)[0]


def assert_differs(first, second):
    assert (first - second).norm() > 1e-3 * second.norm()
