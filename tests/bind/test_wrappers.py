"""A bound model in `nn.DataParallel`, on the meta device, and under Opacus's hooks."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import opacus
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lora_fx as lx
from lora_fx.testing import assert_near, randomized
from tests.helpers.scalars import P, Wrapper, chain, one, unit, values
from tests.helpers.zoo import batch, build


@pytest.fixture
def replicate(monkeypatch):
    """torch's own `replicate`, with `.to()` in place of its broadcast, which needs CUDA."""
    module = importlib.import_module("torch.nn.parallel.replicate")

    def broadcast(tensors, devices, detach=False):
        return [[tensor.to(device, copy=True) for tensor in tensors] for device in devices]

    monkeypatch.setattr(module, "_broadcast_coalesced_reshape", broadcast)
    monkeypatch.setattr(module, "_get_device_index", lambda device, _: device)
    return module.replicate


def tied_llama():
    model = build("llama")
    options = {"tokens": [5, 9], "full": "norm", "dora": True, "alpha": 4}
    return model, lx.bind(model, randomized(lx.init(model, **options), size=0.1))


def test_a_replica_has_all_of_the_adapter_on_its_device(replicate):
    near, far = replicate(lx.bind(chain(), lx.scale(P(), 0.5).detach()), ["cpu", "meta"])
    assert values(near(one())) == [2]
    assert {tensor.device.type for tensor in far[0].lora_fx.tensors()} == {"meta"}
    assert far(one().to("meta")).is_meta


def test_replicas_in_threads_give_the_models_outputs_and_gradients(replicate):
    (_, bound), ids = tied_llama(), batch("llama", rows=4)["input_ids"]
    trained, expected = [p for p in bound.parameters() if p.requires_grad], bound(ids).logits
    gradients = torch.autograd.grad(expected.std(), trained)
    for _ in range(2):
        replicas = replicate(bound, ["cpu"] * 4)
        with ThreadPoolExecutor(4) as threads:
            got = torch.cat(list(threads.map(lambda m, x: m(x).logits, replicas, ids.chunk(4))))
        assert_near(got, expected)
        assert_near(torch.autograd.grad(got.std(), trained), gradients)
    assert_near(replicas[0](ids, enabled=False).logits, bound(ids, enabled=False).logits, 0)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        return None, grad.T @ ctx.saved_tensors[0]


def test_a_replica_trains_through_a_weight_that_its_parent_reads(replicate):
    bound = lx.bind(Wrapper(lambda m, x: Product.apply(x, m.fc.weight), fc=unit()), P("fc"))
    replicate(bound, ["cpu"])[0](one()).sum().backward()
    assert [p.grad.item() for p in bound.parameters() if p.requires_grad] == [2, 1]


def test_a_bound_model_goes_to_the_meta_device_and_back():
    (model, bound), inputs = tied_llama(), batch("llama")
    expected, state, buffers = bound(**inputs), bound.state_dict(), dict(bound.named_buffers())
    names = [name for name, p in bound.named_parameters() if p.requires_grad]
    assert list(bound.to("meta").state_dict()) == list(state)
    assert not any(p.is_meta for p in model.parameters())
    bound.load_state_dict(state, assign=True)
    for name, buffer in buffers.items():
        path, _, last = name.rpartition(".")
        setattr(bound.get_submodule(path), last, buffer)
    assert_near(bound(**inputs), expected, 0)
    assert [name for name, p in bound.named_parameters() if p.requires_grad] == names
    assert bound.lm_head.lora_fx.rows is bound.model.embed_tokens.lora_fx.rows


@pytest.mark.parametrize("mode", ["hooks", "functorch", "ghost"])
@pytest.mark.parametrize("nested", [False, True])
def test_opacus_points_to_private_training(mode, nested):
    bound = lx.bind(chain(), P()).train()
    with pytest.raises(lx.UnsupportedError, match=r"lx\.PrivateTraining"):
        opacus.grad_sample.wrap_model(nn.Sequential(bound) if nested else bound, mode)
    assert values(bound(one())) == [3]
