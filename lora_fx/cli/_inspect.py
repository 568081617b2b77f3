"""`lora-fx inspect`: what an adapter's files hold. It needs no model."""

from argparse import Namespace
from collections.abc import Sequence
from typing import TypedDict

from torch import Tensor

from .._errors import FileError, listing, printable
from .._files.finding import open_source
from .._files.fitting import Misfit, by_expert
from .._files.formats import in_peft_spelling
from .._files.load import given_fields, read_contents
from .._files.reading import Json
from .._files.source import own_entries

_Layer = TypedDict(
    "_Layer",
    {
        "path": str,
        "rank": int,
        "in": int,
        "out": int,
        "scale": float,
        "update_norm": float,
        "parameters": int,
        "extras": list[str],
    },
)


def inspect(options: Namespace) -> tuple[Json, str]:
    """The result as data, and as a table."""
    where = {name: getattr(options, name) for name in ("revision", "subfolder", "filename")}
    source = in_peft_spelling(open_source(options.adapter, **where), None, None)
    own = own_entries(source)
    given = given_fields(options.alpha, options.rslora, options.config)
    config, contents = read_contents(source, own, given, options.ignore)
    problems = contents.problems
    names = {
        stored: _parameter_name(stored, contents.path(stored), config.target_parameters)
        or contents.path(stored)
        for stored in contents.layers
    }
    settings = config.ranks_and_scales(list(names.values()))
    layers: list[_Layer] = []
    for stored, roles in sorted(contents.layers.items()):
        a, b, name = roles["a"].double(), roles["b"].double(), names[stored]
        rank, scale = settings[name]
        # Without the model, only a stack's name or its number of rows shows that it is one.
        is_flat = name != contents.path(stored) or "experts" in (own or {}).get(name, ())
        try:
            if a.ndim == b.ndim == 3 and "experts" in name:
                a, b = by_expert(a, b, max(len(a), len(b)), False)
            elif is_flat:
                grouped = config.is_grouped(name.rpartition(".")[2])
                a, b = by_expert(a, b, max(len(a) // rank, 1), grouped)
            else:
                a, b = a.flatten(1), b.flatten(1)
        except Misfit as misfit:
            problems.append(f"{name!r}: {misfit}")
            continue
        if source.config is None:
            rank, scale = a.shape[-2], config.scale(config.lora_alpha, a.shape[-2])
        scale = source.scales.get(stored, scale)
        if a.shape[-2] != rank or rank % b.shape[-1] or b.shape[-2] % (rank // b.shape[-1]):
            shapes = f"A is {tuple(roles['a'].shape)} and B is {tuple(roles['b'].shape)}"
            problems.append(f"{name!r}: the config says rank {rank}, but {shapes}")
            continue
        layers.append(
            {
                "path": name,
                "rank": rank,
                "in": a.shape[-1],
                "out": b.shape[-2],
                "scale": scale,
                "update_norm": abs(scale) * _product_norm(a, b),
                "parameters": sum(t.numel() for t in roles.values()),
                "extras": sorted(set(roles) - {"a", "b"}),
            }
        )
    if problems or not (layers or contents.tokens or contents.differences or own):
        raise FileError(listing(f"cannot read {source.label}", problems or ["it holds no adapter"]))
    others = contents.plain | contents.tokens | contents.differences
    whole = {key: list(t.shape) for key, t in others.items()}
    count = sum(t.numel() for t in source.tensors.values())
    size, base = sum(t.nbytes for t in source.tensors.values()), config.base_model_name_or_path
    data: Json = {
        "base_model": base,
        "parameters": count,
        "bytes": size,
        "layers": layers,
        "whole_tensors": whole,
        "problems": config.problems,
    }
    totals = f"{len(layers)} layers, {count:,} parameters, {size / 2**20:.2f} MiB"
    lines = [
        *_table(layers),
        *(f"{key}  whole tensor {tuple(shape)}" for key, shape in whole.items()),
        f"{totals}, for {base or 'an unnamed base'}",
        *(f"warning: {doubt}" for doubt in config.doubts),
        *(f"will not load: {problem}" for problem in config.problems),
    ]
    return data, "\n".join(map(printable, lines))


def _parameter_name(stored: str, path: str, parameters: Sequence[str]) -> str | None:
    """The bare parameter that factors are for. Without the model, its place is a good guess."""
    own = [name for name in parameters if "." in name and path.endswith(name.rpartition(".")[0])]
    own = own or [name for name in parameters if "." not in name and path.endswith("experts")]
    if not own:
        return None
    # Models register gate_up_proj before down_proj, and PEFT nests the first deepest.
    ordered = sorted((name.rpartition(".")[2] for name in own), key=lambda name: "down" not in name)
    return f"{path}.{ordered[min(stored.count('.base_layer'), len(ordered) - 1)]}"


def _product_norm(a: Tensor, b: Tensor) -> float:
    """The Frobenius norm of b @ a, from the two small Gram matrices of each expert or group."""
    a = a.reshape(-1, b.shape[-1], a.shape[-1])
    b = b.reshape(len(a), -1, b.shape[-1])
    return float(((b.mT @ b) * (a @ a.mT)).sum().clamp(min=0).sqrt())


def _table(layers: list[_Layer]) -> list[str]:
    paths = [printable(layer["path"]) for layer in layers]
    width = min(max(map(len, ["layer", *paths])), 120)  # or one long name would widen every row
    lines = [f"{'layer':<{width}}  {'rank':>4}  {'in':>6}  {'out':>6}  {'scale':>7}  update norm"]
    row = "{rank:>4}  {in:>6}  {out:>6}  {scale:>7.4g}  {update_norm:>11.4g}"
    return lines + [
        f"{path:<{width}}  {row.format(**layer)}  {' '.join(layer['extras'])}".rstrip()
        for path, layer in zip(paths, layers, strict=True)
    ]
