"""Many adapters as one module: alone, bound, and in Trainer."""

import copy
import os
import pickle

import peft
import pytest
import torch
import transformers as T
from torch import nn

import lora_fx as lx
from lora_fx.testing import assert_near, dense_model, max_graphs, randomized
from tests.helpers.adapters import mixed
from tests.helpers.counting import python_calls
from tests.helpers.scalars import P, Q, chain, compiled, grads, one, unit, values
from tests.helpers.zoo import batch, build

OPTIONS = {
    "train": {"targets": "q_proj", "rank": 2, "alpha": 5},
    "lr=0.1%": {"targets": ["v_proj", "lm_head"], "rank": 5},
    "dora": {"rank": 3, "dora": True, "full": "norm"},
    "late": {"targets": "up_proj", "tokens": [5, 9, 30]},
}


def tenants(model, names=OPTIONS):
    return {n: randomized(lx.init(model, **OPTIONS[n]), i, 0.1) for i, n in enumerate(names)}


def three():
    return lx.AdapterDict({"p": P(), "idle": P(), "q": Q()})


def test_each_tenant_trains_as_it_would_alone():
    model = build("llama", tie_word_embeddings=False, num_hidden_layers=1)
    forward, alone = lx.functional(model), tenants(model)

    def optimizer(name, adapter):
        if name == "train":
            return torch.optim.AdamW(adapter.parameters(), 1e-2, eps=1e-3, weight_decay=0.5)
        return torch.optim.SGD(adapter.parameters(), 1e-2, momentum=0.9)

    theirs = {name: optimizer(name, adapter) for name, adapter in alone.items()}
    adapters, ours = lx.AdapterDict(), {}
    steps = [["train", "dora", "train"], ["lr=0.1%", None, "dora"], ["late", "train", "lr=0.1%"]]
    for step, names in enumerate([*steps, [None] * 3]):
        for name in sorted({*names} - {None, *adapters}):
            adapters[name] = alone[name]
            ours[name] = optimizer(name, adapters[name])
        ids = batch("llama", seed=step)["input_ids"]
        forward(adapters.select(names), ids).logits.square().mean((1, 2)).sum().backward()
        for name, row in zip(names, ids, strict=True):
            if name is not None:
                dense_model(model, alone[name])(row[None]).logits.square().mean().backward()
        for each in (*ours.values(), *theirs.values()):
            each.step()
            each.zero_grad()
        if step == 1:
            assert_near(adapters.pop("dora").tensors, alone.pop("dora").tensors)
    assert list(adapters) == ["train", "lr=0.1%", "late"]
    for name, adapter in alone.items():
        assert_near(adapters[name].tensors, adapter.tensors)


NAMES, PLACES = ["q", None, "p"], torch.tensor([2, -1, 0])


@pytest.mark.parametrize(
    ("bind", "ids", "backend"),
    [
        *[(bind, ids, None) for bind in (False, True) for ids in (NAMES, PLACES)],
        (True, NAMES, "aot_eager"),
        (False, PLACES, "aot_eager"),
    ],
)
def test_one_that_no_row_chose_gets_no_gradient(bind, ids, backend):
    adapters, forward = three(), lx.functional(chain())
    run = lx.bind(chain(), adapters) if bind else lambda x, adapter: forward(adapters(adapter), x)
    if backend is not None:
        run = torch.compile(run, backend=backend, fullgraph=isinstance(ids, list))
    y = run(one(3), adapter=ids)
    y.sum().backward()
    assert (values(y), grads(adapters["p"]), grads(adapters["q"])) == ([7, 1, 3], [2, 1], [3, 2])
    assert [t.grad for t in adapters["idle"].parameters()] == [None, None]


def test_selections_of_one_layout_share_a_graph_and_hold_the_present_values():
    adapters, forward = three(), compiled(lx.functional(chain()))
    with max_graphs(1):
        assert values(forward(adapters.select(["p", "q"]), one(2))) == [3, 7]
        adapters["idle"]["0"].b.data.fill_(9)
        assert values(forward(adapters.select(["q", "idle"]), one(2))) == [7, 10]
    held = adapters.mix(["p", "q"], [0.5, 0.5])
    adapters["idle"]["0"].b.data.fill_(5)
    assert lx.functional(chain())(held, one()).item() == 5
    adapters["q"]["0"].b.data.fill_(5)
    with pytest.raises(lx.MismatchError, match="has changed"):
        lx.functional(chain())(held, one())


@pytest.mark.parametrize("bind", [False, True])
def test_a_step_does_not_pay_for_the_other_tenants(bind):
    model, counts = chain(40), []
    for others in (0, 30):
        adapters = lx.AdapterDict(dict.fromkeys(map(str, range(2 + others)), lx.init(model)))
        bound, forward = lx.bind(model, adapters), lx.functional(model)

        def step(adapters=adapters, bound=bound, forward=forward):
            y = bound(one(2), adapter=[0, 1]) if bind else forward(adapters.select([0, 1]), one(2))
            y.sum().backward()

        step()
        counts.append(python_calls(step))
    assert counts[1] < 1.1 * counts[0]


def test_it_is_an_ordinary_module():
    model, inputs = build("llama", tie_word_embeddings=False), batch("llama", rows=5)
    given = dict(zip("abcde", mixed(model, "lm_head"), strict=True))
    adapters, forward = lx.AdapterDict(given), lx.functional(model)
    assert [*map(id, adapters.parameters())] != [
        id(t) for a in given.values() for t in a.parameters()
    ]
    own = {id(t) for adapter in adapters.values() for t in adapter.parameters()}
    assert own == set(map(id, adapters.parameters()))
    assert len(lx.parameter_groups(adapters, 0.1, b_ratio=2)) == 2
    expected = forward(lx.stack(given).select([*given]), **inputs).logits
    blank = lx.AdapterDict({n: a.map(torch.zeros_like) for n, a in given.items()})
    blank["a"] = lx.init(model, rank=2)  # at another scale
    blank.load_state_dict(adapters.state_dict())
    for each in (adapters, blank, copy.deepcopy(adapters), pickle.loads(pickle.dumps(adapters))):
        assert_near(forward(each.select([*given]), **inputs).logits, expected)
    assert adapters.bfloat16()["a"].tensors[2].dtype is torch.float32  # a scale is never rounded


def test_one_adapter_under_two_names_trains_apart():
    p = P()
    adapters = lx.AdapterDict({"first": p, "second": p})
    adapters["first"]["0"].b.data.zero_()
    assert (adapters["second"]["0"].b.item(), p["0"].b.item()) == (2, 2)


def test_bad_input_is_refused():
    adapters = three()
    for name in ("../up", "a/b", "..", "", "a\n", 3):
        with pytest.raises(lx.OptionError, match="name"):
            adapters[name] = P()
    for ids in ("idel", [3], [True], torch.tensor([3]), torch.ones(1), [[[0]]], []):
        with pytest.raises(lx.RowError):
            adapters.select(ids)
    with pytest.raises(lx.OptionError, match="mapping from names"):
        lx.AdapterDict([P()])
    with pytest.raises(lx.MismatchError, match="no such layer"):
        lx.bind(chain(), lx.AdapterDict({"p": P("1")}))
    bound = lx.bind(chain(), adapters)
    with pytest.raises(lx.OptionError, match="pass adapter="):
        bound(one())
    with pytest.raises(lx.UnsupportedError, match="call the whole model"):
        bound[0](one())
    for use in (lx.merge, lx.reference):
        with pytest.raises(lx.UnsupportedError, match="not an AdapterDict"):
            use(bound)


def test_a_bound_model_follows_its_tenants():
    adapters = lx.AdapterDict()
    bound = lx.bind(nn.Sequential(unit(), unit()), adapters)
    adapters.update(p=P(), q=Q("1"))
    assert bound.adapter is adapters
    assert values(bound(one(3), adapter=["q", "p", None])) == [7, 3, 1]
    assert values(bound(one(), adapter=adapters.mix(["p", "q"], [0.5, 0.5]))) == [8]
    assert values(bound(one(), enabled=False)) == [1]
    for other in (copy.deepcopy(bound), pickle.loads(pickle.dumps(bound))):
        assert values(other(one(), adapter="q")) == [7]
    assert values(lx.bind(unit(), lx.AdapterDict({"p": P("")}))(one(), adapter="p")) == [3]


def test_generate_takes_an_adapter_for_each_row():
    model, ids = build("llama", tie_word_embeddings=False), batch("llama")["input_ids"]
    given, names = tenants(model), ["dora", None, "lr=0.1%"]
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "num_beams": 2}
    got = lx.bind(model, lx.AdapterDict(given)).generate(ids, adapter=names, **options)
    for name, row, tokens in zip(names, ids, got, strict=True):
        alone = lx.merge(model, given[name]) if name else model
        assert alone.generate(row[None], **options)[0].tolist() == tokens.tolist()


@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True, "bf16": True}])
def test_trainer_runs_a_sweep_and_resumes_it(tmp_path, monkeypatch, options):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # TrainingArguments writes to it
    model, names = build("llama", tie_word_embeddings=False, num_hidden_layers=1), list(OPTIONS)[:3]
    data = batch("llama", rows=12)["input_ids"]
    rows = [{"input_ids": x, "labels": x, "adapter": i % 2, "other": 0} for i, x in enumerate(data)]
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "weight_decay": 0.1}
    steps = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 3}

    def train(rows, **resume):
        adapters = lx.AdapterDict(start)
        arguments = T.TrainingArguments(tmp_path, learning_rate=1e-2, **quiet | steps | options)
        T.Trainer(lx.bind(model, adapters), arguments, train_dataset=rows).train(**resume)
        return adapters

    start = tenants(model, names)
    whole = train(rows)
    moved = [whole[name].fingerprint() != start[name].fingerprint() for name in names]
    assert moved == [True, True, False]
    lx.save(whole, tmp_path / "saved")
    for name in names:
        for folder in ("checkpoint-4", "saved"):
            assert_near(lx.load(tmp_path / folder / name, model).tensors, whole[name].tensors, 0)
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "saved" / "train")
    assert_near(theirs(data).logits, lx.functional(model)(whole["train"], data).logits)
    resumed = train(rows, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_near(resumed.state_dict(), whole.state_dict(), 0)
    with pytest.raises(lx.OptionError, match="collators drop text"):
        train([row | {"adapter": "train"} for row in rows])
