"""`lora-fx inspect`: what an adapter's files hold. It needs no model."""

from argparse import Namespace
from typing import Any

from torch import Tensor

from .._errors import FileError, listing
from .._files.dialects import in_peft_spelling
from .._files.keys import bare
from .._files.load import read_contents
from .._files.source import open_source


def inspect(options: Namespace) -> tuple[dict[str, Any], str]:
    source = in_peft_spelling(
        open_source(options.adapter, options.revision, options.subfolder), None, None
    )
    config, contents = read_contents(source, options.alpha, options.ignore)
    if contents.problems or not (contents.layers or contents.tokens or source.own):
        raise FileError(
            listing(f"cannot read {source.label}", contents.problems or ["it holds no adapter"])
        )
    # Without the model, a bare parameter's name is known only if its module has just one.
    names = {path: _pattern_name(path, config["target_parameters"]) for path in contents.layers}
    settings = config.ranks_and_scales(list(names.values()))
    layers = []
    for path, roles in sorted(contents.layers.items()):
        a, b = roles["a"].flatten(1).double(), roles["b"].flatten(1).double()
        rank, scale = settings[names[path]]
        if source.config is None:
            rank, scale = len(a), config["lora_alpha"] / len(a)
        scale = source.scales.get(path, scale)
        if len(a) % rank or len(a) % b.shape[1] or len(b) % (len(a) // b.shape[1]):
            raise FileError(f"{path!r}: the config says rank {rank}, but A has {len(a)} rows")
        layers.append(
            {
                "path": names[path],
                "rank": rank,
                "in": a.shape[1],
                "out": len(b),
                "scale": scale,
                "update_norm": abs(scale) * _product_norm(a, b, len(a) // rank),
                "parameters": sum(t.numel() for t in roles.values()),
                "extras": sorted(set(roles) - {"a", "b"}),
            }
        )
    data = {
        "base_model": config["base_model_name_or_path"],
        "parameters": sum(t.numel() for t in source.tensors.values()),
        "bytes": sum(t.nbytes for t in source.tensors.values()),
        "layers": layers,
        "whole_tensors": {k: list(t.shape) for k, t in (contents.plain | contents.tokens).items()},
        "problems": config.problems,
    }
    return data, _table(data)


def _pattern_name(stored: str, parameters: list[str]) -> str:
    path = bare(stored)
    own = [name for name in parameters if "." in name and path.endswith(name.rpartition(".")[0])]
    own = own or [name for name in parameters if "." not in name and path.endswith(".experts")]
    if not own:
        return path
    # transformers registers gate_up_proj before down_proj, and PEFT nests the first deepest.
    ordered = sorted((name.rpartition(".")[2] for name in own), key=lambda name: "down" not in name)
    return f"{path}.{ordered[min(stored.count('.base_layer'), len(ordered) - 1)]}"


def _product_norm(a: Tensor, b: Tensor, experts: int) -> float:
    """The Frobenius norm of b @ a, from the two small Gram matrices of each expert or group."""
    groups = len(a) // b.shape[1]
    a = a.unflatten(0, (experts * groups, -1))
    b = b.unflatten(1, (-1, experts)).permute(2, 0, 1).reshape(len(a), -1, a.shape[1])
    return float(((b.mT @ b) * (a @ a.mT)).sum().clamp(min=0).sqrt())


def _table(data: dict[str, Any]) -> str:
    width = max([len(layer["path"]) for layer in data["layers"]] + [5])
    lines = [f"{'layer':<{width}}  {'rank':>4}  {'in':>6}  {'out':>6}  {'scale':>7}  update norm"]
    row = "{rank:>4}  {in:>6}  {out:>6}  {scale:>7.4g}  {update_norm:>11.4g}"
    for layer in data["layers"]:
        lines.append(
            f"{layer['path']:<{width}}  {row.format(**layer)}  {' '.join(layer['extras'])}".rstrip()
        )
    lines += [f"{key}  whole tensor {tuple(shape)}" for key, shape in data["whole_tensors"].items()]
    size = f"{data['parameters']:,} parameters, {data['bytes'] / 2**20:.2f} MiB"
    lines.append(
        f"{len(data['layers'])} layers, {size}, for {data['base_model'] or 'an unnamed base'}"
    )
    return "\n".join([*lines, *(f"will not load: {problem}" for problem in data["problems"])])
