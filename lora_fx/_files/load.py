"""`lx.load`: strict, so that an adapter either loads exactly or lists every reason why not."""

import os
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .._errors import FileError, LoraError, OptionError, listing
from .._layers.rules import rule_of
from .._model import fit
from .._model.describe import describe
from .._model.init import ties
from .._model.tree import ends_with, is_a, is_under, join, owner, unwrap, walk
from .._model.values import tied_to
from .._value.adapter import Adapter
from .._value.entries import Entry, Factors, Tied, Tokens, follow, tensors_of
from .._value.validate import dropout_rate, float_dtype, is_number
from .config import Config
from .dialects import in_peft_spelling
from .factors import FactorReader
from .keys import Contents, sort_keys
from .live import from_peft
from .names import Names, Rename
from .patterns import first_matches
from .replaced import ReplacedReader
from .source import Source, open_source


def load(
    source: str | os.PathLike[str] | nn.Module,
    model: nn.Module | None = None,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    rename: Rename = None,
    component: str | None = None,
    alpha: float | None = None,
    ignore: Collection[str] = (),
) -> Adapter:
    """A trainable adapter for `model`, from a folder, a weights file, a hub name or a `PeftModel`.

    subfolder: the folder inside `source`; for a `PeftModel`, the adapter's name.
    rename: maps runs of whole path segments to new ones ("" adds a prefix), or is a function.
    component: which model of a diffusers or kohya file to take, such as "unet".
    alpha: for files that do not record it.
    ignore: config fields to pass over.
    """
    if alpha is not None and not is_number(alpha):
        raise OptionError(f"alpha must be None or a finite number, got {alpha!r}")
    if isinstance(source, nn.Module) and is_a(unwrap(source), "peft", "PeftModel"):
        stored, model = from_peft(unwrap(source), model, subfolder)
    elif not isinstance(source, (str, os.PathLike)) or model is None:
        raise OptionError("expected lx.load(folder, file or hub name, model), or a PeftModel")
    else:
        stored = open_source(source, revision, subfolder)
    modules = dict(walk(model))
    stored = in_peft_spelling(stored, modules, component)
    config, contents = read_contents(stored, alpha, [ignore] if isinstance(ignore, str) else ignore)
    names = Names(modules, rename)
    options = _own_options(stored, names)
    declared = (
        {k: o["trained"] for k, o in options.items() if "trained" in o} if stored.own else None
    )

    factors, replaced = (
        FactorReader(names, config, stored.scales),
        ReplacedReader(names, config, declared),
    )
    factors.read(contents.layers)
    replaced.read(contents.plain, contents.tokens)
    entries: dict[str, Entry] = {**factors.entries, **replaced.entries}
    problems = [*config.problems, *contents.problems, *factors.problems, *replaced.problems]
    if stored.own:
        problems += _apply_options(entries, options)
    else:
        _tie(modules, entries, config)
        problems += _absent(names, config, entries, replaced.full) if not problems else []
    problems += fit.problems(model, entries)
    if problems or not entries:
        way_out = "If only the names differ, pass rename={'old.name': 'new.name'}."
        raise FileError(
            listing(f"cannot load {stored.label}", problems or ["it holds no adapter"], way_out)
        )
    origin = describe(model, entries, replaced.full)
    origin = replace(origin, base=origin.base or config["base_model_name_or_path"])
    # Cloning gives each tensor storage of its own, contiguous, and outside any autograd graph.
    return Adapter(entries, origin=origin).detach().clone().requires_grad_()


def read_contents(
    stored: Source, alpha: float | None, ignore: Collection[str]
) -> tuple[Config, Contents]:
    raw = dict(stored.config or {})
    if alpha is not None:
        raw["lora_alpha"], stored.scales = alpha, {}
    config = Config(raw, ignore)
    contents = sort_keys(stored.tensors, config)
    if contents.layers and stored.config is None and alpha is None and not stored.scales:
        config.problems.append("there is no adapter_config.json, so alpha is unknown: pass alpha=")
    return config, contents


def _own_options(stored: Source, names: Names) -> dict[str, dict[str, Any]]:
    """What `lx.save` recorded for each entry, by this model's paths."""
    try:
        options = {names(key): dict(own) for key, own in stored.own.get("entries", {}).items()}
        for own in options.values():
            if "compute_dtype" in own:
                own["compute_dtype"] = vars(torch)[own["compute_dtype"]]
                float_dtype("compute_dtype", own["compute_dtype"])
            if "source" in own:
                own["source"] = names(own["source"])
            if "trained" in own:
                own["trained"] = bool(own["trained"])
            dropout_rate(own.get("dropout", 0))
    except FileError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError, LoraError) as error:
        raise FileError(
            f"the lora_fx entry in the header of {stored.label} is damaged: {error!r}"
        ) from error
    return options


def _apply_options(entries: dict[str, Entry], options: dict[str, dict[str, Any]]) -> list[str]:
    problems = []
    for key, own in options.items():
        entry = entries.get(key)
        if "source" in own:
            if own["source"] in entries and "source" not in options.get(own["source"], ()):
                entries[key] = Tied(own["source"])
            else:
                problems.append(f"{key!r} is tied to {own['source']!r}, which did not load")
        elif entry is None:
            problems.append(f"{key!r} was saved, but did not load")
        elif isinstance(entry, Factors):
            dropout = own.get("dropout", entry.dropout)
            entries[key] = entry._replace(dropout=dropout, compute_dtype=own.get("compute_dtype"))
    return problems


def _tie(modules: dict[str, Any], entries: dict[str, Entry], config: Config) -> None:
    """PEFT stores a tied head's tensors a second time, or not at all."""
    for key, entry in list(entries.items()):
        tying = isinstance(entry, Tokens) or (
            isinstance(entry, Factors) and config["ensure_weight_tying"]
        )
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


def _absent(names: Names, config: Config, entries: dict[str, Entry], full: list[str]) -> list[str]:
    """What the config asks for on this model and the file lacks: it may be for a smaller model."""
    modules, problems = names.modules, []
    covered = {
        id(modules[owner(modules, k)[0]])
        for k, e in entries.items()
        if k in modules or isinstance(e, Factors)
    }
    if config["layers_to_transform"] in (None, []) and not names.renamed:
        paths = [p for p, m in modules.items() if p and rule_of(m) and id(m) not in covered]
        paths = [p for p in paths if not any(is_under(p, root) for root in full)]
        excluded = _selected(config, "exclude_modules", paths)
        problems += [
            f"{path!r} is in target_modules, but the file lacks it; "
            "to leave it unadapted, pass ignore=['target_modules']"
            for path in _selected(config, "target_modules", paths)
            if path not in excluded
        ]
    layers = [k for k, e in entries.items() if isinstance(e, Factors) and k in modules]
    biases = [join(k, "bias") for k in layers if getattr(modules[k], "bias", None) is not None]
    if config["bias"] != "none" and biases and not any(key in entries for key in biases):
        problems.append(
            f"bias={config['bias']!r}, but the trained biases are not in the file (PEFT 0.7 to "
            "0.20 lost them on saving); to use the base's, pass ignore=['bias']"
        )
    return problems


def _selected(config: Config, field: str, paths: list[str]) -> list[str]:
    targets = config[field] or []
    if isinstance(targets, str):
        found = first_matches([targets], paths, field, suffix=False)
        return [path for path, index in zip(paths, found, strict=True) if index == 0]
    return [path for path in paths if any(ends_with(path, name) for name in targets)]
