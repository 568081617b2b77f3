"""`lx.functional` of a pipeline, which takes the adapter in each call."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lora_fx as lx
from lora_fx.testing import assert_near, max_graphs
from tests.helpers.counting import python_calls
from tests.helpers.pipelines import SCALE_HOLDER, assert_differs, build, dense, generate, trained


def calling(forward, adapter):
    call = functools.partial(forward, adapter)
    call.family = forward.pipeline.family
    return call


@pytest.mark.parametrize("family", ["sdxl", "flux", "wan"])
def test_each_call_takes_its_own_adapter_switch_and_scale(family):
    pipe = build(family)
    base, forward, adapter = generate(pipe), lx.functional(pipe), trained(pipe)
    state, expected = set(vars(pipe)), generate(dense(pipe, adapter))
    assert_differs(expected, base)
    assert_near(generate(calling(forward, adapter)), expected)
    half = generate(calling(forward, adapter), **{SCALE_HOLDER[family]: {"scale": 0.5}})
    assert_near(half, generate(dense(pipe, lx.scale(adapter, 0.5))))
    assert torch.equal(generate(calling(forward, adapter), enabled=False), base)
    assert torch.equal(generate(calling(forward, None)), base)
    assert torch.equal(generate(pipe), base)
    assert set(vars(pipe)) == state


@pytest.mark.parametrize("way", ["functional", "bind"])
def test_two_prompts_share_one_negative_string_under_true_guidance(way):
    pipe = build("flux")
    adapters = [trained(pipe, ["to_v", "fc1"], seed=seed) for seed in range(2)]
    selection = lx.stack(adapters).select([1, 0])
    both = lx.bind(pipe, selection) if way == "bind" else calling(lx.functional(pipe), selection)
    options = {"true_cfg_scale": 2.0, "negative_prompt": "dog"}
    alone = [generate(dense(pipe, adapters[1 - i]), (i,), **options) for i in range(2)]
    assert_near(generate(both, (0, 1), **options), torch.cat(alone))


def test_a_part_of_a_component_that_the_pipeline_calls_itself_has_the_adapter():
    pipe = build("sd")
    adapter, x, seen = trained(pipe, "fc1"), torch.randn(1, 5, 12), []

    def callback(own, step, timestep, tensors):
        layers = own.text_encoder.encoder.layers
        seen.append([layers[0].mlp(x), *[layer.mlp.fc1.forward(x) for layer in layers]])
        return tensors

    for each in (calling(lx.functional(pipe), adapter), dense(pipe, adapter)):
        generate(each, callback_on_step_end=callback, num_inference_steps=1)
    assert_near(*seen)


def test_threads_and_an_offloaded_pipeline_get_their_own_images():
    pipe = build("flux")
    adapters = [trained(pipe, "to_v", seed=seed) for seed in range(2)]
    expected, forward = [generate(dense(pipe, a)) for a in adapters], lx.functional(pipe)
    pipe.enable_model_cpu_offload(device="cpu")
    with ThreadPoolExecutor(2) as threads:
        assert_near(list(threads.map(generate, [calling(forward, a) for a in adapters])), expected)


def test_adapters_of_one_layout_share_a_graph():
    pipe = build("qwen")
    adapters = [trained(pipe, "to_v", seed=seed) for seed in range(2)]
    expected = [generate(dense(pipe, adapter)) for adapter in adapters]
    forward = lx.functional(pipe)
    pipe.transformer = torch.compile(pipe.transformer, fullgraph=True, backend="aot_eager")
    with max_graphs(1):
        assert_near([generate(calling(forward, adapter)) for adapter in adapters], expected)


def test_a_change_of_adapter_costs_less_python_than_set_adapters(tmp_path):
    pipe, theirs = build("flux"), build("flux")
    adapter, forward = trained(pipe), lx.functional(pipe)
    lx.save(adapter, tmp_path)
    theirs.load_lora_weights(tmp_path, adapter_name="a")

    class Idle(type(pipe)):
        def __call__(self, prompt):
            return self.transformer, self.text_encoder

    pipe.__class__ = Idle
    forward(trained(pipe, seed=1), "a cat")
    ours = python_calls(lambda: forward(adapter, "a cat"))
    assert ours < python_calls(lambda: theirs.set_adapters("a"))


def test_what_does_not_fit_is_refused():
    flux = build("flux")
    with pytest.raises(lx.MismatchError, match="unet"):
        generate(calling(lx.functional(flux), lx.init(build("sd"))))
    [(key, f)] = lx.init(flux, "x_embedder").items()
    with pytest.raises(lx.MismatchError, match="Control LoRA"):
        generate(calling(lx.functional(flux), lx.Adapter({key: f._replace(a=f.a.repeat(1, 2))})))
    with pytest.raises(lx.UnsupportedError, match="is bound"):
        lx.functional(lx.bind(flux, None))
