"""Training: one adapter, many at once, per-example gradients, and what backward keeps."""

import functools

import torch

import lora_fx as lx

from .race import gradients, race, row, row_losses
from .serving import FLOOR
from .setting import peft_factors, with_peft


def train(setting):
    """Forward and backward. Everyone, the floor too, carries the gradient back to the input."""
    model = setting.model()
    x = model.get_input_embeddings()(setting.ids(4, 256)).requires_grad_()
    (adapter,) = setting.adapters(model, 1)
    wrapped = with_peft(model, [adapter])
    base, forward, theirs = map(setting.compile, (model, lx.functional(model), wrapped))
    contestants = {
        FLOOR: lambda: gradients(base(inputs_embeds=x), [x]),
        "ours": lambda: gradients(forward(adapter, inputs_embeds=x), [x, *adapter.parameters()]),
        "PEFT compiled": lambda: gradients(
            theirs(inputs_embeds=x), [x, *peft_factors(wrapped, adapter)]
        ),
    }
    times = race(setting, contestants, [("ours", "PEFT compiled")], seconds=30)
    yield row("Train one adapter, 4 x 256", times, "ours", FLOOR, ["PEFT compiled"], 1.12)


def train_many(setting):
    model, ids = setting.model(), setting.ids(16, 32)
    tenants = lx.AdapterDict({str(i): a for i, a in enumerate(setting.adapters(model, len(ids)))})
    names, adapters = list(tenants), list(tenants.values())
    trained = [t for adapter in adapters for t in adapter.parameters()]
    several, single = with_peft(model, adapters), with_peft(model, adapters[:1], hotswap=True)
    eager, swapped = lx.functional(model), peft_factors(single, adapters[0])
    forward, hot = setting.compile(eager), setting.compile(single)

    def in_turn():
        grads = []
        for i, adapter in enumerate(adapters):
            several.set_adapter(str(i))
            grads += gradients(several(ids[i : i + 1]), peft_factors(several, adapter, i))
        return grads

    def hotswapped():
        grads = []
        for i, adapter in enumerate(adapters):
            for theirs, mine in zip(swapped, adapter.parameters(), strict=True):
                theirs.data.copy_(mine.data)
            grads += [g.clone() for g in gradients(hot(ids[i : i + 1].clone()), swapped)]
        return grads

    contestants = {
        "eager": lambda: gradients(eager(tenants.select(names), ids), trained),
        "compiled": lambda: gradients(forward(tenants.select(names), ids), trained),
        "PEFT in turn": in_turn,
        "PEFT hotswapped": hotswapped,
    }
    times = race(setting, contestants, [contestants], seconds=20)
    yield row(
        "Train 16 adapters, 1 x 32 each",
        times,
        "compiled",
        "PEFT in turn",
        ["PEFT hotswapped"],
        0.28,
    )
    yield row("Train 16 adapters, eager", times, "eager", "PEFT in turn")


def per_example(setting):
    import opacus

    model, ids = setting.model(), setting.ids(16, 64)
    (adapter,) = setting.adapters(model, 1)
    plain, hooked = with_peft(model, [adapter]).train(), with_peft(model, [adapter]).train()
    sampled, eager = opacus.GradSampleModule(hooked, loss_reduction="sum"), lx.functional(model)

    def ours(forward):
        grads = lx.per_example_grads(lambda a, ids: row_losses(forward(a, ids)), adapter, ids)
        return list(grads.parameters())

    def with_opacus():
        sampled.zero_grad(set_to_none=True)
        row_losses(sampled(ids)).sum().backward()
        return [t.grad_sample for t in peft_factors(hooked, adapter)]

    forward = setting.compile(eager)
    contestants = {
        "plain PEFT step": lambda: gradients(plain(ids), peft_factors(plain, adapter)),
        "eager": lambda: ours(eager),
        "compiled": lambda: ours(forward),
        "Opacus": with_opacus,
    }
    times = race(setting, contestants, [("Opacus", "eager", "compiled")], seconds=25)
    yield row(
        "Per-example gradients, 16 x 64, eager", times, "eager", "plain PEFT step", ["Opacus"], 1.0
    )
    yield row("Per-example gradients, compiled", times, "compiled", "plain PEFT step", ["Opacus"])


def _kept(fn, *holders):
    """MiB of distinct storage that autograd keeps, apart from the weights themselves."""
    kept = {}

    def pack(t):
        kept[t.untyped_storage().data_ptr()] = t
        return t

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        fn()
    for weight in [t for holder in holders for t in holder.parameters()]:
        kept.pop(weight.untyped_storage().data_ptr(), None)
    return [sum(t.untyped_storage().nbytes() for t in kept.values()) / 2**20]


def saved(setting):
    """PEFT's adapter has the dtype of ours. In fp32, PEFT also keeps each input in fp32."""
    model, ids = setting.model(dtype=torch.bfloat16).train(), setting.ids(2, 256)

    def sizes(dtype, dropout=0.0):
        (adapter,) = setting.adapters(model, 1, dropout=dropout)
        adapter = adapter.detach().to(dtype).requires_grad_()
        theirs = with_peft(model, [adapter]).train()
        ours = _kept(lambda: lx.functional(model)(adapter, ids), model, adapter)
        return {"ours": ours, "PEFT": _kept(lambda: theirs(ids), theirs)}

    title = "Saved for backward, bf16, 2 x 256"
    wide, narrow, dropped = sizes(torch.float32), sizes(torch.bfloat16), sizes(torch.bfloat16, 0.05)
    yield row(f"{title}, fp32 adapters", wide, "ours", "PEFT", target=0.62, unit="MiB")
    yield row(f"{title}, bf16 adapters", narrow, "ours", "PEFT", unit="MiB")
    dropped["ours, no dropout"] = narrow["ours"]
    title += ", bf16 adapters, dropout 0.05"
    yield row(title, dropped, "ours", "ours, no dropout", ["PEFT"], 1.15, unit="MiB")


def budget(setting):
    """What torch's `activation_memory_budget` saves in a compiled step, and what that costs."""
    model, ids = setting.model(), setting.ids(4, 256)
    (adapter,) = setting.adapters(model, 1)
    trained, steps, sizes = list(adapter.parameters()), {}, {}
    compiler = torch._dynamo.lookup_backend("aot_eager" if setting.quick else "inductor")
    for share in (1, 0.6) if setting.quick else (1, 0.6, 0.1):

        def backend(graph, inputs, share=share):  # Dynamo keeps a graph for each backend
            with torch._functorch.config.patch(activation_memory_budget=share):
                return compiler(graph, inputs)

        forward = torch.compile(
            lx.functional(model), backend=backend, fullgraph=True, dynamic=False
        )
        run, name = functools.partial(forward, adapter, ids), f"a budget of {share}"
        steps[name] = lambda run=run: gradients(run(), trained)
        steps[name]()
        sizes[name] = _kept(run, model, adapter)
    times, (whole, *others) = race(setting, steps, [steps], seconds=30), steps
    for name in others:
        yield row(f"Train one adapter, 4 x 256, {name}", times, name, whole)
        yield row(f"Saved for backward, 4 x 256, {name}", sizes, name, whole, unit="MiB")
