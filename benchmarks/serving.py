"""Inference: one token at a time, many adapters at once, and whole generations."""

import torch
import transformers
from peft.tuners.lora import LoraLayer

import lora_fx as lx
from lora_fx.testing import GraphCount

from .race import race, row
from .setting import TINY, serving_bank, sharing, with_peft

FLOOR = "compiled base"


class _ByHand(torch.nn.Module):
    """One token through a layer whose factors lie in a tensor that all layers share."""

    def __init__(self, base, flat, start, rank):
        super().__init__()
        self.base, self.flat, self.start, self.rank = base, flat, start, rank

    def forward(self, x):
        (out, width), rank = self.base.weight.shape, self.rank
        a, b = self.flat[self.start :][: rank * (width + out)].split([rank * width, rank * out])
        y = self.base(x)
        return y + b.view(out, rank).mv(a.view(rank, width).mv(x.ravel()))


def _by_hand(model, adapter):
    """The least that this arithmetic can cost: no library, no scales, and one more graph input."""
    parts = [t.flatten() for f in adapter.values() for t in (f.a, f.b * f.scale)]
    model, flat, start = sharing(model), torch.cat(parts).to(model.dtype), 0
    for path, f in adapter.items():
        model.set_submodule(path, _ByHand(model.get_submodule(path), flat, start, len(f.a)))
        start += f.a.numel() + f.b.numel()
    return model


@torch.no_grad()
def decode(setting):
    model, ids = setting.model(), setting.ids(1, 1)
    (adapter,) = setting.adapters(model, 1)
    base, forward = setting.compile(model), setting.compile(lx.functional(model))
    theirs = setting.compile(with_peft(model, [adapter], hotswap=True))
    least = setting.compile(_by_hand(model, adapter))
    contestants = {
        FLOOR: lambda: base(ids)[0],
        "by hand": lambda: least(ids)[0],
        "off": lambda: forward(adapter, ids, enabled=False)[0],
        "on": lambda: forward(adapter, ids)[0],
        "PEFT compiled": lambda: theirs(ids)[0],
    }
    times = race(setting, contestants, [(FLOOR, "off"), ("on", "PEFT compiled", "by hand")])
    yield row("Off, 1 x 1", times, "off", FLOOR, target=1.02)
    yield row("One adapter, 1 x 1", times, "on", FLOOR, ["PEFT compiled"], 1.10)
    title = "One adapter, 1 x 1, written by hand with all factors in one input"
    yield row(title, times, "by hand", FLOOR) | {"charted": False}


def _eager_token(setting, model):
    ids, (adapter,) = setting.ids(1, 1), setting.adapters(model, 1)
    forward, theirs = lx.functional(model), with_peft(model, [adapter])
    contestants = {
        "eager base": lambda: model(ids)[0],
        "ours": lambda: forward(adapter, ids)[0],
        "eager PEFT": lambda: theirs(ids)[0],
    }
    return race(setting, contestants, [("ours", "eager PEFT")])


@torch.no_grad()
def eager(setting):
    who = "ours", "eager base", ["eager PEFT"]
    times = _eager_token(setting, setting.model())
    yield row("One adapter, 1 x 1, eager", times, *who, 1.0, target_over="eager PEFT")
    if not setting.wide:
        times = _eager_token(setting, setting.model(None, head=True))
        yield row("One adapter, 1 x 1, eager, 30 layers with the head", times, *who, 1.25)


def python(setting):
    """So narrow a model spends its time in Python, as an eager step on a GPU does."""
    config = transformers.LlamaConfig(**TINY, num_hidden_layers=setting.size(32), use_cache=False)
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, dtype=setting.dtype)
    times = _eager_token(setting, model.to(setting.device).eval().requires_grad_(False))
    title = "Python's time: 32 layers of width 32, eager, with gradients"
    result = row(title, times, "ours", "eager base", ["eager PEFT"], 0.85, target_over="eager PEFT")
    yield result | {"charted": False}


@torch.no_grad()
def bind(setting):
    """What it costs to make a bound model, as a server may for each request."""

    def binding(model):
        (adapter,) = setting.adapters(model, 1)
        return lambda: next(lx.bind(model, adapter).parameters())[:1]

    model, ids = setting.model(None, head=True), setting.ids(1, 1)
    token = "an eager token of the base"
    contestants = {token: lambda: model(ids)[0], "ours": binding(model)}
    times = race(setting, contestants, seconds=5)
    yield row(f"lx.bind, {setting.layers(30)} layers", times, "ours", token, target=0.5)
    if not setting.wide:
        shallow = "lx.bind, 3 layers"
        contestants = {shallow: binding(setting.model(3, head=True)), "ours": contestants["ours"]}
        times = race(setting, contestants, seconds=3)
        yield row("lx.bind, ten times the layers", times, "ours", shallow, target=10)


def _compiled_mix(setting, wrapped, names):
    """PEFT's mixed batch, compiled per block.

    PEFT loops over the adapters in every layer, so one graph of the whole model is enormous. Such
    a graph would save it the hooks that it adds in each call, so here they are added only once.
    """

    def give_names(module, args, kwargs):
        return args, kwargs | {"adapter_names": names}

    model = sharing(wrapped.get_base_model())
    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.register_forward_pre_hook(give_names, with_kwargs=True)
    lx.compile_blocks(model, **setting.compile_options())
    return model


@torch.no_grad()
def bank(setting):
    model, ids = setting.model(), setting.ids(32, 1)
    count, draw = len(ids), torch.Generator().manual_seed(0)
    adapters = setting.adapters(model, count)
    mixes = {
        "all different": torch.arange(count),
        "uniform": torch.randint(count, (count,), generator=draw),
        "skewed": torch.multinomial(
            torch.arange(1.0, count + 1) ** -1.5, count, True, generator=draw
        ),
        "all the same": torch.zeros(count, dtype=torch.long),
    }
    banks = {
        name: serving_bank(model, adapters, count, getattr(torch, name))
        for name in ("float32", "bfloat16")
    }
    base, forward, theirs = (
        setting.compile(model),
        setting.compile(lx.functional(model)),
        with_peft(model, adapters),
    )
    for mix, slots in list(mixes.items())[: 1 if setting.wide else None]:
        names, first = [str(slot) for slot in slots.tolist()], mix == "all different"
        contestants = {FLOOR: lambda: base(ids)[0]}
        contestants |= {
            k: lambda b=b, s=slots: forward(b.select(s), ids)[0] for k, b in banks.items()
        }
        peers = {"PEFT eager": lambda names=names: theirs(ids, adapter_names=names)[0]}
        if first:
            compiled = _compiled_mix(setting, theirs, names)
            peers["PEFT compiled"] = lambda compiled=compiled: compiled(ids)[0]
        times = race(setting, contestants | peers, [(*banks, *peers)], 15 if first else 6, 3e-2)
        for title, dtype, target in [
            (f"32 adapters, 32 x 1, {mix}", "float32", 1.25),
            (f"32 adapters, {mix}, bf16 bank", "bfloat16", 1.18),
        ]:
            result = row(title, times, dtype, FLOOR, peers, target if first else None)
            yield result | {"charted": first}
    if setting.wide:
        return

    large = serving_bank(model, adapters, 10 * count, torch.bfloat16)
    slots = mixes["all different"]
    spread = slots + count * torch.randint(10, (count,), generator=draw)
    contestants = {
        "32 slots": lambda: forward(banks["bfloat16"].select(slots), ids)[0],
        "320 slots": lambda: forward(large.select(spread), ids)[0],
    }
    yield row(
        "Ten times the slots", race(setting, contestants, [contestants], 5), "320 slots", "32 slots"
    )


@torch.no_grad()
def swaps(setting):
    """Counts graphs only, so it needs no code generation."""
    model, ids = setting.model(layers=1), setting.ids(1, 1)
    forward = torch.compile(lx.functional(model), backend="eager", fullgraph=True)
    graphs, (adapter,) = GraphCount(), setting.adapters(model, 1)
    for i in range(setting.size(1000)):
        forward(lx.scale(adapter, 1 + i / 1000), ids)
    counts = {"ours": [graphs.count], "the ideal": [1]}
    theirs = with_peft(model, setting.adapters(model, setting.size(12)))
    compiled, graphs = torch.compile(theirs, backend="eager"), GraphCount()
    for name in theirs.peft_config:
        theirs.set_adapter(name)
        compiled(ids)
    counts["PEFT set_adapter, 12 adapters"] = [graphs.count]
    yield row(
        "Graphs for 1,000 adapters", counts, "ours", "the ideal", list(counts)[2:], 1, "graph"
    )


@torch.no_grad()
def generate(setting):
    """The whole model with a static KV cache and a compiled decode step."""
    model, new = setting.model(layers=None, head=True), setting.size(48)
    config = transformers.CompileConfig(
        fullgraph=True, **{"mode": None} | setting.compile_options()
    )
    config._compile_all_devices = True
    plain = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False, "pad_token_id": 0}
    static = plain | {"cache_implementation": "static", "compile_config": config}
    adapters = setting.adapters(model, setting.size(32))

    def compare(title, ids, bound, peers):
        calls = {FLOOR: (model, static), "ours": (bound, static), **peers}
        contestants = {k: lambda m=m, o=o: m.generate(ids, **o) for k, (m, o) in calls.items()}
        # Near ties can part two runs' tokens for good, so agreement is judged on the first logits.
        for name, (theirs, options) in peers.items():
            names = {k: v for k, v in options.items() if k == "adapter_names"}
            lx.testing.assert_near(
                bound(ids).logits.float(), theirs(ids, **names).logits.float(), 8e-2, name
            )
        result = row(title, race(setting, contestants, seconds=40), "ours", FLOOR, peers)
        return result | {"tokens": len(ids) * new}

    one = with_peft(model, adapters[:1], hotswap=True)
    yield compare(
        "Generate, one adapter",
        setting.ids(1, 16),
        lx.bind(model, adapters[0]),
        {"PEFT compiled": (one, static)},
    )
    ids, many = setting.ids(32, 16), with_peft(model, adapters)
    rows = serving_bank(model, adapters, len(ids), torch.bfloat16).select(torch.arange(len(ids)))
    peers = {"PEFT eager": (many, plain | {"adapter_names": list(many.peft_config)})}
    yield compare("Generate, 32 adapters, bf16 bank", ids, lx.bind(model, rows), peers)


@torch.no_grad()
def growth(setting):
    """One adapter at ten times the rank, tokens and layers. Compiled per block, as is the floor."""

    def run(layers, rank, tokens):
        model, ids = setting.model(layers), setting.ids(1, tokens)
        lx.compile_blocks(model, fullgraph=True, **setting.compile_options())
        forward, (adapter,) = lx.functional(model), setting.adapters(model, 1, rank)
        return lambda: forward(adapter, ids)[0], lambda: model(ids)[0]

    sizes = {
        "start": (3, 16, 32),
        "rank": (3, 160, 32),
        "tokens": (3, 16, 320),
        "layers": (30, 16, 32),
    }
    contestants = {}
    for name, size in sizes.items():
        contestants[name], contestants[f"base at ten times the {name}"] = run(*size)
    times = race(setting, contestants)
    against = "3 layers, rank 16, 32 tokens"
    for name in list(sizes)[1:]:
        samples = {
            "ours": times[name],
            against: times["start"],
            "base alone": times[f"base at ten times the {name}"],
        }
        yield row(f"Ten times the {name}", samples, "ours", against, ["base alone"])
