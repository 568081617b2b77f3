"""`Pool.from_folder`, on folders that PEFT wrote. The oracle is PEFT with each adapter alone."""

import copy
import os
import shutil

import pytest
import torch

import lora_fx as lx
from lora_fx._many import folder as folders
from lora_fx.testing import assert_near, dense_model, randomized
from tests.helpers.peft_oracle import QV, folder_of_kinds, trained_with_peft
from tests.helpers.scalars import P, Q, chain, compiled, one, scalar, values
from tests.helpers.threads import PATIENCE
from tests.helpers.zoo import build

TOKENS = torch.tensor([[3, 5, 7, 11, 60]])


def logits(model, selection):
    return lx.functional(model)(selection, TOKENS.repeat(selection.ids.numel(), 1)).logits


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_one_lease_holds_adapters_of_every_kind(family, tmp_path):
    model = build(family)
    right = {name: each(TOKENS).logits for name, each in folder_of_kinds(model, tmp_path).items()}
    right[None] = model(TOKENS).logits
    pool = lx.Pool.from_folder(model, tmp_path, slots=len(right))
    with pool.lease(["plain"], PATIENCE) as early:
        for names in [*([name] for name in right), list(right), ["dora", "lora_bias", None]]:
            with pool.lease(names, PATIENCE) as selection:
                assert_near(logits(model, selection), torch.cat([right[name] for name in names]))
        assert early.tensors is not pool.bank._tensors  # the bank has grown meanwhile
        assert_near(logits(model, early), right["plain"])


def test_it_starts_on_1000_adapters_and_loads_none(tmp_path, monkeypatch):
    model = build("llama")
    lx.save(lx.init(model, QV, rank=3), tmp_path / "0")
    for i in range(1, 1000):
        os.symlink(tmp_path / "0", tmp_path / str(i))
    monkeypatch.delattr(folders, "load")
    pool = lx.Pool.from_folder(model, tmp_path, slots=5)
    assert pool.report() == (
        5,
        lx.Pool(lx.Bank.empty(model, QV, slots=5, rank=3), {}).report()[1],
        [],
    )


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("large", [{"rank": 128}, {"rank": 2, "full": ["lm_head"]}], ids=str)
def test_a_rare_large_tenant_costs_its_own_size(large, late, tmp_path):
    model = build("qwen2", vocab_size=2000)
    for name in "abc":
        lx.save(randomized(lx.init(model, rank=2), ord(name)), tmp_path / name)
    before = (pool := lx.Pool.from_folder(model, tmp_path, slots=32)).report().total_bytes
    lx.save(adapter := randomized(lx.init(model, **large)), tmp_path / "large")
    pool = pool if late else lx.Pool.from_folder(model, tmp_path, slots=32)
    with (lease := pool.lease(["large"], PATIENCE)) as selection:
        assert_near(logits(model, selection), dense_model(model, adapter)(TOKENS).logits)
        with pytest.raises(lx.UnsupportedError, match="kept apart"):
            lease.slots  # noqa: B018
        size, report = sum(t.nbytes for t in adapter.tensors), pool.report()
    assert report.bank_bytes == before
    assert 2 * size <= report.total_bytes - before < 2.01 * size
    assert f"large {' ' * 18} {adapter.fingerprint()[:12]}" in str(report)
    pool.remove("large")
    assert pool.report().total_bytes == before


def served(pool, name):
    with pool.lease([name], PATIENCE) as selection:
        return values(lx.functional(chain())(selection, one()))[0]


def test_a_subfolder_that_is_added_replaced_or_deleted_takes_effect(tmp_path):
    pool = lx.Pool.from_folder(chain(), tmp_path, slots=2)
    lx.save(P(), tmp_path / "x")
    with pool.lease(["x"], PATIENCE) as old:
        lx.save(Q(), tmp_path / "x")
        assert served(pool, "x") == 7
        shutil.rmtree(tmp_path / "x")
        with pytest.raises(lx.RowError, match="no adapter named 'x'"):
            served(pool, "x")
        assert values(lx.functional(chain())(old, one())) == [3]
    pool.update("x", P())
    lx.save(Q(), tmp_path / "x")
    assert (served(pool, "x"), served(pool, "x"), pool.stats.loads) == (3, 3, 3)


def test_a_name_is_no_path_and_a_broken_file_fails_alone(tmp_path):
    root = tmp_path / "adapters"
    for place in ("outside", "adapters", *(f"adapters/{n}" for n in ("p", "p/q", ".new", "cut"))):
        lx.save(P(), tmp_path / place)
    os.truncate(root / "cut" / "adapter_model.safetensors", 20)
    pool = lx.Pool.from_folder(chain(), root, slots=1)
    for name in (
        "../outside",
        str(root / "p"),
        "p/q",
        "p/",
        "",
        ".",
        "..",
        ".new",
        "\0",
        "p" * 999,
    ):
        with pytest.raises(lx.RowError, match="no adapter named"):
            served(pool, name)
    with pytest.raises(lx.FileError, match="truncated"):
        served(pool, "cut")
    with pytest.raises(lx.MismatchError, match="does not fit"):
        pool.update("p", P("elsewhere"))
    assert served(pool, "p") == 3
    with pytest.raises(lx.FileError, match="no folder"):
        lx.Pool.from_folder(chain(), tmp_path / "none", slots=1)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": QV, "modules_to_save": ["lm_head", "embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["lm_head"], "use_dora": True},
        {"target_modules": ["lm_head"], "lora_bias": True},
        {"target_modules": QV, "trainable_token_indices": [60, 5]},
    ],
    ids=str,
)
def test_a_vocabulary_may_have_grown_but_not_shrunk(family, options, tmp_path):
    model = build(family)
    (wrapped := trained_with_peft(model, **options)).save_pretrained(tmp_path)
    resized = copy.deepcopy(model)
    resized.resize_token_embeddings(70, mean_resizing=False)
    adapter = lx.load(tmp_path, resized.requires_grad_(False))
    output = lx.functional(resized)(adapter, TOKENS, output_hidden_states=True)
    assert_near(output.logits[..., :61], wrapped(TOKENS).logits)
    assert_near(output.logits[..., 61:], resized.lm_head(output.hidden_states[-1])[..., 61:])
    resized.resize_token_embeddings(50)
    with pytest.raises(lx.FileError, match="vocabulary of 61 tokens, and the model has 50"):
        lx.load(tmp_path, resized)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_the_plain_slots_of_a_bank_with_dora_are_scaled_and_mixed(backend):
    model, dora = chain(), scalar(1, 2, magnitude=torch.tensor([5.0]))
    bank, forward = lx.Bank.empty(model, slots=3, rank=1, dora=True), lx.functional(model)
    for slot, adapter in enumerate([P(), Q(), dora]):
        bank.set_(slot, adapter)
    scaled = compiled(lambda ids: forward(lx.scale(bank.select(ids), 0.5), one(2)), backend)
    mixed = compiled(lambda ids: forward(bank.mix(ids, [0.5, 1.0]), one()), backend)
    assert values(scaled(torch.tensor([1, -1]))) == [4, 1]
    assert values(mixed(torch.tensor([0, 1]))) == [8]
    for call in (scaled, mixed):
        with pytest.raises((lx.UnsupportedError, RuntimeError), match="no exact way"):
            call(torch.tensor([0, 2]))
    earlier = lx.scale(bank.select([0]), 0.5)
    bank.set_(0, dora)
    with pytest.raises(lx.UnsupportedError, match="no exact way"):
        forward(earlier, one())
