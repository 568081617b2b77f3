"""Sorting a single file's tensors by component, under PEFT's names and with each layer's scale.

A key that names one of the model's layers is taken as it is. Any other goes through diffusers'
converter for the model, and what that would drop is refused.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._errors import FileError, listing
from ..._files.keys import DIFFERENCE
from ..._files.names import without_wrappers
from ..._files.source import Source, respell
from ..._model.tree import Modules
from ..._value.validate import is_number
from .components import UNET, is_text_encoder, kind_of
from .control import input_width
from .converters import Converted, State, convert, loader_for
from .differences import placed, take_differences, tensor_name

COMPONENT = re.compile(r"(unet|transformer(?:_\d)?|text_encoder(?:_\d)?|connectors)\.(.*)")
_KOHYA = re.compile(r"lora_(unet|transformer|te\d?)_([^.]+)\.(.*)")
_KOHYA_NAMES = {"te": "text_encoder", "te1": "text_encoder", "te2": "text_encoder_2"}
_SPELLINGS = (
    (r"\.self_attn\.to_(q|k|v|out)_lora\.", r".self_attn.\1_proj.lora."),
    (r"\.processor\.to_out_lora\.", ".to_out.0.lora."),
    (r"\.processor\.(\w+)_lora\.", r".\1.lora."),
    (r"\.(lora\.|lora_linear_layer\.|lora_)down\.weight$", ".lora_A.weight"),
    (r"\.(lora\.|lora_linear_layer\.|lora_)up\.weight$", ".lora_B.weight"),
)
# A stored factor: its layer, and whether it is the projection down or up.
_FACTOR = re.compile(
    r"(?P<layer>.+?)\.(?:lora_|lora\.|lora_linear_layer\.)?(?:(?P<down>A|down)|B|up)"
    r"(?:\.default)?\.weight"
)
_NOT_LORA = {
    "hada_": "LoHa is not LoRA",
    "lokr_": "LoKr is not LoRA",
    "lora_mid": "a Tucker core is not LoRA",
}
_NARROW = 128  # outputs, up to which a linear layer's difference is kept as exact factors
Found = tuple[str, str, Converted]  # a component, a key as PEFT has it, and its tensor
Rows = dict[str, list[tuple[str, str, Tensor]]]  # by stored key: components, layers and their rows


@dataclass
class Part:
    """One component's share of a file."""

    tensors: State = field(default_factory=dict)
    scales: dict[str, float] = field(default_factory=dict)
    has_alphas: bool = False
    is_scaled: bool = True  # false for a bare PEFT state dict, whose alpha is unknown

    @staticmethod
    def together(parts: Mapping[str, "Part"]) -> "Part":
        return Part(
            {f"{name}.{k}": t for name, part in parts.items() for k, t in part.tensors.items()},
            {f"{name}.{k}": s for name, part in parts.items() for k, s in part.scales.items()},
            any(part.has_alphas for part in parts.values()),
        )


def sorted_by_component(
    source: Source,
    modules_of: Callable[[str], Modules | None],
    pipeline_class: type | None,
    wanted: str | None,
    is_pipeline: bool = False,
) -> dict[str, Part]:
    """`modules_of` gives a component's modules, if known. Others than `wanted` are not checked."""
    own = None if is_pipeline else modules_of("")
    groups: dict[str, State] = {}
    for key, tensor in source.tensors.items():
        groups.setdefault(_split(key, own)[0], {})[key] = tensor
    parts: dict[str, Part] = {}
    for name, state in groups.items():
        if wanted and name and name != wanted and any(map(is_text_encoder, (name, wanted))):
            parts[name] = Part()
            continue
        _refuse_other_factorisations(source.label, state)
        scales = _stored_scales(source.label, state)
        magnitudes, differences = _take_magnitudes(source.label, state), take_differences(state)
        modules = modules_of(name)
        respelled = partial(_respelled, source.label, name, modules, own, pipeline_class)
        found = respelled(state)
        for part, key, converted in found:
            _add(source.label, parts.setdefault(part, Part()), key, converted, scales)
        is_plain_peft = all(not part and key in state for part, key, _ in found)
        if found and not name and not scales and is_plain_peft:
            parts[""].is_scaled = False
        for places in _by_rows(magnitudes, state, respelled).values():
            for part, layer, rows in places:
                parts[part].tensors[f"{layer}.lora_magnitude_vector"] = rows.flatten()

        home = next((part for part, _, _ in found if not is_text_encoder(part)), name)
        keys = _own_names(differences, modules, own)
        guesses = {k: placed(keys[k], t, modules or {}) for k, t in differences.items()}
        others = {key: differences[key] for key, (_, is_known) in guesses.items() if not is_known}
        try:
            by_rows = _by_rows(others, state, respelled)
        except FileError as error:
            title = f"cannot load {source.label}: found no tensor for one of these differences"
            raise FileError(listing(title, list(map(repr, others)))) from error
        for key, (guess, _) in sorted(guesses.items()):  # a weight before its bias
            moved = [(p, layer + tensor_name(key), t) for p, layer, t in by_rows.get(key, ())]
            for part, path, tensor in moved or [(home, *each) for each in guess.items()]:
                module = (modules_of(part) or {}).get(path.rpartition(".")[0])
                _add_difference(source.label, parts.setdefault(part, Part()), path, tensor, module)
    return parts


def _split(key: str, own: Modules | None) -> tuple[str, str]:
    """A key's component, and the rest. `own` are the modules of a model that is no pipeline."""
    if kohya := _KOHYA.fullmatch(key):
        return _KOHYA_NAMES.get(kohya[1], kohya[1]), f"{kohya[2]}.{kohya[3]}"
    prefixed = COMPONENT.fullmatch(key)
    return (prefixed[1], prefixed[2]) if prefixed and prefixed[1] not in (own or ()) else ("", key)


def _refuse_other_factorisations(label: str, state: State) -> None:
    found = [f"{mark}: {why}" for mark, why in _NOT_LORA.items() if any(mark in k for k in state)]
    if found:
        way_out = "Merge it into the model with the tool that trained it."
        raise FileError(listing(f"cannot reproduce {label} exactly", found, way_out))


def _take_magnitudes(label: str, state: State) -> State:
    """Take out each `dora_scale`, which the converters drop.

    With a magnitude for each output, kohya's DoRA is ours. With one for each input it is not.
    """
    ups = {f["layer"]: key for key in state if (f := _FACTOR.fullmatch(key)) and not f["down"]}
    magnitudes, problems = {}, []
    for key in [key for key in state if key.endswith(".dora_scale")]:
        values, up = state.pop(key), ups.get(key.removesuffix(".dora_scale"))
        if up is None:
            problems.append(f"{key!r} has no factors beside it")
        elif values.ndim < 2 or values.shape != (*state[up].shape[:1], *[1] * (state[up].ndim - 1)):
            problems.append(f"{key!r} has shape {tuple(values.shape)}, not one value an output")
        else:
            magnitudes[key] = values
    if problems:
        way_out = (
            "DoRA that normalises each input is not PEFT's: merge it with the tool that trained "
            "it. To go without as diffusers does, lx.load a state dict of the other keys."
        )
        raise FileError(listing(f"cannot reproduce {label} exactly", problems, way_out))
    return magnitudes


def _by_rows(tensors: State, state: State, respelled: Callable[[State], list[Found]]) -> Rows:
    """Where tensors go that have a row for each output of their layer.

    The converters know only factors. So each layer gets a pair whose `b` numbers its rows, and they
    cut and reorder that.
    """
    down, up = ("A", "B") if any(".lora_A." in key for key in state) else ("down", "up")
    guise, keys, rows = dict(state), dict[str, list[str]](), Rows()
    for key, tensor in tensors.items():
        layer, height = key.rpartition(".")[0], tensor.shape[0] if tensor.ndim else 1
        guise[f"{layer}.lora_{down}.weight"] = torch.ones(1, 1)
        guise[f"{layer}.lora_{up}.weight"] = torch.arange(1.0, height + 1).unsqueeze(1)
        if down == "down" or f"{layer}.alpha" in state:
            guise[f"{layer}.alpha"] = torch.tensor(1.0)
        keys.setdefault(f"{layer}.lora_{up}.weight", []).append(key)
    for part, new, (numbers, sources) in respelled(guise) if tensors else ():
        layer, is_up, _ = new.partition(".lora_B.")
        for key in [key for source in sources if is_up for key in keys.get(source, ())]:
            if not (len(numbers) and tensors[key].ndim):
                raise FileError(f"{key!r} does not have a row for each output of its layer")
            rows.setdefault(key, []).append((part, layer, tensors[key][numbers[:, 0].long() - 1]))
    return rows


def _add_difference(
    label: str, part: Part, path: str, difference: Tensor, module: nn.Module | None
) -> None:
    """As part of an update where that is cheap, since a replaced tensor takes no strength."""
    (layer, _, name), tensors = path.rpartition("."), {f"{path}.{DIFFERENCE}": difference}
    roles = [f"{layer}.lora_{role}" in part.tensors for role in ("B.weight", "magnitude_vector")]
    is_narrow = isinstance(module, nn.Linear) and module.out_features <= _NARROW
    if name == "bias" and roles == [True, False]:  # alpha does not scale a difference
        tensors = {f"{layer}.lora_B.bias": difference.double() / part.scales.get(layer, 1.0)}
    elif (
        name == "weight" and is_narrow and difference.ndim == 2 and not roles[0] and part.is_scaled
    ):
        identity = torch.eye(len(difference))
        tensors = {f"{layer}.lora_A.weight": difference, f"{layer}.lora_B.weight": identity}
    for key, tensor in tensors.items():
        _add(label, part, key, Converted(tensor, frozenset()), {})


def _stored_scales(label: str, state: State) -> dict[str, float]:
    """The scale of each stored layer that has an alpha, which is set to the rank in `state`.

    A converter would multiply the factors by it in their own precision, and drops a few.
    """
    scales = {}
    for key, down in list(state.items()):
        factor = _FACTOR.fullmatch(key)
        if not (factor and factor["down"] and down.ndim and len(down)):
            continue
        layer = factor["layer"]
        for name in {f"{layer}.alpha", _old_alpha(key)}.intersection(state):
            if state[name].numel() != 1 or not is_number(alpha := state[name].item()):
                raise FileError(f"{label}: {name} must be one finite number")
            scales[key], state[name] = alpha / len(down) or 1.0, torch.tensor(float(len(down)))
            scales[name] = 1.0
    return scales


def _old_alpha(down: str) -> str:
    """The alpha's key, where that is spelled as PEFT names the layer and the factor is not."""
    return respell(down, _SPELLINGS).removesuffix("lora_A.weight") + "alpha"


def _own_names(state: State, modules: Modules | None, own: Modules | None) -> dict[str, str]:
    """Each stored key without its component, and as PEFT would spell it."""
    # kohya writes dots as underscores, which only the model's own names can undo.
    flattened = {n.replace(".", "_"): p for p in modules or () for n in (f"text_model.{p}", p)}
    keys = {}
    for stored in state:
        key = _split(stored, own)[1]
        if _KOHYA.fullmatch(stored):
            layer, _, rest = key.partition(".")
            key = f"{flattened.get(layer, layer)}.{rest}"
        keys[stored] = respell(key, _SPELLINGS)
    return keys


def _respelled(
    label: str,
    name: str,
    modules: Modules | None,
    own: Modules | None,
    pipeline_class: type | None,
    state: State,
) -> list[Found]:
    """The tensors that are stored under one component's keys."""
    keys = _own_names(state, modules, own)
    denoiser = modules[""] if modules and not is_text_encoder(name) else None
    found = [(name, key, Converted(state[k], frozenset([k]))) for k, key in keys.items()]
    foreign = {k: state[k] for k, key in keys.items() if _layer_of(key) not in (modules or ())}
    if foreign and denoiser is not None and (loader := loader_for(denoiser, pipeline_class)):
        if kind_of(denoiser) != UNET:
            foreign = state  # these converters tell a format by the whole of it
        found = [(part, key, c) for part, key, c in found if foreign.keys().isdisjoint(c.sources)]
        for key, converted in _converted(label, foreign, loader, denoiser):
            part, key = _split(key, None)
            # kohya calls every denoiser "unet", and some converters leave the prefix out.
            part = part if is_text_encoder(part) or not name else name
            found.append((part, respell(key, _SPELLINGS), converted))
        if not name and any(part and not is_text_encoder(part) for part, _, _ in found):
            found = [(part or "transformer", key, c) for part, key, c in found]
    return [(part, key, _padded_for_flux(denoiser, key, c)) for part, key, c in found]


def _layer_of(key: str) -> str:
    """With no PEFT wrapper around it, an adapter's name in a key is the mark of DiffSynth."""
    bare = without_wrappers(key)
    name = r"(\.\w+)?" if bare != key else ""
    return re.sub(rf"\.(alpha|lora_(A|B|magnitude_vector){name}(\.weight|\.bias)?)$", "", bare)


def _converted(
    label: str, state: State, loader: type, denoiser: nn.Module
) -> list[tuple[str, Converted]]:
    try:
        found = convert(state, loader, denoiser)
    except Exception as error:  # on a file for another model, a converter can fail in any way
        raise FileError(
            f"cannot load {label}: its keys are not {type(denoiser).__name__}'s own, and diffusers "
            f"cannot convert them ({error!r:.300}). Is it for another model?"
        ) from error
    used = {key for _, converted in found for key in converted.sources}
    layers = {key: f["layer"] for key in state if (f := _FACTOR.fullmatch(key))}
    idle = {layer for key, layer in layers.items() if not state[key].any()}
    alphas = {f"{layer}.alpha" for layer in layers.values()}
    dropped = [
        repr(key)
        for key, tensor in state.items()
        if key not in used and key not in alphas and layers.get(key) not in idle and tensor.any()
    ]
    if dropped:
        title = f"cannot reproduce {label} exactly, because diffusers' converter drops"
        way_out = "To go without them as diffusers does, lx.load a state dict of the other keys."
        raise FileError(listing(title, dropped, way_out))
    # A converter gives one tensor, or views of one, to all the layers of a fused projection.
    return [(key, converted._replace(tensor=converted.tensor.clone())) for key, converted in found]


def _padded_for_flux(denoiser: nn.Module | None, key: str, converted: Converted) -> Converted:
    """Flux Fill and Control have further input channels, which Flux's adapters leave alone."""
    a = converted.tensor
    if key != "x_embedder.lora_A.weight" or a.ndim != 2 or not (width := input_width(denoiser)):
        return converted
    return converted._replace(tensor=F.pad(a, (0, max(0, width - a.shape[1]))))


def _add(label: str, part: Part, key: str, converted: Converted, scales: dict[str, float]) -> None:
    tensor, sources = converted
    if key.endswith(".alpha") and sources <= scales.keys():
        return
    if key in part.tensors:
        raise FileError(f"cannot load {label}: {key!r} is stored twice, under different names")
    if down := re.fullmatch(r"(.*)\.lora_A(\.\w+)?\.weight", key):
        stored = [scales[s] for s in sources if s in scales and not s.endswith(".alpha")]
        part.scales[without_wrappers(down[1])] = stored[0] if stored else 1.0
        part.has_alphas |= bool(stored)
    part.tensors[key] = tensor
