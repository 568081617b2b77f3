"""What release 0e5b91f wrote still opens. programs/make_release_2_fixtures.py made the files.

Most are called "base-kind-variant", and expected.pt has the release's output under that name.
"""

import copy
import os
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

import lora_fx as lx
from lora_fx import testing
from lora_fx.testing import assert_near
from tests.helpers.kernel_rule import KernelRule, register_kernel
from tests.helpers.paths import ROOT
from tests.helpers.release_2 import FOLDER, IDS, base, opened, output, train

EXPECTED = torch.load(FOLDER / "expected.pt")
ROW_AXES = {"small": 0, "kinds": {"embed": 1, "conv": 0}}
register_kernel()


def each(*kinds):
    names = sorted(path.name.partition(".")[0] for path in FOLDER.glob("*-*-*.pickle.gz"))
    chosen = [name for name in names if name.split("-")[1] in kinds]
    assert chosen
    return pytest.mark.parametrize("name", chosen)


def base_of(name):
    return name.partition("-")[0]


def assert_as_released(got, name):
    """Another order of the products rounds in another way, which bf16 shows."""
    assert_near(got, EXPECTED[name], *([2e-2] if "bf16" in name else []))


def applied(name, value):
    kind = base_of(name)
    if kind == "pipeline":
        return output(kind, lx.bind(base(kind), value))
    return output(kind, lx.functional(base(kind), row_axis=ROW_AXES.get(kind)), value)


def zeroed(adapter):
    return adapter.map(torch.zeros_like).detach().requires_grad_()


@each("adapter", "selection")
def test_an_adapter_or_a_selection(name):
    assert_as_released(applied(name, opened(name)), name)


def test_entries_and_what_an_adapter_knows_of_itself():
    for variant, entries in opened("entries").items():
        name = f"small-adapter-{variant}"
        assert_as_released(applied(name, lx.Adapter(entries)), name)
    assert opened("small-adapter-parts")["body.0"].dropout == 0.25
    assert opened("small-adapter-bf16")["body.0"].compute_dtype == torch.bfloat16
    assert opened("small-adapter-compressed").compression_error["body.0"] > 0


@each("bank", "stack")
def test_a_bank(name):
    bank = opened(name)
    assert_as_released(applied(name, bank.select(["second", "first"])), name)
    again = lx.stack([bank["second"], bank["first"]])
    assert_as_released(applied(name, again.select([0, 1])), name)


@each("bank")
def test_a_bank_can_be_refilled_and_given_to_a_pool(name):
    bank = opened(name)
    adapters = {"a": bank["second"], "b": bank["first"]}
    bank.clear_(bank.names.index("first"))
    bank.set_(bank.names.index(None), adapters["b"], "moved")
    assert_as_released(applied(name, bank.select(["second", "moved"])), name)
    with lx.Pool(bank, adapters).lease(["a", "b"], timeout=60) as selection:
        assert_as_released(applied(name, selection), name)


@each("bound")
def test_a_bound_model(name):
    bound, kind = opened(name), base_of(name)
    assert isinstance(bound, type(base(kind)))
    for model in (bound, pickle.loads(pickle.dumps(bound)), copy.deepcopy(bound)):
        assert_as_released(output(kind, model), name)
        assert_as_released(output(kind, model, enabled=False), f"{name} off")
    if not name.endswith(("forward", "statistics")):  # their modules differ from the base's
        assert_as_released(applied(name, bound.adapter), name)


@pytest.mark.parametrize(
    "name", ["small-bound-parts", "small-bound-selection_rows", "llama-bound-plain"]
)
def test_a_bound_model_compiles(name):
    bound = torch.compile(opened(name), backend="eager", fullgraph=True)
    assert_as_released(output(base_of(name), bound), name)


@pytest.mark.parametrize(
    "name", ["small-bound-parts", "kinds-bound-all", "llama-bound-plain", "pipeline-bound-plain"]
)
@pytest.mark.filterwarnings("ignore:saved, and lx.load opens it")  # but PEFT would not
def test_a_bound_model_merges_and_saves(name, tmp_path):
    bound, kind = opened(name), base_of(name)
    assert_as_released(output(kind, lx.merge(bound)), name)
    lx.save(bound, tmp_path)
    assert_as_released(applied(name, lx.load(tmp_path, base(kind))), name)


def test_a_bound_model_generates_and_trains(tmp_path):
    bound = opened("llama-bound-plain")
    tokens = bound.generate(IDS, max_new_tokens=4, min_new_tokens=4, do_sample=False)
    assert torch.equal(tokens, EXPECTED["generated"])
    assert_as_released(output("llama", lx.reference(bound)), "llama-bound-plain")
    assert_as_released(output("llama", train(bound, tmp_path)), "trainer")


def test_a_bound_model_in_other_forms():
    assert_as_released(
        torch.load(FOLDER / "bound.pt", weights_only=False)(IDS), "small-bound-parts"
    )
    model = base("small")
    assert_as_released(model.head(opened("submodule")(model.embed(IDS))), "small-bound-plain")
    assert_as_released(opened("small-merged")(IDS), "small-bound-parts")
    assert_as_released(output("pipeline", opened("pipeline-merged")), "pipeline-bound-plain")


def test_a_functional_model():
    forward = opened("functional")
    for name in ("small-adapter-parts", "small-selection-tokens"):
        assert_as_released(forward(opened(name), IDS), name)


@pytest.mark.parametrize("name", ["small-adapter-parts", "small-selection-mixture"])
def test_exportable_models_and_exported_programs(name):
    value, kind = opened(name), name.split("-")[1]
    module = opened(f"exportable-{kind}")
    assert_as_released(module(module.tensors(value), IDS), name)
    tensors = lx.exportable(base("small"), value, row_axis=0).tensors(value)
    for source, argument in {"exportable": tensors, "functional": value}.items():
        program = torch.export.load(FOLDER / f"{source}-{kind}.pt2")
        assert_as_released(program.module()(argument, IDS), name)


def test_state_dicts():
    for name, state in torch.load(FOLDER / "state_dicts.pt").items():
        bound = lx.bind(base(base_of(name)), zeroed(opened(name)))
        bound.load_state_dict(state)
        assert_as_released(bound(IDS), name)


def test_a_state_dict_of_a_dora_bank_loads_into_a_bank_that_has_served_other_values():
    model, released = base("small"), opened("small-bank-dora")
    bank = lx.Bank.empty(model, ["body.0", "body.2"], slots=3, rank=3, dora=True)
    bank.set_(0, testing.randomized(released[0], 7))
    bank.set_(2, testing.randomized(released[2], 8))
    bound = lx.bind(model, bank.select([2, 0]), row_axis=0)
    compiled = torch.compile(bound, backend="eager", fullgraph=True)
    compiled(IDS)
    bound.load_state_dict(torch.load(FOLDER / "dora_bank_state.pt"))
    for got in (bound(IDS), compiled(IDS), applied("small", bank.select([2, 0]))):
        assert_as_released(got, "small-bound-selection_dora")


@pytest.mark.parametrize("name", sorted(os.listdir(FOLDER / "saved")))
def test_a_saved_folder(name):
    assert_as_released(applied(name, lx.load(FOLDER / "saved" / name, base(base_of(name)))), name)


def test_a_trainers_checkpoint(tmp_path):
    bound = lx.bind(base("llama"), zeroed(opened("llama-adapter-plain")))
    train(bound, tmp_path, resume_from_checkpoint=str(FOLDER / "trainer"))
    assert_as_released(output("llama", bound), "trainer")


def test_a_sentence_transformers_checkpoint():
    """These are the two calls with which its trainer resumes."""
    bound = lx.bind(base("encoder"), zeroed(opened("encoder-adapter-plain")))
    bound.load_state_dict(bound._load_with_module_classes(str(FOLDER / "encoder")).state_dict())
    assert_as_released(output("encoder", bound), "encoder-adapter-plain")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_training_goes_on_from_a_training_state():
    adapter, forward = zeroed(opened("small-adapter-parts")), lx.functional(base("small"))
    loaded = lx.TrainingState(
        adapter, torch.optim.AdamW(lx.parameter_groups(adapter, 1, b_ratio=2))
    )
    dcp.load({"lora": loaded}, checkpoint_id=FOLDER / "checkpoint")
    for state in (loaded, opened("training_state")):
        state.load_state_dict(state.state_dict())
        state.optimizer.zero_grad()
        forward(state.adapter, IDS).square().mean().backward()
        state.optimizer.step()
        assert_as_released(forward(state.adapter, IDS), "resumed")


def test_private_training():
    private, batches = opened("private")  # in the middle of its fourth step
    assert private.epsilon(1e-3) == pytest.approx(EXPECTED["epsilon"], rel=1e-4)
    private.finish()
    assert_as_released([t.grad for t in private.adapter.parameters()], "private")
    assert len(list(batches)) == 2
    settings = {"dataset_size": 9, "batch_size": 3, "clip": 1, "noise_multiplier": 3}
    resumed = lx.PrivateTraining(private.adapter, **settings)
    resumed.load_state_dict(torch.load(FOLDER / "private_state.pt"))
    assert resumed.steps == 3
    assert resumed.epsilon(1e-3) == pytest.approx(EXPECTED["epsilon"], rel=1e-4)


def test_reports_rules_and_errors():
    lists = ["a break"], ["a guard"], ["head"]
    assert opened("report") == lx.Report("eager", 2, {"on": (0.5, 0.25)}, *lists)
    stats = opened("stats")
    assert (stats.hits, stats.loads, stats.evictions) == (1, 2, 0)
    plain, own = opened("rules")
    assert (type(plain), type(own), own.weight_name) == (lx.Rule, KernelRule, "kernel")
    testing.check_dense(opened("case"))
    errors = opened("errors")
    assert len(errors) == 8
    assert all(type(e) is getattr(lx, type(e).__name__) and str(e) == "a message" for e in errors)
    assert {lx.LoraError, TimeoutError} <= set(type(opened("timeout")).__mro__)


def test_every_public_function_and_class():
    """A pickle of `functools.partial(lx.load, model=model)`, say, names a private module."""
    for module, values in zip((lx, testing), opened("names"), strict=True):
        assert values == {name: getattr(module, name) for name in values}


def test_processes_that_have_not_imported_lora_fx():
    """One pickle for each name that can be the first to import it."""
    names = [
        *("small-adapter-parts", "small-bank-dora", "small-stack-plain", "functional"),
        *("exportable-adapter", "llama-bound-selection", "pipeline-bound-plain"),
    ]
    command = [sys.executable, "-m", "tests.programs.open_alone", *names]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # a fork would lose OpenMP's threads
    subprocess.run(command, check=True, cwd=ROOT, env=environment, timeout=300)
