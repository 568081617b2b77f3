"""The four things an adapter can hold for a path, and their flat form."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from .._torch.constant import constant


class Factors(NamedTuple):
    """The low-rank update `scale * b @ a` of a layer, or of a parameter named by its path.

    A convolution's `a` is (rank, in_channels * kernel), and its `b` is (out, rank / groups).
    For a stack of experts both have a leading expert axis.

    Args:
        a: The projection down to the rank.
        b: The projection back up.
        scale: A number or a tensor of one value; in LoRA's terms, alpha / rank.
        magnitude: DoRA's trained length for each output.
        bias: A trained vector that is added to the update.
        dropout: The rate at which the input of `a` is dropped while the model trains.
        compute_dtype: The dtype of both products. With None it is the activation's.
        active: Set by a bank, and by nothing else.

    Example:
        >>> lx.Adapter({"fc": lx.Factors(torch.randn(2, 4), torch.zeros(3, 2), 0.5)})
        Adapter(1 entries, rank 2, 14 parameters)
    """

    a: Tensor  # (rank, in)
    b: Tensor  # (out, rank)
    scale: Tensor  # one value: data, but never trained
    magnitude: Tensor | None = None  # (out,): DoRA
    bias: Tensor | None = None  # (out,): added to the update, and scaled with it
    dropout: float | Tensor = 0.0  # a tensor where adapters of one layout differ in it
    compute_dtype: torch.dtype | None = None
    active: Tensor | None = None  # in a bank: the slots that have a magnitude


class Replacement(NamedTuple):
    """A whole tensor that stands in for the model's parameter or buffer of the same path.

    Args:
        value: The tensor, in the shape of the model's own.
        trained: False for a buffer or a frozen tensor, which `parameters()` then leaves out.
        active: Set by a bank, and by nothing else.

    Example:
        >>> lx.Adapter({"classifier.bias": lx.Replacement(torch.zeros(3))})
        Adapter(1 entries, 3 parameters)
    """

    value: Tensor
    trained: bool = True
    active: Tensor | None = None  # in a bank: the slots that have a value


class Tokens(NamedTuple):
    """Trained rows that stand in for some rows of an embedding or an output head.

    Args:
        ids: The tokens whose rows are replaced.
        rows: Their new rows.

    Example:
        >>> lx.Adapter({"embed": lx.Tokens(torch.tensor([7, 9]), torch.randn(2, 4))})
        Adapter(1 entries, 8 parameters)
    """

    ids: Tensor  # (count,), in float32 because torch.func.grad takes no integer leaves
    rows: Tensor  # (count, width)


class Tied(NamedTuple):
    """Follows the entry at `source`, as an output head follows the embedding it is tied to.

    Args:
        source: The path of another entry of the same adapter.

    Example:
        >>> rows = lx.Tokens(torch.tensor([7]), torch.randn(1, 4))
        >>> lx.Adapter({"embed": rows, "head": lx.Tied("embed")})
        Adapter(2 entries, 4 parameters)
    """

    source: str


Entry = Factors | Replacement | Tokens | Tied
E = TypeVar("E", bound=Entry)

# As JSON, for each entry: its path, its kind, the fields that are tensors, and the other fields'
# values. Being one string, a whole layout costs Dynamo one guard.
Layout = str
Outline = tuple[tuple[str, str, tuple[str, ...], tuple[tuple[str, Any], ...]], ...]

_KINDS: dict[str, Callable[..., Entry]] = {
    "Factors": Factors,
    "Replacement": Replacement,
    "Tokens": Tokens,
    "Tied": Tied,
}


def tensors_of(entry: Entry) -> dict[str, Tensor]:
    fields = zip(entry._fields, entry, strict=True)
    return {k: v for k, v in fields if v is not None and isinstance(v, Tensor)}


def is_trained(entry: Entry, field: str) -> bool:
    if isinstance(entry, Replacement):
        return field == "value" and entry.trained
    return field in ("a", "b", "magnitude", "bias", "rows")


def with_fields(entry: E, fields: Mapping[str, object]) -> E:
    build: Callable[..., E] = type(entry)
    return build(*[fields.get(k, v) for k, v in zip(entry._fields, entry, strict=True)])


def map_tensors(fn: Callable[[Tensor], Tensor], entry: E) -> E:
    build: Callable[..., E] = type(entry)
    return build(*[fn(v) if isinstance(v, Tensor) else v for v in entry])


@constant
def _as_text(entries: Outline) -> Layout:
    return json.dumps(entries, default=lambda dtype: {"dtype": str(dtype).removeprefix("torch.")})


@constant
def outline(layout: Layout) -> Outline:
    def freeze(node: Any) -> Any:
        if isinstance(node, dict):
            return getattr(torch, node["dtype"])
        return tuple(map(freeze, node)) if isinstance(node, list) else node

    return tuple(map(freeze, json.loads(layout)))


def tensor_names(layout: Layout) -> list[str]:
    return [f"{path}.{name}" for path, _, names, _ in outline(layout) for name in names]


def pack(entries: Mapping[str, Entry]) -> tuple[Layout, tuple[Tensor, ...]]:
    """Split entries into their layout and their tensors, in the canonical order."""
    layout = []
    flat: list[Tensor] = []
    for path in sorted(entries):
        entry = entries[path]
        tensors = tensors_of(entry)
        fields = zip(entry._fields, entry, strict=True)
        options = tuple((k, v) for k, v in fields if k not in tensors and v is not None)
        layout.append((path, type(entry).__name__, tuple(tensors), options))
        flat.extend(tensors.values())
    return _as_text(tuple(layout)), tuple(flat)


def unpack(layout: Layout, tensors: Iterable[Tensor]) -> dict[str, Entry]:
    entries: dict[str, Entry]
    entries, flat, start = {}, tuple(tensors), 0
    for path, kind, names, options in outline(layout):
        if kind == "Factors" and len(names) == 3 and len(options) == 1:
            # Most entries, in a quarter of the steps. The one option is the dropout.
            a, b, scale = flat[start : start + 3]
            entries[path] = Factors(a, b, scale, None, None, options[0][1])
            start += 3
            continue
        fields = dict(options)
        for name in names:
            fields[name] = flat[start]
            start += 1
        entries[path] = _KINDS[kind](**fields)
    return entries


def follow(source: Entry) -> Entry:
    """What a `Tied` entry means. An embedding's factors swap roles on the output head."""
    if isinstance(source, Factors):
        return source._replace(a=source.b.mT, b=source.a.mT)
    return source


def untied(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    return {p: follow(entries[e.source]) if isinstance(e, Tied) else e for p, e in entries.items()}


def groups(factors: Factors) -> int:
    return factors.a.shape[-2] // factors.b.shape[-1]


def pad_rank(factors: Factors, rank: int) -> Factors:
    """The same update at a higher rank, padded with zeros within each group."""
    count = groups(factors)
    extra = (rank - factors.a.shape[-2]) // count
    if not extra:
        return factors
    a = F.pad(factors.a.unflatten(-2, (count, -1)), (0, 0, 0, extra)).flatten(-3, -2)
    return factors._replace(a=a, b=F.pad(factors.b, (0, extra)))


def revived(factors: Factors, generator: torch.Generator | None) -> Factors:
    """The same update, with a random `a` for each rank that is all zeros and so could not learn."""
    a, b, count = factors.a, factors.b, groups(factors)
    in_use = a.any(-1) | b.unflatten(-2, (count, -1)).any(-2).flatten(-2)
    drawn = torch.empty(a.shape, device="cpu" if generator is None else generator.device)
    drawn.uniform_(-(a.shape[-1] ** -0.5), a.shape[-1] ** -0.5, generator=generator)
    return factors._replace(a=a + torch.where(in_use.unsqueeze(-1), 0, drawn.to(a)))
