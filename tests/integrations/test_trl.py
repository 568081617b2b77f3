"""TRL's trainers on a bound model, with PEFT from the same start as the oracle."""

import copy
import math
import os
import runpy
import sys
from types import SimpleNamespace

import datasets
import peft
import pytest
import torch
import transformers as T
import trl
from trl.generation import vllm_generation

import lora_fx as lx
from lora_fx.testing import assert_near, dense_model, randomized
from tests.helpers.paths import EXAMPLES
from tests.helpers.zoo import batch, build

PROMPTS = ["The sky is", "A cat", "We sail on", "Rum is"]
GOOD, BAD = (
    [" blue", " sleeps a lot", " Monday", " sweet"],
    [" a fish", " flies", " dry land", " no"],
)
TEXTS = {"text": [p + g for p, g in zip(PROMPTS, GOOD, strict=True)]}
PAIRS = {"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD}
LABELLED = {"prompt": PROMPTS, "completion": GOOD[:2] + BAD[2:], "label": [True] * 2 + [False] * 2}
SAMPLING = {"num_generations": 2, "max_completion_length": 4, "beta": 0.5}
STAGES = {
    "SFT": (TEXTS, {}),
    "DPO": (PAIRS, {}),
    "KTO": (LABELLED, {}),
    "Reward": (PAIRS, {}),
    "GRPO": ({"prompt": PROMPTS}, SAMPLING),
    "RLOO": ({"prompt": PROMPTS}, SAMPLING),
}
IDS = batch("llama")


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # TrainingArguments writes to it
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def base(tied=False, cls=T.AutoModelForCausalLM, **options):
    sizes = {"vocab_size": 384, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    build("llama", tie_word_embeddings=tied, eos_token_id=1, **sizes).save_pretrained("base")
    return cls.from_pretrained("base", **options).requires_grad_(False)


def nf4():
    config = T.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return base(quantization_config=config, device_map="cpu")


def tuned(model, **options):
    return lx.bind(model, randomized(lx.init(model, **options), size=0.05))


def both(model, **options):
    """A bound model and PEFT's, at one start that is not the base."""
    config = peft.LoraConfig(**{"target_modules": ["q_proj", "down_proj"]} | options)
    wrapped = peft.get_peft_model(copy.deepcopy(model), config)
    for name, parameter in wrapped.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return lx.bind(model, lx.load(wrapped, model).clone()), wrapped


def token_sum(completion_ids, **_):
    return [sum(ids) / 100 for ids in completion_ids]


def trainer(stage, model, ref_model=None, tokenizer=None, **options):
    rows, settings = STAGES[stage]
    defaults = {
        "max_steps": 3,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 2,
        "save_strategy": "no",
        "bf16": False,
    }
    quiet = {"use_cpu": True, "logging_steps": 1, "report_to": [], "disable_tqdm": True}
    arguments = getattr(trl, f"{stage}Config")("run", **quiet | defaults | settings | options)
    more = {} if ref_model is None else {"ref_model": ref_model}
    more |= {"reward_funcs": token_sum} if settings is SAMPLING else {}
    return getattr(trl, f"{stage}Trainer")(
        model,
        args=arguments,
        train_dataset=datasets.Dataset.from_dict(rows),
        processing_class=tokenizer or T.ByT5Tokenizer(),
        **more,
    )


def curve(run, name="loss", **options):
    run.train(**options)
    return [entry[name] for entry in run.state.log_history if "loss" in entry]


def logits(model):
    return model.eval()(**IDS).logits


def assert_trains_as_peft(stage, bound, wrapped, with_reference=False, **options):
    start = logits(bound)
    ours = curve(trainer(stage, bound, lx.reference(bound) if with_reference else None, **options))
    assert ours == pytest.approx(curve(trainer(stage, wrapped, **options)), rel=1e-4, abs=1e-5)
    assert_near(logits(bound), logits(wrapped), 1e-3)
    assert (logits(bound) - start).abs().max() > 0.05
    return ours


@pytest.mark.parametrize(
    "options",
    [{}, {"packing": True, "max_length": 24}, {"padding_free": True, "max_length": None}],
    ids=["plain", "packed", "padding-free"],
)
def test_sft_follows_peft(options):
    assert_trains_as_peft("SFT", *both(base()), **options)


@pytest.mark.parametrize(
    ("tied", "options"),
    [(False, {"modules_to_save": ["lm_head"]}), (True, {"trainable_token_indices": [35, 100]})],
)
def test_a_whole_head_and_token_rows_follow_peft(tied, options):
    bound, wrapped = both(base(tied), **options)
    # TRL refuses or misses PEFT's adapters on the head, so the oracle is the plain Trainer's loss.
    run = trainer("SFT", bound)
    plain = T.Trainer(wrapped, run.args, run.data_collator, run.train_dataset)
    assert curve(run) == pytest.approx(curve(plain), rel=1e-4)
    assert_near(logits(bound), logits(wrapped), 1e-3)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_factors_on_the_head_follow_peft(checkpointing):
    bound, wrapped = both(base(), target_modules=["lm_head"])
    run, start = trainer("SFT", bound, gradient_checkpointing=checkpointing), logits(bound)
    plain = T.Trainer(wrapped, run.args, run.data_collator, run.train_dataset)
    assert curve(run) == pytest.approx(curve(plain), rel=1e-4)
    assert_near(logits(bound), logits(wrapped), 1e-3)
    assert (logits(bound) - start).abs().max() > 0.05


@pytest.mark.parametrize("with_reference", [True, False])
@pytest.mark.parametrize(("stage", "first"), [("DPO", math.log(2)), ("KTO", 0.5)])
def test_preference_tuning_follows_peft(stage, first, with_reference):
    losses = assert_trains_as_peft(stage, *both(base()), with_reference)
    assert losses[0] == pytest.approx(first, abs=1e-5)


@pytest.mark.parametrize("stage", ["GRPO", "RLOO"])
def test_online_training_follows_peft(stage):
    assert_trains_as_peft(stage, *both(base()))


def test_grpo_with_a_head_that_is_cast_to_fp32():
    model = base()
    runs = [
        trainer("GRPO", tuned(model, targets="lm_head"), cast_lm_head_to_fp32=cast)
        for cast in (False, True)
    ]
    runs[1].model.load_state_dict(runs[0].model.state_dict())
    runs[1].ref_model.load_state_dict(runs[0].model.state_dict())
    for run in runs:
        torch.manual_seed(0)
        run.train()
    assert_near(logits(runs[1].model), logits(runs[0].model), 1e-3)


def test_reward_training_follows_peft():
    model = base(cls=T.AutoModelForSequenceClassification, num_labels=1)
    bound, wrapped = both(model, task_type="SEQ_CLS")
    assert_trains_as_peft("Reward", bound, wrapped)
    lx.save(bound, "reward")
    again = T.AutoModelForSequenceClassification.from_pretrained("base", num_labels=1)
    assert_near(logits(lx.bind(again, lx.load("reward", again))), logits(bound))


@pytest.mark.parametrize(("load", "bf16"), [(base, False), (base, True), (nf4, False), (nf4, True)])
def test_dpo_after_sft_starts_at_ln_2_on_the_same_base(load, bf16):
    model = load()
    bound = tuned(model, targets=["q_proj", "lm_head"], tokens=[35, 100])
    curve(trainer("SFT", bound, bf16=bf16))
    frozen = lx.reference(bound)
    before = frozen.adapter.fingerprint()
    losses = curve(trainer("DPO", bound, frozen, bf16=bf16))
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5)
    assert losses[-1] != losses[0]
    assert frozen.adapter.fingerprint() == before
    for name, parameter in model.named_parameters():
        assert frozen.get_parameter(name).data_ptr() == parameter.data_ptr()


def test_a_4_bit_base_trains_the_same_after_an_evaluation():
    """With AVX512-BF16, the evaluation repacks the layers and rounds their scales to bf16."""
    model = nf4()
    start, norms = tuned(model, targets=["q_proj"]).adapter, []
    for evaluates in (False, True):
        run = trainer("SFT", lx.bind(model, start.clone()), max_steps=1)
        if evaluates:
            run.evaluate(run.train_dataset)
        norms += curve(run, "grad_norm")
    assert norms[1] == pytest.approx(norms[0], rel=1e-2)


@pytest.mark.parametrize("disable", [True, False])
def test_disable_dropout_reaches_the_adapters_dropout(disable):
    run = trainer("DPO", tuned(base(), dropout=0.5), disable_dropout=disable, max_steps=1)
    assert (curve(run)[0] == pytest.approx(math.log(2), abs=1e-5)) == disable


def test_a_reference_that_was_passed_is_kept():
    model = base()
    other = copy.deepcopy(model)
    assert trainer("DPO", tuned(model), other).ref_model is other


def test_reference_scores_that_are_computed_beforehand():
    run = trainer("DPO", tuned(base()), precompute_ref_log_probs=True)
    assert curve(run)[0] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize(("stage", "name"), [("DPO", "loss"), ("GRPO", "kl")])
def test_a_run_resumes_with_the_reference_that_it_began_with(stage, name):
    model, saving = base(), {"save_strategy": "steps", "save_steps": 2}
    expected = curve(trainer(stage, tuned(model), **saving), name)
    resumed = trainer(stage, lx.bind(model, lx.load("run/checkpoint-2", model)), **saving)
    assert curve(resumed, name, resume_from_checkpoint="run/checkpoint-2") == expected
    assert expected[-1] not in (0, expected[0])


def test_a_resume_that_cannot_restore_the_reference_says_so():
    start = tuned(model := base()).adapter
    options = {"save_strategy": "steps", "save_steps": 2, "precompute_ref_log_probs": True}
    expected = curve(trainer("DPO", lx.bind(model, start.clone()), **options))
    resumed = trainer("DPO", lx.bind(model, start.clone()), **options)
    with pytest.warns(lx.LoraWarning, match="does not restore the run's reference"):
        assert curve(resumed, resume_from_checkpoint="run/checkpoint-2") == expected


@pytest.mark.parametrize("stage", ["DPO", "KTO", "GRPO", "RLOO"])
def test_a_reference_needs_no_second_base(stage):
    model = build("llama", vocab_size=384, num_hidden_layers=1)  # which has no name to load by
    run = trainer(stage, tuned(model), max_steps=1)
    assert run.ref_model.lm_head.weight.data_ptr() == model.lm_head.weight.data_ptr()
    assert math.isfinite(curve(run)[0])


def test_a_synced_reference_is_refused_because_it_would_ruin_the_base():
    bound = tuned(base())
    with pytest.raises(lx.UnsupportedError, match="sync_ref_model"):
        trainer("DPO", bound, lx.reference(bound), sync_ref_model=True)


def test_trl_itself_resizes_a_bound_model_for_a_cloned_chat_template():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{i}" for i in range(379))]
    tokenizer = T.BertTokenizer({word: i for i, word in enumerate(words)})
    source = copy.deepcopy(tokenizer)
    source.add_special_tokens({"eos_token": "<|end|>"})
    source.chat_template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    source.save_pretrained("source")
    bound = tuned(base())
    run = trainer("SFT", bound, tokenizer=tokenizer, chat_template_path="source")
    start = bound.adapter["lm_head"].rows.clone()
    run.train()
    run.save_model("tuned")
    assert not torch.equal(bound.adapter["lm_head"].rows, start)
    again = T.AutoModelForCausalLM.from_pretrained("base")
    again.resize_token_embeddings(len(tokenizer))
    assert_near(logits(lx.bind(again, lx.load("tuned", again))), logits(bound))


def test_the_example(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["chat", "--model", "tiny", "--steps", "2"])
    runpy.run_path(str(EXAMPLES / "chat.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "first DPO loss 0.693" in printed
    assert "1.00 copies of the base" in printed


def sent_to_vllm(bound, monkeypatch):
    """What GRPO's own sync hands to an engine that only takes note."""
    sent = {}
    runner = SimpleNamespace(
        model=SimpleNamespace(load_weights=sent.update),  # which TRL 1.20 calls
        reload_weights=lambda weights_iterator, **_: sent.update(weights_iterator),
    )
    executor = SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner))
    engine = SimpleNamespace(
        llm_engine=SimpleNamespace(model_executor=executor, reset_encoder_cache=lambda: None),
        reset_prefix_cache=lambda: None,
    )
    monkeypatch.setattr(
        vllm_generation.VLLMGeneration, "_init_vllm", lambda self: vars(self).update(llm=engine)
    )
    run = trainer("GRPO", bound, use_vllm=True, vllm_mode="colocate", beta=0.0)
    run.vllm_generation.sync_weights()
    return sent


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (False, {"dora": True, "full": ["norm", "lm_head"]}),
        (True, {"tokens": [5, 9]}),
        (True, {"targets": ["embed_tokens", "q_proj"], "tie": True}),
    ],
)
def test_vllm_is_sent_the_merged_weights(monkeypatch, tied, options):
    model = base(tied)
    bound = tuned(model, **options)
    sent = sent_to_vllm(bound, monkeypatch)
    assert list(sent) == [name for name, _ in model.named_parameters()]
    served = copy.deepcopy(model)
    served.load_state_dict(sent, strict=False)
    assert_near(logits(served), logits(dense_model(model, bound.adapter)))


def test_vllm_is_sent_a_4_bit_base_dequantized(monkeypatch):
    bound = tuned(nf4())
    served = T.AutoModelForCausalLM.from_pretrained("base")
    served.load_state_dict(sent_to_vllm(bound, monkeypatch))
    assert_near(served(**IDS).logits, bound.train()(**IDS).logits)


@pytest.mark.parametrize(
    ("options", "message"), [({"targets": "lm_head"}, "tie=True"), ({"lora_bias": True}, "bias")]
)
def test_what_vllm_cannot_hold_is_refused(monkeypatch, options, message):
    with pytest.raises(lx.UnsupportedError, match=message):
        sent_to_vllm(tuned(base(tied=True), **options), monkeypatch)


@pytest.mark.parametrize("moved", ["sync_weights", "_iter_named_params", "module"])
def test_a_release_that_moves_the_sync_sends_nothing(monkeypatch, moved):
    if moved == "module":
        monkeypatch.setattr(vllm_generation, "__name__", "trl.generation.engine")
    else:
        monkeypatch.delattr(vllm_generation.VLLMGeneration, moved)
    bound = tuned(base())
    with pytest.raises(lx.UnsupportedError, match=f"vLLM cannot work with trl {trl.__version__}"):
        sent_to_vllm(bound, monkeypatch)
    assert trainer("GRPO", bound).ref_model.adapter.keys() == bound.adapter.keys()


def test_a_release_that_moves_the_call_that_we_set_the_reference_in(monkeypatch):
    code = trl.DPOTrainer.__init__.__code__.replace(co_qualname="_BaseTrainer.__init__")
    monkeypatch.setattr(trl.DPOTrainer.__init__, "__code__", code)
    with pytest.raises(lx.UnsupportedError, match="DPOTrainer does not call add_model_tags"):
        trainer("DPO", tuned(base()))
