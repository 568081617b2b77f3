"""A file's `lora_A` and `lora_B` as `Factors` for the layers and parameters of a model."""

import itertools
import warnings

import torch
from torch import Tensor, nn

from .._errors import LoraWarning
from .._layers.dense import stored_transposed
from .._layers.quantized import is_quantized
from .._layers.rules import rule_of
from .._model.tree import join, owner, suffixes
from .._model.values import placement, values_of
from .._value.entries import Factors, map_tensors
from .config import Config
from .formats import Expert
from .keys import Contents
from .names import Names

_ROUTERS = ("gate", "router")  # once linear layers, and now modules with a bare weight


class FactorReader:
    """`scales` gives a layer's scale outright, in place of the config."""

    def __init__(
        self, names: Names, config: Config, contents: Contents, scales: dict[str, float]
    ) -> None:
        self.contents, self.parameters = contents, set(config.target_parameters)
        self.names, self.modules, self.config, self.scales = names, names.modules, config, scales
        self.changed_base = config.init in ("pissa", "olora")  # it was trained on such a base
        self.entries: dict[str, Factors] = {}
        self.problems: list[str] = []

    def read(self) -> None:
        """Take each layer out of the contents, so that it is freed once it has been converted."""
        layers = self.contents.layers
        keys = {stored: self._key(stored) for stored in layers}
        # Patterns are written against the stored names; for a parameter, against its full name.
        matched = {s: self._pattern_name(s, key) for s, key in keys.items()}
        settings = self.config.ranks_and_scales(list(matched.values()))
        experts: dict[str, dict[Expert, Factors]] = {}
        for stored, key in keys.items():
            roles, (rank, scale) = layers.pop(stored), settings[matched[stored]]
            f = self._factors(stored, key, roles, rank, scale)
            if f is None:
                continue
            if expert := self.names.expert(key):
                experts.setdefault(expert.key, {})[expert] = f
            elif pieces := self.names.pieces(key):
                self._cut(key, f, pieces)
            elif not self.names.exists(key):
                self.problems.append(self.names.missing.note(key))
            elif key in self.entries:
                self.problems.append(f"{key!r} is stored twice, under different names")
            else:
                self._place(key, f, roles["a"])
        for key, parts in experts.items():
            self._fuse(key, parts)

    def _key(self, stored: str) -> str:
        """The adapter's key. A parameter's name is not stored: PEFT nests one wrapper for each."""
        bare = self.contents.path(stored)
        path = self.names(bare)
        module = self.modules.get(path)
        if module is None:
            return path
        own = [name for name, parameter in module._parameters.items() if parameter is not None]
        chosen = [
            name
            for name in own
            if self.parameters.intersection(suffixes(join(path, name)) + suffixes(join(bare, name)))
        ]
        depth = stored.split(".")[len(bare.split(".")) :].count("base_layer")
        if depth < len(chosen):
            return join(path, chosen[-1 - depth])
        is_router = rule_of(module) is None and path.rpartition(".")[2] in _ROUTERS
        return join(path, "weight") if is_router and "weight" in own else path

    def _pattern_name(self, stored: str, key: str) -> str:
        bare, (path, name) = self.contents.path(stored), owner(self.modules, key)
        if name and path in self.modules and self.config.target_parameters:
            return join(bare, name)
        parent = self.modules.get(key.rpartition(".")[0])
        shares = isinstance(parent, nn.MultiheadAttention) and ".base_layer." in stored
        return bare.rpartition(".")[0] if shares else bare

    def _factors(
        self, stored: str, key: str, roles: dict[str, Tensor], rank: int, scale: float
    ) -> Factors | None:
        a, b = roles["a"].flatten(1), roles["b"].flatten(1)
        path, name = owner(self.modules, key)
        parameter = getattr(self.modules.get(path), name, None) if name else None
        stack = parameter if isinstance(parameter, Tensor) and parameter.ndim == 3 else None
        count = 1 if stack is None else stack.shape[0]
        if "r" not in self.config.raw and not self.config.raw.get("peft_type"):
            rank = a.shape[0] // count
            scale = self.config.scale(self.config.lora_alpha, a.shape[0] / count)
        if len(a) != rank * count or len(a) % b.shape[1] or (count > 1 and b.shape[1] != len(a)):
            self.problems.append(
                f"{key!r}: the config says rank {rank}, but A is {tuple(roles['a'].shape)} "
                f"and B is {tuple(roles['b'].shape)}"
            )
            return None
        magnitude, bias = [
            roles[r].flatten() if r in roles else None for r in ("magnitude", "bias")
        ]
        if any(t is not None and t.shape != b.shape[:1] for t in (magnitude, bias)):
            self.problems.append(f"{key!r}: its magnitude or bias must have {b.shape[0]} values")
            return None
        if stack is not None:
            a, b = self._experts(self.modules[path], stack, a, b)
        value = torch.tensor(self.scales.get(stored, scale), dtype=torch.float64)
        return Factors(a, b, value, magnitude, bias, self.config.lora_dropout)

    def _experts(
        self, module: nn.Module, parameter: Tensor, a: Tensor, b: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A holds each expert's rows together; B interleaves their columns."""
        count, first, second = parameter.shape
        a, b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
        now = stored_transposed(module, parameter)
        if first != second:
            then = a.shape[-1] == first
        else:  # PEFT changed its mind twice, and square shapes don't tell
            version = self.config.version
            then = True if version < (0, 19) else not now if version == (0, 19, 0) else now
        return (a, b) if then == now else (b.mT, a.mT)

    def _place(self, key: str, f: Factors, stored_a: Tensor) -> None:
        path, name = owner(self.modules, key)
        module, parent = self.modules[path], self.modules[path.rpartition(".")[0]]
        kernel = tuple(getattr(module, "kernel_size", ()))
        if stored_a.ndim > 2 and stored_a.shape[2:] != (kernel or (1,) * (stored_a.ndim - 2)):
            self.problems.append(
                f"{key!r}: expected kernel {kernel}, got {tuple(stored_a.shape[2:])}"
            )
        inside = path != "" and isinstance(parent, nn.MultiheadAttention)
        doubled = self.config.raw.get("peft_type") and self.config.doubles_attention_output
        if inside and not name and doubled:
            f = f._replace(b=2 * f.b)
        if name:
            f = self._without_dropout(f)
        elif inside or isinstance(module, (nn.Embedding, nn.MultiheadAttention)):
            f = f._replace(dropout=0.0)  # PEFT has none there
        device, dtype = placement(module)
        f = map_tensors(lambda t: t.to(device, dtype), f)
        if self.changed_base and not name:
            f = self._on_original_base(key, module, f)
        self.entries[key] = f

    def _without_dropout(self, f: Factors) -> Factors:
        if f.dropout:
            message = "experts and routers are bare parameters here, so they get no lora_dropout"
            warnings.warn(message, LoraWarning, stacklevel=2)
        return f._replace(dropout=0.0)

    def _on_original_base(self, key: str, module: nn.Module, f: Factors) -> Factors:
        """These were trained on W - s * B0 @ A0, so on W the update is s * (B @ A - B0 @ A0)."""
        rule, rank = rule_of(module), f.a.shape[0]
        is_linear = rule is not None and rule.name in ("linear", "transposed")
        weight = values_of(module, "weight") if is_linear else None
        if rule is None or weight is None or is_quantized(getattr(module, rule.weight_name)):
            self.problems.append(
                f"{key!r}: {self.config.init} needs a linear layer's unquantized weight"
            )
            return f
        matrix = rule.to_matrix(module, weight).float()
        if matrix.shape != (f.b.shape[0], f.a.shape[1]) or not f.scale:
            return f  # the fit is checked later
        if self.config.init == "olora":
            q, r = torch.linalg.qr(matrix)
            a0, b0 = r[:rank], q[:, :rank]
        else:
            u, values, vh = torch.linalg.svd(matrix, full_matrices=False)
            root = (values[:rank] / f.scale.abs()).sqrt()
            a0, b0 = root[:, None] * vh[:rank], u[:, :rank] * root * f.scale.sign()
        return f._replace(a=torch.cat([f.a, a0]), b=torch.cat([f.b, -b0], dim=1))

    def _cut(self, key: str, f: Factors, pieces: list[str]) -> None:
        """The file has one layer for several. Each takes all of `a`, and its rows of the rest."""
        sizes = [getattr(self.modules[piece], "out_features", 0) for piece in pieces]
        if sum(sizes) != len(f.b) or self.changed_base:
            self.problems.append(
                f"{key!r} is now {pieces}: expected plain LoRA of {sum(sizes)} rows"
            )
            return
        for piece, end, size in zip(pieces, itertools.accumulate(sizes), sizes, strict=True):
            rows = slice(end - size, end)
            magnitude, bias = [None if t is None else t[rows] for t in (f.magnitude, f.bias)]
            part = f._replace(b=f.b[rows], magnitude=magnitude, bias=bias)
            if piece in self.entries:
                self.problems.append(f"{piece!r} is stored twice, under different names")
            self._place(piece, map_tensors(torch.clone, part), f.a)

    def _fuse(self, key: str, parts: dict[Expert, Factors]) -> None:
        """The file has a Linear for each expert. Gate and up go on a block diagonal."""
        path, name = owner(self.modules, key)
        module, halves = self.modules[path], next(iter(parts)).parts
        count, out, width = getattr(module, name).shape
        first, size = next(iter(parts.values())), out // halves
        rank = max(len(f.a) for f in parts.values())
        a, b = torch.zeros(count, halves * rank, width), torch.zeros(count, out, halves * rank)
        scale = first.scale if first.scale else torch.ones_like(first.scale)
        for (_, expert, half, _), f in parts.items():
            plain = f.magnitude is None and f.bias is None and not self.changed_base
            fits = (len(f.b), f.a.shape[1], f.b.shape[1]) == (size, width, len(f.a))
            if expert >= count or not fits or not plain:
                self.problems.append(
                    f"{key!r}: expert {expert} is not plain LoRA for ({size}, {width})"
                )
                continue
            ranks = slice(half * rank, half * rank + len(f.a))
            a[expert, ranks] = f.a
            b[expert, half * size : (half + 1) * size, ranks] = f.b.float() * (f.scale / scale)
        self._place(key, Factors(a, b, scale, dropout=first.dropout), a[0])
