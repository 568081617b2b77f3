"""`lx.init`: a new adapter that changes no output."""

import math
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn

from .._distributed.distribute import broadcast
from .._errors import LoraWarning, OptionError, TargetError, UnsupportedError
from .._layers.dense import row_norms, stored_transposed
from .._layers.measuring import measured
from .._layers.quantized import is_quantized
from .._layers.rules import OPAQUE, rule_of
from .._libraries import first
from .._value.adapter import Adapter
from .._value.entries import Entry, Factors, Tied, Tokens
from .._value.validate import dropout_rate, float_dtype, is_number, positive_int
from .describe import describe
from .experts import expert_stacks, parameters_of
from .fit import require_fit
from .growth import factors_in, grown, starting_entries, with_the_rest
from .libraries import LIBRARIES
from .pipelines import as_module
from .splits import find_splits, mesh_of
from .targets import ALL_LINEAR, Targets, layer_targets, matching
from .tree import Modules, join, names_for, own_state, owner, prefixes, unwrap, walk
from .values import placement, replacement, tied_to, values_of, where_they_run

T = TypeVar("T")
TokenIds = Sequence[int] | Mapping[str, Sequence[int]]

# The models that each warning has been given for.
_WARNED_UNFROZEN: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_WARNED_EXPERTS: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def init(
    model: object,
    targets: Targets | None = ALL_LINEAR,
    *,
    rank: int | Mapping[str, int] | None = None,
    alpha: float | Mapping[str, float] | None = None,
    dropout: float = 0.0,
    compute_dtype: torch.dtype | None = None,
    generator: torch.Generator | None = None,
    rslora: bool = False,
    dora: bool = False,
    lora_bias: bool = False,
    bias: Literal["none", "lora_only", "all"] = "none",
    full: Targets | None = None,
    exclude: Targets | None = None,
    parameters: Targets | None = None,
    tokens: TokenIds | None = None,
    tie: bool = False,
    experts: bool | None = None,
    start: Adapter | None = None,
) -> Adapter:
    """A new trainable adapter for `model`, which it leaves as it is.

    Args:
        model: Any module, or a pipeline. Freeze a module first, unless you mean to train it too.
        targets: The layers to adapt: dotted suffixes, an `re.Pattern` for whole paths, a
            `(path, module)` predicate, or None. The default is each linear layer but the heads.
        rank: One value, or a mapping from suffixes. The first match wins, and "*" takes the rest.
            By default it is 8, or the rank that `start` has there.
        alpha: Given as `rank` is. The scale is alpha / rank, or 1 if alpha is None.
        dropout: The rate of dropout on the update's input, while the model is in train mode.
        compute_dtype: The dtype of both products, also under autocast. By default the layer's.
        generator: Draws the initial factors.
        rslora: Make the scale alpha / sqrt(rank).
        dora: Give each layer a trained magnitude.
        lora_bias: Give each layer's update a trained bias.
        bias: Also train the biases of the adapted layers ("lora_only"), or of the model ("all").
        full: Modules to train whole.
        exclude: Modules to leave out of `targets` and `experts`.
        parameters: Bare 2-D parameters and stacks of experts to adapt.
        tokens: Embedding rows to train: ids for the input embedding, or ids by module name.
        tie: Let a tied output head follow the embedding's factors or `full` copy.
        experts: Also adapt every stack of fused experts. These get no dropout, DoRA or bias. Left
            at None, the default `targets` warns once for a model whose experts it passes over.
        start: An adapter to grow. The result has its outputs and a copy of all that it holds, and
            keeps its scales, dropout and parts unless others are given.

    Returns:
        An `Adapter` in fp32 (float64 on a float64 base), with each entry on its layer's device.

    Example:
        >>> model = nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 4)).requires_grad_(False)
        >>> adapter = lx.init(model, rank={"0": 2, "*": 3})
        >>> list(adapter), adapter["0"].a.shape
        (['0', '2'], torch.Size([2, 6]))
    """
    given, model = model, as_module(model)
    rate = dropout_rate(dropout)
    float_dtype("compute_dtype", compute_dtype)
    if bias not in ("none", "lora_only", "all"):
        raise OptionError(f"bias must be 'none', 'lora_only' or 'all', got {bias!r}")
    if experts is not None and not isinstance(experts, bool):
        raise OptionError(
            f"experts must be True or False, got {experts!r}; parameters= takes names"
        )
    modules = dict(walk(model))
    whole = matching(modules, full, "full")
    layers = layer_targets(modules, targets, exclude, whole)
    named = {join(p, n): t for p, m in modules.items() for n, t in parameters_of(m).items()}
    bare = matching(named, parameters, "parameters")
    stacks = expert_stacks(modules, [*matching(modules, exclude, "exclude"), *whole])
    packed = [key for key in stacks if is_quantized(named[key])]
    if experts:
        _require_experts(stacks, packed, not layers and bool(rate or dora or lora_bias))
    keys = list(dict.fromkeys([*layers, *(stacks if experts else ()), *bare]))
    ranks, alphas = _per_key(keys, "rank", rank), _per_key(keys, "alpha", alpha)
    old = {} if start is None else starting_entries(model, start)

    entries: dict[str, Entry] = {}
    for key in keys:
        path, name = owner(modules, key)
        before = factors_in(old, key)
        usual = 8 if before is None else before.a.shape[-2]
        size = usual if ranks[key] is None else positive_int("rank", ranks[key])
        f = _factors(key, modules[path], name, size, generator)
        f = f._replace(scale=f.scale * _scale(alphas[key], size, rslora))
        if before is not None:
            f = grown(key, before, f, alphas[key] is not None, generator)
        if not name:
            if dora and join(key, "weight") in old and f.magnitude is None:
                raise OptionError(f"start replaces the weight of {key!r}, so it cannot take DoRA")
            f = _with_options(key, modules[path], f, rate, dora, lora_bias)
        entries[key] = f._replace(compute_dtype=compute_dtype or f.compute_dtype)
    entries |= _replacements(modules, whole, bias, layers, entries)
    entries |= _tokens(unwrap(model), modules, tokens, entries)
    entries |= ties(modules, entries, everything=tie)
    if start is not None:
        entries, whole = (
            with_the_rest(entries, old),
            list(dict.fromkeys([*start.origin.full, *whole])),
        )
    if not entries:
        raise TargetError(f"nothing is left to adapt: no layer of this model is among {targets!r}")
    require_fit(model, entries)
    if isinstance(given, nn.Module):  # anything else runs through lx.bind, which freezes it
        _warn_if_unfrozen(given)
    if experts is None and not packed and isinstance(targets, str) and targets == ALL_LINEAR:
        _warn_if_passed_over(model, stacks, entries)
    adapter = Adapter(where_they_run(modules, entries), origin=describe(model, entries, whole))
    if (mesh := mesh_of(find_splits(model))) is not None:  # the ranks' seeds may differ
        broadcast(mesh, list(adapter.parameters()))
    return adapter


def _require_experts(stacks: list[str], packed: list[str], has_unused_options: bool) -> None:
    if not stacks:
        raise TargetError(
            "experts=True finds no parameter of shape (experts, out, in) outside exclude= and "
            "full=. Experts that are linear layers are among the targets, and parameters= takes "
            "any other by name"
        )
    if packed:
        raise TargetError(
            f"{packed[0]!r} is quantized in a way that experts=True cannot train beside: load the "
            "experts dequantized, pack them with replace_parameter_4bit, or pass exclude="
        )
    if has_unused_options:
        raise OptionError(
            "experts get no dropout, dora or lora_bias, and no layer is among the targets: "
            "leave those options out, or add layers"
        )


def _per_key(keys: list[str], what: str, value: T | Mapping[str, T] | None) -> dict[str, T | None]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(keys, value)
    matching(dict.fromkeys(keys), [suffix for suffix in value if suffix != "*"], what)
    rest = value.get("*")
    named = names_for(keys, value)
    return {key: value[named[key]] if key in named else rest for key in keys}


def _scale(alpha: float | None, rank: int, rslora: bool) -> float:
    if alpha is None:
        return 1.0
    if not is_number(alpha) or alpha == 0:
        raise OptionError(f"alpha must be None or a finite number other than 0, got {alpha!r}")
    return float(alpha / (math.sqrt(rank) if rslora else rank))


def _factors(
    key: str, module: nn.Module, name: str, rank: int, generator: torch.Generator | None
) -> Factors:
    """Kaiming-uniform `a` and zero `b`; for an embedding, zero `a` and normal `b`."""
    rule, (device, dtype) = rule_of(module), placement(module)
    if name or rule is None:
        parameter = getattr(module, name)
        if parameter.ndim not in (2, 3):
            raise TargetError(f"{key!r} has shape {tuple(parameter.shape)}; expected 2 or 3 axes")
        *experts, out, width = parameter.shape
        out, width = (width, out) if stored_transposed(module, parameter) else (out, width)
        groups = 1
    else:
        experts, (out, width), groups = [], rule.shape(module), rule.groups(module)
    if rank % groups:
        raise OptionError(f"{key!r} has {groups} groups, so its rank must be a multiple: {rank}")
    drawn_on = "cpu" if generator is None else generator.device
    a = torch.zeros(*experts, rank, width, dtype=dtype, device=drawn_on)
    b = torch.zeros(*experts, out, rank // groups, dtype=dtype, device=drawn_on)
    if not name and isinstance(module, nn.Embedding):
        b.normal_(generator=generator)
    else:
        a.uniform_(-(width**-0.5), width**-0.5, generator=generator)
    return Factors(
        a.to(device).requires_grad_(), b.to(device).requires_grad_(), a.new_ones(()).to(device)
    )


def _with_options(
    key: str, module: nn.Module, f: Factors, rate: float, dora: bool, lora_bias: bool
) -> Factors:
    rule, is_embedding = rule_of(module), isinstance(module, nn.Embedding)
    assert rule is not None
    if dora and f.magnitude is None:
        weight = None if rule is OPAQUE else _values(key, module, rule.weight_name)
        matrix = measured(module)[0] if weight is None else rule.to_matrix(module, weight)
        f = f._replace(magnitude=row_norms(matrix, f).requires_grad_())
    if lora_bias and f.bias is None and not is_embedding:
        f = f._replace(bias=f.b.new_zeros(f.b.shape[0]).requires_grad_())
    return f if is_embedding else f._replace(dropout=rate or f.dropout)


def _values(key: str, module: nn.Module, name: str) -> Tensor:
    values = values_of(module, name)
    if values is None:
        raise UnsupportedError(f"{key!r} starts from the base's values: load those before lx.init")
    return values


def _replacements(
    modules: Modules, whole: list[str], bias: str, layers: list[str], taken: dict[str, Entry]
) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    holders: dict[tuple[int, str | None], str] = {}
    seen, roots, adapted = set[tuple[int, str]](), set(whole), set(layers)
    for path, module in modules.items():
        root = next((root for root in prefixes(path) if root in roots), None)
        has_bias = bias == "all" or (bias == "lora_only" and path in adapted)
        for name, tensor in own_state(module).items():
            key, trained = join(path, name), isinstance(tensor, nn.Parameter)
            wanted = root is not None or (has_bias and name == "bias" and trained)
            if not wanted or (id(module), name) in seen:
                continue
            seen.add((id(module), name))
            if key in taken:
                raise TargetError(f"{key!r} is in both parameters= and full=; choose one")
            if is_quantized(tensor):
                raise TargetError(f"{key!r} is quantized, so it cannot be trained whole")
            if holders.setdefault((id(tensor), root), key) != key:
                entries[key] = Tied(holders[id(tensor), root])
            else:
                entries[key] = replacement(module, name, _values(key, module, name), trained)
    return entries


def _input_embedding(model: nn.Module, modules: Modules) -> str:
    """The path of the embedding that a bare list of token ids refers to."""
    paths = {id(m): p for p, m in reversed(modules.items()) if isinstance(m, nn.Embedding)}
    known = id(first(library.input_embedding(model) for library in LIBRARIES))
    if known in paths:
        return paths[known]
    if len(paths) != 1:
        raise TargetError(f"name the embedding, as in tokens={{name: ids}}: {[*paths.values()]}")
    return next(iter(paths.values()))


def token_problem(module: nn.Module, ids: object) -> str | None:
    if not isinstance(module, (nn.Embedding, nn.Linear)):
        return f"token rows need an embedding or a linear head, got a {type(module).__name__}"
    size = module.num_embeddings if isinstance(module, nn.Embedding) else module.out_features
    given = ids if isinstance(ids, Sequence) else ()
    valid = all(type(i) is int and 0 <= i < size for i in given)
    if not valid or not given or len(set(given)) != len(given):
        return f"expected distinct token ids from 0 to {size - 1}, got {ids!r}"
    return None


def _tokens(
    model: nn.Module, modules: Modules, tokens: TokenIds | None, taken: dict[str, Entry]
) -> dict[str, Entry]:
    if tokens is None:
        return {}
    wanted: list[tuple[str, Sequence[int]]]
    if isinstance(tokens, Mapping):
        wanted = [
            (p, ids) for name, ids in tokens.items() for p in matching(modules, name, "tokens")
        ]
    else:  # a whole path: as a name, it would also match every path that ends in it
        wanted = [(_input_embedding(model, modules), tokens)]
    entries: dict[str, Entry] = {}
    for path, ids in wanted:
        module = modules[path]
        if path in taken or join(path, "weight") in taken:
            raise TargetError(f"{path!r} cannot have both token rows and factors or full=")
        if problem := token_problem(module, ids):
            raise OptionError(f"{path!r}: {problem}")
        rows = _values(path, module, "weight")[list(ids)].to(*placement(module))
        entries[path] = Tokens(torch.tensor(ids, device=rows.device), rows.requires_grad_())
    return entries


def ties(modules: Modules, entries: Mapping[str, Entry], everything: bool) -> dict[str, Tied]:
    """Entries for the layers tied to an adapted embedding. Token rows always carry over."""
    tied: dict[str, Tied] = {}
    for key, entry in entries.items():
        path, name = owner(modules, key)
        is_embedding = isinstance(modules.get(path), nn.Embedding)
        if not is_embedding or isinstance(entry, Tied) or key in tied:
            continue
        for partner in tied_to(modules, path, "weight"):
            other = partner.rpartition(".")[0]
            if isinstance(entry, Tokens):
                if other not in entries and partner not in entries:
                    tied[other] = Tied(key)
            elif everything and name:
                tied[partner] = Tied(key)
            elif everything:
                if not isinstance(modules[other], nn.Linear):
                    raise UnsupportedError(f"only a linear head can follow {key!r}, not {other!r}")
                tied[other] = Tied(key)
    return tied


def _warn_if_unfrozen(model: nn.Module) -> None:
    flags = [p.requires_grad for p in model.parameters()]
    if flags and all(flags) and model not in _WARNED_UNFROZEN:
        _WARNED_UNFROZEN.add(model)
        warnings.warn(
            "every parameter of the base still requires gradients, so backward will compute them "
            "too. Call model.requires_grad_(False) unless you mean to train the base",
            LoraWarning,
            stacklevel=3,
        )


def _warn_if_passed_over(model: nn.Module, stacks: list[str], entries: dict[str, Entry]) -> None:
    if stacks and entries.keys().isdisjoint(stacks) and model not in _WARNED_EXPERTS:
        _WARNED_EXPERTS.add(model)
        warnings.warn(
            f'"all-linear" leaves out the fused experts, such as {stacks[0]!r}, though in PEFT it '
            "takes them. Pass experts=True to adapt them too, or experts=False to go without",
            LoraWarning,
            stacklevel=3,
        )
