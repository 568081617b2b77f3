"""An adapter as PEFT's config and tensors, plus what only lora_fx reads."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from .._model.tree import is_under_any, join, prefixes
from .._value.entries import Entry, Factors, Replacement, Tied, Tokens, untied
from .._value.origin import Origin, Site
from .config import OWN_TYPE, PEFT_VERSION, TASK_HEADS
from .patterns import only
from .reading import Json
from .source import FORMAT

PREFIX = "base_model.model"
T = TypeVar("T")
_ORDINARY = {"linear", "transposed", "convolution"}  # only these have dropout or lora_bias in PEFT
_ATTENTION = {"attention", "attention_out"}


class Encoded:
    """`obstacles` lists what PEFT cannot run. The files are complete for `lx.load` either way."""

    def __init__(self, adapter: Mapping[str, Entry], origin: Origin) -> None:
        adapter = _without_padding_rows(adapter)
        self.origin, self.entries = origin, untied(adapter)
        self.tied = {key: e.source for key, e in adapter.items() if isinstance(e, Tied)}
        self.factors = {key: e for key, e in self.entries.items() if isinstance(e, Factors)}
        self.sites = {key: self._site(key, f) for key, f in self.factors.items()}
        self.parameters = [key for key, site in self.sites.items() if site.kind == "parameter"]
        self.siblings: dict[str, list[str]] = {}  # each module's adapted parameters
        for key in self.parameters:
            self.siblings.setdefault(key.rpartition(".")[0], []).append(key)
        self.replacements = {k: e for k, e in self.entries.items() if isinstance(e, Replacement)}
        self.whole = self._whole_modules()
        self.obstacles = self._obstacles()
        self.tensors: dict[str, Tensor] = {}
        self.options: dict[str, Json] = {key: {} for key in self.entries}
        self.config: Json = {
            "peft_type": OWN_TYPE if self.obstacles else "LORA",
            "peft_version": PEFT_VERSION,
            "base_model_name_or_path": origin.base,
            "inference_mode": True,
            "init_lora_weights": True,
        }
        self._write_factors()
        self._write_replacements()
        self._write_tokens()
        for key, source in self.tied.items():
            self.options[key]["source"] = source
        self.own: Json = {"format": FORMAT, "entries": self.options}

    def _site(self, key: str, f: Factors) -> Site:
        return self.origin.sites.get(key) or Site("parameter" if f.a.ndim == 3 else "linear")

    def _whole_modules(self) -> dict[str, None]:
        """PEFT trains no single weight, only a module and all that is in it. In order."""
        above = {path for key in self.replacements for path in prefixes(key)}
        whole = dict.fromkeys(root for root in self.origin.full if root in above)
        for key, entry in self.replacements.items():
            path, _, name = key.rpartition(".")
            if name != "bias" and entry.trained and not is_under_any(key, whole.keys()):
                whole[path] = None
        return whole

    def _obstacles(self) -> list[str]:
        found, factors = [], self.factors.values()
        kinds = {site.kind for site in self.sites.values()}
        dora = [f.magnitude is not None for f in factors]
        bias = any(f.bias is not None for f in factors)
        if "" in self.entries or "" in self.whole or any("." not in key for key in self.parameters):
            found.append("the model itself is a target")
        if not self.factors:
            found.append("it has no low-rank factors")
        if any(dora) and (not all(dora) or bias or kinds & _ATTENTION):
            found.append("DoRA is on some layers only, or on nn.MultiheadAttention")
        if bias and kinds - _ORDINARY:
            found.append("lora_bias is mixed with embeddings, attention or bare parameters")
        for key, site in self.sites.items():
            if site.kind in _ATTENTION and not self._paired(key):
                found.append(f"{key!r} lacks a partner projection of the same rank and alpha")
            if site.kind == "parameter" and key.rpartition(".")[0] in self.factors:
                found.append(f"{key!r} is on a layer that is a target too")
            if site.kind == "parameter" and not self._is_ordered(key):
                found.append(f"PEFT needs the place of {key!r} in its module: pass model=")
            if is_under_any(key, self.whole.keys()):
                found.append(f"{key!r} has factors inside a module that is trained whole")
        custom = [key for key in self.origin.custom if key in self.factors]
        return found + [f"{key!r} is a kind of layer that PEFT does not know" for key in custom]

    def _is_ordered(self, key: str) -> bool:
        return key in self.origin.sites or len(self.siblings[key.rpartition(".")[0]]) == 1

    def _paired(self, key: str) -> bool:
        """PEFT adapts both of attention's projections, alike, or neither."""
        path = key if self.sites[key].kind == "attention" else key.rpartition(".")[0]
        first, second = self.factors.get(path), self.factors.get(join(path, "out_proj"))
        if first is None or second is None:
            return False
        return len(first.a) == len(second.a) and bool(first.scale == second.scale)

    def _put(self, path: str, name: str, tensor: Tensor) -> None:
        own = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        self.tensors[join(PREFIX, path, name)] = own

    def _stored_path(self, key: str) -> str:
        site, (above, _, last) = self.sites[key], key.rpartition(".")
        if site.kind == "attention_out" and self._paired(key):
            return join(above, "base_layer", last)
        if site.kind != "parameter" or self.obstacles:
            return key
        later = [k for k in self.siblings[above] if self.sites[k].order > site.order]
        return join(above, *["base_layer"] * len(later))

    def _write_factors(self) -> None:
        any_bias = not self.obstacles and any(f.bias is not None for f in self.factors.values())
        for key, f in self.factors.items():
            site, path, a, b = self.sites[key], self._stored_path(key), f.a, f.b
            ones = (1,) * len(site.kernel)
            if a.ndim == 3:
                self.options[key]["experts"] = len(a)
                a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
            elif site.kernel:
                a, b = a.reshape(len(a), -1, *site.kernel), b.reshape(*b.shape, *ones)
            name = "lora_embedding_{}" if site.kind == "embedding" else "lora_{}.weight"
            self._put(path, name.format("A"), a)
            self._put(path, name.format("B"), b)
            if f.magnitude is not None:
                magnitude = f.magnitude.reshape(1, -1, *ones) if ones else f.magnitude
                self._put(path, "lora_magnitude_vector", magnitude)
            if any_bias or f.bias is not None:
                self._put(path, "lora_B.bias", b.new_zeros(len(b)) if f.bias is None else f.bias)
            if f.compute_dtype is not None:
                self.options[key]["compute_dtype"] = str(f.compute_dtype).removeprefix("torch.")
        layers = [key for key, site in self.sites.items() if site.kind != "parameter"]
        dora = [f.magnitude is not None for f in self.factors.values()]
        self.config |= self._ranks_and_alphas() | {
            "target_modules": [key for key in layers if self._stored_path(key) == key],
            "target_parameters": [k for k in self.parameters if self._stored_path(k) != k] or None,
            "exclude_modules": [p for p in self.origin.lookalikes if p not in self.factors] or None,
            "lora_dropout": self._dropout(),
            "use_dora": any(dora) and all(dora),
            "lora_bias": any_bias,
            "fan_in_fan_out": any(site.kind == "transposed" for site in self.sites.values()),
        }

    def _ranks_and_alphas(self) -> Json:
        # A bank fills in a missing layer with zeros, its scale included. Any alpha is true of it.
        real = {k: f for k, f in self.factors.items() if not _is_padding(f)}
        ranks = {key: f.a.shape[-2] for key, f in self.factors.items()}
        alphas = {k: alpha_for(f.scale.item(), f.scale.dtype, ranks[k]) for k, f in real.items()}
        rank, alpha = commonest([(ranks[key], alphas[key]) for key in real], (8, 8))
        return {
            "r": rank,
            "rank_pattern": {only(key): own for key, own in ranks.items() if own != rank},
            "lora_alpha": alpha,
            "alpha_pattern": {only(key): own for key, own in alphas.items() if own != alpha},
        }

    def _dropout(self) -> float:
        """PEFT has one rate, none on some kinds, and none at all beside bare parameters."""
        dropped = {key for key, site in self.sites.items() if site.kind in _ORDINARY}
        rates = [float(self.factors[key].dropout) for key in sorted(dropped)]
        rate = 0.0 if self.parameters else commonest(rates, 0.0)
        for key, f in self.factors.items():
            if key not in dropped or float(f.dropout) != rate:
                self.options[key]["dropout"] = float(f.dropout)
        return rate

    def _write_replacements(self) -> None:
        roots = list(self.whole)
        bias = "none"
        for key, entry in self.replacements.items():
            path, _, name = key.rpartition(".")
            self.options[key]["trained"] = entry.trained
            if not is_under_any(key, self.whole.keys()):
                if name == "bias" and entry.trained and bias != "all":
                    bias = "lora_only" if path in self.factors else "all"
                if path in self.factors:
                    path = join(self._stored_path(path), "base_layer")
                elif isinstance(self.entries.get(path), Tokens):
                    path = join(path, "token_adapter.base_layer")
            value = entry.value.long() if name == "num_batches_tracked" else entry.value
            self._put(path, name, value)
        # With one of these tasks PEFT looks for the head in the file.
        heads = [root.rpartition(".")[2] for root in roots]
        complete = all(name in heads for name in self.origin.heads)
        task = self.origin.task if complete or self.origin.task not in TASK_HEADS else None
        self.config |= {"bias": bias, "modules_to_save": roots or None, "task_type": task}
        if task is None and self.origin.base_class:  # AutoPeftModel has nothing else to go by
            library, name = self.origin.base_class
            self.config["auto_mapping"] = {"base_model_class": name, "parent_library": library}

    def _write_tokens(self) -> None:
        tokens = {
            k: e for k, e in self.entries.items() if isinstance(e, Tokens) and k not in self.tied
        }
        for key, entry in tokens.items():
            self._put(key, "token_adapter.trainable_tokens_delta", entry.rows)
        ids = {key: entry.ids.long().tolist() for key, entry in tokens.items()}
        # PEFT ties token rows and biases by itself; factors and whole embeddings only if told to.
        told = any(
            k in self.factors or (k.endswith(".weight") and self.options[k].get("trained"))
            for k in self.tied
        )
        self.config |= {"trainable_token_indices": ids or None, "ensure_weight_tying": told}


def _without_padding_rows(adapter: Mapping[str, Entry]) -> dict[str, Entry]:
    """lx.align pads token rows with the id -1, which no file can hold."""
    entries = dict(adapter)
    for key, entry in adapter.items():
        if isinstance(entry, Tokens):
            real = entry.ids >= 0
            entries[key] = Tokens(entry.ids[real], entry.rows[real])
    empty = {k for k, e in untied(entries).items() if isinstance(e, Tokens) and not len(e.ids)}
    return {key: entry for key, entry in entries.items() if key not in empty}


def _is_padding(f: Factors) -> bool:
    return not (f.scale or f.b.any() or (f.bias is not None and f.bias.any()))


def commonest(values: Iterable[T], default: T) -> T:
    return next((value for value, _ in Counter(values).most_common(1)), default)


@functools.lru_cache(maxsize=256)
def alpha_for(scale: float, dtype: torch.dtype, rank: int) -> float:
    """The shortest number that gives back this very scale."""
    for digits in range(1, 18):
        alpha = float(f"{scale * rank:.{digits}g}")
        if torch.tensor(alpha / rank, dtype=dtype).item() == scale:
            break
    return int(alpha) if alpha.is_integer() else alpha
