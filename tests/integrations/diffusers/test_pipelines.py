"""Diffusion pipelines as models: binding, merging, controls and compiling."""

import copy
import functools
import pickle

import pytest
import torch

import lora_fx as lx
from lora_fx.testing import assert_near, max_graphs
from tests.helpers.pipelines import (
    SCALE_HOLDER,
    assert_differs,
    build,
    dense,
    generate,
    models,
    trained,
)


@pytest.mark.parametrize("family", SCALE_HOLDER)
def test_bind_merge_and_scale_give_the_dense_pipeline(family):
    pipe = build(family)
    base, adapter = generate(pipe), trained(pipe)
    expected, bound = generate(dense(pipe, adapter)), lx.bind(pipe, adapter)
    assert_differs(expected, base)
    assert isinstance(bound, type(pipe))
    assert_near(generate(bound), expected)
    assert_near(generate(lx.merge(pipe, adapter)), expected)
    assert_near(generate(lx.merge(bound)), expected)
    assert type(lx.merge(bound)) is type(pipe)
    half = generate(bound, **{SCALE_HOLDER[family]: {"scale": 0.5}})
    assert_near(half, generate(dense(pipe, lx.scale(adapter, 0.5))))
    assert torch.equal(generate(bound, enabled=False), base)
    bound.to(torch.float64)
    assert torch.equal(generate(pipe), base)
    assert {p.dtype for m in models(pipe).values() for p in m.parameters()} == {torch.float32}


def test_the_targets_are_in_the_denoiser_and_the_text_encoders():
    def components(adapter):
        return {path.partition(".")[0] for path in adapter}

    flux = build("flux")
    assert components(lx.init(flux)) == {"transformer", "text_encoder"}
    assert components(lx.init(flux, "to_q")) == {"transformer"}
    assert components(lx.init(flux, "SelfAttention.q")) == {"text_encoder_2"}
    with pytest.raises(lx.MismatchError, match="unet"):
        lx.bind(flux, lx.init(build("sd")))
    with pytest.raises(lx.UnsupportedError, match="already bound"):
        lx.bind(lx.bind(flux, None), None)


def test_a_bound_pipeline_holds_the_adapter_itself(tmp_path):
    pipe = build("sd")
    adapter = lx.init(pipe, ["to_q", "q_proj"])
    bound = lx.bind(pipe, adapter)
    with torch.no_grad():
        for parameter in [*bound.unet.parameters(), *bound.text_encoder.parameters()]:
            if parameter.requires_grad:
                parameter.add_(0.1)
    assert bound.adapter.fingerprint() == adapter.fingerprint()
    expected = generate(dense(pipe, adapter))
    assert_differs(expected, generate(pipe))
    assert_near(generate(copy.deepcopy(bound)), expected)
    assert_near(generate(pickle.loads(pickle.dumps(bound))), expected)
    bound.unet.conv_in.requires_grad_()
    with pytest.warns(lx.LoraWarning, match=r"conv_in.weight. is unfrozen"):
        lx.save(bound, tmp_path)


@pytest.mark.parametrize("family", SCALE_HOLDER)
def test_each_prompt_takes_its_own_adapter(family):
    pipe = build(family)
    adapters = [trained(pipe), trained(pipe, "to_v", seed=1, rank=3)]
    bank = lx.Bank.empty(pipe, slots=2, rank=3)
    for slot, adapter in enumerate(adapters):
        bank.set_(slot, adapter)
    options = {"images": 2}
    if family == "flux":
        options["true_cfg_scale"] = 2.0
    together = generate(lx.bind(pipe, bank.select([1, None, 0])), (0, 1, 2), **options)
    alone = [dense(pipe, adapters[1]), pipe, dense(pipe, adapters[0])]
    for i, own in enumerate(alone):
        assert_near(together[2 * i : 2 * i + 2], generate(own, (i,), **options))


def test_mixtures_strengths_and_switches_by_prompt():
    pipe = build("sd")
    adapters = [trained(pipe, ["to_v", "conv1", "fc1"], seed=seed) for seed in range(2)]
    mixed = lx.stack(adapters).mix([0, 1], [[0.5, 1.0], [1.0, -1.0], [1.0, 1.0]])
    bound = lx.bind(pipe, lx.scale(mixed, [1.0, 2.0, 1.0]))
    on = torch.tensor([True, True, False])
    got = generate(bound, (0, 1, 2), enabled=on, cross_attention_kwargs={"scale": 0.5})
    for i, weights in enumerate([[0.25, 0.5], [1.0, -1.0], [0.0, 0.0]]):
        assert_near(got[i : i + 1], generate(dense(pipe, lx.combine(adapters, weights)), (i,)))
    with pytest.raises(lx.RowError, match="1 prompt"):
        generate(bound, images=3)


def test_the_scale_reaches_a_bare_denoiser_and_encode_prompt():
    pipe = build("sd")
    adapter = trained(pipe)
    bound, half = lx.bind(pipe, adapter), dense(pipe, lx.scale(adapter, 0.5))
    text = ("a cat", "cpu", 1, False)
    assert_near(bound.encode_prompt(*text, lora_scale=0.5)[0], half.encode_prompt(*text)[0])
    inputs, holder = (torch.randn(2, 4, 8, 8), 3, torch.randn(2, 5, 12)), {"scale": 0.5}
    assert_near(bound.unet(*inputs, cross_attention_kwargs=holder), half.unet(*inputs))
    forward = lx.functional(pipe.unet)
    got = forward(bound.unet.adapter, *inputs, cross_attention_kwargs=holder)
    assert_near(got, half.unet(*inputs))
    assert holder == {"scale": 0.5}


def test_the_scale_works_where_peft_is_not_installed(monkeypatch):
    pipe = build("sd")
    monkeypatch.setattr(f"{type(pipe).__module__}.USE_PEFT_BACKEND", False)
    adapter = trained(pipe, ["to_v", "fc1"])
    got = generate(lx.bind(pipe, adapter), cross_attention_kwargs={"scale": 0.5})
    assert_near(got, generate(dense(pipe, lx.scale(adapter, 0.5))))


def test_the_scale_also_reaches_an_adapter_that_diffusers_has_loaded(tmp_path):
    pipe, half = build("flux"), {"joint_attention_kwargs": {"scale": 0.5}}
    theirs, ours = trained(pipe, ["to_v", "fc1"]), trained(pipe, ["proj_mlp", "fc2"])
    both = dense(pipe, lx.combine([theirs, ours], [0.5, 0.5]))
    lx.save(theirs, tmp_path)
    pipe.load_lora_weights(tmp_path)
    bound = lx.bind(pipe, ours)
    assert_near(generate(bound, **half), generate(both))
    assert_near(generate(bound, **half, enabled=False), generate(pipe, **half))
    pipe.transformer, pipe.text_encoder = bound.transformer, both.text_encoder
    assert_near(generate(pipe, **half), generate(both))


class Wrapper(torch.nn.Module):
    def __init__(self, method):
        super().__init__()
        self.denoiser, self.method = build("qwen").transformer.requires_grad_(False), method
        self.head = torch.nn.Linear(16, 3).requires_grad_(False)

    def forward(self, x, text, scale):
        denoiser = self.denoiser.forward if self.method == "forward" else self.denoiser
        options = {"timestep": torch.ones(1), "img_shapes": [(1, 2, 2)]}
        return self.head(denoiser(x, text, attention_kwargs={"scale": scale}, **options).sample)


@pytest.mark.parametrize("method", ["call", "forward", "hooked", "compiled"])
@pytest.mark.parametrize("way", ["functional", "bind"])
def test_a_scale_from_inside_a_larger_model_is_refused(way, method):
    def adapted(adapter):
        if way == "bind":
            return lx.bind(model, adapter)
        return functools.partial(lx.functional(model), adapter)

    model, inputs = Wrapper(method), (torch.randn(1, 4, 16), torch.randn(1, 5, 12))
    if method == "hooked":
        model.denoiser.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    adapter, outside, base = trained(model, "to_v"), trained(model, "head"), model(*inputs, 0.5)
    run, expected = adapted(adapter), lx.merge(model, adapter)(*inputs, 1.0)
    if method == "compiled":
        run = torch.compile(run, backend="eager", fullgraph=True)
    assert_near(run(*inputs, 1.0), expected)
    with pytest.raises(
        Exception if method == "compiled" else lx.UnsupportedError, match="inside a"
    ):
        run(*inputs, 0.5)
    # With no adapter in the denoiser, there is nothing for the scale to change.
    assert torch.equal(adapted(adapter)(*inputs, 0.5, enabled=False), base)
    assert_near(adapted(outside)(*inputs, 0.5), lx.merge(model, outside)(*inputs, 0.5))
    assert torch.equal(model(*inputs, 0.5), base)


@pytest.mark.parametrize("setting", ["from_pipe", "compiled", "no PEFT", "in a bound pipeline"])
def test_a_scale_that_cannot_reach_a_text_encoder_is_refused(setting, monkeypatch):
    pipe = build("flux")
    adapter = trained(pipe, ["to_v", "fc1"])
    bound, expected = lx.bind(pipe, adapter), generate(dense(pipe, adapter))
    text = lx.Adapter({k: f for k, f in adapter.items() if k.startswith("text_encoder")})
    other = type(pipe).from_pipe(lx.bind(pipe, text))
    other.family, other.transformer = "flux", bound.transformer
    if setting == "compiled":  # so that no call of it runs lora_fx's Python
        other.text_encoder = torch.compile(other.text_encoder, backend="eager", fullgraph=True)
    elif setting == "no PEFT":  # diffusers then hands the scale to nobody
        monkeypatch.setattr(f"{type(pipe).__module__}.USE_PEFT_BACKEND", False)
    elif setting == "in a bound pipeline":
        other = lx.bind(pipe, lx.Adapter({k: f for k, f in adapter.items() if "to_v" in k}))
        other.text_encoder = bound.text_encoder
    assert_near(generate(other, joint_attention_kwargs={"scale": 1.0}), expected)
    with pytest.raises(lx.UnsupportedError, match="bind the pipeline"):
        generate(other, joint_attention_kwargs={"scale": 0.5})
    with pytest.raises(lx.UnsupportedError, match="bind the pipeline"):
        other.encode_prompt("a cat", lora_scale=0)
    # A denoiser is handed the scale itself.
    other.text_encoder = pipe.text_encoder
    half = dense(pipe, lx.scale(adapter, {"transformer": 0.5, "text_encoder": 0}))
    assert_near(generate(other, joint_attention_kwargs={"scale": 0.5}), generate(half))


def test_what_is_not_honoured_is_refused():
    pipe = build("sd")
    bound = lx.bind(pipe, trained(pipe, "to_q", dora=True))
    assert_near(generate(bound, cross_attention_kwargs={"scale": 1.0}), generate(bound))
    with pytest.raises(lx.UnsupportedError, match="DoRA"):
        generate(bound, cross_attention_kwargs={"scale": 0.5})
    with pytest.raises(lx.OptionError, match="finite number"):
        generate(bound, cross_attention_kwargs={"scale": float("nan")})
    for name in ("disable_lora", "set_adapters", "unload_lora_weights", "fuse_lora"):
        with pytest.raises(lx.UnsupportedError, match=name):
            getattr(bound, name)()
    for name in ("disable_adapters", "set_adapters", "unload_lora", "load_lora_adapter"):
        with pytest.raises(lx.UnsupportedError, match=name):
            getattr(bound.unet, name)()


def test_strength_changes_at_each_step_in_one_graph():
    pipe, strengths = build("flux"), [1.0, 0.25, 0.0, 2.0]
    adapter = trained(pipe, "to_v")
    bound = lx.bind(pipe, adapter)
    bound.transformer = torch.compile(bound.transformer, backend="eager", fullgraph=True)
    oracles = [dense(pipe, lx.scale(adapter, s)).transformer for s in strengths]

    def fade(pipe, step, _, values):
        pipe.joint_attention_kwargs["scale"] = strengths[(step + 1) % 4]
        return values

    def swap(pipe, step, _, values):
        pipe.transformer = oracles[(step + 1) % 4]
        return values

    with max_graphs(1):
        options = {"num_inference_steps": 4, "joint_attention_kwargs": {"scale": 1.0}}
        got = generate(bound, callback_on_step_end=fade, **options)
    pipe.transformer = oracles[0]
    assert_near(got, generate(pipe, callback_on_step_end=swap, num_inference_steps=4))


@pytest.mark.parametrize("way", ["align", "bank"])
def test_twenty_adapters_share_one_graph(way):
    pipe, targets = build("flux"), [["to_q"], ["to_v", "proj_mlp"], ["to_out.0", "fc1"]]
    adapters = [trained(pipe, targets[i % 3], rank=1 + i % 7, seed=i) for i in range(20)]
    expected = [generate(dense(pipe, a), num_inference_steps=1) for a in adapters]
    if way == "align":
        values = lx.align(adapters)
        pipe.transformer = torch.compile(pipe.transformer, backend="eager", fullgraph=True)
    else:
        values = map(lx.stack(adapters).select, range(20))
        pipe.transformer.compile(backend="eager", fullgraph=True)
    with max_graphs(1) as graphs:
        for value, image in zip(values, expected, strict=True):
            assert_near(generate(lx.bind(pipe, value), num_inference_steps=1), image)
    assert graphs.count == 1


def test_a_textual_inversion_on_the_bound_pipeline_leaves_the_original_alone():
    pipe = build("sd")
    words, before = len(pipe.tokenizer), generate(pipe)
    bound = lx.bind(pipe, trained(pipe))
    bound.load_textual_inversion({"<new>": torch.randn(12)})
    assert (len(pipe.tokenizer), len(bound.tokenizer)) == (words, words + 1)
    assert_near(generate(pipe), before, 0)
