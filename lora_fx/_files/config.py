"""PEFT's `adapter_config.json`: which fields matter, which are inert, and which are refused."""

import math
import os
import re
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence

from .._errors import MAX_LISTED, few, suggest
from .._value.validate import is_number
from .patterns import first_matches

PEFT_VERSION = "0.22.0"  # the format that `save` writes
# PEFT saves these for a task whether or not modules_to_save says so.
TASK_HEADS = {
    "SEQ_CLS": ("classifier", "score", "pre_classifier"),
    "TOKEN_CLS": ("classifier", "score"),
    "QUESTION_ANS": ("qa_outputs",),
}
OWN_TYPE = "LORA_FX"  # the peft_type of adapters that PEFT cannot run, so that it refuses them


def _is_rank(value: object) -> bool:
    return isinstance(value, int | float) and is_number(value) and value == int(value) > 0


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _map_of(check: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))


def _is_rate(value: object) -> bool:
    return isinstance(value, int | float) and is_number(value) and 0 <= value < 1


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(i, int) for i in value)


def _layouts(notes: object) -> dict[str, object]:
    """Unsloth's record of how B packs the experts: by a stack's name, and under "" for the rest."""
    if not isinstance(notes, dict) or notes.get("lora_A_layout", _GROUPED) != _GROUPED:
        return {"": notes}
    stacks = notes.get("parameters") or {}
    records = {"": notes, **stacks} if isinstance(stacks, dict) else {"": stacks}
    found = {k: r.get("lora_B_layout") if isinstance(r, dict) else r for k, r in records.items()}
    return {name: layout for name, layout in found.items() if layout is not None}


_GROUPED, _UNSLOTH = "grouped_by_expert", "unsloth_fused_expert_lora"
_FLAG = ("true or false", lambda value: isinstance(value, bool))
_TARGETS = ("a list of names or a pattern", lambda v: _is_text(v) or _is_names(v))
# What each field of `Config` must be, and the check for that.
_FIELDS: dict[str, tuple[str, Callable[[object], bool]]] = {
    "r": ("a positive integer", _is_rank),
    "lora_alpha": ("a finite number", is_number),
    "lora_dropout": ("a number from 0 to below 1", _is_rate),
    "rank_pattern": ("a map of patterns to positive integers", _map_of(_is_rank)),
    "alpha_pattern": ("a map of patterns to finite numbers", _map_of(is_number)),
    "use_rslora": _FLAG,
    "use_dora": _FLAG,
    "lora_bias": _FLAG,
    "ensure_weight_tying": _FLAG,
    "transposed_experts": _FLAG,  # ours, for a caller to settle what a file leaves open
    "bias": ("'none', 'all' or 'lora_only'", lambda v: v in ("none", "all", "lora_only")),
    "target_modules": _TARGETS,
    "exclude_modules": _TARGETS,
    "target_parameters": ("a list of names", _is_names),
    "modules_to_save": ("a list of names", _is_names),
    "layers_to_transform": ("an index or a list", lambda v: isinstance(v, (int, list))),
    "trainable_token_indices": (
        "a list of ids, or a map of names to such lists",
        lambda v: _is_ids(v) or _map_of(_is_ids)(v),
    ),
    "init_lora_weights": ("true, false or a name", lambda v: isinstance(v, (bool, str))),
    "peft_version": ("a version string", _is_text),
    "task_type": ("a string", _is_text),
    "base_model_name_or_path": ("a string", _is_text),
}
# Fields that say how the adapter was made or trained, or that are read apart from the others.
_INERT = {
    *("peft_type", "auto_mapping", "revision", "inference_mode", "runtime_config", "merge_weights"),
    *("fan_in_fan_out", "layers_pattern", "megatron_config", "megatron_core", "qalora_group_size"),
    *("loftq_config", "corda_config", "lora_ga_config", "astra_config", "eva_config"),
    *("velora_config", "monteclora_config", "lora_B_layout", _UNSLOTH),
}
_REFUSED = {
    "alora_invocation_tokens": "aLoRA turns on only after certain tokens; run it with PEFT",
    "arrow_config": "Arrow routes among other adapters; load those and use lx.stack",
    "use_qalora": "QA-LoRA pools its input; run it with PEFT",
    "use_bdlora": "BD-LoRA has block-diagonal factors; merge it with PEFT",
    "kasa_config": "KaSA truncates the base's weights; merge it with PEFT",
    "layer_replication": "it changes the model's stack of layers; merge it with PEFT",
    "enable_lora": "it uses the fused-QKV layout of PEFT 0.2; merge it with that release",
}
_HARMLESS_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora", "pissa", "olora")
_REDO_LOFTQ = (
    "let PEFT redo that with wrapped = PeftModel.from_pretrained(base, folder), then take "
    "lx.load(wrapped) as the adapter and wrapped.unload() as its base"
)
_CONVERT_START = (
    "save it from PEFT with path_initial_model_for_weight_conversion; or, of the PeftModel that "
    "was trained, take lx.load(wrapped) as the adapter and wrapped.unload() as its base"
)
# Words by which a mirror or a quantized copy of a model differs from it in name.
_SAME_MODEL = re.compile(r"meta|hf|unsloth|mlx|bnb|awq|gptq|mxfp4|\d+bit|(fp|bf|int|nf)\d+")


class Config:
    """The checked fields by name, with PEFT's defaults.

    `problems` lists what stands in the way of loading, and `doubts` what deserves a warning.
    """

    r: int = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    rank_pattern: Mapping[str, int] = {}
    alpha_pattern: Mapping[str, float] = {}
    use_rslora = use_dora = lora_bias = ensure_weight_tying = False
    bias = "none"
    target_modules: str | Sequence[str] = ()
    exclude_modules: str | Sequence[str] = ()
    target_parameters: Sequence[str] = ()
    modules_to_save: Sequence[str] = ()
    layers_to_transform: int | list[int] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    init_lora_weights: bool | str = True
    transposed_experts: bool | None = None
    peft_version = "0"
    task_type: str | None = None
    base_model_name_or_path: str | None = None

    def __init__(self, raw: Mapping[str, object], ignore: Collection[str] = ()) -> None:
        self.raw, self.ignore = raw, ignore
        self.problems: list[str] = []
        self.doubts: list[str] = []
        unknown: list[str] = []
        for name, value in raw.items():
            if name in ignore or name in _INERT:
                continue
            if name in _FIELDS:
                self._take(name, value)
            elif name in _REFUSED and (value or value == {}):
                self.problems.append(f"{name} is set: {_REFUSED[name]}")
            elif value not in (None, False, "", [], {}):
                near = suggest(name, _FIELDS) if len(unknown) < MAX_LISTED else ""
                unknown.append(
                    f"unknown field {name!r} = {reprlib.repr(value)}{near}; "
                    f"if it does not change the output, pass ignore=[{name!r}]"
                )
        # A new variant of LoRA arrives as a new field. PEFT passes over another tool's notes.
        (self.problems if self.version > _numbers(PEFT_VERSION) else self.doubts).extend(unknown)
        self._layouts = _layouts({"lora_B_layout": raw.get("lora_B_layout")})
        for holder in (raw.get("auto_mapping"), raw):
            if isinstance(holder, Mapping) and holder.get(_UNSLOTH):
                self._layouts |= _layouts(holder[_UNSLOTH])
        self.problems += [
            f"lora_B_layout must be 'rank_major' or {_GROUPED!r}, got {reprlib.repr(layout)}"
            for layout in self._layouts.values()
            if layout not in ("rank_major", _GROUPED)
        ]
        if self.init not in ("true", "false", *_HARMLESS_INITS):
            way_out = _REDO_LOFTQ if self.init == "loftq" else _CONVERT_START
            self.problems.append(f"init_lora_weights={self.init!r} changed the base: {way_out}")

    def _take(self, name: str, value: object) -> None:
        expected, check = _FIELDS[name]
        if value is None and name == "peft_version":  # PEFT reads null, but not absence, as current
            value = PEFT_VERSION
        if value is None and name not in ("r", "lora_alpha"):
            return
        if check(value):
            setattr(self, name, value)
        else:
            way_out = "; pass alpha=" if name == "lora_alpha" else ""
            self.problems.append(f"{name} must be {expected}, got {reprlib.repr(value)}{way_out}")

    @property
    def init(self) -> str:
        return str(self.init_lora_weights).lower()

    @property
    def has_rank(self) -> bool:
        """Without a config, the tensors' shapes give it."""
        return "r" in self.raw or bool(self.raw.get("peft_type"))

    @property
    def version(self) -> tuple[int, ...]:
        return _numbers(self.peft_version)

    def is_grouped(self, stack: str) -> bool:
        """Whether B keeps each expert's columns together, which PEFT's does not."""
        return self._layouts.get(stack, self._layouts.get("")) == _GROUPED

    def is_for_another(self, base: str | None) -> bool:
        """Whether it names a base that is not this one, a copy of it or a quantized form of it."""
        if not base or not self.base_model_name_or_path:
            return False
        names = base, self.base_model_name_or_path
        mine, theirs = map(_words, names)
        comparable = (mine[1] and theirs[1]) or all(map(os.path.isdir, names))
        return comparable and mine[0] != theirs[0]

    @property
    def doubles_attention_output(self) -> bool:
        """PEFT before 0.22 applied the update of `out_proj` twice."""
        return self.version < ((0, 21, 1) if "dev" in self.peft_version else (0, 22))

    def scale(self, alpha: float, rank: float) -> float:
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def ranks_and_scales(self, names: Sequence[str]) -> dict[str, tuple[int, float]]:
        ranks = _by_pattern(names, "rank_pattern", self.rank_pattern, self.r)
        alphas = _by_pattern(names, "alpha_pattern", self.alpha_pattern, self.lora_alpha)
        return {
            name: (int(rank), self.scale(alpha, rank))
            for name, rank, alpha in zip(names, ranks, alphas, strict=True)
        }


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(n) for n in re.findall(r"\d{1,9}", version.split("dev")[0])[:3])


def _words(base: str) -> tuple[list[str], bool]:
    """The words of a model's name, and whether they tell: a folder may be called just "model"."""
    path = base.replace("\\", "/").rstrip("/")
    name = re.split(r"/|--", path.partition("/snapshots/")[0])[-1].lower()  # as the hub caches it
    is_folder = path.startswith(("/", ".")) or path.count("/") > 1 or os.path.isdir(base)
    words = [word for word in re.split(r"[-_ ]", name) if not _SAME_MODEL.fullmatch(word)]
    return words, not is_folder or any(map(str.isdigit, "".join(words)))


def _by_pattern(
    names: Sequence[str], field: str, patterns: Mapping[str, float], default: float
) -> list[float]:
    values = [*patterns.values(), default]
    return [values[i] for i in first_matches([*patterns], names, field, suffix=True)]


def type_problem(raw: Mapping[str, object]) -> str | None:
    """Why this is not a config for LoRA, if it is not."""
    kind = raw.get("peft_type")
    if kind is None:
        return (
            f"has no peft_type, so another tool or a person wrote it (fields: {few(list(raw))}). "
            "Export the adapter in PEFT's format"
        )
    if kind not in ("LORA", OWN_TYPE):
        return f"is for {reprlib.repr(kind)}, and only 'LORA' can be loaded"
    return None
