"""Tiny real transformers models, one for each family, with a batch for each."""

import torch
import transformers as T

TEXT = {"vocab_size": 61, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STACK = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = TEXT | STACK | {"num_key_value_heads": 2, "initializer_range": 0.2}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": (T.LlamaForCausalLM, DECODER | {"tie_word_embeddings": True}),
    "qwen2": (T.Qwen2ForCausalLM, DECODER),
    "gemma": (T.Gemma2ForCausalLM, DECODER | {"head_dim": 6}),
    "gpt2": (
        T.GPT2LMHeadModel,
        TEXT | {"n_embd": 16, "n_layer": 2, "n_head": 4, "initializer_range": 0.2},
    ),
    "opt": (
        T.OPTForCausalLM,
        TEXT | STACK | {"ffn_dim": 24, "word_embed_proj_dim": 16, "init_std": 0.2},
    ),
    "mixtral": (T.MixtralForCausalLM, DECODER | EXPERTS),
    "gpt_oss": (T.GptOssForCausalLM, DECODER | EXPERTS | {"head_dim": 6}),
    "t5": (
        T.T5ForConditionalGeneration,
        TEXT
        | {
            "d_model": 16,
            "d_ff": 24,
            "d_kv": 4,
            "num_layers": 2,
            "num_heads": 4,
            "decoder_start_token_id": 0,
        },
    ),
    "bert": (
        T.BertForSequenceClassification,
        TEXT | STACK | {"num_labels": 3, "initializer_range": 0.2},
    ),
    "bert_mlm": (T.BertForMaskedLM, TEXT | STACK | {"initializer_range": 0.2}),
    "distilbert": (
        T.DistilBertForSequenceClassification,
        TEXT | {"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 4, "initializer_range": 0.2},
    ),
    "vit": (
        T.ViTForImageClassification,
        STACK | {"image_size": 8, "patch_size": 4, "initializer_range": 0.2},
    ),
    "resnet": (
        T.ResNetForImageClassification,
        {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [1, 1]},
    ),
}

# More mixtures of experts, which only the tests of experts go through.
EXPERT_FAMILIES = {
    "qwen3_moe": (
        T.Qwen3MoeForCausalLM,
        DECODER | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    ),
    "deepseek_v3": (
        T.DeepseekV3ForCausalLM,
        DECODER
        | {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
        | {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
        | {"q_lora_rank": 10, "kv_lora_rank": 7, "v_head_dim": 6}
        | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 2},
    ),
    "llama4": (
        T.Llama4ForCausalLM,
        DECODER | EXPERTS | {"head_dim": 6, "intermediate_size_mlp": 20},
    ),
}


def build(family, **overrides):
    cls, settings = (FAMILIES | EXPERT_FAMILIES)[family]
    torch.manual_seed(0)
    model = cls(cls.config_class(**settings | overrides))
    return model.eval().requires_grad_(False)


def batch(family, rows=3, tokens=5, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if family in ("vit", "resnet"):
        return {"pixel_values": torch.randn(rows, 3, 8, 8, generator=generator)}
    inputs = {"input_ids": torch.randint(3, 61, (rows, tokens), generator=generator)}
    if family == "t5":
        inputs["decoder_input_ids"] = torch.randint(3, 61, (rows, tokens + 2), generator=generator)
    return inputs if "bert" in family else inputs | {"use_cache": False}


def static_cache():
    config = T.CompileConfig(backend="aot_eager", mode=None, fullgraph=True)
    config._compile_all_devices = True
    return {"max_new_tokens": 5, "cache_implementation": "static", "compile_config": config}


def frozen(cls, **settings):
    return cls(cls.config_class(**settings)).eval().requires_grad_(False)
