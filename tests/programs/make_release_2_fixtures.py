"""Writes tests/fixtures/release_2: all that commit 0e5b91f can pickle or save.

Run it with that commit's package first on the path and this repository after it. Use the oldest
torch that is supported, because torch promises only to open the files of its earlier releases.

A `Pool` and a `Lease` hold locks, and cannot be pickled. A pool's bank and its stats can.
"""

import functools
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import lora_fx as lx
from lora_fx import testing
from tests.helpers.kernel_rule import KernelRule, register_kernel
from tests.helpers.release_2 import BASES, IDS, base, doubled, dumps, output, train

out = Path(sys.argv[1])
out.mkdir(parents=True)
torch.manual_seed(0)
register_kernel()
torch.save({name: make().state_dict() for name, make in BASES.items()}, out / "bases.pt")
models = {name: base(name, out) for name in (*BASES, "pipeline")}
model, expected = models["small"], {}


def write(name, value):
    (out / f"{name}.pickle.gz").write_bytes(dumps(value))


def made(name, *targets, seed=0, **options):
    adapter = lx.init(models[name], *targets, **{"rank": 2, "alpha": 3} | options)
    return testing.randomized(adapter, seed, 0.3)


def run(name, value):
    with torch.no_grad():
        if name == "pipeline":
            return output(name, lx.bind(models[name], value))
        return output(name, lx.functional(models[name], row_axis=ROWS.get(name)), value)


# Adapters and selections. Each name is "base-kind-variant".
ROWS, LINEAR = {"small": 0}, ["body.0", "body.2"]
plain, other = made("small", LINEAR), made("small", "body.0", rank=1, seed=1)
parts = made("small", LINEAR, dropout=0.25, lora_bias=True, bias="lora_only", full="body.3")
dora, tokens = made("small", LINEAR, dora=True, seed=2), made("small", None, tokens=[5], seed=3)
adapters = {
    "small-adapter-plain": plain,
    "small-adapter-parts": parts,
    "small-adapter-dora": dora,
    "small-adapter-tokens": tokens,
    "small-adapter-tied": made("small", ["embed", "body.0"], tie=True),
    "small-adapter-bf16": made("small", LINEAR, compute_dtype=torch.bfloat16).to(torch.bfloat16),
    "small-adapter-compressed": lx.combine([plain, other], [0.7, 0.3], rank=1).detach(),
    "kinds-adapter-all": made("kinds", ["embed", "attention", "conv", "once"], parameters="bare"),
    "kernel-adapter-plain": made("kernel"),
    "llama-adapter-plain": made("llama", ["q_proj", "down_proj"]),
    "llama-adapter-parts": made("llama", "v_proj", dora=True, tokens=[5], full="model.norm"),
    "mixtral-adapter-experts": made("mixtral", "q_proj", experts=True),
    "flux-adapter-plain": made("flux", ["to_v", "proj_out"]),
    "pipeline-adapter-plain": made("pipeline", ["to_v", "proj_out"]),
    "encoder-adapter-plain": made("encoder"),
}
for name, adapter in adapters.items():
    write(name, adapter)
    expected[name] = run(name.partition("-")[0], adapter)
write(
    "entries",
    {name: dict(adapters[f"small-adapter-{name}"]) for name in ("parts", "tokens", "tied")},
)


def filled(name, targets, first, second, **options):
    bank = lx.Bank.empty(models[name], targets, slots=3, rank=3, **options)
    bank.set_(0, first, "first")
    bank.set_(2, second, "second")
    return bank


def pair(name, *targets, **options):
    return [made(name, *targets, seed=seed, **options) for seed in (4, 5)]


pooled = lx.Bank.empty(model, LINEAR, slots=3, rank=2)
pool = lx.Pool(pooled, {"first": plain, "second": other})
with pool.lease(["second", None]) as leased:
    write("small-selection-leased", leased)
    expected["small-selection-leased"] = run("small", leased)
with pool.lease(["first", "second"]):
    write("stats", pool.stats)
whole = {"lora_bias": True, "bias": "lora_only", "full": "body.3"}
banks = {
    "small-bank-fp32": filled("small", LINEAR, plain, other),
    "small-bank-bf16": filled("small", LINEAR, plain, other, dtype=torch.bfloat16),
    "small-bank-dora": filled("small", LINEAR, plain, dora, dora=True),
    "small-bank-parts": filled("small", LINEAR, plain, parts, **whole),
    "small-bank-head": filled(
        "small", LINEAR, plain, made("small", None, full="head"), full="head"
    ),
    "small-bank-tokens": filled("small", LINEAR, plain, tokens, tokens=[5, 6]),
    "small-bank-pooled": pooled,
    "small-stack-plain": lx.stack({"first": plain, "second": other}),
    "small-stack-parts": lx.stack({"first": parts, "second": dora, "third": tokens}),
    "kinds-bank-all": filled("kinds", ["embed", "conv"], *pair("kinds", ["embed", "conv"])),
    "mixtral-bank-experts": filled(
        "mixtral", None, *pair("mixtral", None, experts=True), experts=True
    ),
}
ROWS["kinds"] = {"embed": 1, "conv": 0}
for name, bank in banks.items():
    write(name, bank)
    expected[name] = run(name.partition("-")[0], bank.select(["second", "first"]))

bank, stack = banks["small-bank-fp32"], banks["small-stack-plain"]
selections = {
    "one": bank.select("second"),
    "rows": bank.select(["second", None]),
    "tokens": bank.select(torch.tensor([[0, 2, -1], [2, 2, 0]])),
    "mixture": bank.mix([["first", "second"]] * 2, torch.tensor([[0.7, 0.3], [-1.0, 2.0]])),
    "strengths": lx.scale(plain, torch.tensor([0.5, 2.0])),
    "stacked": stack.select([1, 0]),
    **{kind: banks[f"small-bank-{kind}"].select([2, 0]) for kind in ("bf16", "dora", "head")},
}
for kind, selection in selections.items():
    write(f"small-selection-{kind}", selection)
    expected[f"small-selection-{kind}"] = run("small", selection)

# Functional and exportable models, and exported programs.
forward = lx.functional(model, row_axis={"embed": 0, "body": 0}, synced=True)
forward(plain.detach().requires_grad_(), IDS).sum().backward()
forward(selections["rows"], IDS)
write("functional", forward)
for kind, like in {"adapter": parts.detach(), "selection": selections["mixture"]}.items():
    module = lx.exportable(model, like, row_axis=0)
    write(f"exportable-{kind}", module)
    programs = {
        "exportable": torch.export.export(module, (module.tensors(like), IDS)),
        "functional": torch.export.export(lx.functional(model, row_axis=0), (like, IDS)),
    }
    for source, program in programs.items():
        program.example_inputs = None
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it names the files of the machine
        torch.export.save(program, out / f"{source}-{kind}.pt2")


# Bound models, each after calls with and without gradients.
def bind(name, value):
    return lx.bind(models[name], value, row_axis=ROWS.get(name))


def write_bound(name, bound):
    kind = name.partition("-")[0]
    if (result := output(kind, bound)).requires_grad:
        result.sum().backward()
    with torch.no_grad():
        expected[name] = output(kind, bound)
        expected[f"{name} off"] = output(kind, bound, enabled=False)
    write(name, bound)


for name, adapter in adapters.items():
    if not name.endswith(("bf16", "compressed")):
        write_bound(name.replace("adapter", "bound"), bind(name.partition("-")[0], adapter))
for kind in ("rows", "mixture", "strengths", "stacked", "dora"):
    write_bound(f"small-bound-selection_{kind}", bind("small", selections[kind]))
for name, targets in {"llama": "v_proj", "pipeline": "to_v"}.items():
    chosen = filled(name, targets, *pair(name, targets)).select(["second", None])
    write_bound(f"{name}-bound-selection", bind(name, chosen))
write_bound("small-bound-none", bind("small", None))
write_bound("small-bound-computed", bind("small", lx.scale(plain, 0.5)))
write_bound("small-bound-reference", lx.reference(bind("small", parts)))

bound = bind("small", plain)
bound.forward = functools.partial(doubled, bound)
write_bound("small-bound-forward", bound)

bound = bind("kinds", adapters["kinds-adapter-all"]).train()
bound(IDS)  # moves the running statistics away from the base's
write_bound("kinds-bound-statistics", bound.eval())

bound = bind("llama", adapters["llama-adapter-plain"])
expected["generated"] = bound.generate(IDS, max_new_tokens=4, min_new_tokens=4, do_sample=False)
write("pipeline-merged", lx.merge(bind("pipeline", adapters["pipeline-adapter-plain"])))
write("small-merged", lx.merge(model, parts))
write("submodule", bind("small", plain).body)
torch.save(bind("small", parts), out / "bound.pt")  # unlike pickle, it keeps shared storage

# State dicts and folders.
states = ("small-adapter-parts", "small-adapter-tied", "small-adapter-tokens", "kinds-adapter-all")
states = {name: bind(name.partition("-")[0], adapters[name]).state_dict() for name in states}
torch.save(states, out / "state_dicts.pt")
torch.save(bind("small", selections["dora"]).state_dict(), out / "dora_bank_state.pt")
for name, adapter in adapters.items():
    if name.endswith(("parts", "tied", "all", "experts")) or name.startswith(
        ("pipeline", "flux", "kernel")
    ):
        lx.save(adapter, out / "saved" / name)
with tempfile.TemporaryDirectory() as scratch:
    bound = train(bind("llama", adapters["llama-adapter-plain"].clone()), scratch)
    # The arguments, the random state and the card are transformers' own, and a resume needs none.
    theirs = shutil.ignore_patterns("training_args.bin", "rng_state*", "README.md")
    shutil.copytree(Path(scratch, "checkpoint-2"), out / "trainer", ignore=theirs)
    expected["trainer"] = output("llama", bound).detach()
    bind("encoder", adapters["encoder-adapter-plain"]).save(scratch, create_model_card=False)
    (out / "encoder").mkdir()
    shutil.copy(Path(scratch, "lora_fx_state.safetensors"), out / "encoder")

# Training that is under way.
trained, forward = parts.clone(), lx.functional(model)
optimizer = torch.optim.AdamW(lx.parameter_groups(trained, 0.05, b_ratio=2))
for step in range(3):
    if step == 2:
        write("training_state", lx.TrainingState(trained, optimizer))
        dcp.save({"lora": lx.TrainingState(trained, optimizer)}, checkpoint_id="checkpoint")
        shutil.move("checkpoint", out)  # its metadata records the path that it was given
    optimizer.zero_grad()
    forward(trained, IDS).square().mean().backward()
    optimizer.step()
expected["resumed"] = run("small", trained)


def loss(adapter, ids):
    return forward(adapter, ids).square().mean((1, 2))


private = lx.PrivateTraining(
    plain.clone(), dataset_size=9, batch_size=3, clip=1, noise_multiplier=2
)
for noise in (2, 2, 3):
    private.noise_multiplier = noise
    private.accumulate(loss, IDS)
    private.finish()
torch.save(private.state_dict(), out / "private_state.pt")
expected["epsilon"] = private.epsilon(1e-3)
private.noise_multiplier = 0  # so that the next step's gradient needs no random numbers
private.accumulate(loss, IDS)
write("private", (private, private.batches(2)))
private.finish()
expected["private"] = [t.grad for t in private.adapter.parameters()]

# The small things. A function or a class is pickled by the name of its module.
write("report", lx.Report("eager", 2, {"on": (0.5, 0.25)}, ["a break"], ["a guard"], ["head"]))
write("rules", (lx.Rule(), KernelRule("kernel")))
write("case", testing.Case(model, plain, (IDS,)))
errors = [
    getattr(lx, name)("a message") for name in lx.__all__ if name.endswith(("Error", "Warning"))
]
crowded = lx.Pool(lx.Bank.empty(model, LINEAR, slots=1, rank=2), {"first": plain, "second": other})
with crowded.lease("first"):
    try:
        crowded.lease("second", timeout=0.01).wait()
    except TimeoutError as error:
        write("timeout", error)
write("errors", errors)
write("names", [{name: getattr(m, name) for name in m.__all__} for m in (lx, testing)])
torch.save(expected, out / "expected.pt")
