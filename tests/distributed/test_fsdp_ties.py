"""Parts of an adapter that are tied, under `FullyShardedDataParallel`."""

import sys

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import lora_fx as lx
from lora_fx.testing import assert_near, randomized


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield
    dist.destroy_process_group()


def wrap(bound, **options):
    return FSDP(bound, device_id=torch.device("cpu"), **options)


@pytest.mark.parametrize("options", [{"tokens": [1, 2]}, {"full": "0", "tie": True}])
def test_a_tie_is_refused_across_units_and_kept_within_one(world, options):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)).requires_grad_(False)
    model[1].weight = model[0].weight
    adapter, ids = randomized(lx.init(model, None, **options)), torch.arange(5)
    split = wrap(lx.bind(model, adapter.clone()), auto_wrap_policy=ModuleWrapPolicy({lx.Slots}))
    with pytest.raises(lx.UnsupportedError, match="two units"):
        split(ids)
    expected = lx.functional(model)(adapter, ids)
    assert_near(wrap(lx.bind(model, adapter), use_orig_params=True)(ids), expected)
