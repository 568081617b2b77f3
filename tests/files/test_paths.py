"""Paths that differ from the file's by a library's wrapper, a head or an older prefix."""

import pytest
import torch
import transformers as T
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from torch import nn

import lora_fx as lx
from lora_fx.testing import assert_near, randomized
from tests.files.test_other_formats import RENAMED, VISION, edit
from tests.helpers.peft_oracle import trained_with_peft
from tests.helpers.pipelines import _tokenizer
from tests.helpers.zoo import DECODER, STACK, batch, build, frozen


def same_but_for(adapter, loaded, old, new):
    assert_near(
        {new + k.removeprefix(old): f[:3] for k, f in adapter.items()},
        {k: f[:3] for k, f in loaded.items()},
    )


def test_a_bert_adapter_on_its_sentence_transformer_and_back(tmp_path):
    headed = build("bert")
    headed.bert.save_pretrained(tmp_path / "bert")
    _tokenizer().save_pretrained(tmp_path / "bert")
    encoder = SentenceTransformer(modules=[Transformer(str(tmp_path / "bert")), Pooling(16)])
    inputs = {"input_ids": batch("bert")["input_ids"], "attention_mask": torch.ones(3, 5).long()}
    for trained_on in (headed, headed.bert):
        wrapped = trained_with_peft(trained_on, target_modules=["query", "value"])
        wrapped.save_pretrained(tmp_path / "peft")
        inner = getattr(wrapped.base_model.model, "bert", wrapped.base_model.model)
        adapter = lx.load(tmp_path / "peft", encoder.eval())
        got = lx.functional(encoder)(adapter, dict(inputs))["sentence_embedding"]
        assert_near(got, inner(**inputs).last_hidden_state.mean(1))
    lx.save(adapter, tmp_path / "ours")
    same_but_for(
        lx.load(tmp_path / "peft", headed.bert), lx.load(tmp_path / "ours", headed), "", "bert."
    )


def test_a_head_more_or_less(tmp_path):
    model = build("llama")
    adapter = randomized(lx.init(model, rank=2))
    lx.save(adapter, tmp_path / "headed")
    bare = lx.load(tmp_path / "headed", model.model)
    same_but_for(adapter, bare, "model.", "")
    lx.save(bare, tmp_path / "bare")
    assert_near(lx.load(tmp_path / "bare", model), adapter, 0)
    lx.save(lx.init(model, ["q_proj", "lm_head"]), tmp_path / "headed")
    with pytest.raises(lx.FileError, match="'lm_head': the model has no such layer"):
        lx.load(tmp_path / "headed", model.model)


def test_a_smaller_models_adapter_is_still_noticed(tmp_path):
    smaller = build("llama", num_hidden_layers=1)
    trained_with_peft(smaller, target_modules=["q_proj"]).save_pretrained(tmp_path)
    with pytest.raises(lx.FileError, match="layers.1.self_attn.q_proj' is in target_modules"):
        lx.load(tmp_path, build("llama").model)


def test_older_names_and_no_head_together(tmp_path):
    model = build("vit")
    adapter = randomized(lx.init(model.vit, "q_proj", rank=2))
    lx.save(adapter, tmp_path)
    edit(
        tmp_path,
        lambda k: k.replace(".layers.", ".encoder.layer.").replace("q_proj", "attention.query"),
    )
    same_but_for(adapter, lx.load(tmp_path, model), "", "vit.")


def test_a_bare_decoders_adapter_on_a_multimodal_model(tmp_path):
    adapter = randomized(lx.init(build("llama").model, rank=2))
    lx.save(adapter, tmp_path)
    same_but_for(adapter, lx.load(tmp_path, RENAMED["llava"][0]()), "", "model.language_model.")


def test_shapes_choose_a_tower_or_the_error_lists_both(tmp_path):
    adapter = randomized(lx.init(frozen(T.CLIPVisionModel, **VISION), "fc1", rank=2))
    lx.save(adapter, tmp_path)
    wider = frozen(T.CLIPModel, vision_config=VISION, text_config=STACK | {"intermediate_size": 8})
    same_but_for(adapter, lx.load(tmp_path, wider), "", "vision_model.")
    alike = frozen(T.CLIPModel, vision_config=VISION, text_config=STACK)
    with pytest.raises(lx.FileError, match=r"(?s)several.*'text_model'}.*'': 'vision_model'}"):
        lx.load(tmp_path, alike)
    same_but_for(
        adapter, lx.load(tmp_path, alike, rename={"": "vision_model"}), "", "vision_model."
    )


def test_a_users_wrapper_or_another_architecture_still_needs_rename(tmp_path):
    model = build("llama", num_key_value_heads=4)
    wrapper = nn.ModuleDict({"backbone": model})
    for saved, given in ((model, wrapper), (wrapper, model), (model, build("opt"))):
        lx.save(lx.init(saved, "q_proj"), tmp_path)
        with pytest.raises(lx.FileError, match="rename="):
            lx.load(tmp_path, given)


def test_a_text_models_stacked_experts_on_the_multimodal_model():
    text = DECODER | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    vision = {"depth": 1, "hidden_size": 8, "num_heads": 2, "intermediate_size": 8}
    whole = frozen(T.Qwen3VLMoeForConditionalGeneration, text_config=text, vision_config=vision)
    a, b, path = torch.randn(1, 2, 8), torch.randn(3, 16, 2), "layers.1.mlp.experts"
    state = {f"model.{path}.w2.lora_A.weight": a, f"model.{path}.w2.lora_B.weight": b}
    state["model.unembed_tokens.lora_A.weight"] = torch.ones(2, 16)
    state["model.unembed_tokens.lora_B.weight"] = torch.ones(61, 2)
    adapter = lx.load(state, whole, alpha=2)
    key = f"model.language_model.{path}.down_proj"
    assert list(adapter) == ["lm_head", key]
    assert_near(adapter[key].b @ adapter[key].a, b @ a)
