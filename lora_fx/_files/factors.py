"""A file's `lora_A` and `lora_B` as `Factors` for the layers and parameters of a model."""

import itertools
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._errors import LoraWarning
from .._layers.dense import stored_transposed
from .._layers.quantized import is_quantized
from .._layers.rules import rule_of
from .._libraries import first
from .._model.experts import parameters_of
from .._model.tree import join, owner, suffixes
from .._model.values import placement, values_of
from .._value.entries import Factors, map_tensors
from .config import Config
from .fitting import Misfit, by_expert, is_transposed, joined, sizes, transposed
from .formats import FORMATS, Part, Stack
from .keys import Contents
from .names import Names

_ROUTERS = ("gate", "router")  # once linear layers, and now modules with a bare weight
_TWICE = "it is stored twice, under different names"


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
        self._parts: dict[str, dict[Part, Factors]] = {}  # of each stack, or layer that is joined
        self._flat: set[str] = set()  # the stacks that are stored as PEFT packs them
        self._nested = Counter(map(contents.path, contents.layers))

    def read(self) -> None:
        """Take each layer out of the contents, so that it is freed once it has been converted."""
        layers, keys = self.contents.layers, {}
        for stored, roles in layers.items():
            with self._noting(stored):
                keys[stored] = self._key(stored, roles["a"], roles["b"])
        # Patterns are written against the stored names; for a parameter, against its full name.
        matched = {s: self._pattern_name(s, key) for s, key in keys.items()}
        settings = self.config.ranks_and_scales(list(matched.values()))
        for stored, key in keys.items():
            with self._noting(key):
                self._take(stored, key, layers.pop(stored), *settings[matched[stored]])
        shapes = {key: self._stored_shape(key)[0] for key in self._parts}
        shown = {
            is_transposed(f, p, shapes[k]) for k, own in self._parts.items() for p, f in own.items()
        }
        agreed = None if (True in shown) == (False in shown) else True in shown
        for key in list(self._parts):
            with self._noting(key):
                self._join(key, self._parts.pop(key), agreed)
        if not (self.config.has_rank or self.config.alpha_pattern or self.config.version > (0,)):
            self._double_alphas()

    def _double_alphas(self) -> None:
        """PEFT makes one target of gate and up, with twice the rank and alpha of all the others.

        Only its config says so, and a state dict shows no more than the rank.
        """
        fused = [key for key in self._flat & self.entries.keys() if key.endswith(".gate_up_proj")]
        others = {f.a.shape[-2] for key, f in self.entries.items() if key not in fused}
        for key in fused:
            rank = (f := self.entries[key]).a.shape[-2]
            if others == {rank / 2}:
                self.entries[key] = f._replace(scale=2 * f.scale)
            elif others != {rank} and not rank % 2:
                self.config.doubts.append(
                    f"{key!r} should have twice the alpha if PEFT joined it from gate and up, and "
                    "nothing here shows that: load the folder or the PeftModel"
                )

    @contextmanager
    def _noting(self, key: str) -> Iterator[None]:
        try:
            yield
        except Misfit as misfit:
            self.problems.append(f"{key!r}: {misfit}")

    def _key(self, stored: str, a: Tensor, b: Tensor) -> str:
        """The adapter's key. A parameter's name is not stored: PEFT nests one wrapper for each."""
        bare = self.contents.path(stored)
        path = self.names(bare)
        module = self.modules.get(path)
        if module is None:
            return path
        own = {name: p.shape for name, p in parameters_of(module).items() if not is_lazy(p)}
        has_rule = rule_of(module) is not None
        named = [
            name
            for name in own
            if self.parameters.intersection(suffixes(join(path, name)) + suffixes(join(bare, name)))
        ]
        chosen = named or [name for name, shape in own.items() if len(shape) == 3 and not has_rule]
        fitting = [name for name in chosen if {*own[name][-2:]} == {a.shape[-1], b.shape[-2]}]
        depth = stored.split(".")[len(bare.split(".")) :].count("base_layer")
        if len(fitting) == 1:
            return join(path, fitting[0])
        if depth < len(chosen) and (named or self._nested[bare] == len(chosen)):
            return join(path, chosen[-1 - depth])
        if fitting:
            raise Misfit(f"it fits each of {fitting}: pass config={{'target_parameters': [...]}}")
        is_router = not has_rule and path.rpartition(".")[2] in _ROUTERS
        return join(path, "weight") if is_router and "weight" in own else path

    def _pattern_name(self, stored: str, key: str) -> str:
        bare, (path, name) = self.contents.path(stored), owner(self.modules, key)
        if name and self.config.target_parameters and self.names(bare) == path:
            return join(bare, name)
        parent = self.modules.get(key.rpartition(".")[0])
        shares = isinstance(parent, nn.MultiheadAttention) and ".base_layer." in stored
        return bare.rpartition(".")[0] if shares else bare

    def _shape(self, key: str) -> tuple[int, ...]:
        """The (out, in) of a layer, or (experts, out, in) of a stack, as `Factors` have them."""
        path, name = owner(self.modules, key)
        if (module := self.modules.get(path)) is None:
            return ()
        if not name:
            return rule.shape(module) if (rule := rule_of(module)) else ()
        if (parameter := parameters_of(module).get(name)) is None:
            return ()
        shape = tuple(parameter.shape)
        return (shape[0], shape[2], shape[1]) if stored_transposed(module, parameter) else shape

    def _take(
        self, stored: str, key: str, roles: dict[str, Tensor], rank: int, scale: float
    ) -> None:
        part = self.names.part(key) or Part(key)
        a, b, shape = roles["a"], roles["b"], self._shape(part.key)
        is_stack = len(shape) == 3 and part.expert is None
        if not self.names.exists(part.key) and not self.names.pieces(key):
            if "absent_layers" not in self.config.ignore:
                self.problems.append(self.names.missing.note(key))
            return
        if is_stack and a.ndim == b.ndim == 2 and part.among == 1:
            self._flat.add(part.key)
        if is_stack:
            a, b = by_expert(a, b, shape[0], self.config.is_grouped(part.key.rpartition(".")[2]))
        else:
            a, b = a.flatten(1), b.flatten(1)
        if not self.config.has_rank:
            alpha, rank = scale / self.config.scale(1, rank), a.shape[-2]
            scale = self.config.scale(alpha, rank)
        if a.shape[-2] != rank or rank % b.shape[-1]:
            shapes = f"A is {tuple(roles['a'].shape)} and B is {tuple(roles['b'].shape)}"
            raise Misfit(f"the config says rank {rank}, but {shapes}")
        magnitude, bias = [
            roles[r].flatten() if r in roles else None for r in ("magnitude", "bias")
        ]
        if any(t is not None and len(t) != b.shape[-2] for t in (magnitude, bias)):
            raise Misfit(f"its magnitude or bias must have {b.shape[-2]} values")
        value = torch.tensor(self.scales.get(stored, scale), dtype=torch.float64)
        f = Factors(a, b, value, magnitude, bias, self.config.lora_dropout)
        if pieces := self.names.pieces(key):
            self._cut(f, pieces)
        elif not is_stack and part == Part(part.key):
            self._place(part.key, f, roles["a"])
        elif len(shape) != (2 if part.expert is None and not is_stack else 3) or self.changed_base:
            raise Misfit(
                f"it cannot be a part of {part.key!r}: merge it with the tool that made it"
            )
        elif self._parts.setdefault(part.key, {}).setdefault(part, f) is not f:
            raise Misfit(_TWICE)

    def _stack(self, key: str) -> Stack:
        module = self.modules[owner(self.modules, key)[0]]
        return first(each.stack(module) for each in FORMATS) or Stack()

    def _stored_shape(self, key: str) -> tuple[tuple[int, ...], bool]:
        """`_shape` as a file has it, and whether that is transposed.

        PEFT goes by the parameter's axes, and every other tool by what the experts compute.
        """
        *lead, out, width = self._shape(key)
        flipped = key not in self._flat and self._stack(key).flipped
        return (*lead, width, out) if flipped else (*lead, out, width), flipped

    def _join(self, key: str, parts: dict[Part, Factors], shown: bool | None) -> None:
        """`shown` is whether the file's other pairs are transposed, if their shapes agree on it."""
        shape, flipped = self._stored_shape(key)
        for part, f in parts.items():
            turned = is_transposed(f, part, shape)
            if part.among == 1 and sizes(f) == shape[-2:] and turned is None:
                turned = self._is_said_transposed(key) if shown is None else shown
            parts[part] = transposed(f) if turned else f
        is_whole = list(parts) == [Part(key)]
        f = parts[Part(key)] if is_whole else joined(parts, shape, self._stack(key).interleaved)
        self._place(key, transposed(f) if flipped else f, None)

    def _is_said_transposed(self, key: str) -> bool:
        """PEFT changed its mind twice, and other tools followed it at their own times."""
        said, version = self.config.transposed_experts, self.config.version
        if said is not None or key not in self._flat:
            return bool(said)
        if version < (0, 1):
            raise Misfit(
                "its experts are square and the file has no peft_version, so the layout is "
                "ambiguous: pass config={'transposed_experts': False} for that of PEFT 0.19.1 "
                "and later, or True for the transpose"
            )
        path, name = owner(self.modules, key)
        now = stored_transposed(self.modules[path], parameters_of(self.modules[path])[name])
        return not now if version < (0, 19) else version == (0, 19, 0)

    def _place(self, key: str, f: Factors, stored_a: Tensor | None) -> None:
        if key in self.entries:
            raise Misfit(_TWICE)
        path, name = owner(self.modules, key)
        module, parent = self.modules[path], self.modules[path.rpartition(".")[0]]
        kernel = tuple(getattr(module, "kernel_size", ()))
        got = () if stored_a is None else tuple(stored_a.shape[2:])
        if got and got != (kernel or (1,) * len(got)):
            raise Misfit(f"expected kernel {kernel}, got {got}")
        inside = path != "" and isinstance(parent, nn.MultiheadAttention)
        doubled = self.config.raw.get("peft_type") and self.config.doubles_attention_output
        if inside and not name and doubled:
            f = f._replace(b=2 * f.b)
        if name and f.dropout:
            message = "experts and routers are bare parameters here, so they get no lora_dropout"
            warnings.warn(message, LoraWarning, stacklevel=2)
        if name or inside or isinstance(module, (nn.Embedding, nn.MultiheadAttention)):
            f = f._replace(dropout=0.0)  # PEFT has none there
        device, dtype = placement(module)
        f = map_tensors(lambda t: t.to(device, dtype), f)
        if self.changed_base and not name:
            f = self._on_original_base(module, f)
        self.entries[key] = f

    def _on_original_base(self, module: nn.Module, f: Factors) -> Factors:
        """These were trained on W - s * B0 @ A0, so on W the update is s * (B @ A - B0 @ A0)."""
        rule, rank = rule_of(module), f.a.shape[0]
        is_linear = rule is not None and rule.name in ("linear", "transposed")
        weight = values_of(module, "weight") if is_linear else None
        if rule is None or weight is None or is_quantized(getattr(module, rule.weight_name)):
            raise Misfit(f"{self.config.init} needs a linear layer's unquantized weight")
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

    def _cut(self, f: Factors, pieces: list[str]) -> None:
        """The file has one layer for several. Each takes all of `a`, and its rows of the rest."""
        heights = [getattr(self.modules[piece], "out_features", 0) for piece in pieces]
        if sum(heights) != len(f.b) or self.changed_base:
            raise Misfit(f"it is now {pieces}: expected plain LoRA of {sum(heights)} rows")
        for piece, end, height in zip(pieces, itertools.accumulate(heights), heights, strict=True):
            rows = slice(end - height, end)
            magnitude, bias = [None if t is None else t[rows] for t in (f.magnitude, f.bias)]
            part = f._replace(b=f.b[rows], magnitude=magnitude, bias=bias)
            self._place(piece, map_tensors(torch.clone, part), None)
