"""A file's whole tensors as entries: biases, whole modules, saved embeddings and token rows."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .._layers.quantized import is_quantized
from .._layers.rules import rule_of
from .._model.init import token_problem
from .._model.libraries import LIBRARIES
from .._model.tree import (
    is_under,
    is_under_any,
    join,
    names_for,
    own_state,
    owner,
    prefixes,
    suffixes,
)
from .._model.values import placement, replacement, tied_to, values_of
from .._value.entries import Entry, Replacement, Tied, Tokens
from .config import TASK_HEADS, Config
from .keys import Contents
from .names import Names


class ReplacedReader:
    """`declared` holds the `trained` flag of each tensor, in a file that lora_fx wrote."""

    def __init__(self, names: Names, config: Config, declared: Mapping[str, bool] | None) -> None:
        self.names, self.modules = names, names.modules
        self.config, self.declared = config, declared
        self.entries: dict[str, Entry] = {}
        self.problems: list[str] = []
        self.full: dict[str, None] = {}  # the modules that are trained whole, in order

    def read(self, contents: Contents) -> None:
        """Take each tensor out of the contents, so that it is freed once it has been converted."""
        plain, tokens = contents.plain, contents.tokens
        keys = {stored: self.names(stored) for stored in plain}
        wanted = {*self.config.modules_to_save, *TASK_HEADS.get(self.config.task_type or "", ())}
        for stored, key in keys.items():
            self._note_whole_module(stored, key, wanted)
        for stored, key in keys.items():
            if not self._is_left_out(key):
                self._tensor(key, plain.pop(stored))
        if self.declared is None:
            self._tie()
            self._require_whole_modules(wanted, set(keys.values()))
        for stored in list(contents.differences):
            self._difference(self.names(stored), contents.differences.pop(stored))
        for stored, rows in tokens.items():
            self._tokens(stored, rows)
        if self.config.trainable_token_indices and not tokens:
            self.problems.append("trainable_token_indices is set, but the file has no token rows")

    def _note_whole_module(self, stored: str, key: str, wanted: set[str]) -> None:
        """Before 0.21 PEFT matched raw endings, so "classifier" also took "pre_classifier"."""
        if not self.names.exists(key):
            return
        for root in prefixes(stored)[1:-1]:
            if any(root[start:] in wanted for start in range(len(root) + 1)):
                renamed = self.names(root)
                found = renamed if is_under(key, renamed) else key.rpartition(".")[0]
                self.full[found] = None
                return

    def _is_left_out(self, key: str) -> bool:
        """An absent layer's tensor may be, but not something unknown on a present layer."""
        if "absent_layers" not in self.config.ignore or key.rpartition(".")[0] in self.modules:
            return False
        return not any(rule_of(self.modules[p]) for p in prefixes(key) if p in self.modules)

    def _root(self, key: str) -> str | None:
        return next((root for root in prefixes(key) if root in self.full), None)

    def _tensor(self, key: str, value: Tensor) -> None:
        path, name = owner(self.modules, key)
        if not name or not self.names.exists(key):
            known = (join(p, n) for p, m in self.modules.items() for n in own_state(m))
            self.problems.append(f"unused tensor {self.names.missing.note(key, known, 'tensor')}")
            return
        module = self.modules[path]
        original = getattr(module, name)
        is_table = name == "weight" and self._is_embedding(module)
        if value.shape != original.shape:
            way_out = "resize_token_embeddings" if is_table else "num_labels, if it is a head"
            shapes = f"expected shape {tuple(original.shape)}, got {tuple(value.shape)}"
            self.problems.append(f"{key!r}: {shapes}; build the model to match ({way_out})")
        elif self.declared is not None and key in self.declared:
            self._replace(key, value, trained=self.declared[key])
        elif self._root(key) is not None or (name == "bias" and self.config.bias != "none"):
            self._replace(key, value, trained=name not in module._buffers)
        elif is_table or (name == "bias" and self._is_embedding(module)):
            current = values_of(module, name)  # PEFT saves embeddings even if they never changed
            if current is None or not torch.equal(value.to(current), current):
                self._replace(key, value, trained=False)
        else:
            self.problems.append(
                f"{key!r} is unused: neither modules_to_save nor bias calls for it"
            )

    def _difference(self, key: str, difference: Tensor) -> None:
        path, name = owner(self.modules, key)
        if not name or not self.names.exists(key):
            if not self._is_left_out(key):
                self.problems.append(self.names.missing.note(key, what="tensor for a difference"))
        elif (base := values_of(self.modules[path], name)) is None or is_quantized(base):
            self.problems.append(f"{key!r}: a whole difference needs the base's unquantized values")
        elif key in self.entries:
            self.problems.append(f"{key!r} is stored twice, whole and as a difference")
        elif base.shape != difference.shape:
            shapes = f"{tuple(base.shape)}, got {tuple(difference.shape)}"
            self.problems.append(f"{key!r}: expected a difference of shape {shapes}")
        else:
            wide = torch.promote_types(base.dtype, torch.float32)
            self._replace(key, base + difference.to(base.device, wide), trained=False)

    def _replace(self, key: str, value: Tensor, trained: bool) -> None:
        """It makes no copy: one saved embedding can be most of the file."""
        path, name = owner(self.modules, key)
        self.entries[key] = replacement(self.modules[path], name, value, trained, copy=False)

    def _is_embedding(self, module: nn.Module) -> bool:
        return isinstance(module, nn.Embedding) or any(
            module is library.output_head(self.modules[""]) for library in LIBRARIES
        )

    def _tie(self) -> None:
        """PEFT writes biases and embeddings into the base, so their ties hold. So do those inside
        one whole module, which it copies in one piece."""
        owners = Counter(id(p) for m in self.modules.values() for p in m._parameters.values())
        for key in sorted(
            self.entries, key=lambda k: not isinstance(self._module(k), nn.Embedding)
        ):
            entry, root = self.entries[key], self._root(key)
            parameter = self._module(key)._parameters.get(key.rpartition(".")[2])
            if not isinstance(entry, Replacement) or parameter is None or owners[id(parameter)] < 2:
                continue
            for partner in tied_to(self.modules, *owner(self.modules, key)):
                other = self.entries.get(partner)
                same = isinstance(other, Replacement) and torch.equal(other.value, entry.value)
                if self.config.ensure_weight_tying and root is not None:
                    follows = same or other is None
                else:
                    left_in_base = other is None and root is None
                    follows = self._root(partner) == root and (same or left_in_base)
                if follows:
                    self.entries[partner] = Tied(key)

    def _module(self, key: str) -> nn.Module:
        return self.modules[owner(self.modules, key)[0]]

    def _require_whole_modules(self, wanted: set[str], stored: set[str]) -> None:
        if "modules_to_save" in self.config.ignore:
            return
        explicit = (wanted - {"pre_classifier"}) | set(self.config.modules_to_save)
        roots = set(names_for(self.modules, explicit))
        for path, module in self.modules.items():
            for name in own_state(module) if is_under_any(path, roots) else ():
                if (key := join(path, name)) not in stored and key not in self.entries:
                    self.problems.append(
                        f"{key!r} is trained whole, but the file lacks it; "
                        "to keep the base's, pass ignore=['modules_to_save']"
                    )

    def _tokens(self, stored: str, rows: Tensor) -> None:
        path, ids = self.names(stored), self.config.trainable_token_indices or []
        if path not in self.modules:
            self.problems.append(self.names.missing.note(path))
            return
        if isinstance(ids, dict):
            ids = next((ids[name] for name in suffixes(stored) if name in ids), [])
        module = self.modules[path]
        problem = token_problem(module, ids)
        if problem is None and (rows.ndim != 2 or len(rows) != len(ids)):
            problem = f"expected {len(ids)} rows, got shape {tuple(rows.shape)}"
        if problem:
            self.problems.append(f"{path!r}: trainable_token_indices: {problem}")
        else:
            self.entries[path] = Tokens(torch.tensor(ids), rows.to(*placement(module)))
