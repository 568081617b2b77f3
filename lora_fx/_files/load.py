"""`lx.load`: strict, so that an adapter either loads exactly or lists every reason why not."""

import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._errors import FileError, LoraWarning, OptionError, listing
from .._layers.rules import rule_of
from .._libraries import first
from .._model import fit
from .._model.describe import describe
from .._model.init import ties
from .._model.parts import entries_of_whole
from .._model.pipelines import as_module
from .._model.tree import Modules, is_under_any, join, names_for, owner, unwrap, walk
from .._model.values import tied_to, where_they_run
from .._value.adapter import Adapter
from .._value.entries import Entry, Factors, Tied, Tokens, follow, map_tensors, tensors_of
from .._value.validate import dropout_rate, float_dtype, is_number
from .config import PEFT_VERSION, Config
from .factors import FactorReader
from .finding import from_state_dict, open_source
from .formats import FORMATS, in_peft_spelling
from .keys import Contents, sort_keys
from .names import Names, Rename, Sizes
from .patterns import first_matches
from .reading import Json
from .replaced import ReplacedReader
from .source import Source, own_entries
from .vocabulary import fit_vocabulary


def load(
    source: str | os.PathLike[str] | Mapping[str, Tensor] | nn.Module,
    model: object = None,
    *,
    filename: str | None = None,
    subfolder: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    rename: Rename = None,
    component: str | None = None,
    alpha: float | None = None,
    rslora: bool = False,
    compute_dtype: torch.dtype | None = None,
    ignore: Collection[str] = (),
    config: Mapping[str, object] | None = None,
) -> Adapter:
    """Load an adapter for `model` exactly, or raise a `FileError` that lists the causes.

    Args:
        source: A folder, a weights file, a hub name, a state dict or a `PeftModel`.
        model: The model or pipeline that it is for. It is not changed. A `PeftModel` needs none.
        filename: The weights file in the folder or repository, if it has an unusual name.
        subfolder: The folder inside `source`. For a `PeftModel`, the adapter's name.
        revision: The branch, tag or commit on the hub.
        token: The hub's access token. By default, the one that you have logged in with.
        rename: Maps runs of whole path segments to new ones ("" adds a prefix), or is a function.
        component: Which model to take from a file that adapts several, such as "unet".
        alpha: For a source that does not record it. It replaces a recorded `lora_alpha`.
        rslora: With `alpha`, make the scale alpha / sqrt(rank), as PEFT's `use_rslora` does.
        compute_dtype: The dtype of both products, as in `lx.init`. It replaces a recorded one.
        ignore: Config fields to pass over. "absent_layers" leaves out layers that the model lacks.
        config: Config fields that replace the source's, to settle what it leaves open.

    Returns:
        A trainable adapter on the model's devices, which shares no memory with `source`.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 3)).requires_grad_(False)
        >>> lx.save(lx.init(model, rank=2), "my-adapter")
        >>> lx.load("my-adapter", model)
        Adapter(1 entries, rank 2, 14 parameters)
    """
    given = given_fields(alpha, rslora, config)
    float_dtype("compute_dtype", compute_dtype)
    for name, text in (("filename", filename), ("subfolder", subfolder), ("revision", revision)):
        if not isinstance(text, str | os.PathLike | None):
            raise OptionError(f"{name} must be a string, got {type(text).__name__}")
    model = None if model is None else as_module(model)
    if isinstance(source, (str, os.PathLike)) and model is not None:
        stored = open_source(
            source, revision=revision, subfolder=subfolder, filename=filename, token=token
        )
    elif isinstance(source, Mapping) and model is not None:
        _refuse_for("a state dict", filename=filename, subfolder=subfolder, revision=revision)
        stored = from_state_dict(source)
    elif isinstance(source, nn.Module) and (
        live := first(each.from_live_model(unwrap(source), model, subfolder) for each in FORMATS)
    ):
        _refuse_for("a live model", filename=filename)
        stored, model = live
    else:
        raise OptionError(
            "expected lx.load(folder, file, hub name or state dict, model), or a PeftModel"
        )
    ignore = [ignore] if isinstance(ignore, str) else ignore
    sources = first(each.by_component(stored, model, component) for each in FORMATS)
    if sources is None:
        stored = in_peft_spelling(stored, dict(walk(model)), component)
        return fitted(stored, model, rename, given, ignore, compute_dtype)
    stored.tensors = {}
    parts = {
        name: fitted(own, model.get_submodule(name), rename, given, ignore, compute_dtype)
        for name, own in sources.items()
    }
    entries = entries_of_whole(parts)
    full = [join(name, path) for name, part in parts.items() for path in part.origin.full]
    return Adapter(entries, origin=describe(model, entries, full))


def given_fields(alpha: float | None, rslora: bool, config: Mapping[str, object] | None) -> Json:
    """The config's fields that the caller gives in place of the source's."""
    config = {} if config is None else config
    if not isinstance(config, Mapping) or not all(isinstance(name, str) for name in config):
        raise OptionError(f"config must map the names of fields to values, got {config!r:.100}")
    if alpha is not None and not is_number(alpha):
        raise OptionError(f"alpha must be None or a finite number, got {alpha!r}")
    if not isinstance(rslora, bool):
        raise OptionError(f"rslora must be True or False, got {rslora!r}")
    if alpha is None:
        if rslora:
            raise OptionError("rslora says how to read a given alpha, so give alpha too")
        return dict(config)
    return {**config, "lora_alpha": alpha, **({"use_rslora": True} if rslora else {})}


def _refuse_for(what: str, **options: object) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise OptionError(f"{given[0]}= is for a folder or a hub name, and the source is {what}")


def fitted(
    stored: Source,
    model: nn.Module,
    rename: Rename,
    given: Json,
    ignore: Collection[str],
    compute_dtype: torch.dtype | None = None,
) -> Adapter:
    """The adapter that a source in PEFT's spelling holds for `model`. The source is used up."""
    own = own_entries(stored)
    config, contents = read_contents(stored, own, given, ignore)
    stored.tensors.clear()
    modules = dict(walk(model))
    names = Names(modules, rename, _sizes(contents), stored.root)
    options = _own_options(own or {}, names, stored.label)
    if "absent_layers" in ignore:
        options = {key: own for key, own in options.items() if names.exists(key)}
    declared = {key: o.trained for key, o in options.items() if o.trained is not None}

    fit_vocabulary(contents, names, config)
    factors = FactorReader(names, config, contents, stored.scales)
    replaced = ReplacedReader(names, config, None if own is None else declared)
    factors.read()
    replaced.read(contents)
    entries: dict[str, Entry] = {**factors.entries, **replaced.entries}
    problems = [*config.problems, *contents.problems, *factors.problems, *replaced.problems]
    if own is None:
        _tie(modules, entries, config)
    if not problems:  # or else each layer that failed would be reported again, as absent
        if own is None:
            problems += _absent(names, config, entries, set(replaced.full))
        else:
            problems += _apply_options(entries, options)
    problems += fit.problems(entries, names.missing)
    if problems or not entries:
        causes = problems or ["it holds no adapter"]
        raise FileError(listing(f"cannot load {stored.label}", causes, _way_out(names, entries)))
    origin = describe(model, entries, replaced.full)
    base = origin.base or describe(modules[names.move[1]], {}).base
    _warn(stored.label, config, None if stored.root else base, own is None or "lora_alpha" in given)
    origin = replace(origin, base=origin.base or config.base_model_name_or_path)
    origin = replace(origin, undoes_start=factors.changed_base)
    for key, entry in entries.items():
        if compute_dtype is not None and isinstance(entry, Factors):
            entry = entry._replace(compute_dtype=compute_dtype)
        entries[key] = map_tensors(_as_made, entry)
    return Adapter(where_they_run(modules, entries), origin=origin).requires_grad_()


def _sizes(contents: Contents) -> Sizes:
    layers = contents.layers.items()
    sizes = {contents.path(path): (len(t["b"]), t["a"][0].numel()) for path, t in layers}
    return {**dict.fromkeys([*contents.plain, *contents.tokens, *contents.differences]), **sizes}


def _way_out(names: Names, entries: Collection[str]) -> str:
    """Experts that found no place are more likely in a layout that is not known than absent."""
    absent = names.missing.paths
    if not (absent and entries) or any("expert" in path for path in absent):
        return names.missing.way_out()
    return (
        f"{names.missing.way_out()} If it was made for a sister model, ignore=['absent_layers'] "
        "loads it without the layers that this one lacks."
    ).strip()


def _warn(label: str, config: Config, base: str | None, doubts_alpha: bool) -> None:
    """`lx.save` writes an alpha of 0 only for an adapter that was scaled to nothing."""
    doubts = list(config.doubts)
    if doubts_alpha and config.lora_alpha == 0:
        doubts.append("lora_alpha is 0, so its factors change nothing: pass the true alpha=")
    if config.raw.get("peft_type") and "lora_alpha" not in config.raw:
        doubts.append("its config has no lora_alpha, so PEFT's 8 is used: pass the true alpha=")
    if config.is_for_another(base):
        doubts.append(
            f"it was made for the base model {config.base_model_name_or_path!r}, and this one is "
            f"{base!r}; if they have the same weights, pass ignore=['base_model_name_or_path']"
        )
    if doubts:
        warnings.warn(listing(f"loaded {label}, but", doubts), LoraWarning, stacklevel=4)


def _as_made(tensor: Tensor) -> Tensor:
    """A leaf with a new tensor's strides, on axes of size 1 too: compiled code checks those."""
    return tensor.contiguous().view(-1).view(tensor.shape).detach()


def read_contents(
    stored: Source, own: Collection[str] | None, given: Json, ignore: Collection[str]
) -> tuple[Config, Contents]:
    """All that can be read with no model. `own` has the keys that `lx.save` recorded."""
    has_alpha = "lora_alpha" in given
    if has_alpha:
        stored.scales = {}
    ours = {} if own is None else {"peft_version": PEFT_VERSION}
    config = Config({**ours, **(stored.config or {}), **given}, ignore)
    contents = sort_keys(stored.tensors, config, own or ())
    if contents.layers and stored.config is None and not has_alpha and not stored.scales:
        config.problems.append(
            f"{stored.why_no_config}, so alpha is unknown: pass alpha=, "
            "and rslora=True if it was trained with use_rslora"
        )
    return config, contents


class _Options(NamedTuple):
    """What `lx.save` recorded for one entry, because PEFT's config cannot say it."""

    dropout: float | None
    compute_dtype: torch.dtype | None
    trained: bool | None
    source: str | None  # of a tie


def _own_options(own: Mapping[str, Json], names: Names, label: str) -> dict[str, _Options]:
    options = {}
    for key, raw in own.items():
        try:
            dtype = vars(torch)[str(raw["compute_dtype"])] if "compute_dtype" in raw else None
            float_dtype("compute_dtype", dtype)
            dropout = dropout_rate(raw["dropout"]) if "dropout" in raw else None
            source = str(raw["source"]) if "source" in raw else None
        except (KeyError, OptionError, RecursionError) as error:
            raise FileError(
                f"the lora_fx entry in the header of {label} is damaged: {error!r:.200}"
            ) from error
        trained = bool(raw["trained"]) if "trained" in raw else None
        options[names(key)] = _Options(dropout, dtype, trained, source and names(source))
    return options


def _apply_options(entries: dict[str, Entry], options: dict[str, _Options]) -> list[str]:
    problems = []
    tied = {key for key, own in options.items() if own.source is not None}
    for key, own in options.items():
        entry = entries.get(key)
        if own.source is not None:
            if own.source in entries and own.source not in tied:
                entries[key] = Tied(own.source)
            else:
                problems.append(f"{key!r} is tied to {own.source!r}, which did not load")
        elif entry is None:
            problems.append(f"{key!r} was saved, but did not load")
        elif isinstance(entry, Factors):
            dropout = entry.dropout if own.dropout is None else own.dropout
            entries[key] = entry._replace(dropout=dropout, compute_dtype=own.compute_dtype)
    return problems


def _tie(modules: Modules, entries: dict[str, Entry], config: Config) -> None:
    """PEFT stores a tied head's tensors a second time, or not at all."""
    kinds = (Tokens, Factors) if config.ensure_weight_tying else (Tokens,)
    for key, entry in list(entries.items()):
        tying = isinstance(entry, kinds)
        if tying and isinstance(modules.get(key), nn.Embedding) and entries[key] is entry:
            for partner in tied_to(modules, key, "weight"):
                path = partner.rpartition(".")[0]
                if path in entries and _same(entries[path], follow(entry)):
                    entries[path] = Tied(key)
    entries.update(ties(modules, entries, everything=False))


def _same(first: Entry, second: Entry) -> bool:
    mine, theirs = tensors_of(first), tensors_of(second)
    plain = mine.keys() == theirs.keys() and "magnitude" not in mine
    return plain and all(torch.equal(mine[name], theirs[name]) for name in mine)


def _absent(names: Names, config: Config, entries: dict[str, Entry], full: set[str]) -> list[str]:
    """What the config asks for on this model and the file lacks: it may be for a smaller model."""
    modules, problems = names.modules, []
    adapted = [key for key, e in entries.items() if key in modules or isinstance(e, Factors)]
    covered = {id(modules[owner(modules, key)[0]]) for key in adapted}
    if config.layers_to_transform in (None, []) and not names.renamed:
        paths = [p for p, m in modules.items() if p and rule_of(m) and id(m) not in covered]
        paths = [
            as_stored
            for p in paths
            if not is_under_any(p, full) and (as_stored := names.as_stored(p))
        ]
        excluded = set(_selected(config.exclude_modules, "exclude_modules", paths))
        problems += [
            f"{path!r} is in target_modules, but the file lacks it; "
            "to leave it unadapted, pass ignore=['target_modules']"
            for path in _selected(config.target_modules, "target_modules", paths)
            if path not in excluded
        ]
    layers = [k for k, e in entries.items() if isinstance(e, Factors) and k in modules]
    biases = [join(k, "bias") for k in layers if getattr(modules[k], "bias", None) is not None]
    if config.bias != "none" and biases and not any(key in entries for key in biases):
        problems.append(
            f"bias={config.bias!r}, but the trained biases are not in the file (PEFT 0.7 to "
            "0.20 lost them on saving); to use the base's, pass ignore=['bias']"
        )
    return problems


def _selected(targets: str | Collection[str], field: str, paths: list[str]) -> list[str]:
    if targets and isinstance(targets, str):
        found = first_matches([targets], paths, field, suffix=False)
        return [path for path, index in zip(paths, found, strict=True) if index == 0]
    return list(names_for(paths, targets))
